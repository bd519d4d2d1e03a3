"""Sensor arrays: putting unlike sensors on one scale, and merging sensors at one instant."""
