"""Ops that exist only in a traced graph. They mark what transformers was about to do, and the passes replace them."""

from typing import Any, NoReturn

import torch

from compile_engine.ops.registry import define


def _not_runnable(*_: Any) -> NoReturn:
    raise RuntimeError("A marker has no values of its own: a pass must replace it.")


# query, key and value are [1, heads, tokens, size]; the result is [1, tokens, heads, value_size].
attention_marker = define(
    "attention_marker(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, float scale, "
    "float softcap, bool causal, int window) -> Tensor",
    _not_runnable,
    lambda query, key, value, *_: query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3]),
    kernel=False,
)

# `allowed[i, j]` is what the model's mask function says of a query at `probes[i]` and a key at `probes[j]`.
# `size` is the window or chunk size that transformers passed along, or 0.
mask_marker = define(
    "mask_marker(Tensor allowed, Tensor? padding, int[] probes, int size, SymInt tokens) -> Tensor",
    _not_runnable,
    lambda allowed, padding, probes, size, tokens: allowed.new_empty(1, 1, tokens, tokens, dtype=torch.bool),
    kernel=False,
)

# The outputs of a rotary module, [1, tokens, width]. `columns` says how the table's pairs spread over the width.
rotary_marker = define(
    "rotary_marker(Tensor cos, Tensor sin, Tensor positions, int table, str columns) -> (Tensor, Tensor)",
    _not_runnable,
    lambda cos, sin, *_: (cos.new_empty(cos.shape), sin.new_empty(sin.shape)),
    kernel=False,
)
