"""Feeds damaged files and states to the parsers. Each must give the right values or a clear error, and quickly."""
