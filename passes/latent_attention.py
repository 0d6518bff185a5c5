"""Under multi-head latent attention (MLA), the KV cache holds the latent that expands to keys and values."""

import dataclasses
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import HeadRows
from compile_engine.ops import decode_attention, expert_linear, prefill_attention, write_kv
from compile_engine.ops.attention import key_block_shape, value_block_shape
from compile_engine.ops.torch_private import expression
from compile_engine.passes.graph.editing import Builder, constant, graph_input, propagate, set_shape
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import (
    DATA_MOVEMENT,
    PROBE_TOKENS,
    arguments,
    aten,
    calls,
    evaluate,
    is_call,
    look_through,
    probe_shape,
    shape,
    value,
    weight_of,
)
from compile_engine.passes.projections import projections


class _Site(NamedTuple):
    """A _Site is an attention whose keys and values are expanded from a latent."""

    write: Node
    # linear(latent, w). For each head it has the first part of the key, and then the value.
    expansion: Node
    # The rest of the key, which is the same in all heads. It is usually the part with RoPE.
    shared_key: Node

    @property
    def latent_size(self) -> int:
        return shape(self.expansion.all_input_nodes[0])[1]

    @property
    def shared_size(self) -> int:
        return shape(self.shared_key)[-1]


def latent_attention(graph: GraphModule) -> int:
    """Absorbs the matrix that expands the latent into the query and the output, and caches one head for all.

    before:  k, v = split(linear(latent, w));  out = attention(cat(q, q_rope), cat(k, k_rope), v)
    after:   mixed = attention(cat(q_rope, q @ w_k), k_rope, latent);  out = mixed @ w_v.T, head by head
    """
    matmuls = {node for node, weight in projections(graph) if not weight.transposed}
    writes_by_cache: dict[Node, list[Node]] = defaultdict(list)
    for write in calls(graph, write_kv):
        writes_by_cache[arguments(write)["key_cache"]].append(write)

    changed = 0
    # Layers of several groups may share their cache tensors, and must then change together.
    for writes in writes_by_cache.values():
        matches = [_match(write, matmuls) for write in writes]
        sites = [site for site in matches if site]
        cached_sizes = {(site.shared_size, site.latent_size) for site in sites}
        if len(sites) == len(writes) and len(cached_sizes) == 1:
            _resize_caches(graph, sites[0])
            for site in sites:
                _absorb(graph, site)
            changed += len(sites)
    return changed


def _sources(node: Node) -> set[Node]:
    """Returns the tensors of which the node is only a rearrangement."""
    if not is_call(node, *DATA_MOVEMENT):
        return {node}
    sources = set()
    for arg in node.all_input_nodes:
        if not isinstance(value(arg), torch.SymInt):
            sources |= _sources(arg)
    return sources


def _consumers(node: Node) -> set[Node]:
    """Returns the nodes that compute with the node, or with a rearrangement of it."""
    consumers = set()
    for user in node.users:
        if is_call(user, *DATA_MOVEMENT):
            consumers |= _consumers(user)
        else:
            consumers.add(user)
    return consumers


def _readers(write: Node, op: Any) -> list[Node]:
    return [user for user in write.users if is_call(user, op)]


def _match(write: Node, matmuls: set[Node]) -> _Site | None:
    key = arguments(write)["key"]
    values = arguments(write)["value"]
    tokens, heads, key_size = shape(key)

    expansion, *other_sources = _sources(values)
    if other_sources or expansion not in matmuls:
        return None
    joined_key = look_through(key, aten.reshape, aten.transpose)
    if not is_call(joined_key, aten.cat) or len(joined_key.args[0]) != 2:
        return None
    _, shared_key = joined_key.args[0]
    if expansion in _sources(shared_key) or _consumers(expansion) != {write}:
        return None
    if shape(shared_key)[:-1] != (1, heads, tokens):
        return None
    if any(shape(reader)[1] != heads for reader in _readers(write, prefill_attention)):
        return None

    site = _Site(write, expansion, shared_key)
    saves_memory = site.shared_size + site.latent_size < heads * (key_size + shape(values)[2])
    if saves_memory and 0 < site.shared_size < key_size and _has_expected_layout(site):
        return site
    return None


def _has_expected_layout(site: _Site) -> bool:
    """Checks on random numbers that keys and values are laid out as `_Site` says.

    The check goes by value, since models spell the splits in many ways.
    """
    key = arguments(site.write)["key"]
    values = arguments(site.write)["value"]
    tokens, heads, key_size = shape(key)
    expanded_size = key_size - site.shared_size

    generator = torch.Generator().manual_seed(0)
    known: dict[Node, Any] = {}
    for source in sorted(_sources(key) | {site.expansion}):
        numbers = torch.randint(100, probe_shape(source), generator=generator)
        known[source] = numbers.to(value(source).dtype)
    for node in site.write.graph.nodes:
        if is_call(node, aten.sym_size) and expression(value(node)) == tokens:
            known[node] = PROBE_TOKENS

    keys = evaluate(key, known)
    first_head = evaluate(site.shared_key, known)[0, :1]  # [1, tokens, shared_size]
    in_all_heads = first_head.transpose(0, 1).expand(-1, heads, -1)
    expanded = torch.cat((keys[..., :expanded_size], evaluate(values, known)), -1).flatten(1)
    expands_by_head = torch.equal(expanded, known[site.expansion])
    return expands_by_head and torch.equal(keys[..., expanded_size:], in_all_heads)


def _resize_caches(graph: GraphModule, site: _Site) -> None:
    """Leaves the caches one head, which holds the shared key and the latent."""
    dtype = info_of(graph).target.kv_dtype
    key_cache = arguments(site.write)["key_cache"]
    value_cache = arguments(site.write)["value_cache"]
    num_blocks = value(key_cache).shape[0]
    set_shape(graph, key_cache, (num_blocks, *key_block_shape(1, site.shared_size, dtype)))
    set_shape(graph, value_cache, (num_blocks, *value_block_shape(1, site.latent_size, dtype)))


def _absorb(graph: GraphModule, site: _Site) -> None:
    (prefill,) = _readers(site.write, prefill_attention)
    (decode,) = _readers(site.write, decode_attention)
    args = arguments(prefill)
    tokens, heads, key_size = shape(args["query"])
    expanded_size = key_size - site.shared_size
    key_rows = HeadRows(
        count=heads,
        start=0,
        stop=expanded_size,
        of_keys=True,
        takes_bias=not args["sinks"] and not args["softcap"],
    )
    rows_per_head = shape(site.expansion)[1] // heads
    value_rows = dataclasses.replace(key_rows, start=expanded_size, stop=rows_per_head, of_keys=False)

    # The cache takes the shared key as its key, and the latent as its value.
    emit = Builder(graph, site.write)
    latent = site.expansion.all_input_nodes[0]
    first_head = emit(aten.slice.Tensor, site.shared_key, 1, 0, 1)
    site.write.update_arg(0, emit.reshape(first_head, (tokens, 1, site.shared_size)))
    site.write.update_arg(1, emit.reshape(latent, (tokens, 1, site.latent_size)))

    # The matrix's key rows move to the query.
    emit = Builder(graph, prefill)
    expanded_query = emit(aten.slice.Tensor, args["query"], 2, 0, expanded_size)
    shared_query = emit(aten.slice.Tensor, args["query"], 2, expanded_size, key_size)
    latent_query = _multiply_by_head(graph, site, expanded_query, key_rows, before=prefill)
    query = emit(aten.cat.default, [shared_query, latent_query], 2)
    users = [user for user in prefill.users if user is not decode]
    prefill.update_arg(0, query)
    decode.update_arg(1, query)
    propagate(graph, prefill)

    # Its value rows move to the attention's result.
    out = _multiply_by_head(graph, site, prefill, value_rows, before=decode.next)
    for user in users:
        user.replace_input_with(prefill, out)


def _multiply_by_head(graph: GraphModule, site: _Site, x: Node, rows: HeadRows, before: Node) -> Node:
    """Multiplies each head of `x` by its rows of the expanding matrix.

    The heads are multiplied as an MoE's experts are, with every token routed to all of them.
    """
    _, matrix = site.expansion.all_input_nodes
    weight = weight_of(matrix)
    assert weight
    heads = rows.count
    if rows.of_keys:
        sizes = (heads, site.latent_size, rows.stop - rows.start)
    else:
        sizes = (heads, rows.stop - rows.start, site.latent_size)
    source = dataclasses.replace(weight, heads=rows, transposed=rows.of_keys)
    matrices = graph_input(graph, source, f"{matrix.name}_{rows.start}", sizes, value(matrix).dtype)

    emit = Builder(graph, before, like=site.expansion)
    all_heads = constant(graph, torch.arange(heads))
    num_tokens = emit(aten.sym_size.int, x, 0)
    head_ids = emit(aten.expand.default, all_heads, [num_tokens, heads])
    return emit(expert_linear, x, matrices, head_ids)
