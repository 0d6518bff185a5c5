"""These records pass between the layers: the scheduler's plan, the step's tensors, and the spec of a compiled model.

`plan` imports no torch, so that the scheduler can use it.
"""
