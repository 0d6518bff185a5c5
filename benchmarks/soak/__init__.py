"""This package is the soak test, which `python -m benchmarks.soak` runs."""
