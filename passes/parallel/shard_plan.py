"""Decides what each rank computes, by propagating the shards that it needs backwards through the graph.

Propagation starts at each attention's heads, the logits' columns, and the inner dimension of the row-parallel matmul
that ends an attention or an MLP. Such a matmul gives a partial sum, which needs an all-reduce.
"""

from collections import Counter
from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import KVCache, Task
from compile_engine.ops import decode_attention, prefill_attention, write_kv
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import arguments, calls, input_of, is_call, placeholders, shape, value
from compile_engine.passes.parallel.shard_rules import (
    Needs,
    ShardSpec,
    even_shard,
    is_matmul,
    needs_of,
    slice_of,
    union,
)
from compile_engine.passes.projections import weight_of


class IndivisibleError(Exception):
    """Its message says what does not divide."""


class ShardPlan:
    def __init__(self, graph: GraphModule, ranks: int, row_parallel: Collection[Node]) -> None:
        self._graph = graph
        self._ranks = ranks
        self.shards: dict[Node, ShardSpec] = {}  # of the nodes that are not replicated
        self.needs: dict[Node, Needs] = {}
        self.partial: list[Node] = []
        self._uses = Counter(
            name for node in placeholders(graph) if (weight := weight_of(node)) for name in weight.names
        )
        for node in reversed(graph.graph.nodes):
            self.needs[node] = self._visit(node, node in row_parallel)

    def _visit(self, node: Node, is_row_parallel: bool) -> Needs:
        if node.op == "output":
            logits = node.all_input_nodes[:1] if info_of(self._graph).task == Task.GENERATE else []
            return {arg: even_shard(1, shape(arg)[1], self._ranks) for arg in logits}
        if is_call(node, write_kv, prefill_attention, decode_attention):
            return self._attention(node)
        wanted = [self.needs[user].get(node) for user in node.users]
        shard = union(wanted, shape(node)) if wanted and isinstance(value(node), torch.Tensor) else None
        if node.op == "placeholder":
            weight = weight_of(node)
            alike = all(other == wanted[0] for other in wanted)
            if isinstance(input_of(node), KVCache):
                shard = wanted[0]
            elif not weight or self._uses[weight.names[0]] > 1 or not alike:
                shard = None
            self.shards.update({node: shard} if shard else {})
            return {}
        if shard and (needs := needs_of(node, shard)) is not None:
            self.shards[node] = shard
            return needs
        if is_row_parallel:
            self.partial.append(node)
            x, matrix = node.all_input_nodes[:2]
            return {arg: even_shard(value(arg).dim() - 1, shape(x)[-1], self._ranks) for arg in (x, matrix)}
        if sliced := slice_of(node):  # a replicated slice, such as MQA's KV head, needs only some of its source
            return {node.all_input_nodes[0]: ShardSpec(sliced[0], torch.tensor(sliced[1]).expand(self._ranks, -1))}
        return {}

    def _attention(self, node: Node) -> Needs:
        given = arguments(node)
        kv_heads = shape(given["key_cache"])[1]
        kv = ShardSpec(1, torch.arange(self._ranks)[:, None] * kv_heads // self._ranks)
        kv = kv if kv_heads < self._ranks else even_shard(1, kv_heads, self._ranks)
        needs = {given[name]: kv for name in ("key", "value", "key_cache", "value_cache") if name in given}
        if "query" not in given:
            return needs
        heads = even_shard(1, shape(given["query"])[1], self._ranks)
        if is_call(node, prefill_attention):
            self.shards[node] = heads
        needs |= {given[name]: heads for name in ("query", "out") if name in given}
        return needs | ({given["sinks"]: heads.along(0)} if given["sinks"] else {})

    def saves_work(self, node: Node) -> bool:
        """Whether the input shards that a node needs come from a column-parallel matmul or a sharded attention."""
        seen = set()
        pending = [source for source in self.needs[node] if source.op != "placeholder"]
        for source in pending:
            if source in self.shards and source not in seen:
                if is_matmul(source) or is_call(source, prefill_attention):
                    return True
                seen.add(source)
                pending += self.needs[source]
        return False


def plan_shards(graph: GraphModule, ranks: int) -> ShardPlan:
    for node in calls(graph, prefill_attention):
        heads, kv_heads = (shape(arg)[1] for arg in node.all_input_nodes[:2])
        if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
            raise IndivisibleError(f"{heads} attention heads with {kv_heads} KV heads")
    # Any matmul of a layer may be row-parallel. A trial plan shows which ones end a sharded region.
    matmuls = {node for node in graph.graph.nodes if is_matmul(node) and node.meta["layer"] is not None}
    trial = ShardPlan(graph, ranks, matmuls)
    row_parallel = {node for node in trial.partial if trial.saves_work(node)}
    for node in sorted(row_parallel):
        if (size := shape(node.all_input_nodes[0])[-1]) % ranks:
            raise IndivisibleError(f"inner width of {size} (in {node.meta['module']})")
    return ShardPlan(graph, ranks, row_parallel)
