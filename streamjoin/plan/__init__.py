"""A job as frozen data: its nodes, their schemas, and the optimiser. Nothing here runs."""
