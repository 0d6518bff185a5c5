"""Graph in, graph out. `pipeline.PASSES` is their order."""
