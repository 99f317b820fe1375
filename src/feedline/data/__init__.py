"""Samples and batches: their structure, copies, columns and collation."""
