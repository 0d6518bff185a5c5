"""Recurrent layers, as two ops over a pool of state slots: a short convolution and a scan.

`state` has a float32 row for each slot, and the tensors after it are the step's metadata. A sequence starts from zero
if it has no context, whatever its slot holds, and so does one with the slot -1, which is written nowhere. Like
`write_kv`, the ops do not declare that they write to `state`. Unlike it, they must run exactly once a step.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from compile_engine.ops.registry import define

STATE_PANEL = 32  # a scan's matrices are stored in panels of so many columns, each of which stays in a core's L1 cache


def conv_state_shape(channels: int, width: int, dilation: int) -> tuple[int, int]:
    """The last inputs, oldest first."""
    return (max((width - 1) * dilation, 1), channels)


def scan_state_shape(heads: int, key_size: int, value_size: int) -> tuple[int, int, int, int]:
    return (heads, -(-value_size // STATE_PANEL), key_size, STATE_PANEL)


def convolve(past: Tensor, x: Tensor, weight: Tensor, dilation: int) -> tuple[Tensor, Tensor]:
    """One sequence: the result, and the next state. x is `[tokens, channels]`, and weight `[channels, width]`."""
    inputs = torch.cat((past, x.float()))
    width = weight.shape[1]
    starts = (len(past) - (width - 1 - tap) * dilation for tap in range(width))
    taps = [inputs[start : start + len(x)] * weight[:, tap].float() for tap, start in enumerate(starts)]
    return torch.stack(taps).sum(0).to(x.dtype), inputs[len(x) :]


def scan(
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    rates: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """One sequence: the result, shaped like `value`, and the next state.

    Each head has a matrix `[key_size, value_size]`. A token decays it, adds the outer product of its key and its value,
    and reads it with its query. `value` is `[tokens, heads, value_size]`, and adjacent heads may share a query and key.

    `log_decay` is `[tokens, heads, 1 or key_size]`, for each head (Mamba-2, gated delta rule) or row (KDA).
    With `rates`, shaped like the matrices, it is shaped like `value`, and an element's is their product (Mamba-1).
    `beta [tokens, heads]` selects the delta rule: the value added is beta times what the key does not yet retrieve.
    """
    heads, size = value.shape[1:]
    matrices = state.transpose(1, 2).flatten(2)[..., :size]
    rows = []
    query, key = (x.float().repeat_interleave(heads // x.shape[1], 1)[..., None] for x in (query, key))
    for t, (added, decay) in enumerate(zip(value.float(), log_decay.float(), strict=True)):
        matrices = matrices * (decay[..., None] if rates is None else decay[:, None] * rates.float()).exp()
        if beta is not None:
            added = (added - (key[t] * matrices).sum(1)) * beta[t, :, None].float()
        matrices = matrices + key[t] * added[:, None]
        rows.append((query[t] * matrices).sum(1))
    panels = functional.pad(matrices, (0, -size % STATE_PANEL)).unflatten(2, (-1, STATE_PANEL))
    return torch.stack(rows).to(value.dtype), panels.transpose(1, 2)


def _sequences(
    state: Tensor, slots: Tensor, starts: Tensor, lengths: Tensor, _: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Each one's rows, and the state to update in place."""
    for slot, start, stop, length in zip(*(x.tolist() for x in (slots, starts, starts[1:], lengths)), strict=False):
        if stop > start:
            own = state[slot] if slot >= 0 else torch.zeros_like(state[0])
            yield slice(start, stop), own.zero_() if length == stop - start else own


def causal_conv_reference(x: Tensor, weight: Tensor, dilation: int, *step: Tensor) -> Tensor:
    """Depthwise, with no bias or activation."""
    out = x.new_empty(x.shape)
    for rows, state in _sequences(*step):
        out[rows], state[:] = convolve(state, x[rows], weight, dilation)
    return out


def state_scan_reference(*args: Any) -> Tensor:
    per_token = args[:5]
    rates = args[5]
    out = args[2].new_empty(args[2].shape)
    for rows, state in _sequences(*args[6:]):
        own: Any = [*(None if x is None else x[rows] for x in per_token), rates]
        out[rows], state[:] = scan(state, *own)
    return out


SCAN_ARGUMENTS = "Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor? beta, Tensor? rates"
_STEP = "Tensor state, Tensor state_slots, Tensor query_starts, Tensor seq_lens, Tensor counts"
causal_conv = define(
    f"causal_conv(Tensor x, Tensor weight, int dilation, {_STEP}) -> Tensor",
    causal_conv_reference,
    lambda x, *_: x.new_empty(x.shape),
)
state_scan = define(
    f"state_scan({SCAN_ARGUMENTS}, {_STEP}) -> Tensor",
    state_scan_reference,
    lambda query, key, value, *_: value.new_empty(value.shape),
)
