"""Marker ops exist only in a traced graph. They mark what transformers was about to do, and the passes replace them.

They can run, on one whole sequence, so that `check` can compare the graph with the model before any
pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from compile_engine.metadata.plan import WHOLE, MaskSpec
from compile_engine.ops.attention import attend, visible
from compile_engine.ops.recurrent import SCAN_ARGUMENTS, conv_state_shape, convolve, scan, scan_state_shape
from compile_engine.ops.registry import define


def mask_spec_of(allowed: Tensor, probes: Sequence[int], size: int) -> MaskSpec | None:
    """Returns the kind of mask that the arguments of a `mask_marker` show, or None if attention has no such kind."""
    positions = torch.tensor(probes, device=allowed.device)
    candidates = (
        MaskSpec(),
        MaskSpec(window=size),
        MaskSpec(chunk=size),
        MaskSpec(chunk=WHOLE),
        # transformers counts a bidirectional window without the query itself.
        MaskSpec(window=size + 1, chunk=WHOLE),
        MaskSpec(window=size, chunk=WHOLE),
    )
    for spec in candidates:
        if torch.equal(allowed.bool(), _square_mask(positions, spec)):
            return spec
    return None


def _square_mask(positions: Tensor, spec: MaskSpec) -> Tensor:
    return visible(positions[:, None], positions, spec.window, spec.chunk)


def _mask(allowed: Tensor, padding: Tensor | None, probes: Sequence[int], size: int, tokens: int) -> Tensor:
    spec = mask_spec_of(allowed, probes, size)
    assert spec, "the attention pass has refused any other mask"
    positions = torch.arange(tokens, device=allowed.device)
    return _square_mask(positions, spec)[None, None]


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
    if mask is None:
        positions = torch.arange(query.shape[2], device=query.device)
        mask = _square_mask(positions, MaskSpec(window=window, chunk=0 if causal else WHOLE))
    else:
        mask = mask[0, 0]
    out = attend(
        query[0].transpose(0, 1),
        key[0].transpose(0, 1),
        value[0].transpose(0, 1),
        mask=mask,
        sinks=sinks,
        scale=scale,
        softcap=softcap,
    )
    return out[None].to(query.dtype).contiguous()


def _conv(x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    state_shape = conv_state_shape(channels=x.shape[1], width=weight.shape[1], dilation=dilation)
    out, _ = convolve(x.new_zeros(state_shape, dtype=torch.float32), x, weight, dilation)
    return out.contiguous()


def _scan(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None, rates: Tensor | None
) -> Tensor:
    state_shape = scan_state_shape(heads=value.shape[1], key_size=key.shape[2], value_size=value.shape[2])
    state = value.new_zeros(state_shape, dtype=torch.float32)
    out, _ = scan(state, query, key, value, log_decay, beta, rates)
    return out.contiguous()


# query, key and value are [1, heads, tokens, size]; the result is [1, tokens, heads, value_size].
attention_marker = define(
    "attention_marker(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, float scale, "
    "float softcap, bool causal, int window) -> Tensor",
    _attention,
    lambda query, key, value, *_: query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3]),
    kernel=False,
)

# `allowed[i, j]` is what the model's mask function says of a query at `probes[i]` and a key at
# `probes[j]`. `size` is the window or chunk size that transformers passed along, or 0.
mask_marker = define(
    "mask_marker(Tensor allowed, Tensor? padding, int[] probes, int size, SymInt tokens) -> Tensor",
    _mask,
    lambda allowed, padding, probes, size, tokens: allowed.new_empty(1, 1, tokens, tokens, dtype=torch.bool),
    kernel=False,
)

# It marks the outputs of a rotary module, [1, tokens, rotary_dim]. `columns` says how the RoPE
# table's pairs spread over the last dimension.
rotary_marker = define(
    "rotary_marker(Tensor cos, Tensor sin, Tensor positions, int table, str columns) -> (Tensor, Tensor)",
    lambda cos, sin, *_: (cos.contiguous().clone(), sin.contiguous().clone()),
    lambda cos, sin, *_: (cos.new_empty(cos.shape), sin.new_empty(sin.shape)),
    kernel=False,
)


def _selection(tokens: int) -> Tensor:
    positions = torch.arange(tokens)
    return positions.where(positions <= positions[:, None], -1)[None]


# It stands for what an indexer selects while it has budget for all tokens: each token's row lists
# the tokens up to it, and then -1.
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

# It marks a module's output, as a forward hook sees it.
hook_marker = define(
    "hook_marker(Tensor x, str path) -> Tensor",
    lambda x, _: x.clone(memory_format=torch.contiguous_format),
    lambda x, _: x.new_empty(x.shape),
    kernel=False,
)

# It marks where the features of images enter. Number 0 replaces the embeddings, and the others are
# added after a layer.
image_marker = define(
    "image_marker(Tensor x, int number) -> Tensor",
    lambda x, _: x.clone(memory_format=torch.contiguous_format),
    lambda x, _: x.new_empty(x.shape),
    kernel=False,
)

# It marks a stand-in for keys that are in another model's KV cache already: in the pair of tensors
# `cache`, under the block table `group`. Attention reads them and their values there, and writes nothing.
borrowed_keys_marker = define(
    "borrowed_keys_marker(Tensor x, int group, int cache) -> Tensor",
    lambda x, *_: x.clone(memory_format=torch.contiguous_format),
    lambda x, *_: x.new_empty(x.shape),
    kernel=False,
)

# These are the only ops that may mix tokens.
MIXER_MARKERS = (attention_marker, conv_marker, scan_marker)
