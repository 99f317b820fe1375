"""Looks at the user's modules, code and objects without running any of them."""
