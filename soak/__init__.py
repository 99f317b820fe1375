"""Runs generated pipelines under faults, and compares every batch with `workers=0`. See docs/soak.md."""
