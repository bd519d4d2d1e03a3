"""Correcting results when rows come late or are retracted."""
