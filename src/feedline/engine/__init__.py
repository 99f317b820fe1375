"""Runs a plan on a crew of workers."""
