"""What the tests, the benchmarks and the Makefile share. Not installed."""
