"""Collectives. A subgraph ends with these nodes and only outputs their `x`.

The program runs the collective between two subgraphs, where it can overlap with another micro-batch's compute. See
runner/expert_exchange.py for what becomes of the last two.
"""

from compile_engine.ops.registry import define_composite

all_reduce = define_composite("all_reduce(Tensor x) -> Tensor", lambda x: x.contiguous())
expert_dispatch = define_composite("expert_dispatch(Tensor x, int experts_per_rank) -> Tensor", lambda x, _: x.clone())
expert_combine = define_composite("expert_combine(Tensor x) -> Tensor", lambda x: x.contiguous())
