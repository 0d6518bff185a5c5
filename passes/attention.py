"""Paged attention: attention over the flattened batch becomes attention over each sequence's KV blocks."""

from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import KVCache
from compile_engine.ops import decode_attention, prefill_attention, write_kv
from compile_engine.ops.attention import key_block_shape, value_block_shape
from compile_engine.ops.markers import attention_marker
from compile_engine.ops.torch_private import expression
from compile_engine.passes.graph.editing import Builder, graph_input, per_token_input, size, step_input
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import arguments, aten, calls, shape, unsupported, value
from compile_engine.passes.kv_groups import group_layers
from compile_engine.passes.mask import read_mask_spec


def paged_attention(graph: GraphModule) -> int:
    """Splits each attention into a KV cache write, a prefill and a decode.

    before:  out = attention_marker(q, k, v, mask)
    after:   written = write_kv(k, v, key_cache, value_cache, slot_mapping)
             out = prefill_attention(q, key_cache, value_cache, written, ...)
             decode_attention(out, q, key_cache, value_cache, written, ...)
    """
    markers = calls(graph, attention_marker)
    if not markers:
        return 0
    mask_specs = [read_mask_spec(graph, marker) for marker in markers]
    info_of(graph).bidirectional = any(spec.bidirectional for spec in mask_specs)
    shapes = [[shape(arguments(marker)[name])[1::2] for name in ("key", "value")] for marker in markers]
    info_of(graph).kv_groups, cache_slots = group_layers(mask_specs, [tuple(pair) for pair in shapes])
    for marker, mask_spec, (group, index) in zip(markers, mask_specs, cache_slots, strict=True):
        given = arguments(marker)
        emit = Builder(graph, marker)
        query, key, values = (_token_major(graph, emit, marker, given[name]) for name in ("query", "key", "value"))
        if shape(query)[1] % shape(key)[1] or shape(key)[1] != shape(values)[1]:
            raise unsupported(marker, "The attention's query heads do not divide among its key and value heads")
        dtype = info_of(graph).target.kv_dtype
        (_, kv_heads, key_size) = shape(key)
        value_size = shape(values)[2]
        blocks = {
            "key": key_block_shape(kv_heads, key_size, dtype),
            "value": value_block_shape(kv_heads, value_size, dtype),
        }
        caches = [
            graph_input(graph, KVCache(2 * index + i), f"{name}_cache_{index}", ("blocks", *block), dtype)
            for i, (name, block) in enumerate(blocks.items())
        ]
        written = emit(write_kv, key, values, *caches, step_input(graph, "slot_mapping", group))
        step = [
            step_input(graph, "block_tables", group),
            *(step_input(graph, field) for field in ("query_starts", "seq_lens", "counts")),
        ]
        bidirectional_span = (
            per_token_input(graph, "bidirectional_span")
            if marker.meta["module"] in info_of(graph).span_modules
            else None
        )
        options = (given["sinks"], given["scale"], *mask_spec, given["softcap"], bidirectional_span)
        out = emit(prefill_attention, query, *caches, written, *step, *options)
        emit(decode_attention, out, query, *caches, written, *step, *options)
        marker.replace_all_uses_with(emit.reshape(out, shape(marker)))
    return len(markers)


def _token_major(graph: GraphModule, emit: Builder, marker: Node, node: Node) -> Node:
    """[1, heads, tokens, size] to [tokens, heads, size]."""
    batch, heads, tokens, head_size = shape(node)
    if batch != 1 or tokens != expression(size(graph, "tokens")):
        raise unsupported(marker, f"The attention runs over something other than the tokens, of shape {shape(node)}")
    rows = emit.reshape(emit.transpose(node, 1, 2), (tokens, heads, head_size))
    dtype = info_of(graph).target.compute_dtype
    return rows if value(rows).dtype == dtype else emit(aten.to.dtype, rows, dtype)
