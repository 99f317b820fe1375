"""Where elements come from: one file for each kind of source."""
