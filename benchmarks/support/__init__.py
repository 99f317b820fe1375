"""What the suites share: the runner, the report, datasets and peers. Nothing here is a suite."""
