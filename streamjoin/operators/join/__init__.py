"""A join is one window store, in `store`, and an algorithm that only finds row numbers."""
