"""Measures Inferry beside Triton. `make bench` runs it; docs/benchmarks.md has the method."""
