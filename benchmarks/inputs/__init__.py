"""These are the prompts and requests that the benchmarks send."""
