"""Durations, window kinds and mergeable aggregates, on plain arrays. Imports nothing of ours."""
