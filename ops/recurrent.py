"""Recurrent layers are two ops over a pool of state slots: a short convolution and a scan.

`state` has a float32 row for each slot, and the tensors after it are the step's metadata. A
sequence starts from zero if it has no context, whatever its slot holds, and so does one with the
slot -1, which is written nowhere. Like `write_kv`, the ops do not declare that they write to
`state`. Unlike it, they must run exactly once a step.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from compile_engine.ops.registry import define

# A scan's matrices are stored in panels of so many columns, each of which stays in a core's L1
# cache.
STATE_PANEL = 32


def conv_state_shape(channels: int, width: int, dilation: int) -> tuple[int, int]:
    """Returns the shape of a convolution's state, which holds the last inputs, oldest first."""
    return (max((width - 1) * dilation, 1), channels)


def scan_state_shape(heads: int, key_size: int, value_size: int) -> tuple[int, int, int, int]:
    return (heads, -(-value_size // STATE_PANEL), key_size, STATE_PANEL)


def convolve(past: Tensor, x: Tensor, weight: Tensor, dilation: int) -> tuple[Tensor, Tensor]:
    """Convolves one sequence, and returns the result and the next state.

    `x` is `[tokens, channels]`, and `weight` is `[channels, width]`.
    """
    inputs = torch.cat((past, x.float()))
    width = weight.shape[1]
    terms = []
    for tap in range(width):
        start = len(past) - (width - 1 - tap) * dilation
        terms.append(inputs[start : start + len(x)] * weight[:, tap].float())
    out = torch.stack(terms).sum(0).to(x.dtype)
    return out, inputs[len(x) :]


def scan(
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    rates: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Scans one sequence, and returns the result, which is shaped like `value`, and the next state.

    Each head has a matrix `[key_size, value_size]`. A token decays it, adds the outer product of
    its key and its value, and reads it with its query. `value` is `[tokens, heads, value_size]`,
    and adjacent heads may share a query and key.

    `log_decay` is `[tokens, heads, 1 or key_size]`, for each head (Mamba-2, gated delta rule) or
    row (KDA). With `rates`, shaped like the matrices, it is shaped like `value`, and an element's
    is their product (Mamba-1). `beta [tokens, heads]` selects the delta rule: the value added is
    beta times what the key does not yet retrieve.
    """
    heads, value_size = value.shape[1:]
    matrices = state.transpose(1, 2).flatten(2)[..., :value_size]  # [heads, key_size, value_size]
    query = _repeated_for(heads, query)[..., None]
    key = _repeated_for(heads, key)[..., None]
    outputs = []
    for token in range(len(value)):
        if rates is None:
            exponents = log_decay[token, :, :, None].float()
        else:
            time_steps = log_decay[token, :, None, :].float()
            exponents = time_steps * rates.float()
        matrices = matrices * exponents.exp()
        added = value[token].float()
        if beta is not None:
            retrieved = (key[token] * matrices).sum(1)
            added = (added - retrieved) * beta[token, :, None].float()
        matrices = matrices + key[token] * added[:, None]
        outputs.append((query[token] * matrices).sum(1))
    panels = functional.pad(matrices, (0, -value_size % STATE_PANEL)).unflatten(2, (-1, STATE_PANEL))
    return torch.stack(outputs).to(value.dtype), panels.transpose(1, 2)


def _repeated_for(heads: int, shared: Tensor) -> Tensor:
    """Returns queries or keys that adjacent heads share, in float32 and with a copy for each head."""
    return shared.float().repeat_interleave(heads // shared.shape[1], 1)


def _sequences(state: Tensor, slots: Tensor, query_starts: Tensor, seq_lens: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields each sequence's rows of the batch, and its state, which the caller updates in place."""
    starts = query_starts.tolist()
    for slot, start, stop, seq_len in zip(slots.tolist(), starts, starts[1:], seq_lens.tolist(), strict=False):
        if stop <= start:
            continue
        sequence_state = state[slot] if slot >= 0 else torch.zeros_like(state[0])
        if seq_len == stop - start:  # it has no context
            sequence_state.zero_()
        yield slice(start, stop), sequence_state


def causal_conv_reference(
    x: Tensor,
    weight: Tensor,
    dilation: int,
    state: Tensor,
    state_slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    counts: Tensor,
) -> Tensor:
    """Computes a depthwise convolution, with no bias or activation."""
    out = x.new_empty(x.shape)
    for rows, sequence_state in _sequences(state, state_slots, query_starts, seq_lens):
        result, next_state = convolve(sequence_state, x[rows], weight, dilation)
        out[rows] = result
        sequence_state[:] = next_state
    return out


def state_scan_reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    rates: Tensor | None,
    state: Tensor,
    state_slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    counts: Tensor,
) -> Tensor:
    out = value.new_empty(value.shape)
    for rows, sequence_state in _sequences(state, state_slots, query_starts, seq_lens):
        result, next_state = scan(
            sequence_state,
            query=query[rows],
            key=key[rows],
            value=value[rows],
            log_decay=log_decay[rows],
            beta=None if beta is None else beta[rows],
            rates=rates,
        )
        out[rows] = result
        sequence_state[:] = next_state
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
