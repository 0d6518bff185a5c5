"""These benchmarks measure speed and memory. benchmarks/README.md has their methods."""
