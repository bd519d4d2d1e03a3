"""Operators without a window, whose results update. `plan.updating` has their rules."""
