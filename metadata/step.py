"""`StepMetadata` describes a step to the model. Its tensors reach a device in one copy, which waits for nothing."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compile_engine.metadata.fields import Advance, Axis, field_named

_ALIGNMENT_BYTES = 64


class Counts(NamedTuple):
    """Ops learn from these numbers where the batch divides. As a shape or a guard, each case would need a program.

    Bounds are enough, so that one CUDA graph serves many steps: a decode may also stand among the prefills.
    """

    decodes: int
    longest_prefill: int  # chunk
    adapter_rank: int  # no adapter in the step has a larger one; 0 if there are none
    adapters: int = 1  # about so many; it only sizes grids


class StepLayout(NamedTuple):
    """The host keeps these numbers of a step, so that slicing and launching never wait for a device."""

    query_lens: tuple[int, ...]
    context_lens: tuple[int, ...]
    logit_rows: tuple[int, ...]
    num_decodes: int
    adapter_rank: int
    num_adapters: int

    @property
    def counts(self) -> Counts:
        return Counts(
            decodes=self.num_decodes,
            longest_prefill=max(self.query_lens[self.num_decodes :], default=0),
            adapter_rank=self.adapter_rank,
            adapters=self.num_adapters,
        )


@dataclass(frozen=True, eq=False)
class StepMetadata:
    """This record holds the tokens of all sequences as one flattened batch, decodes first, for every kind of step.

    Its tensors are declared in fields.py. Each can also be read as an attribute, as in `step.positions`.
    """

    layout: StepLayout
    tensors: Mapping[str, Tensor]

    @classmethod
    def of(cls, layout: StepLayout, tensors: Mapping[str, Tensor]) -> "StepMetadata":
        """Returns the record of these tensors, with the layout's `counts` added."""
        counts = torch.from_numpy(np.array(layout.counts, np.int64))
        return cls(layout, {**tensors, "counts": counts})

    def __getattr__(self, name: str) -> Tensor:
        if name != "tensors" and name in self.tensors:
            return self.tensors[name]
        raise AttributeError(f"The step has no tensor {name!r}.")

    @property
    def num_tokens(self) -> int:
        return sum(self.layout.query_lens)

    @cached_property
    def decode(self) -> "StepMetadata":
        return self._slice(0, self.layout.num_decodes)

    @cached_property
    def prefill(self) -> "StepMetadata":
        return self._slice(self.layout.num_decodes, self.num_tokens)

    def split(self, sizes: Sequence[int]) -> list["StepMetadata"]:
        """Returns micro-batches of these sizes. Run in this order, layer by layer, they compute what the step does."""
        assert sum(sizes) == self.num_tokens
        return [self._slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]

    def _slice(self, start: int, stop: int) -> "StepMetadata":
        """Returns the tokens [start, stop) as a step of their own. Nothing here waits for a device."""
        layout = self.layout
        query_starts = list(accumulate(layout.query_lens, initial=0))
        first = bisect_right(query_starts, start) - 1
        end = bisect_left(query_starts, stop) if stop > start else first
        rows = slice(bisect_left(layout.logit_rows, start), bisect_left(layout.logit_rows, stop))

        # What comes before `start` has become context, and what comes after `stop` is not there yet.
        bounds = [min(max(bound, start), stop) for bound in query_starts[first : end + 1]]
        context_lens = [layout.context_lens[i] + bounds[i - first] - query_starts[i] for i in range(first, end)]
        tokens_after = (self.query_starts[first + 1 : end + 1] - stop).clamp(min=0)

        tensors = {}
        for name, tensor in self.tensors.items():
            field = field_named(name)
            if field.advance == Advance.LENGTH:
                tensors[name] = tensor[first:end] - tokens_after.to(tensor.dtype)
            elif field.axis == Axis.TOKENS:
                tensors[name] = own_storage(tensor[start:stop])
            elif field.axis in (Axis.SEQUENCES, Axis.BLOCK_TABLE):
                tensors[name] = own_storage(tensor[first:end])
            elif field.axis == Axis.BOUNDS:
                tensors[name] = tensor[first : end + 1].clamp(start, stop) - start
            elif field.axis == Axis.LOGIT_ROWS:
                tensors[name] = tensor[rows] - start
            elif field.axis != Axis.COUNTS:
                raise NotImplementedError(f"A step with the field {name}, along {field.axis}, cannot be split.")

        sliced_layout = layout._replace(
            query_lens=tuple(upper - lower for lower, upper in pairwise(bounds)),
            context_lens=tuple(context_lens),
            logit_rows=tuple(row - start for row in layout.logit_rows[rows]),
            num_decodes=max(min(end, layout.num_decodes) - first, 0),
        )
        return StepMetadata.of(sliced_layout, tensors)


class DeviceBuffer:
    """A buffer holds arrays of any dtypes in one tensor on a device, so that they go over in one copy.

    The copy is from pinned memory, since one from any other waits for all work that is queued.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], device: torch.device) -> None:
        self._pins_memory = device.type == "cuda"
        self._formats = _formats(arrays)
        self._sizes: list[int] = []  # in bytes: of each array, and of the gap after it
        for array in arrays.values():
            self._sizes += [array.nbytes, -array.nbytes % _ALIGNMENT_BYTES]
        self._flat = self._staged(arrays).to(device, non_blocking=True)
        self.tensors: dict[str, Tensor] = {}
        pieces = self._flat.split_with_sizes(self._sizes)[::2]
        for (name, array), piece in zip(arrays.items(), pieces, strict=True):
            tensor = piece.view(getattr(torch, array.dtype.name))
            self.tensors[name] = tensor if array.ndim == 1 else tensor.view(array.shape)

    def fill(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Uploads other arrays of the same shapes and dtypes. `tensors` stay where they are."""
        assert _formats(arrays) == self._formats
        self._flat.copy_(self._staged(arrays), non_blocking=True)

    def _staged(self, arrays: Mapping[str, np.ndarray]) -> Tensor:
        # A new one each time, since the last copy may be under way. torch keeps a pool of them.
        staging = torch.empty(sum(self._sizes), dtype=torch.uint8, pin_memory=self._pins_memory)
        staged_bytes = staging.numpy()
        start = 0
        for array, gap in zip(arrays.values(), self._sizes[1::2], strict=True):
            staged_bytes[start : start + array.nbytes] = array.ravel().view(np.uint8)
            start += array.nbytes + gap
        return staging


def _formats(arrays: Mapping[str, np.ndarray]) -> list[tuple[str, tuple[int, ...], np.dtype]]:
    return [(name, array.shape, array.dtype) for name, array in arrays.items()]


def upload_all(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """Returns the arrays as tensors on the device. On a CPU, these share the arrays' memory."""
    if device.type == "cpu":
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
    return DeviceBuffer(arrays, device).tensors


def upload(values: Sequence[Any] | np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a copy of the values as a tensor on the device."""
    array = np.array(values, str(dtype).removeprefix("torch."))
    return upload_all({"values": array}, device)["values"]


class Download:
    """A download is a copy to the host. Waiting for it does not wait for the work that is queued after it."""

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
    """Returns the same memory as a tensor of its own. Compilers guard on a view's offset, and on which inputs alias."""
    if view.is_meta or not view.numel():
        return view
    return torch.from_dlpack(view)
