"""Multi-head latent attention (MLA): the KV cache holds the latent, and not the keys and values that it expands to."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import HeadRows
from compile_engine.ops import decode_attention, expert_linear, prefill_attention, write_kv
from compile_engine.ops.attention import key_block_shape, value_block_shape
from compile_engine.ops.torch_private import expression
from compile_engine.passes.graph.editing import Builder, graph_input, propagate
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import DATA_MOVEMENT, arguments, aten, calls, evaluate, is_call, shape, value
from compile_engine.passes.projections import projections, weight_of
from compile_engine.passes.user.inlining import constant

_PROBE_TOKENS = 3


class _Site(NamedTuple):
    write: Node
    expansion: Node  # linear(latent, w): for each head, the first part of its key, and then its value
    shared: Node  # the rest of the keys, which is the same in all heads


def latent_attention(graph: GraphModule) -> int:
    """Absorbs the matrix that expands the latent into the query and the output, and caches one head for all.

    before:  k, v = split(linear(latent, w));  out = attention(cat(q, q_rope), cat(k, k_rope), v)
    after:   mixed = attention(cat(q_rope, q @ w_k), k_rope, latent);  out = mixed @ w_v.T, head by head
    """
    matmuls = {node for node, weight in projections(graph) if not weight.transposed}
    by_cache: dict[Node, list[Node]] = {}
    for write in calls(graph, write_kv):
        by_cache.setdefault(arguments(write)["key_cache"], []).append(write)
    changed = 0
    for writes in by_cache.values():  # layers of several groups may share their tensors
        sites = [site for write in writes if (site := _match(write, matmuls))]
        sizes = {(shape(site.shared)[-1], shape(site.expansion.all_input_nodes[0])[1]) for site in sites}
        if len(sites) == len(writes) and len(sizes) == 1:
            _resize_caches(graph, writes[0], *sizes.pop())
            for site in sites:
                _absorb(graph, site)
            changed += len(sites)
    return changed


def _sources(node: Node) -> set[Node]:
    """The tensors of which it is only a rearrangement."""
    if not is_call(node, *DATA_MOVEMENT):
        return {node}
    return {
        source for arg in node.all_input_nodes if not isinstance(value(arg), torch.SymInt) for source in _sources(arg)
    }


def _ends(node: Node) -> set[Node]:
    """The nodes that take a rearrangement of it."""
    return {end for user in node.users for end in (_ends(user) if is_call(user, *DATA_MOVEMENT) else [user])}


def _match(write: Node, matmuls: set[Node]) -> _Site | None:
    key, values = (arguments(write)[name] for name in ("key", "value"))
    joined: Any = key
    while is_call(joined, aten.reshape, aten.transpose):
        joined = joined.args[0]
    expansion, *others = _sources(values)
    if others or expansion not in matmuls or not is_call(joined, aten.cat) or len(joined.args[0]) != 2:
        return None
    shared = joined.args[0][1]
    (tokens, heads, key_size) = shape(key)
    if expansion in _sources(shared) or _ends(expansion) != {write} or shape(shared)[:-1] != (1, heads, tokens):
        return None
    own = key_size - shape(shared)[-1]
    latent_size = shape(expansion.all_input_nodes[0])[1]
    smaller = key_size - own + latent_size < heads * (key_size + shape(values)[2])
    if (
        not smaller
        or not 0 < own < key_size
        or any(shape(reader)[1] != heads for reader in _readers(write, prefill_attention))
    ):
        return None
    # By value, since models spell the splits in many ways.
    random = torch.Generator().manual_seed(0)
    known = {source: _random_like(source, random) for source in sorted(_sources(key) | {expansion})}
    known |= {
        node: _PROBE_TOKENS
        for node in write.graph.nodes
        if is_call(node, aten.sym_size) and expression(value(node)) == tokens
    }
    keys = evaluate(key, known)
    rest = evaluate(shared, known)[0, :1].transpose(0, 1).expand(-1, heads, -1)
    expanded = torch.cat((keys[..., :own], evaluate(values, known)), -1).flatten(1)
    fits = torch.equal(expanded, known[expansion]) and torch.equal(keys[..., own:], rest)
    return _Site(write, expansion, shared) if fits else None


def _random_like(node: Node, random: torch.Generator) -> Any:
    sizes = [size if isinstance(size, int) else _PROBE_TOKENS for size in shape(node)]
    return torch.randint(100, sizes, generator=random).to(value(node).dtype)


def _readers(write: Node, op: Any) -> list[Node]:
    return [user for user in write.users if is_call(user, op)]


def _resize_caches(graph: GraphModule, write: Node, shared_size: int, latent_size: int) -> None:
    given = arguments(write)
    dtype = info_of(graph).target.kv_dtype
    blocks = {
        "key_cache": key_block_shape(1, shared_size, dtype),
        "value_cache": value_block_shape(1, latent_size, dtype),
    }
    with info_of(graph).fake_mode:
        for name, block in blocks.items():
            given[name].meta["val"] = torch.empty(value(given[name]).shape[0], *block, dtype=dtype)


def _absorb(graph: GraphModule, site: _Site) -> None:
    (prefill,) = _readers(site.write, prefill_attention)
    (decode,) = _readers(site.write, decode_attention)
    (latent, matrix) = site.expansion.all_input_nodes
    given = arguments(prefill)
    (tokens, heads, key_size) = shape(given["query"])
    latent_size = shape(latent)[1]
    own = key_size - shape(site.shared)[-1]
    takes_bias = not given["sinks"] and not given["softcap"]

    def by_head(emit: Builder, x: Node, rows: HeadRows) -> Node:
        """The heads are multiplied as an MoE's experts are, with every token routed to all."""
        weight = weight_of(matrix)
        sizes = (rows.stop - rows.start, latent_size)
        assert weight
        source = dataclasses.replace(weight, heads=rows, transposed=rows.of_keys)
        name = f"{matrix.name}_{rows.start}"
        matrices = graph_input(
            graph, source, name, (heads, *(sizes[::-1] if rows.of_keys else sizes)), value(matrix).dtype
        )
        ids = emit(aten.expand.default, constant(graph, torch.arange(heads)), [emit(aten.sym_size.int, x, 0), heads])
        return emit(expert_linear, x, matrices, ids)

    emit = Builder(graph, site.write)
    shared = emit.reshape(emit(aten.slice.Tensor, site.shared, 1, 0, 1), (tokens, 1, key_size - own))
    site.write.update_arg(0, shared)
    site.write.update_arg(1, emit.reshape(latent, (tokens, 1, latent_size)))
    emit = Builder(graph, prefill)
    first, rest = (emit(aten.slice.Tensor, given["query"], 2, *bounds) for bounds in ((0, own), (own, key_size)))
    absorbed = by_head(Builder(graph, prefill, like=site.expansion), first, HeadRows(heads, 0, own, True, takes_bias))
    query = emit(aten.cat.default, [rest, absorbed], 2)
    users = [user for user in prefill.users if user is not decode]
    prefill.update_arg(0, query)
    decode.update_arg(1, query)
    propagate(graph, prefill)
    rows = HeadRows(heads, own, shape(site.expansion)[1] // heads, False, takes_bias)
    out = by_head(Builder(graph, decode.next, like=site.expansion), prefill, rows)
    for user in users:
        user.replace_input_with(prefill, out)
