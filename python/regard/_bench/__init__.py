"""The benchmark behind `regard bench`. docs/benchmarks.md gives its method."""
