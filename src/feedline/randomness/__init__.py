"""Finds, seeds and watches the random generators that the user's code can reach."""
