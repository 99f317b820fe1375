"""What `.cache()` keeps: its records, where they lie, and how they are filled."""
