"""A hook point leaves this op in the final graph."""

from compile_engine.ops.registry import define_composite

# Its subgraph outputs `x`, and the program keeps that until the step's end, for requests that
# capture it.
hook_output = define_composite("hook_output(Tensor x) -> Tensor", lambda x: x.contiguous())
