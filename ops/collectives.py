"""Where the ranks of a sharded graph meet."""

from compile_engine.ops.registry import define_composite

# The sum of `x` over the ranks. A block ends with this node and only hands `x` out. The program does the sum between
# two blocks, where it can run another micro-batch meanwhile.
all_reduce = define_composite("all_reduce(Tensor x) -> Tensor", lambda x: x.contiguous())
