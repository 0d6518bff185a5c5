"""This module decides what each rank computes, by propagating shards backwards through the graph.

Propagation starts at each attention's heads, the logits' columns, and the inner dimension of the
row-parallel matmul that ends an attention or an MLP. Such a matmul gives a partial sum, which needs
an all-reduce.
"""

from collections import Counter
from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import KVCache, Task
from compile_engine.ops import decode_attention, prefill_attention, write_kv
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import (
    arguments,
    calls,
    input_of,
    is_call,
    is_tensor,
    placeholders,
    shape,
    value,
    weight_of,
)
from compile_engine.passes.parallel.shard_rules import (
    Needs,
    ShardSpec,
    even_shard,
    is_matmul,
    needs_of,
    slice_of,
    union,
)


class IndivisibleError(Exception):
    """The number of ranks does not divide a size of the model. The message names that size."""


class ShardPlan:
    """A ShardPlan says which shard of each node a rank computes, and what it needs for that."""

    def __init__(self, graph: GraphModule, ranks: int, row_parallel: Collection[Node]) -> None:
        self._graph = graph
        self._ranks = ranks
        self.shards: dict[Node, ShardSpec] = {}  # a node that is not listed is replicated
        self.needs: dict[Node, Needs] = {}
        self.partial_sums: list[Node] = []
        self._inputs_per_weight = Counter[str]()
        for node in placeholders(graph):
            if weight := weight_of(node):
                self._inputs_per_weight.update(weight.names)
        for node in reversed(graph.graph.nodes):
            self.needs[node] = self._visit(node, is_row_parallel=node in row_parallel)

    def _visit(self, node: Node, is_row_parallel: bool) -> Needs:
        """Chooses the node's shard from what its users need, and returns what it needs itself."""
        if node.op == "output":
            return self._output_needs(node)
        if is_call(node, write_kv, prefill_attention, decode_attention):
            return self._visit_attention(node)

        wanted = [self.needs[user].get(node) for user in node.users]
        if node.op == "placeholder":
            if shard := self._input_shard(node, wanted):
                self.shards[node] = shard
            return {}

        if wanted and is_tensor(node) and (shard := union(wanted, shape(node))):
            needs = needs_of(node, shard)
            if needs is not None:
                self.shards[node] = shard
                return needs
        if is_row_parallel:
            self.partial_sums.append(node)
            operands = node.all_input_nodes[:2]
            inner_size = shape(operands[0])[-1]
            return {arg: even_shard(value(arg).dim() - 1, inner_size, self._ranks) for arg in operands}
        if sliced := slice_of(node):
            # A replicated slice, such as MQA's KV head, needs only a part of its source.
            indices = torch.tensor(sliced.indices).expand(self._ranks, -1)
            return {node.all_input_nodes[0]: ShardSpec(sliced.dim, indices)}
        return {}

    def _output_needs(self, output: Node) -> Needs:
        if info_of(self._graph).task != Task.GENERATE:
            return {}
        logits = output.all_input_nodes[0]
        return {logits: even_shard(1, shape(logits)[1], self._ranks)}

    def _input_shard(self, node: Node, wanted: list[ShardSpec | None]) -> ShardSpec | None:
        """Shards a KV cache, and a weight that is one input of which all users want the same shard."""
        if isinstance(input_of(node), KVCache):
            return wanted[0]
        weight = weight_of(node)
        if not weight or not wanted or self._inputs_per_weight[weight.names[0]] > 1:
            return None
        if any(shard != wanted[0] for shard in wanted):
            return None
        return union(wanted, shape(node))

    def _visit_attention(self, node: Node) -> Needs:
        args = arguments(node)
        kv_heads = shape(args["key_cache"])[1]
        if kv_heads < self._ranks:  # several ranks then hold the same head
            head_of_rank = torch.arange(self._ranks) * kv_heads // self._ranks
            kv_shard = ShardSpec(1, head_of_rank[:, None])
        else:
            kv_shard = even_shard(1, kv_heads, self._ranks)
        kv_names = ("key", "value", "key_cache", "value_cache")
        needs = {args[name]: kv_shard for name in kv_names if name in args}
        if is_call(node, write_kv):
            return needs

        head_shard = even_shard(1, shape(args["query"])[1], self._ranks)
        needs[args["query"]] = head_shard
        if is_call(node, prefill_attention):
            self.shards[node] = head_shard
        else:
            needs[args["out"]] = head_shard
        if args["sinks"]:
            needs[args["sinks"]] = head_shard.along(0)
        return needs

    def saves_work(self, node: Node) -> bool:
        """Returns whether the shards that a node needs come from a column-parallel matmul or an attention."""
        seen = set()
        pending = [source for source in self.needs[node] if source.op != "placeholder"]
        for source in pending:  # the list grows as the loop runs
            if source not in self.shards or source in seen:
                continue
            if is_matmul(source) or is_call(source, prefill_attention):
                return True
            seen.add(source)
            pending += self.needs[source]
        return False


def plan_shards(graph: GraphModule, ranks: int) -> ShardPlan:
    """Returns the plan for this many ranks, or raises IndivisibleError."""
    for node in calls(graph, prefill_attention):
        heads = shape(arguments(node)["query"])[1]
        kv_heads = shape(arguments(node)["key_cache"])[1]
        if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
            raise IndivisibleError(f"{heads} attention heads with {kv_heads} KV heads")

    # Any matmul of a layer may be row-parallel. A trial plan shows which ones end a sharded region.
    matmuls = {node for node in graph.graph.nodes if is_matmul(node) and node.meta["layer"] is not None}
    trial = ShardPlan(graph, ranks, row_parallel=matmuls)
    row_parallel = {node for node in trial.partial_sums if trial.saves_work(node)}
    for node in sorted(row_parallel):
        inner_size = shape(node.all_input_nodes[0])[-1]
        if inner_size % ranks:
            raise IndivisibleError(f"inner width of {inner_size} (in {node.meta['module']})")
    return ShardPlan(graph, ranks, row_parallel)
