"""These passes give each token its own adapter (multi-LoRA).

The graph is the same whichever adapters are loaded, or none.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from compile_engine.metadata.graph_inputs import AdapterArena, AdapterIndex, MetadataInput
from compile_engine.ops import (
    add_embedding_lora,
    add_expert_lora,
    add_lora,
    add_sorted_lora,
    expert_dispatch,
    expert_linear,
    select_by_slot,
    slots_by_head,
    sort_by_slot,
)
from compile_engine.ops.lora import Entry
from compile_engine.passes.graph.editing import Builder, graph_input, start_of_body, step_input, token_count
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import (
    arguments,
    aten,
    aten_ops,
    calls,
    dynamic_dims,
    input_of,
    is_call,
    look_through,
    placeholders,
    shape,
    value,
    weight_of,
)
from compile_engine.passes.parallel.expert_parallel import dispatched
from compile_engine.passes.parallel.shard_rules import RESHAPES
from compile_engine.passes.projections import projections

_ELEMENTWISE = aten_ops("mul add sub rsub div to _to_copy")


class _Site(NamedTuple):
    """A _Site is a matmul or an embedding whose result the adapters change in place."""

    result: Node
    x: Any  # the matmul's input, or the embedding's ids
    source: AdapterIndex


def adapt_matrices(graph: GraphModule) -> int:
    """Follows each projection, expert matmul and embedding with its tokens' LoRA updates and replaced weights.

    before:  y = linear(x, w)
    after:   y = linear(x, w);  add_lora(y, x, arena, index, adapter_slots)
    """
    sites = _projection_sites(graph) + _embedding_sites(graph)
    # An adapter may replace the matrices of these nodes. A stack of experts takes only LoRA.
    replaceable = {site.result for site in sites}
    for node in calls(graph, expert_linear):
        weight = weight_of(node.args[1])
        if weight is None:
            continue
        if weight.heads:
            replaceable.add(node)
            names = weight.names * weight.heads.count
            sites.append(_head_site(graph, node, AdapterIndex(names, "linear", heads=weight.heads)))
        elif shape(node)[0] == token_count(graph) or _dispatch_of(node):
            num_experts = shape(node.all_input_nodes[1])[0]
            kind = "transposed experts" if weight.transposed else "experts"
            sites.append(_Site(node, node.args[0], AdapterIndex(weight.names * num_experts, kind)))

    for node in placeholders(graph):
        weight = weight_of(node)
        if weight and len(shape(node)) > 1 and not replaceable.issuperset(node.users):
            info_of(graph).fixed_weights.update(weight.names)

    dispatched_slots: dict[Node, Node] = {}
    for site in sites:
        _add_lora(graph, site, dispatched_slots)
    return len(sites)


def _projection_sites(graph: GraphModule) -> list[_Site]:
    sites = []
    for node, weight in projections(graph):
        if _has_token_rows(graph, node):
            kind = "transposed" if weight.transposed else "linear"
            sites.append(_Site(node, node.args[0], AdapterIndex(weight.names, kind)))
    return sites


def _embedding_sites(graph: GraphModule) -> list[_Site]:
    """Rewrites each embedding to look up a flat list of ids, and returns the new lookups."""
    sites: list[_Site] = []
    for node in calls(graph, aten.embedding):
        table = arguments(node)["weight"]
        ids = arguments(node)["indices"]
        weight = weight_of(table)
        num_ids = math.prod(shape(ids))
        if not weight or num_ids != token_count(graph) or value(ids).dtype != torch.int64:
            continue

        emit = Builder(graph, node)
        flat_ids = emit.reshape(ids, (num_ids,))
        lookup_ids = flat_ids
        by_token_id = input_of(look_through(ids, *RESHAPES)) == MetadataInput("token_ids")
        if by_token_id and not any(site.source.by_token_id for site in sites):
            # An adapter may add tokens. It then replaces the entire lookup, so the base model's
            # lookup only has to stay in range.
            lookup_ids = emit(aten.clamp.default, flat_ids, None, shape(table)[0] - 1)
        rows = emit(aten.embedding.default, table, lookup_ids)
        node.replace_all_uses_with(emit.reshape(rows, shape(node)))
        graph.graph.erase_node(node)
        source = AdapterIndex(weight.names, "embedding", by_token_id=by_token_id)
        sites.append(_Site(rows, flat_ids, source))
    return sites


def _head_site(graph: GraphModule, matmul: Node, source: AdapterIndex) -> _Site:
    """Views the input and the result of MLA's matmul by heads with a row for each head of each token."""
    users = list(matmul.users)
    x = matmul.all_input_nodes[0]
    emit = Builder.after(graph, matmul)
    input_rows = emit(aten.reshape.default, x, [-1, shape(x)[2]])
    result_rows = emit(aten.reshape.default, matmul, [-1, shape(matmul)[2]])
    result = emit(aten.reshape.default, result_rows, [-1, *shape(matmul)[1:]])
    for user in users:
        user.replace_input_with(matmul, result)
    return _Site(result_rows, input_rows, source)


def _add_lora(graph: GraphModule, site: _Site, dispatched_slots: dict[Node, Node]) -> None:
    """Adds the op that applies the adapters at one site.

    `dispatched_slots` remembers, for each MoE layer's dispatch, the slots that travel with its rows.
    """
    source = site.source
    compute_dtype = info_of(graph).target.compute_dtype
    arena = graph_input(graph, AdapterArena(), "adapter_arena", ("arena",), compute_dtype)
    module = source.names[0].removesuffix(".weight")
    index_shape = (len(source.names), "slots", len(Entry._fields))
    index = graph_input(graph, source, f"{module}_adapters", index_shape, torch.int64)
    slots = step_input(graph, "adapter_slots")

    emit = Builder.after(graph, site.result)
    if source.heads:
        slots = emit(slots_by_head, index, slots)
        index = emit(aten.reshape.default, index, [1, -1, len(Entry._fields)])
    if source.of_experts and (dispatch := _dispatch_of(site.result)):
        if dispatch not in dispatched_slots:
            experts_per_rank = dispatch.args[1]
            beside = Builder.after(graph, dispatch)
            dispatched_slots[dispatch] = dispatched(graph, beside, slots, experts_per_rank)
        slots = dispatched_slots[dispatch]

    counts = step_input(graph, "counts")
    if source.of_experts:
        expert_ids = site.result.args[2]
        emit(add_expert_lora, site.result, site.x, expert_ids, arena, index, slots, counts)
    elif source.kind == "embedding":
        emit(add_embedding_lora, site.result, site.x, arena, index, slots, counts)
    else:
        emit(add_lora, site.result, site.x, arena, index, slots, counts)


def _dispatch_of(matmul: Any) -> Node | None:
    """Returns the dispatch of an expert matmul's ids, if the experts are split between ranks."""
    sources = matmul.args[2].all_input_nodes
    if sources and is_call(sources[0], expert_dispatch):
        return sources[0]
    return None


def _has_token_rows(graph: GraphModule, node: Node) -> bool:
    """Returns whether the node's only dynamic dimension counts the tokens, and is not its last."""
    dims = dynamic_dims(node)
    if len(dims) != 1:
        return False
    sizes = shape(node)
    return dims[0] < len(sizes) - 1 and sizes[dims[0]] == token_count(graph)


def sort_by_adapter(graph: GraphModule) -> int:
    """Sorts the step's tokens by adapter once for all layers, as the Triton kernels need them.

    before:  add_lora(y, x, arena, index, adapter_slots)
    after:   tiles = sort_by_slot(adapter_slots);  ...  add_sorted_lora(y, x, arena, index, tiles)
    """
    slots = step_input(graph, "adapter_slots")
    emit = Builder(graph, start_of_body(graph))
    tiles = emit(sort_by_slot, slots, step_input(graph, "counts"))
    changed = 0
    for node in calls(graph, add_lora):
        if node.args[4] is slots and node.meta["layer"] is not None:
            node.target = add_sorted_lora
            node.update_arg(4, tiles)
            changed += 1
    return changed


def adapt_vectors(graph: GraphModule) -> int:
    """Gives each token its adapter's version of the norms' weights and the biases.

    before:  y = normalized * w
    after:   y = normalized * select_by_slot(stack_of_w, adapter_slots)
    """
    for node in calls(graph, aten.layer_norm, aten.rms_norm):
        _split_off_affine(graph, node)

    changed = 0
    for vector in list(placeholders(graph)):
        weight = weight_of(vector)
        if not weight or not vector.users:
            continue
        if len(shape(vector)) != 1 or not value(vector).is_floating_point():
            continue
        uses = _broadcast_uses(graph, vector)
        if uses is None:
            info_of(graph).fixed_weights.update(weight.names)
            continue

        stack = graph_input(
            graph,
            source=dataclasses.replace(weight, stacked=True),
            name=f"{vector.name}_stack",
            sizes=("stack_rows", *shape(vector)),
            dtype=value(vector).dtype,
        )
        for operand, user in uses:
            emit = Builder(graph, user)
            rows = emit(select_by_slot, stack, step_input(graph, "adapter_slots"))
            rows = emit.broadcast_rows(rows, to=user)
            user.replace_input_with(operand, _replay(emit, operand, vector, rows))
        changed += 1
    return changed


def _split_off_affine(graph: GraphModule, norm: Node) -> None:
    """Turns the weight and the bias of a fused norm into a multiplication and an addition."""
    args = arguments(norm)
    weight = args["weight"]
    bias = args.get("bias")
    if len(args["normalized_shape"]) != 1 or not (weight or bias):
        return
    assert callable(norm.target)
    emit = Builder(graph, norm)
    result = emit(norm.target, args["input"], args["normalized_shape"], eps=args["eps"])
    if weight:
        result = emit(aten.mul.Tensor, result, weight)
    if bias:
        result = emit(aten.add.Tensor, result, bias)
    norm.replace_all_uses_with(emit.cast(result, value(norm).dtype))
    graph.graph.erase_node(norm)


def _broadcast_uses(graph: GraphModule, operand: Node) -> list[tuple[Node, Node]] | None:
    """Finds where a vector, or a function of it such as `1 + vector`, is broadcast over the tokens.

    Returns (operand, user) pairs, or None if the vector has any other use.
    """
    uses = []
    for user in operand.users:
        if not is_call(user, *_ELEMENTWISE):
            return None
        if _has_token_rows(graph, user):
            uses.append((operand, user))
            continue
        if user.all_input_nodes != [operand]:
            return None
        indirect_uses = _broadcast_uses(graph, user)
        if indirect_uses is None:
            return None
        uses += indirect_uses
    return uses


def _replay(emit: Builder, node: Node, vector: Node, rows: Node) -> Node:
    """Computes from `rows` what `node` computes from `vector`."""
    if node is vector:
        return rows
    assert callable(node.target)
    operand = _replay(emit, node.all_input_nodes[0], vector, rows)
    return emit(node.target, *map_arg(node.args, lambda _: operand), **node.kwargs)
