"""The one record that describes a step to the program, and how its tensors reach a device without a sync."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 8  # numbers of 64 bits
_NUMPY_TYPES = {torch.uint8: np.uint8, torch.int64: np.int64, torch.float32: np.float32, torch.float64: np.float64}

# The record's tensors, all int64, and their shapes. A program's inputs refer to them by these names.
TENSOR_SHAPES: dict[str, tuple[str | int, ...]] = {
    "token_ids": ("tokens",),
    "positions": ("tokens",),
    "rotary_offsets": ("tokens",),
    "adapter_slots": ("tokens",),
    "slot_mapping": ("tokens",),
    "query_starts": ("bounds",),
    "seq_lens": ("sequences",),
    "state_slots": ("sequences",),
    "block_tables": ("sequences", "table_width"),
    "logit_rows": ("rows",),
    "counts": (4,),
}
PER_TOKEN = tuple(name for name, shape in TENSOR_SHAPES.items() if shape == ("tokens",))


def of_group(field: str, group: int) -> str:
    """The name of `slot_mapping` or `block_tables` for a group of layers."""
    return f"{field}_{group}" if group else field


class Counts(NamedTuple):
    """Bounds are enough, so one CUDA graph serves many steps: a decode may also stand among the prefills."""

    decodes: int
    longest_prefill: int  # chunk
    adapter_rank: int  # no adapter in the step has a larger one; 0 if there are none
    adapters: int = 1  # about so many; it only sizes grids


@dataclass(frozen=True, eq=False)
class StepMetadata:
    """The tokens of all sequences as one flattened batch, decodes first. The same record serves every kind of step.

    For each sequence, `seq_lens = context_lens + query_lens`.
    """

    token_ids: Tensor
    positions: Tensor  # each token's position in its own sequence
    rotary_offsets: Tensor  # the first row of the token's scaling in the stacked RoPE table
    adapter_slots: Tensor  # 0 is the base model
    slot_mapping: Tensor  # block * BLOCK_SIZE + place, where the token's K and V go; -1 for nowhere
    query_starts: Tensor  # sequence i owns the tokens [query_starts[i], query_starts[i + 1])
    seq_lens: Tensor
    state_slots: Tensor  # where each sequence's recurrent state is; -1 for nowhere
    block_tables: Tensor  # padded with zeros, which are never read
    logit_rows: Tensor  # the tokens whose logits are wanted, ascending
    # Host copies, so that slicing and launching never wait for a device.
    query_lens: tuple[int, ...]
    context_lens: tuple[int, ...]
    host_logit_rows: tuple[int, ...]
    num_decodes: int
    adapter_rank: int
    num_adapters: int
    extra: Mapping[str, Tensor]  # those of further groups of layers, and whatever the builder's extra steps add

    def tensor(self, name: str) -> Tensor:
        return self.extra[name] if name in self.extra else getattr(self, name)

    @property
    def num_tokens(self) -> int:
        return self.token_ids.shape[0]

    @property
    def num_decode_tokens(self) -> int:
        return self.num_decodes

    @property
    def num_prefill_tokens(self) -> int:
        return self.num_tokens - self.num_decodes

    @cached_property
    def counts(self) -> Tensor:
        """`Counts`, as a tensor on the host.

        Ops learn from it where the batch divides. As a shape or a guard, that would need a program for each case.
        """
        longest = max(self.query_lens[self.num_decodes :], default=0)
        counts = Counts(self.num_decodes, longest, self.adapter_rank, self.num_adapters)
        return torch.from_numpy(np.array(counts, np.int64))

    @cached_property
    def decode(self) -> "StepMetadata":
        return self._tokens(0, self.num_decodes)

    @cached_property
    def prefill(self) -> "StepMetadata":
        return self._tokens(self.num_decodes, self.num_tokens)

    def split(self, sizes: Sequence[int]) -> list["StepMetadata"]:
        """Micro-batches of these sizes. Run in this order, layer by layer, they compute what the whole step does."""
        assert sum(sizes) == self.num_tokens
        return [self._tokens(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]

    def _tokens(self, start: int, stop: int) -> "StepMetadata":
        """The record of the tokens [start, stop) as a step of their own. Nothing here waits for a device."""
        starts = list(accumulate(self.query_lens, initial=0))
        first = bisect_right(starts, start) - 1
        end = bisect_left(starts, stop) if stop > start else first
        bounds = [min(max(bound, start), stop) for bound in starts[first : end + 1]]
        rows = slice(bisect_left(self.host_logit_rows, start), bisect_left(self.host_logit_rows, stop))
        ends = self.query_starts[first + 1 : end + 1]
        extra = {name: x[first:end] if x.dim() > 1 else x[start:stop] for name, x in self.extra.items()}
        return StepMetadata(
            **{name: own_storage(getattr(self, name)[start:stop]) for name in PER_TOKEN},
            query_starts=self.query_starts[first : end + 1].clamp(start, stop) - start,
            # What comes after `stop` is not there yet, and what comes before `start` has become context.
            seq_lens=self.seq_lens[first:end] - (ends - stop).clamp(min=0),
            state_slots=own_storage(self.state_slots[first:end]),
            block_tables=own_storage(self.block_tables[first:end]),
            logit_rows=self.logit_rows[rows] - start,
            query_lens=tuple(b - a for a, b in pairwise(bounds)),
            context_lens=tuple(self.context_lens[i] + bounds[i - first] - starts[i] for i in range(first, end)),
            host_logit_rows=tuple(row - start for row in self.host_logit_rows[rows]),
            num_decodes=max(min(end, self.num_decodes) - first, 0),
            adapter_rank=self.adapter_rank,
            num_adapters=self.num_adapters,
            extra={name: own_storage(view) for name, view in extra.items()},
        )


def upload(values: Sequence[Any] | np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Through pinned memory: a copy from any other waits for all work that is queued."""
    host = torch.from_numpy(np.array(values, _NUMPY_TYPES[dtype]))
    if device.type == "cpu":
        return host
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def upload_all(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """Arrays of any dtypes, in one copy. They come out flat."""
    if device.type == "cpu":
        return {name: torch.from_numpy(array.reshape(-1)) for name, array in arrays.items()}
    *starts, size = accumulate((-(-array.nbytes // 16) * 16 for array in arrays.values()), initial=0)
    staging = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    staged = staging.numpy()
    bounds = list[int]()
    for array, start in zip(arrays.values(), starts, strict=True):
        staged[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        bounds += start, start + array.nbytes
    sizes = [stop - start for start, stop in pairwise([*bounds, size])]
    pieces = staging.to(device, non_blocking=True).split_with_sizes(sizes)[::2]
    return {
        name: piece.view(getattr(torch, arrays[name].dtype.name)) for name, piece in zip(arrays, pieces, strict=True)
    }


class Download:
    """A copy to the host. Waiting for it does not wait for the work that is queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._done = None
        if tensor.is_cuda:
            self._tensor = tensor.to("cpu", non_blocking=True)
            self._done = torch.cuda.Event()
            self._done.record()

    def wait(self) -> Tensor:
        if self._done:
            self._done.synchronize()
        return self._tensor.cpu()


def own_storage(view: Tensor) -> Tensor:
    """The same memory, as a tensor of its own. Compilers guard on a view's offset, and on which inputs alias."""
    return view if view.is_meta or not view.numel() else torch.from_dlpack(view)


class StepBuffer:
    """All integer arrays of a step in one tensor, so that they go over in one copy."""

    def __init__(self, arrays: Mapping[str, np.ndarray], device: torch.device) -> None:
        self._shapes = {name: array.shape for name, array in arrays.items()}
        spaces = [-(-array.size // _ALIGNMENT) * _ALIGNMENT for array in arrays.values()]
        *self._starts, size = accumulate(spaces, initial=0)
        self._flat = torch.empty(size, dtype=torch.int64, device=device)
        views = [self._flat[at : at + array.size] for array, at in zip(arrays.values(), self._starts, strict=True)]
        self.tensors = {name: own_storage(x.view(arrays[name].shape)) for name, x in zip(arrays, views, strict=True)}
        self.fill(arrays)

    def fill(self, arrays: Mapping[str, np.ndarray]) -> None:
        """With another step of the same shapes. `tensors` stay where they are."""
        assert {name: array.shape for name, array in arrays.items()} == self._shapes
        # A new one each time, since the last copy may be under way. torch keeps a pool of them.
        host = torch.empty(len(self._flat), dtype=torch.int64, pin_memory=self._flat.is_cuda)
        staged = host.numpy()
        for array, start in zip(arrays.values(), self._starts, strict=True):
            staged[start : start + array.size] = array.ravel()
        self._flat.copy_(host, non_blocking=True)
