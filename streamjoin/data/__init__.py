"""Batches, and the columns and keys in them."""
