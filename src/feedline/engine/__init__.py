"""Runs a plan on a pool of workers."""
