"""This pass implements tensor parallelism. All ranks run the same graph, each on its shard of the weights."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from compile_engine.errors import RequestError
from compile_engine.metadata.graph_inputs import Constant, MetadataInput, Shard
from compile_engine.ops import all_reduce, expert_linear, prefill_attention
from compile_engine.passes.graph.editing import Builder, graph_input, propagate, remove_dead_nodes, set_shape
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import (
    arguments,
    aten,
    calls,
    input_of,
    is_call,
    is_tensor,
    look_through,
    shape,
    value,
    weight_of,
)
from compile_engine.passes.parallel.shard_plan import IndivisibleError, ShardPlan, plan_shards
from compile_engine.passes.parallel.shard_rules import RESHAPES, ShardSpec, even_shard, slice_of

# For a model without attention, a refusal suggests numbers of ranks up to this one.
_MAX_SUGGESTED_RANKS = 16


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
        problem = f"tensor_parallel_size={ranks} does not divide the model's {error}"
        sizes = ", ".join(map(str, _workable_ranks(graph)))
        raise RequestError(f"{problem}. These sizes would work: {sizes}.") from None

    logits = graph.graph.output_node().all_input_nodes[0]
    info_of(graph).num_logits = shape(logits)[-1]
    _Rewriter(graph, plan).run()
    for node in calls(graph, aten.embedding):
        _shard_embedding(graph, node, ranks)
    return len(calls(graph, all_reduce))


def _workable_ranks(graph: GraphModule) -> list[int]:
    max_ranks = _MAX_SUGGESTED_RANKS
    if attentions := calls(graph, prefill_attention):
        max_ranks = shape(attentions[0])[1]  # its number of heads
    workable = [1]
    for ranks in range(2, max_ranks + 1):
        try:
            plan_shards(graph, ranks)
        except IndivisibleError:
            continue
        workable.append(ranks)
    return workable


def _splits_to_slices(graph: GraphModule) -> None:
    """Gives each piece of a split its own node, so that each can have its own shard."""
    for node in calls(graph, aten.split, aten.split_with_sizes, aten.chunk, aten.unbind):
        source = arguments(node)["self"]
        dim = arguments(node)["dim"]
        if not isinstance(shape(source)[dim], int):
            continue
        for getitem in list(node.users):
            emit = Builder(graph, getitem)
            number = getitem.args[1]
            if is_call(node, aten.unbind):
                piece = emit(aten.select.int, source, dim, number)
            else:
                start = sum(int(earlier.shape[dim]) for earlier in value(node)[:number])
                piece = emit(aten.slice.Tensor, source, dim, start, start + shape(getitem)[dim])
            getitem.replace_all_uses_with(piece)
    remove_dead_nodes(graph)


def _per_rank_constant(graph: GraphModule, values: Tensor) -> Node:
    """Returns a new placeholder that holds `values[rank]` on each rank."""
    constants = info_of(graph).constants
    name = f"of_rank_{len(constants)}"
    constants[name] = values.contiguous()
    return graph_input(graph, Constant(name, per_rank=True), name, values.shape[1:], values.dtype)


def shard_input(graph: GraphModule, node: Node, shard: ShardSpec) -> None:
    """Shrinks a placeholder to its shard. For a weight, it records which indices each rank loads."""
    set_shape(graph, node, shard.local_sizes(value(node).shape))
    weight = weight_of(node)
    if weight is None:
        return
    stored_dim = shard.dim
    if weight.transposed:
        last = value(node).dim() - 1
        stored_dim = {last: last - 1, last - 1: last}.get(shard.dim, shard.dim)
    info_of(graph).shards[weight.names[0]] = Shard.of(stored_dim, shard.indices)


class _Rewriter:
    """A _Rewriter carries out a plan, in one walk through the graph."""

    def __init__(self, graph: GraphModule, plan: ShardPlan) -> None:
        self._graph = graph
        self._plan = plan
        self._partial_sums = set(plan.partial_sums)
        # The walk changes shapes, so these two are read before it.
        self._full_shapes = {node: shape(node) for node in plan.needs if is_tensor(node)}
        self._slices = {node: slice_of(node) for node in plan.needs}
        # The users of each key take its value instead, once the walk reaches them.
        self._replacements: dict[Node, Node] = {}

    def run(self) -> None:
        for node in list(self._graph.graph.nodes):
            if node.op != "placeholder":
                self._rewrite(node)
            elif shard := self._plan.shards.get(node):
                shard_input(self._graph, node, shard)

    def _rewrite(self, node: Node) -> None:
        shard = self._plan.shards.get(node)
        needs = self._plan.needs[node]
        sliced = self._slices[node]
        inputs = node.all_input_nodes
        if sliced and not shard and inputs[0] not in self._plan.shards:
            needs = {}  # a replicated slice of a replicated tensor stays as it is

        # The output has no origin to hand on.
        emit = Builder(self._graph, node, like=node.prev if node.op == "output" else node)
        for arg in inputs:
            node.replace_input_with(arg, self._reshard(emit, arg, needs.get(arg)))

        if needs and sliced and needs[inputs[0]].dim == sliced.dim:
            # Resharding the input has done the slice's work.
            self._replacements[node] = node.all_input_nodes[0]
        elif shard and is_call(node, *RESHAPES):
            sizes = shard.local_sizes(self._full_shapes[node])
            self._replacements[node] = emit.reshape(node.all_input_nodes[0], sizes)
        elif node.op != "output" and (shard or needs):
            if shard and is_call(node, aten.expand):
                node.update_arg(1, shard.local_sizes(arguments(node)["size"]))
            propagate(self._graph, node)
        if node in self._partial_sums:
            self._reduce(node)

    def _reduce(self, node: Node) -> None:
        """All-reduces a partial sum, or leaves that to its user.

        An MoE's expert outputs are weighted and summed before the all-reduce, which leaves less to send.
        """
        user, *other_users = node.users
        is_weighted_output = is_call(node, aten.mul) and len(shape(node)) == 3
        has_row_per_choice = is_call(node, expert_linear) or is_weighted_output
        user_is_linear = is_call(user, aten.mul, aten.sum) and user.args.count(node) == 1
        user_is_replicated = user not in self._plan.shards and user not in self._partial_sums
        if has_row_per_choice and not other_users and user_is_linear and user_is_replicated:
            self._partial_sums.add(user)
        else:
            emit = Builder.after(self._graph, node)
            self._replacements[node] = emit(all_reduce, node)

    def _reshard(self, emit: Builder, original: Node, wanted: ShardSpec | None) -> Node:
        """Converts the shard that a node has to the one that its user wants. None is the entire tensor."""
        node = self._replacements.get(original, original)
        held = self._plan.shards.get(original)
        if held == wanted:
            return node
        if held and wanted and held.dim == wanted.dim:
            local_indices = torch.searchsorted(held.indices, wanted.indices.contiguous())
            local_indices = local_indices.clamp(max=held.count - 1)
            if torch.equal(held.indices.gather(1, local_indices), wanted.indices):
                return self._select(emit, node, ShardSpec(held.dim, local_indices))
        if held:
            node = self._all_gather(emit, node, held, self._full_shapes[original])
        if wanted:
            node = self._select(emit, node, wanted)
        return node

    def _select(self, emit: Builder, node: Node, shard: ShardSpec) -> Node:
        """Gives each rank its indices of the node, with a slice where that is enough."""
        indices = shard.indices[0].tolist()
        step = 1
        if len(indices) > 1:
            step = max(indices[1] - indices[0], 1)
        as_range = range(indices[0], indices[-1] + 1, step)
        if not shard.is_replicated or indices != list(as_range):
            index = _per_rank_constant(self._graph, shard.indices)
            return emit(aten.index_select.default, node, shard.dim, index)
        if len(as_range) == shape(node)[shard.dim]:
            return node
        return emit(aten.slice.Tensor, node, shard.dim, as_range.start, as_range.stop, as_range.step)

    def _all_gather(self, emit: Builder, node: Node, held: ShardSpec, full_shape: tuple[Any, ...]) -> Node:
        """Gathers a tensor, such as an attention's heads, that a user needs in one piece.

        Each rank pads its shard with zeros, and the results are all-reduced.
        """
        local_indices = torch.arange(full_shape[held.dim]) - held.indices[:, :1]  # [ranks, size]
        is_held = (local_indices >= 0) & (local_indices < held.count)
        trailing_ones = [1] * (len(full_shape) - held.dim - 1)
        mask = is_held.view(*is_held.shape, *trailing_ones).to(value(node).dtype)
        spread = self._select(emit, node, ShardSpec(held.dim, local_indices.clamp(0, held.count - 1)))
        padded = emit(aten.mul.Tensor, spread, _per_rank_constant(self._graph, mask))
        return emit(all_reduce, padded)


def _shard_embedding(graph: GraphModule, node: Node, ranks: int) -> None:
    """Splits the vocabulary in the same shards as the LM head, so that a rank holds tied weights once."""
    table = arguments(node)["weight"]
    ids = arguments(node)["indices"]
    by_token_id = input_of(look_through(ids, *RESHAPES)) == MetadataInput("token_ids")
    if not weight_of(table) or len(table.users) > 1 or not by_token_id:
        return
    vocab_size = shape(table)[0]
    shard = even_shard(0, vocab_size, ranks)
    shard_input(graph, table, shard)

    # Each rank looks up the tokens that it holds, and gives zeros for the others.
    emit = Builder(graph, node)
    first_id = _per_rank_constant(graph, torch.arange(ranks)[:, None] * shard.count)
    local_ids = emit(aten.sub.Tensor, ids, first_id)
    clamped_ids = emit(aten.clamp.default, local_ids, 0, shard.count - 1)
    is_held = emit(aten.unsqueeze.default, emit(aten.eq.Tensor, local_ids, clamped_ids), -1)
    rows = emit(aten.mul.Tensor, emit(aten.embedding.default, table, clamped_ids), is_held)
    node.replace_all_uses_with(emit(all_reduce, rows))
