"""The compiler makes a program of a model: it traces, rewrites, partitions and compiles, and binds the weights."""
