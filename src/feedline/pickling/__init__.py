"""The pickler that both directions share: the user's code on its way out, and results on their way back."""
