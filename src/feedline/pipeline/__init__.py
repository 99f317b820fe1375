"""What to compute: the description, its meaning and its plan. No process, thread or clock."""
