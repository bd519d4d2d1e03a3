"""streamjoin against its peers, on the same input: `python -m benchmarks --help`."""
