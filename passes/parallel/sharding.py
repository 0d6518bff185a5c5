"""Tensor parallelism. All ranks run the same graph, each on its own shard of the weights."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from compile_engine.errors import RequestError
from compile_engine.metadata.graph_inputs import Constant, MetadataInput, Shard
from compile_engine.ops import all_reduce, expert_linear, prefill_attention
from compile_engine.passes.graph.editing import Builder, graph_input, propagate, remove_dead_nodes
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import arguments, aten, calls, input_of, is_call, shape, value
from compile_engine.passes.parallel.shard_plan import IndivisibleError, ShardPlan, plan_shards
from compile_engine.passes.parallel.shard_rules import RESHAPES, ShardSpec, even_shard, slice_of
from compile_engine.passes.projections import weight_of

_MOST_SUGGESTED = 16  # ranks, for a model without attention


def tensor_parallel(graph: GraphModule) -> int:
    """Shards attention and recurrent heads, MLPs and experts (column-, then row-parallel), and the vocabulary.

    before:  y = linear(act(linear(x, up)), down)
    after:   y = all_reduce(linear(act(linear(x, rows_of_up)), columns_of_down))
    """
    ranks = info_of(graph).target.ranks
    _splits_to_slices(graph)
    try:
        plan = plan_shards(graph, ranks)
    except IndivisibleError as error:
        heads = next((shape(node)[1] for node in calls(graph, prefill_attention)), _MOST_SUGGESTED)
        sizes = ", ".join(str(n) for n in range(1, heads + 1) if _divides(graph, n))
        raise RequestError(
            f"tensor_parallel_size={ranks} does not divide the model's {error}. These sizes would work: {sizes}."
        ) from None
    info_of(graph).num_logits = shape(graph.graph.output_node().all_input_nodes[0])[-1]
    _Rewriter(graph, plan).run()
    for node in calls(graph, aten.embedding):
        _shard_embedding(graph, node, ranks)
    return len(calls(graph, all_reduce))


def _divides(graph: GraphModule, ranks: int) -> bool:
    try:
        return ranks == 1 or bool(plan_shards(graph, ranks))
    except IndivisibleError:
        return False


def _splits_to_slices(graph: GraphModule) -> None:
    for node in calls(graph, aten.split, aten.split_with_sizes, aten.chunk, aten.unbind):
        source = arguments(node)["self"]
        dim = arguments(node)["dim"]
        if not isinstance(shape(source)[dim], int):
            continue
        for item in list(node.users):
            emit = Builder(graph, item)
            number = item.args[1]
            if is_call(node, aten.unbind):
                item.replace_all_uses_with(emit(aten.select.int, source, dim, number))
            else:
                start = sum(int(piece.shape[dim]) for piece in value(node)[:number])
                item.replace_all_uses_with(emit(aten.slice.Tensor, source, dim, start, start + shape(item)[dim]))
    remove_dead_nodes(graph)


def _rank_input(graph: GraphModule, values: Tensor) -> Node:
    """An input that has row `rank` of `values`."""
    constants = info_of(graph).constants
    name = f"of_rank_{len(constants)}"
    constants[name] = values.contiguous()
    return graph_input(graph, Constant(name, per_rank=True), name, values.shape[1:], values.dtype)


def shard_input(graph: GraphModule, node: Node, shard: ShardSpec) -> None:
    sizes = list(value(node).shape)
    sizes[shard.dim] = shard.count
    with info_of(graph).fake_mode:
        node.meta["val"] = torch.empty(sizes, dtype=value(node).dtype)
    if weight := weight_of(node):
        flipped = weight.transposed and shard.dim >= len(sizes) - 2
        dim = 2 * len(sizes) - 3 - shard.dim if flipped else shard.dim
        info_of(graph).shards[weight.names[0]] = Shard.of(dim, shard.indices)


class _Rewriter:
    def __init__(self, graph: GraphModule, plan: ShardPlan) -> None:
        self._graph = graph
        self._plan = plan
        self._partial = set(plan.partial)
        self._sizes = {node: shape(node) for node in plan.needs if isinstance(node.meta.get("val"), Tensor)}
        self._slices = {node: slice_of(node) for node in plan.needs}
        self._replaced: dict[Node, Node] = {}  # what stands for a node that was replaced

    def run(self) -> None:
        for node in list(self._graph.graph.nodes):
            shard = self._plan.shards.get(node)
            needs = self._plan.needs[node]
            if node.op == "placeholder":
                if shard:
                    shard_input(self._graph, node, shard)
                continue
            emit = Builder(self._graph, node, node.prev if node.op == "output" else node)
            inputs = node.all_input_nodes
            sliced = self._slices[node]
            if sliced and not shard and inputs[0] not in self._plan.shards:
                needs = {}
            for arg in inputs:
                node.replace_input_with(arg, self._reshard(emit, arg, needs.get(arg)))
            if needs and sliced and needs[inputs[0]].dim == sliced[0]:
                self._replaced[node] = node.all_input_nodes[0]
            elif shard and is_call(node, *RESHAPES):
                sizes = [shard.count if dim == shard.dim else size for dim, size in enumerate(self._sizes[node])]
                self._replaced[node] = emit.reshape(node.all_input_nodes[0], sizes)
            elif node.op != "output" and (shard or needs):
                self._recompute(node, shard)
            if node in self._partial:
                self._all_reduce(node)

    def _recompute(self, node: Node, shard: ShardSpec | None) -> None:
        if shard and is_call(node, aten.expand):
            sizes = arguments(node)["size"]
            node.update_arg(1, [shard.count if dim == shard.dim else size for dim, size in enumerate(sizes)])
        propagate(self._graph, node)

    def _all_reduce(self, node: Node) -> None:
        """An MoE's expert outputs are weighted and summed before the all-reduce, which leaves less to send."""
        user, *others = node.users
        has_choices = is_call(node, expert_linear) or (is_call(node, aten.mul) and len(shape(node)) == 3)
        is_linear = is_call(user, aten.mul, aten.sum) and user.args.count(node) == 1
        if has_choices and is_linear and not others and user not in {*self._plan.shards, *self._partial}:
            self._partial.add(user)
        else:
            self._replaced[node] = Builder(self._graph, node.next, like=node)(all_reduce, node)

    def _reshard(self, emit: Builder, old: Node, wanted: ShardSpec | None) -> Node:
        """From the shard that a node has to the one that its user needs."""
        node = self._replaced.get(old, old)
        has = self._plan.shards.get(old)
        if has == wanted:
            return node
        if has and wanted and has.dim == wanted.dim:
            indices = torch.searchsorted(has.indices, wanted.indices.contiguous()).clamp(max=has.count - 1)
            if torch.equal(has.indices.gather(1, indices), wanted.indices):
                return self._select(emit, node, ShardSpec(has.dim, indices))
        if has:
            node = self._all_gather(emit, node, has, self._sizes[old])
        return self._select(emit, node, wanted) if wanted else node

    def _select(self, emit: Builder, node: Node, shard: ShardSpec) -> Node:
        first = shard.indices[0].tolist()
        indices = range(first[0], first[-1] + 1, max(first[1] - first[0], 1) if first[1:] else 1)
        if not shard.is_replicated or first != list(indices):
            return emit(aten.index_select.default, node, shard.dim, _rank_input(self._graph, shard.indices))
        if len(indices) == shape(node)[shard.dim]:
            return node
        return emit(aten.slice.Tensor, node, shard.dim, indices.start, indices.stop, indices.step)

    def _all_gather(self, emit: Builder, node: Node, has: ShardSpec, sizes: tuple[Any, ...]) -> Node:
        """For an attention whose heads are needed together. Each rank zero-pads its own, and they are all-reduced."""
        indices = torch.arange(sizes[has.dim]) - has.indices[:, :1]
        inside = ((indices >= 0) & (indices < has.count)).view(*indices.shape, *[1] * (len(sizes) - has.dim - 1))
        spread = self._select(emit, node, ShardSpec(has.dim, indices.clamp(0, has.count - 1)))
        return emit(all_reduce, emit(aten.mul.Tensor, spread, _rank_input(self._graph, inside.to(value(node).dtype))))


def _shard_embedding(graph: GraphModule, node: Node, ranks: int) -> None:
    """Vocab-parallel, in the same shards as the LM head, so that a rank still holds tied weights once."""
    args: Any = node.args
    (matrix, ids) = args[:2]
    source = args[1]
    while is_call(source, *RESHAPES):
        source = source.args[0]
    if not weight_of(matrix) or len(matrix.users) > 1 or input_of(source) != MetadataInput("token_ids"):
        return
    emit = Builder(graph, node)
    vocabulary = shape(matrix)[0]
    shard = even_shard(0, vocabulary, ranks)
    shard_input(graph, matrix, shard)
    local = emit(aten.sub.Tensor, ids, _rank_input(graph, torch.arange(ranks)[:, None] * shard.count))
    inside = emit(aten.clamp.default, local, 0, shard.count - 1)
    is_own = emit(aten.unsqueeze.default, emit(aten.eq.Tensor, local, inside), -1)
    rows = emit(aten.mul.Tensor, emit(aten.embedding.default, matrix, inside), is_own)
    node.replace_all_uses_with(emit(all_reduce, rows))
