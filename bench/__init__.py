"""Measures Inferry beside other servers. `make bench` runs it; docs/benchmarks.md has the method."""
