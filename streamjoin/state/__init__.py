"""What operators keep between batches."""
