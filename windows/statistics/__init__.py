"""Aggregates that estimate and test."""
