"""Simulated sensors, pacing and placing of messages. Imports nothing of ours."""
