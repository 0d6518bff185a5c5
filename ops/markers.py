"""Ops that exist only in a traced graph. They mark what transformers was about to do, and the passes replace them.

They can run, on one whole sequence, so that `check` can compare the graph with the model before any pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compile_engine.metadata.plan import WHOLE, MaskSpec
from compile_engine.ops.attention import attend, visible
from compile_engine.ops.recurrent import SCAN_ARGUMENTS, conv_state_shape, convolve, scan, scan_state_shape
from compile_engine.ops.registry import define


def mask_spec_of(allowed: Tensor, probes: Sequence[int], size: int) -> MaskSpec | None:
    at = torch.tensor(probes, device=allowed.device)
    specs: tuple[MaskSpec, ...] = (
        MaskSpec(),
        MaskSpec(window=size),
        MaskSpec(chunk=size),
        MaskSpec(0, WHOLE),
    )
    # transformers counts a bidirectional window without the query itself.
    specs += (MaskSpec(size + 1, WHOLE), MaskSpec(size, WHOLE))
    return next((spec for spec in specs if torch.equal(allowed.bool(), visible(at[:, None], at, *spec))), None)


def _mask(allowed: Tensor, padding: Tensor | None, probes: Sequence[int], size: int, tokens: int) -> Tensor:
    at = torch.arange(tokens, device=allowed.device)
    spec = mask_spec_of(allowed, probes, size)
    assert spec, "the attention pass has refused any other mask"
    return visible(at[:, None], at, *spec)[None, None]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    causal: bool,
    window: int,
) -> Tensor:
    at = torch.arange(query.shape[2], device=query.device)
    seen = visible(at[:, None], at, window, 0 if causal else WHOLE) if mask is None else mask[0, 0]
    rows = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return attend(*rows, visible=seen, sinks=sinks, scale=scale, softcap=softcap)[None].to(query.dtype).contiguous()


def _conv(x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    past = x.new_zeros(conv_state_shape(x.shape[1], weight.shape[1], dilation), dtype=torch.float32)
    return convolve(past, x, weight, dilation)[0].contiguous()


def _scan(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    state = value.new_zeros(scan_state_shape(value.shape[1], key.shape[2], value.shape[2]), dtype=torch.float32)
    return scan(state, query, key, value, *rest)[0].contiguous()


# query, key and value are [1, heads, tokens, size]; the result is [1, tokens, heads, value_size].
attention_marker = define(
    "attention_marker(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, float scale, "
    "float softcap, bool causal, int window) -> Tensor",
    _attention,
    lambda query, key, value, *_: query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3]),
    kernel=False,
)

# `allowed[i, j]` is what the model's mask function says of a query at `probes[i]` and a key at `probes[j]`.
# `size` is the window or chunk size that transformers passed along, or 0.
mask_marker = define(
    "mask_marker(Tensor allowed, Tensor? padding, int[] probes, int size, SymInt tokens) -> Tensor",
    _mask,
    lambda allowed, padding, probes, size, tokens: allowed.new_empty(1, 1, tokens, tokens, dtype=torch.bool),
    kernel=False,
)

# The outputs of a rotary module, [1, tokens, rotary_dim]. `columns` says how the RoPE table's pairs spread over it.
rotary_marker = define(
    "rotary_marker(Tensor cos, Tensor sin, Tensor positions, int table, str columns) -> (Tensor, Tensor)",
    lambda cos, sin, *_: (cos.contiguous().clone(), sin.contiguous().clone()),
    lambda cos, sin, *_: (cos.new_empty(cos.shape), sin.new_empty(sin.shape)),
    kernel=False,
)


def _selection(tokens: int) -> Tensor:
    at = torch.arange(tokens)
    return at.where(at <= at[:, None], -1)[None]


# What an indexer selects while it has budget for all: each token's row lists the tokens up to it, and then -1.
selection_marker = define(
    "selection_marker(SymInt tokens) -> Tensor",
    _selection,
    lambda tokens: torch.empty(1, tokens, tokens, dtype=torch.int64),
    kernel=False,
)

# These two take what the ops of recurrent.py take, less the state and the step.
conv_marker = define(
    "conv_marker(Tensor x, Tensor weight, int dilation) -> Tensor",
    _conv,
    lambda x, *_: x.new_empty(x.shape),
    kernel=False,
)
scan_marker = define(
    f"scan_marker({SCAN_ARGUMENTS}) -> Tensor",
    _scan,
    lambda query, key, value, *_: value.new_empty(value.shape),
    kernel=False,
)

# A module's output, as a forward hook sees it.
hook_marker = define(
    "hook_marker(Tensor x, str path) -> Tensor",
    lambda x, _: x.clone(memory_format=torch.contiguous_format),
    lambda x, _: x.new_empty(x.shape),
    kernel=False,
)

# Where the features of images enter: number 0 replaces the embeddings, and the others are added after a layer.
image_marker = define(
    "image_marker(Tensor x, int number) -> Tensor",
    lambda x, _: x.clone(memory_format=torch.contiguous_format),
    lambda x, _: x.new_empty(x.shape),
    kernel=False,
)

# All that may mix tokens.
MIXER_MARKERS = (attention_marker, conv_marker, scan_marker)
