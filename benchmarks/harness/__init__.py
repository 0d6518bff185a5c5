"""These modules run measurements, talk to a server, and print figures for the benchmarks."""
