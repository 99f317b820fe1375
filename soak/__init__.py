"""Runs generated loaders and writes under faults, and compares what comes with an oracle. See docs/soak.md."""
