"""Recurrent layers are two ops over a pool of state slots: a short convolution and a scan.

`state` has a float32 row for each slot, and the tensors after it are the step's metadata. A
sequence starts from zero if it has no context, whatever its slot holds, and so does one with the
slot -1, which is written nowhere. Like `write_kv`, the ops do not declare that they write to
`state`. Unlike it, they must run exactly once a step.

A state cannot take back a wrong draft token. So with a `tape`, a sequence's last `num_uncommitted`
tokens leave its state as it is, and their inputs go on its slot's tape. Its next step first replays
the first `num_replayed` of them, which were accepted. A slot's tape has the rows of each of the
op's TAPED_ARGUMENTS in turn.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from compile_engine.ops.registry import define

# A scan's matrices are stored in panels of so many columns, each of which stays in a core's L1
# cache.
STATE_PANEL = 32
TAPED_ARGUMENTS = ("x", "query", "key", "value", "log_decay", "beta")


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


def tape_sections(tape: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns a view of the tape for each input, as `[slots, tape tokens, ...]`."""
    row_sizes = [math.prod(rows.shape[1:]) for rows in inputs]
    tape_tokens = tape.shape[1] // sum(row_sizes)
    sections = tape.split([tape_tokens * size for size in row_sizes], 1)
    shapes = [(tape_tokens, *rows.shape[1:]) for rows in inputs]
    return [section.unflatten(1, shape) for section, shape in zip(sections, shapes, strict=True)]


class _Step(NamedTuple):
    """These are the last arguments of both ops."""

    state: Tensor
    state_slots: Tensor
    query_starts: Tensor
    seq_lens: Tensor
    counts: Tensor
    tape: Tensor | None = None
    num_replayed: Tensor | None = None
    num_uncommitted: Tensor | None = None


def _by_sequence(
    advance: Callable[..., tuple[Tensor, Tensor]], inputs: Sequence[Tensor], out: Tensor, step: _Step
) -> Tensor:
    """Fills `out`. `advance` takes one sequence's state and rows of `inputs`, and returns its result and next state."""
    starts = step.query_starts.tolist()
    sections = [] if step.tape is None else tape_sections(step.tape, inputs)
    for sequence, slot in enumerate(step.state_slots.tolist()):
        start, stop = starts[sequence : sequence + 2]
        if stop <= start:
            continue
        state = step.state[slot] if slot >= 0 else torch.zeros_like(step.state[0])
        if step.seq_lens[sequence] == stop - start:  # it has no context
            state.zero_()
        if num_replayed := _count(step.num_replayed, sequence):
            state[:] = advance(state, *(section[slot, :num_replayed] for section in sections))[1]

        committed_stop = stop - _count(step.num_uncommitted, sequence)
        if start < committed_stop:
            result, next_state = advance(state, *(rows[start:committed_stop] for rows in inputs))
            out[start:committed_stop] = result
            state[:] = next_state
        if committed_stop < stop:
            uncommitted = [rows[committed_stop:stop] for rows in inputs]
            out[committed_stop:stop] = advance(state, *uncommitted)[0]
            for section, rows in zip(sections, uncommitted, strict=True):
                section[slot, : len(rows)] = rows
    return out


def _count(counts: Tensor | None, sequence: int) -> int:
    return 0 if counts is None else int(counts[sequence])


def causal_conv_reference(x: Tensor, weight: Tensor, dilation: int, *step: Tensor) -> Tensor:
    """Computes a depthwise convolution, with no bias or activation."""

    def advance(state: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        return convolve(state, rows, weight, dilation)

    return _by_sequence(advance, [x], x.new_empty(x.shape), _Step(*step))


def state_scan_reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    rates: Tensor | None,
    *step: Tensor,
) -> Tensor:
    def advance(
        state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return scan(state, query, key, value, log_decay, beta, rates)

    inputs = [rows for rows in (query, key, value, log_decay, beta) if rows is not None]
    return _by_sequence(advance, inputs, value.new_empty(value.shape), _Step(*step))


SCAN_ARGUMENTS = "Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor? beta, Tensor? rates"
_STEP = (
    "Tensor state, Tensor state_slots, Tensor query_starts, Tensor seq_lens, Tensor counts, "
    "Tensor? tape=None, Tensor? num_replayed=None, Tensor? num_uncommitted=None"
)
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
