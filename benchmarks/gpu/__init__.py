"""These are the benchmarks of the GPU path."""
