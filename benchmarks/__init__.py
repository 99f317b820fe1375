"""feedline beside other loaders. Run `scripts/benchmark --help`; `harness` says how to add a suite."""
