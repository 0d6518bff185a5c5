"""These ops mark collectives. A subgraph ends with their nodes, and only outputs their `x`.

The program runs the collective between two subgraphs, where it can overlap with another
micro-batch's compute. runner/expert_exchange.py runs `expert_dispatch` and `expert_combine`.
"""

from compile_engine.ops.registry import define_composite

all_reduce = define_composite("all_reduce(Tensor x) -> Tensor", lambda x: x.contiguous())
expert_dispatch = define_composite("expert_dispatch(Tensor x, int experts_per_rank) -> Tensor", lambda x, _: x.clone())
expert_combine = define_composite("expert_combine(Tensor x) -> Tensor", lambda x: x.contiguous())
