"""This pass turns attention over the flattened batch into attention over each sequence's KV blocks."""

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import KVCache
from compile_engine.metadata.plan import MaskSpec
from compile_engine.ops import decode_attention, prefill_attention, write_kv
from compile_engine.ops.attention import key_block_shape, value_block_shape
from compile_engine.ops.markers import attention_marker, borrowed_keys_marker
from compile_engine.passes.graph.editing import Builder, constant, graph_input, step_input, token_count
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import arguments, calls, is_call, shape, unsupported
from compile_engine.passes.kv_groups import CacheSlot, group_layers
from compile_engine.passes.mask import read_mask_spec


def paged_attention(graph: GraphModule) -> int:
    """Splits each attention into a KV cache write, a prefill and a decode.

    before:  out = attention_marker(q, k, v, mask)
    after:   written = write_kv(k, v, key_cache, value_cache, slot_mapping)
             out = prefill_attention(q, key_cache, value_cache, written, ...)
             decode_attention(out, q, key_cache, value_cache, written, ...)

    An attention over another model's keys gets no write, and reads that model's cache slot.
    """
    markers = calls(graph, attention_marker)
    if not markers:
        return 0
    info = info_of(graph)
    masks = [read_mask_spec(graph, marker) for marker in markers]
    info.bidirectional = any(mask.bidirectional for mask in masks)
    if any(map(_borrows_keys, markers)):
        cache_slots = [_borrowed_slot(marker) for marker in markers]
        info.kv_groups = [MaskSpec()] * (1 + max(slot.group for slot in cache_slots))
    else:
        info.kv_groups, cache_slots = group_layers(masks, [_kv_shape(marker) for marker in markers])
    for marker, mask, cache_slot in zip(markers, masks, cache_slots, strict=True):
        _replace_marker(graph, marker, mask, cache_slot)
    return len(markers)


def _borrows_keys(marker: Node) -> bool:
    return is_call(arguments(marker)["key"], borrowed_keys_marker)


def _borrowed_slot(marker: Node) -> CacheSlot:
    if not _borrows_keys(marker):
        raise unsupported(marker, "The attention has keys of its own, while others read those of another model")
    args = arguments(arguments(marker)["key"])
    return CacheSlot(group=args["group"], cache=args["cache"])


def _kv_shape(marker: Node) -> tuple[int, ...]:
    """Returns the number and the size of the key heads, and then of the value heads."""
    args = arguments(marker)
    _, key_heads, _, key_size = shape(args["key"])
    _, value_heads, _, value_size = shape(args["value"])
    return key_heads, key_size, value_heads, value_size


def _replace_marker(graph: GraphModule, marker: Node, mask: MaskSpec, cache_slot: CacheSlot) -> None:
    args = arguments(marker)
    emit = Builder(graph, marker)
    query = _token_major(graph, emit, marker, args["query"])
    key = _token_major(graph, emit, marker, args["key"])
    values = _token_major(graph, emit, marker, args["value"])
    kv_heads = shape(key)[1]
    if shape(query)[1] % kv_heads or shape(values)[1] != kv_heads:
        raise unsupported(marker, "The attention's query heads do not divide among its key and value heads")

    key_cache, value_cache = _cache_inputs(graph, cache_slot.cache, key, values)
    if _borrows_keys(marker):
        written = constant(graph, torch.zeros(1))  # there is no write to wait for
    else:
        slot_mapping = step_input(graph, "slot_mapping", cache_slot.group)
        written = emit(write_kv, key, values, key_cache, value_cache, slot_mapping)

    block_tables = step_input(graph, "block_tables", cache_slot.group)
    query_starts = step_input(graph, "query_starts")
    seq_lens = step_input(graph, "seq_lens")
    counts = step_input(graph, "counts")
    bidirectional_span = None
    if marker.meta["module"] in info_of(graph).span_modules:
        bidirectional_span = step_input(graph, "bidirectional_span")
    attention_args = (
        query,
        key_cache,
        value_cache,
        written,
        block_tables,
        query_starts,
        seq_lens,
        counts,
        args["sinks"],
        args["scale"],
        mask.window,
        mask.chunk,
        args["softcap"],
        bidirectional_span,
    )
    out = emit(prefill_attention, *attention_args)
    emit(decode_attention, out, *attention_args)
    marker.replace_all_uses_with(emit.reshape(out, shape(marker)))


def _token_major(graph: GraphModule, emit: Builder, marker: Node, node: Node) -> Node:
    """Converts [1, heads, tokens, size] to [tokens, heads, size], in the compute dtype."""
    batch, heads, tokens, head_size = shape(node)
    if batch != 1 or tokens != token_count(graph):
        problem = f"The attention runs over something other than the tokens, of shape {shape(node)}"
        raise unsupported(marker, problem)
    rows = emit.reshape(emit.transpose(node, 1, 2), (tokens, heads, head_size))
    return emit.cast(rows, info_of(graph).target.compute_dtype)


def _cache_inputs(graph: GraphModule, index: int, key: Node, values: Node) -> tuple[Node, Node]:
    """Returns the placeholders of the key cache and the value cache that have this index."""
    dtype = info_of(graph).target.kv_dtype
    _, kv_heads, key_size = shape(key)
    _, _, value_size = shape(values)
    key_shape = ("blocks", *key_block_shape(kv_heads, key_size, dtype))
    value_shape = ("blocks", *value_block_shape(kv_heads, value_size, dtype))
    key_cache = graph_input(graph, KVCache(2 * index), f"key_cache_{index}", key_shape, dtype)
    value_cache = graph_input(graph, KVCache(2 * index + 1), f"value_cache_{index}", value_shape, dtype)
    return key_cache, value_cache
