"""Attention over a paged KV cache is three ops: `write_kv`, `prefill_attention` and `decode_attention`.

A query is `[tokens, heads, key_size]`, a key `[tokens, kv_heads, key_size]` and a value
`[tokens, kv_heads, value_size]`. The result has the query's dtype. Where the query and the caches
are all in bfloat16, a kernel may round the softmax's weights to it as well.
quantization/kv_cache.py describes the 8-bit caches.

Attention is causal. These options change it, and a zero or None turns each one off:

- `window` is a sliding window.
- `chunk` limits a query to the keys of its own chunk. A `chunk` of WHOLE is bidirectional, for
  encoders: a query sees later keys too, and a window reaches both ways.
- `softcap` is logit soft-capping with tanh.
- `sinks` are attention sinks: one more score for each head, with no value.
- `bidirectional_span` gives for each token how many later ones it sees as well, which must be in
  the same chunk. Some models attend both ways within an image.

A query that is `key_size + value_size` wide is for multi-head latent attention (MLA). Its last
features are scored against the value, which is the latent, so the latent is stored once.

`write_kv` does not declare that it writes to the caches, since a compiler back end that
functionalizes would copy the whole cache at each call. It returns a dummy tensor instead,
`written`, which the readers take and which orders them after it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_engine.metadata.plan import BLOCK_SIZE, WHOLE
from compile_engine.ops.quantization.kv_cache import codes_and_scales, hadamard, quantized_heads, scale_features
from compile_engine.ops.registry import define


class AttentionArguments(NamedTuple):
    """These are the arguments of `prefill_attention`, and of `decode_attention` after `out`, in the schema's order."""

    query: Tensor
    key_cache: Tensor
    value_cache: Tensor
    written: Tensor
    # The step's metadata.
    block_tables: Tensor
    query_starts: Tensor
    seq_lens: Tensor
    counts: Tensor
    # The layer's options.
    sinks: Tensor | None
    scale: float
    window: int
    chunk: int
    softcap: float
    bidirectional_span: Tensor | None = None


def key_block_shape(kv_heads: int, key_size: int, dtype: torch.dtype = torch.float32) -> tuple[int, int, int]:
    """Keys are transposed, so that a vector holds one feature of adjacent keys and scoring sums across no lanes."""
    return (kv_heads, key_size + scale_features(dtype), BLOCK_SIZE)


def value_block_shape(kv_heads: int, value_size: int, dtype: torch.dtype = torch.float32) -> tuple[int, int, int]:
    return (kv_heads, BLOCK_SIZE, value_size + scale_features(dtype))


def key_size_of(key_cache: Tensor) -> int:
    return key_cache.shape[2] - scale_features(key_cache.dtype)


def value_size_of(value_cache: Tensor) -> int:
    return value_cache.shape[3] - scale_features(value_cache.dtype)


def write_kv_reference(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> Tensor:
    """Stores each token's key and value in its slot. A token with a negative slot is padding, and is skipped."""
    has_slot = slots >= 0
    block = slots[has_slot] // BLOCK_SIZE
    offset = slots[has_slot] % BLOCK_SIZE
    key = key[has_slot]
    value = value[has_slot]
    dtype = key_cache.dtype
    if scale_features(dtype):
        if dtype == torch.int8:
            key = hadamard(key)
        key, key_scale = quantized_heads(key, dtype)
        value, value_scale = quantized_heads(value, dtype)
        key_cache, key_scales = codes_and_scales(key_cache, features_dim=2)
        value_cache, value_scales = codes_and_scales(value_cache, features_dim=3)
        key_scales[block, :, offset] = key_scale
        value_scales[block, :, offset] = value_scale
    key_cache[block, :, :, offset] = key.to(key_cache.dtype)
    value_cache[block, :, offset] = value.to(value_cache.dtype)
    return _new_written(key)


def _new_written(key: Tensor, *_: Any) -> Tensor:
    return key.new_empty(1, dtype=torch.float32)


def _read_kv(key_cache: Tensor, value_cache: Tensor, block: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the keys and the values at these places, dequantized if the cache has 8 bits."""
    if not scale_features(key_cache.dtype):
        return key_cache[block, :, :, offset], value_cache[block, :, offset]
    key_codes, key_scales = codes_and_scales(key_cache, features_dim=2)
    value_codes, value_scales = codes_and_scales(value_cache, features_dim=3)
    keys = key_codes[block, :, :, offset].float() * key_scales[block, :, offset, None]
    values = value_codes[block, :, offset].float() * value_scales[block, :, offset, None]
    if key_cache.dtype == torch.int8:
        keys = hadamard(keys)
    return keys, values


def visible(
    query_positions: Tensor,
    key_positions: Tensor,
    window: int,
    chunk: int,
    bidirectional_span: Tensor | int = 0,
) -> Tensor:
    """Returns whether each query sees each key. The positions are broadcast against each other."""
    is_bidirectional = chunk == WHOLE
    mask = (key_positions <= query_positions + bidirectional_span) | is_bidirectional
    if window:
        distance = query_positions - key_positions
        if is_bidirectional:
            distance = distance.abs()
        mask &= distance < window
    if chunk > 0:
        mask &= key_positions // chunk == query_positions // chunk
    return mask


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    mask: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    """Computes attention for one sequence, in float32. `mask` is `[queries, keys]`, and true where a key is seen."""
    kv_heads = keys.shape[1]
    grouped_query = query.float().unflatten(1, (kv_heads, -1))
    scores = torch.einsum("qhgd,khd->qhgk", grouped_query, keys.float()) * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~mask[:, None, None], -torch.inf)
    if sinks is not None:
        sink_scores = sinks.float().view(kv_heads, -1, 1).expand(len(scores), -1, -1, 1)
        scores = torch.cat((scores, sink_scores), -1)
    weights = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("qhgk,khd->qhgd", weights, values.float()).flatten(1, 2)


def _attend_paged(out: Tensor, args: AttentionArguments, decodes: bool) -> None:
    """Fills the rows of `out` that belong to the step's decodes, or else those of its prefills."""
    query_starts = args.query_starts.tolist()
    seq_lens = args.seq_lens.tolist()
    num_decodes = int(args.counts[0])
    sequences = range(num_decodes) if decodes else range(num_decodes, len(seq_lens))
    for sequence in sequences:
        seq_len = seq_lens[sequence]
        if not seq_len:  # a padding sequence
            continue
        rows = slice(query_starts[sequence], query_starts[sequence + 1])
        context_len = seq_len - (rows.stop - rows.start)
        positions = torch.arange(seq_len, device=out.device)
        span: Tensor | int = 0
        if args.bidirectional_span is not None:
            span = args.bidirectional_span[rows, None]
        mask = visible(positions[context_len:, None], positions, args.window, args.chunk, span)

        # Keys that no query sees are not read, since a sliding window may have given up their
        # blocks.
        is_read = mask.any(0)
        block = args.block_tables[sequence, positions[is_read] // BLOCK_SIZE]
        offset = positions[is_read] % BLOCK_SIZE
        keys, values = _read_kv(args.key_cache, args.value_cache, block, offset)
        is_latent = args.query.shape[2] > keys.shape[2]
        if is_latent:
            keys = torch.cat((keys, values), -1)
        out[rows] = attend(
            args.query[rows],
            keys,
            values,
            mask=mask[:, is_read],
            sinks=args.sinks,
            scale=args.scale,
            softcap=args.softcap,
        )


def new_output(query: Tensor, key_cache: Tensor, value_cache: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[1], value_size_of(value_cache))


def prefill_attention_reference(*args: Any) -> Tensor:
    """Returns `[tokens, heads, value_size]` with the prefills' rows filled."""
    out = new_output(*args)
    _attend_paged(out, AttentionArguments(*args), decodes=False)
    return out


def decode_attention_reference(out: Tensor, *args: Any) -> None:
    """Fills the decodes' rows of what `prefill_attention` returned."""
    _attend_paged(out, AttentionArguments(*args), decodes=True)


_ARGUMENTS = (
    "Tensor query, Tensor key_cache, Tensor value_cache, Tensor written, Tensor block_tables, Tensor query_starts, "
    "Tensor seq_lens, Tensor counts, Tensor? sinks, float scale, int window, int chunk, float softcap, "
    "Tensor? bidirectional_span=None"
)
write_kv = define(
    "write_kv(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache, Tensor slot_mapping) -> Tensor",
    write_kv_reference,
    _new_written,
)
prefill_attention = define(
    f"prefill_attention({_ARGUMENTS}) -> Tensor",
    prefill_attention_reference,
    new_output,
)
decode_attention = define(
    f"decode_attention(Tensor(a!) out, {_ARGUMENTS}) -> ()",
    decode_attention_reference,
    lambda *args: None,
)
