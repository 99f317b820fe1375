"""feedline beside other loaders. Run `python -m benchmarks --help`; `harness` says how to add a suite."""
