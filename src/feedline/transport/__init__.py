"""Code out to workers, batches back."""
