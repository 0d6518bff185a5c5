"""Decode steps as CUDA graphs. A step of a large model launches a thousand kernels, and a graph launches them at once.

A graph repeats its kernels on the same addresses, with the same host values. So steps are padded to a few shapes, and
each shape has fixed buffers. Only `CudaCapture` knows the device.
"""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_engine.errors import logger
from compile_engine.metadata.builder import arrays_in, record_of
from compile_engine.metadata.padding import next_size, with_decodes
from compile_engine.metadata.plan import PromptLogprobsSpec, StepPlan
from compile_engine.metadata.step import StepBuffer, upload
from compile_engine.runner.program import CompiledProgram

# Takes a function that it may run any number of times. Returns one that repeats what it did.
Capture = Callable[[Callable[[], Any]], Callable[[], Any]]

_BATCH_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), 256, 384, 512)
_TABLE_WIDTHS = tuple(64 * 4**power for power in range(8))  # blocks
_RANKS = (0, *(16 * 2**power for power in range(40)))
_ONE_CAPTURE = threading.Lock()  # in a process
_EVERY_ROW = PromptLogprobsSpec(0, (0,), 0)


class CudaCapture:
    """Its graphs share their working memory, since only one runs at a time and none leaves a result there."""

    def __init__(self) -> None:
        # torch's own stream for captures belongs to one device, and its cuBLAS workspace to whoever captured first.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, function: Callable[[], Any]) -> Callable[[], Any]:
        function()  # whatever compiles or tunes must do so now
        graph = torch.cuda.CUDAGraph()
        # Other threads may be using the device, to read an adapter. A capture that fails would keep its stream current.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with _ONE_CAPTURE, torch.cuda.stream(torch.cuda.current_stream()), capturing:
            function()
        return graph.replay


class _Graph(NamedTuple):
    buffer: StepBuffer
    replay: Callable[[], Any]


class DecodeGraphs:
    def __init__(
        self,
        program: CompiledProgram,
        caches: Sequence[Tensor],
        max_sequences: int,
        new_capture: Callable[[], Capture],
    ) -> None:
        self._program, self._caches, self._new_capture = program, caches, new_capture
        self.sizes = [size for size in _BATCH_SIZES if size <= (next_size(_BATCH_SIZES, max_sequences) or size)]
        self.captures, self._has_failed = 0, False
        self._builder = program.builder
        self._logits = torch.empty(self.sizes[-1], program.num_logits, dtype=torch.float32, device=program.device)
        self._graphs: dict[tuple[int, int, int], _Graph] = {}
        self._capture, self._version = new_capture(), program.version

    def run(self, plan: StepPlan) -> Tensor | None:
        """The logits that the plan wants, or None if it is no step for a graph."""
        size = next_size(self.sizes, len(plan.chunks))
        if size is None or plan.num_tokens > len(plan.chunks) or any(chunk.pooling_rows for chunk in plan.chunks):
            return None
        if self._version != self._program.version:  # a table or the adapters' memory has moved
            self._graphs.clear()
            self._capture, self._version = self._new_capture(), self._program.version
        width = next_size(_TABLE_WIDTHS, plan.longest_table)
        rank = next_size(_RANKS, plan.adapter_rank)
        assert width is not None and rank is not None
        if (size, width, rank) not in self._graphs:
            if self._has_failed:
                return None
            # On dummy chunks: a capture runs the step, which would advance a recurrent state once more.
            dummies = self._fields(with_decodes(StepPlan(()), size), width)
            try:
                self._graphs[size, width, rank] = self._record(dummies | {"adapter_rank": rank})
            except RuntimeError as error:  # a fault of the step itself is raised again when it runs without a graph
                logger.warning("A CUDA graph could not be captured, so steps that lack one run slower: %s", error)
                self._has_failed = True
                return None
        graph = self._graphs[size, width, rank]
        graph.buffer.fill(arrays_in(self._fields(with_decodes(plan, size), width)))
        graph.replay()
        rows = [row for row, chunk in enumerate(plan.chunks) for spec in (chunk.prompt_logprobs, chunk.sample) if spec]
        if rows == list(range(len(rows))):
            return self._logits[: len(rows)]
        return self._logits[upload(rows, torch.int64, self._logits.device)]

    def _fields(self, plan: StepPlan, width: int) -> dict[str, Any]:
        chunks = tuple(chunk._replace(sample=None, prompt_logprobs=_EVERY_ROW) for chunk in plan.chunks)
        return self._builder.fields(dataclasses.replace(plan, chunks=chunks, table_width=width))

    def _record(self, fields: dict[str, Any]) -> _Graph:
        buffer = StepBuffer(arrays_in(fields), self._program.device)
        metadata = record_of(fields, buffer.tensors)
        program, caches, out = self._program, self._caches, self._logits

        def step() -> None:
            row = 0
            for logits in program(metadata, caches).logits():
                out[row : row + len(logits)].copy_(logits)
                row += len(logits)

        self.captures += 1
        return _Graph(buffer, self._capture(step))
