"""Attention over a paged KV cache, as three ops: write, prefill, decode.

Shapes: query `[tokens, heads, key_size]`, key `[tokens, kv_heads, key_size]`, value `[tokens, kv_heads, value_size]`.
The other tensors are the step's metadata. Attention is causal; `window` is a sliding window, and `chunk` limits a
query to the keys of its own chunk. `softcap` is logit soft-capping with tanh, and `sinks` are attention sinks: one more
score for each head, with no value. A zero turns each of these off. A `chunk` of WHOLE is bidirectional, for encoders: a
query sees later keys too, and a window reaches both ways. The result has the query's dtype. Where the query and the
caches are all in bfloat16, a kernel may round the softmax's weights to it as well.
See quantization/kv_cache.py for 8 bits.

`bidirectional_span` gives for each token how many later ones it sees as well, which must be in the same chunk: some
models attend both ways within an image.

A query that is `key_size + value_size` wide is multi-head latent attention's (MLA): its last features are scored
against the value, which is the latent, and so is stored once.

`write_kv` does not declare that it writes to the caches. A compiler back end that functionalizes would copy the
whole cache at each call. It returns a token instead, `written`, which the readers take and which orders them after it.
"""

from typing import Any

import torch
from torch import Tensor

from compile_engine.metadata.plan import BLOCK_SIZE, WHOLE
from compile_engine.ops.quantization.kv_cache import codes_and_scales, hadamard, quantized_heads, scale_features
from compile_engine.ops.registry import define


def key_block_shape(kv_heads: int, key_size: int, dtype: torch.dtype = torch.float32) -> tuple[int, int, int]:
    """Transposed, so that a vector holds one feature of adjacent keys and scoring needs no sum across lanes."""
    return (kv_heads, key_size + scale_features(dtype), BLOCK_SIZE)


def value_block_shape(kv_heads: int, value_size: int, dtype: torch.dtype = torch.float32) -> tuple[int, int, int]:
    return (kv_heads, BLOCK_SIZE, value_size + scale_features(dtype))


def value_size_of(value_cache: Tensor) -> int:
    return value_cache.shape[3] - scale_features(value_cache.dtype)


def write_kv_reference(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> Tensor:
    live = slots >= 0
    block = slots[live] // BLOCK_SIZE
    offset = slots[live] % BLOCK_SIZE
    key = key[live]
    value = value[live]
    if scale_features(dtype := key_cache.dtype):
        (key_cache, key_scales) = codes_and_scales(key_cache, 2)
        (value_cache, value_scales) = codes_and_scales(value_cache, 3)
        key, key_scales[block, :, offset] = quantized_heads(hadamard(key) if dtype == torch.int8 else key, dtype)
        value, value_scales[block, :, offset] = quantized_heads(value, dtype)
    key_cache[block, :, :, offset] = key.to(key_cache.dtype)
    value_cache[block, :, offset] = value.to(value_cache.dtype)
    return _token(key)


def _read_kv(key_cache: Tensor, value_cache: Tensor, block: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    if not scale_features(key_cache.dtype):
        return key_cache[block, :, :, offset], value_cache[block, :, offset]
    (keys, key_scales) = codes_and_scales(key_cache, 2)
    (values, value_scales) = codes_and_scales(value_cache, 3)
    keys = keys[block, :, :, offset].float() * key_scales[block, :, offset, None]
    values = values[block, :, offset].float() * value_scales[block, :, offset, None]
    return hadamard(keys) if key_cache.dtype == torch.int8 else keys, values


def _token(key: Tensor, *_: Any) -> Tensor:
    return key.new_empty(1, dtype=torch.float32)


def visible(query_at: Tensor, key_at: Tensor, window: int, chunk: int, bidirectional_span: Tensor | int = 0) -> Tensor:
    seen = (key_at <= query_at + bidirectional_span) | (chunk == WHOLE)
    if window:
        seen &= ((query_at - key_at).abs() if chunk == WHOLE else query_at - key_at) < window
    if chunk > 0:
        seen &= key_at // chunk == query_at // chunk
    return seen


def attend(*rows: Tensor, visible: Tensor, sinks: Tensor | None, scale: float, softcap: float) -> Tensor:
    """One sequence in float32, from its queries, keys and values. `visible` is `[queries, keys]`."""
    query, keys, values = (tensor.float() for tensor in rows)
    scores = torch.einsum("qhgd,khd->qhgk", query.unflatten(1, (keys.shape[1], -1)), keys) * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.float().view(*scores.shape[1:3], 1).expand(len(scores), -1, -1, 1)), -1)
    return torch.einsum("qhgk,khd->qhgd", scores.softmax(-1)[..., : len(keys)], values).flatten(1, 2)


def _attend(
    decodes: bool,
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    written: Tensor,
    block_tables: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    counts: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    chunk: int,
    softcap: float,
    bidirectional_span: Tensor | None = None,
) -> None:
    starts = query_starts.tolist()
    lengths = seq_lens.tolist()
    split = int(counts[0])
    for sequence in range(split) if decodes else range(split, len(lengths)):
        rows = slice(starts[sequence], starts[sequence + 1])
        length = lengths[sequence]
        if not length:  # a padding sequence
            continue
        key_at = torch.arange(length, device=query.device)
        query_at = key_at[length - (rows.stop - rows.start) :, None]
        seen = visible(
            query_at, key_at, window, chunk, 0 if bidirectional_span is None else bidirectional_span[rows, None]
        )
        needed = seen.any(0)
        block = block_tables[sequence, key_at[needed] // BLOCK_SIZE]
        offset = key_at[needed] % BLOCK_SIZE
        keys, values = _read_kv(key_cache, value_cache, block, offset)
        keys = torch.cat((keys, values), -1) if query.shape[2] > keys.shape[2] else keys
        out[rows] = attend(
            query[rows], keys, values, visible=seen[:, needed], sinks=sinks, scale=scale, softcap=softcap
        )


def _output(query: Tensor, key_cache: Tensor, value_cache: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[1], value_size_of(value_cache))


def prefill_attention_reference(*args: Any) -> Tensor:
    """Returns `[tokens, heads, value_size]` with the prefills' rows filled."""
    out = _output(*args)
    _attend(False, out, *args)
    return out


def decode_attention_reference(out: Tensor, *args: Any) -> None:
    """Fills the decodes' rows of what `prefill_attention` returned."""
    _attend(True, out, *args)


_ARGUMENTS = (
    "Tensor query, Tensor key_cache, Tensor value_cache, Tensor written, Tensor block_tables, Tensor query_starts, "
    "Tensor seq_lens, Tensor counts, Tensor? sinks, float scale, int window, int chunk, float softcap, "
    "Tensor? bidirectional_span=None"
)
write_kv = define(
    "write_kv(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache, Tensor slot_mapping) -> Tensor",
    write_kv_reference,
    _token,
)
prefill_attention = define(f"prefill_attention({_ARGUMENTS}) -> Tensor", prefill_attention_reference, _output)
decode_attention = define(
    f"decode_attention(Tensor(a!) out, {_ARGUMENTS}) -> ()", decode_attention_reference, lambda *args: None
)
