"""Multi-LoRA: each token has its own adapter. The graph is the same whichever adapters are loaded, or none."""

import dataclasses
import math
from typing import Any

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
from compile_engine.ops.torch_private import expression
from compile_engine.passes.graph.editing import Builder, graph_input, size, step_input
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import (
    arguments,
    aten,
    calls,
    dynamic_dims,
    input_of,
    is_call,
    placeholders,
    shape,
    value,
)
from compile_engine.passes.parallel.expert_parallel import dispatched
from compile_engine.passes.parallel.shard_rules import RESHAPES
from compile_engine.passes.projections import projections, weight_of

_ELEMENTWISE = (aten.mul, aten.add, aten.sub, aten.rsub, aten.div, aten.to, aten._to_copy)


def adapt_matrices(graph: GraphModule) -> int:
    """Follows each projection, expert matmul and embedding with its tokens' LoRA updates and replaced weights.

    before:  y = linear(x, w)
    after:   y = linear(x, w);  add_lora(y, x, arena, index, adapter_slots)
    """
    sites: list[tuple[Node, Any, AdapterIndex]] = [
        (node, node.args[0], AdapterIndex(weight.names, "transposed" if weight.transposed else "linear"))
        for node, weight in projections(graph)
        if _has_token_rows(graph, node)
    ]
    for node in calls(graph, aten.embedding):
        args: Any = node.args
        matrix, ids = args[:2]
        count = math.prod(shape(ids))
        if (weight := weight_of(matrix)) and count == _tokens(graph) and value(ids).dtype == torch.int64:
            emit = Builder(graph, node)
            flat = emit.reshape(ids, (count,))
            by_token_id = _is_token_ids(ids)
            # An adapter may add tokens. It replaces the whole lookup then, and the model's own must only stay in range.
            grows = by_token_id and not any(source.by_token_id for _, _, source in sites)
            in_range = emit(aten.clamp.default, flat, None, shape(matrix)[0] - 1) if grows else flat
            rows = emit(aten.embedding.default, matrix, in_range)
            node.replace_all_uses_with(emit.reshape(rows, shape(node)))
            graph.graph.erase_node(node)
            sites.append((rows, flat, AdapterIndex(weight.names, "embedding", by_token_id=by_token_id)))
    adapted = {node for node, _, _ in sites}
    for node in calls(graph, expert_linear):
        if (weight := weight_of(node.args[1])) and weight.heads:
            adapted.add(node)
            sites.append(
                (*_as_rows(graph, node), AdapterIndex(weight.names * weight.heads.count, "linear", weight.heads))
            )
        elif weight and (shape(node)[0] == _tokens(graph) or _dispatch_of(node)):  # it takes LoRA, and no replacement
            kind = "transposed experts" if weight.transposed else "experts"
            sites.append((node, node.args[0], AdapterIndex(weight.names * shape(node.all_input_nodes[1])[0], kind)))
    for node in placeholders(graph):
        if (weight := weight_of(node)) and len(shape(node)) > 1 and not adapted.issuperset(node.users):
            info_of(graph).fixed_weights.update(weight.names)
    travelling: dict[Node, Node] = {}
    for node, x, source in sites:
        arena = graph_input(graph, AdapterArena(), "adapter_arena", ("arena",), info_of(graph).target.compute_dtype)
        sizes = (len(source.names), "slots", len(Entry._fields))
        index = graph_input(graph, source, f"{source.names[0].removesuffix('.weight')}_adapters", sizes, torch.int64)
        op = add_embedding_lora if source.kind == "embedding" else add_lora
        emit = Builder(graph, node.next, like=node)
        slots = step_input(graph, "adapter_slots")
        if source.heads:
            slots = emit(slots_by_head, index, slots)
            index = emit(aten.reshape.default, index, [1, -1, sizes[2]])
        if source.of_experts and (dispatch := _dispatch_of(node)):  # each row's slot travels with it
            beside = Builder(graph, dispatch.next, like=dispatch)
            travelling[dispatch] = slots = travelling.get(dispatch) or dispatched(
                graph, beside, slots, dispatch.args[1]
            )
        op, inputs = (add_expert_lora, (x, node.args[2])) if source.of_experts else (op, (x,))
        emit(op, node, *inputs, arena, index, slots, step_input(graph, "counts"))
    return len(sites)


def sort_by_adapter(graph: GraphModule) -> int:
    """For the Triton kernels: sorts the step's tokens by adapter once, for all layers.

    before:  add_lora(y, x, arena, index, adapter_slots)
    after:   tiles = sort_by_slot(adapter_slots);  ...  add_sorted_lora(y, x, arena, index, tiles)
    """
    slots = step_input(graph, "adapter_slots")
    sites = [node for node in calls(graph, add_lora) if node.args[4] is slots and node.meta["layer"] is not None]
    first = next(node for node in graph.graph.nodes if node.op != "placeholder")
    tiles = Builder(graph, first)(sort_by_slot, slots, step_input(graph, "counts"))
    for node in sites:
        node.target = add_sorted_lora
        node.update_arg(4, tiles)
    return len(sites)


def _dispatch_of(node: Any) -> Node | None:
    """That of an expert matmul's ids, if the experts are split between ranks."""
    sources = node.args[2].all_input_nodes
    return sources[0] if sources and is_call(sources[0], expert_dispatch) else None


def _is_token_ids(node: Node) -> bool:
    while is_call(node, *RESHAPES):
        node = node.all_input_nodes[0]
    return input_of(node) == MetadataInput("token_ids")


def _as_rows(graph: GraphModule, node: Node) -> tuple[Node, Node]:
    """The result and the input of a matmul by heads, with a row for each head of each token."""
    users = list(node.users)
    emit = Builder(graph, node.next, like=node)
    x, out = (emit(aten.reshape.default, rows, [-1, shape(rows)[2]]) for rows in (node.all_input_nodes[0], node))
    result = emit(aten.reshape.default, out, [-1, *shape(node)[1:]])
    for user in users:
        user.replace_input_with(node, result)
    return out, x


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
        if not weight or not vector.users or len(shape(vector)) != 1 or not value(vector).is_floating_point():
            continue
        if (uses := _broadcast_uses(graph, vector)) is None:
            info_of(graph).fixed_weights.update(weight.names)
            continue
        source = dataclasses.replace(weight, stacked=True)
        sizes = ("stack_rows", *shape(vector))
        stack = graph_input(graph, source, f"{vector.name}_stack", sizes, value(vector).dtype)
        for operand, user in uses:
            emit = Builder(graph, user)
            rows = emit(select_by_slot, stack, step_input(graph, "adapter_slots"))
            between = len(shape(user)) - dynamic_dims(user)[0] - 2
            rows = emit.reshape(rows, (_tokens(graph), *[1] * between, *shape(vector)))
            user.replace_input_with(operand, _replay(emit, operand, vector, rows))
        changed += 1
    return changed


def _tokens(graph: GraphModule) -> Any:
    return expression(size(graph, "tokens"))


def _has_token_rows(graph: GraphModule, node: Node) -> bool:
    """One dimension counts the tokens, and it is not the last."""
    dims = dynamic_dims(node)
    return len(dims) == 1 and dims[0] < len(shape(node)) - 1 and shape(node)[dims[0]] == _tokens(graph)


def _split_off_affine(graph: GraphModule, node: Node) -> None:
    given = arguments(node)
    emit = Builder(graph, node)
    if len(given["normalized_shape"]) != 1 or not (given["weight"] or given.get("bias")):
        return
    assert callable(node.target)
    result = emit(node.target, given["input"], given["normalized_shape"], eps=given["eps"])
    for op, name in ((aten.mul.Tensor, "weight"), (aten.add.Tensor, "bias")):
        result = emit(op, result, given[name]) if given.get(name) else result
    if value(result).dtype != value(node).dtype:
        result = emit(aten.to.dtype, result, value(node).dtype)
    node.replace_all_uses_with(result)
    graph.graph.erase_node(node)


def _broadcast_uses(graph: GraphModule, operand: Node) -> list[tuple[Node, Node]] | None:
    """Where the vector, or something like `1 + vector`, is broadcast over the tokens. None if it has any other use."""
    found = []
    for user in operand.users:
        if not is_call(user, *_ELEMENTWISE):
            return None
        if _has_token_rows(graph, user):
            found.append((operand, user))
        elif user.all_input_nodes == [operand] and (further := _broadcast_uses(graph, user)) is not None:
            found += further
        else:
            return None
    return found


def _replay(emit: Builder, node: Node, vector: Node, rows: Node) -> Node:
    """Computes from `rows` what `node` computes from `vector`."""
    if node is vector:
        return rows
    assert callable(node.target)
    inner = _replay(emit, node.all_input_nodes[0], vector, rows)
    return emit(node.target, *map_arg(node.args, lambda _: inner), **node.kwargs)
