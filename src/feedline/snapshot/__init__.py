"""Carries the user's objects, modules and settings to a clean worker."""
