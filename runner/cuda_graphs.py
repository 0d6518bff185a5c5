"""Whole steps as CUDA graphs. A step of a large model launches a thousand kernels, and a graph launches them at once.

A graph repeats its kernels on the same addresses, with the same host values. So steps are padded to a few shapes, and
each shape has fixed buffers. Our kernels read the sequences' lengths on the device, so a mixed or speculative step
needs no piecewise graph that stops at attention. Only `CudaCapture` knows the device.
"""

import math
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compile_engine.errors import logger
from compile_engine.metadata.builder import Fields, arrays_in, record_of
from compile_engine.metadata.graph_inputs import SteeringTable
from compile_engine.metadata.padding import GraphShape, dummy_chunk, next_size, padded_fields
from compile_engine.metadata.persistent_batch import advance, follows
from compile_engine.metadata.plan import BLOCK_SIZE, StepPlan
from compile_engine.metadata.program_spec import HookPoint
from compile_engine.metadata.step import StepBuffer, of_group, own_storage, upload
from compile_engine.runner.program import CompiledProgram

# Takes a function, which has run before. Returns one that repeats what it does.
Capture = Callable[[Callable[[], Any]], Callable[[], Any]]

_DECODE_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), 256, 384, 512)
# A larger step keeps a GPU busy for as long as its launches take.
_MIXED_SIZES = (4, 8, 16, 32, 48, 64, 96, 128, *range(192, 512, 64), 512, 640, 768)
_RANKS = (0, *(16 * 2**power for power in range(40)))
_MANY_ADAPTERS = 16
_WIDEST_AT_FIRST = 2**13  # blocks
_ONE_CAPTURE = threading.Lock()  # in a process


class GraphConfig(NamedTuple):
    new_capture: Callable[[], Capture]
    sequences: int  # the most in a step, as the next two are
    tokens: int
    draft_tokens: int
    length: int  # of the base model's longest sequence


class CudaCapture:
    """Its graphs share their working memory, since only one runs at a time and none leaves a result there."""

    def __init__(self) -> None:
        # torch's own stream for captures belongs to one device, and its cuBLAS workspace to whoever captured first.
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, function: Callable[[], Any]) -> Callable[[], Any]:
        graph = torch.cuda.CUDAGraph()
        # Other threads may be using the device, to read an adapter. A capture that fails would keep its stream current.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with _ONE_CAPTURE, torch.cuda.stream(torch.cuda.current_stream()), capturing:
            function()
        return graph.replay


class _Graph(NamedTuple):
    buffer: StepBuffer
    replay: Callable[[], Any]


class _Batch(NamedTuple):
    """It persists for as long as the same sequences decode."""

    plan: StepPlan
    shape: GraphShape
    arrays: dict[str, np.ndarray]
    rows: int  # of logits


def _up_to(sizes: Sequence[int], most: int) -> list[int]:
    return [size for size in sizes if size <= (next_size(sizes, most) or size)]


def hook_bytes(points: Sequence[HookPoint], sequences: int, itemsize: int) -> int:
    """The steering tables and the graphs' activations, which the profiled step does not have."""
    numbers = ((sequences + 1) * point.shape[-1] + _MIXED_SIZES[-1] * math.prod(point.shape) for point in points)
    return sum(numbers) * itemsize


class StepGraphs:
    """With several ranks, each has the same plans, and so captures the same graphs at the same time."""

    def __init__(self, program: CompiledProgram, caches: Sequence[Tensor], config: GraphConfig) -> None:
        self._program = program
        self._caches = caches
        self._config = config
        self._builder = program.builder
        self._sizes = _up_to(_DECODE_SIZES, config.sequences), _up_to(_MIXED_SIZES, config.tokens)
        self.captures = 0
        self._has_warned = False
        self._last: _Batch | None = None
        rows = max(self._sizes[0][-1], config.draft_tokens)
        self._logits = torch.empty(rows, program.num_logits, dtype=torch.float32, device=program.device)
        tokens = max(sizes[-1] for sizes in self._sizes)
        self.activations = [  # of the last replay
            program.bound(SteeringTable(number)).new_empty(tokens, *point.shape)
            for number, point in enumerate(program.spec.hook_points)
        ]
        self._new_tables(min(-(-max(config.length, self._sizes[1][-1]) // BLOCK_SIZE), _WIDEST_AT_FIRST))

    def shapes(self, ranks: Collection[int], adapters: int) -> list[GraphShape]:
        """All that steps with up to so many adapters of these ranks can have. Others fit the memory of the first."""
        uses = [(0, 0), *((rank, count) for rank in ranks for count in range(1, adapters + 1))]
        sizes = [(size, bool(mixed)) for mixed, own in enumerate(self._sizes) for size in own]
        return sorted({self._shape(*size, *use) for size in sizes for use in uses if use[1] <= size[0]}, reverse=True)

    def run(self, plan: StepPlan, fill_in: Callable[[Tensor], None]) -> Tensor | None:
        """The logits that the plan wants, or None if it is no step for a graph. `fill_in` completes the token ids."""
        last = self._last
        self._last = None
        if last and follows(plan, last.plan) and max(plan.columns.context_len) < self._tables.shape[2] * BLOCK_SIZE:
            batch = last._replace(plan=plan)
            new = advance(last.arrays, plan, len(self._tables))
            if len(new.rows):
                entries = upload(np.vstack(new), torch.int64, self._tables.device)
                self._tables[:, entries[0], entries[1]] = entries[2:]
        elif (built := self._new_batch(plan)) is None:
            return None
        else:
            batch = built
        if (graph := self.graph(batch.shape)) is None:
            return None
        graph.buffer.fill(batch.arrays)
        fill_in(graph.buffer.tensors["token_ids"])
        graph.replay()
        self._last = batch
        return self._logits[: batch.rows]

    def _new_batch(self, plan: StepPlan) -> _Batch | None:
        """Uploads its block tables."""
        tokens = plan.num_tokens
        sequences = len(plan.chunks)
        size = next_size(self._sizes[tokens > sequences], tokens)
        if size is None or any(plan.columns.pooling_rows) or plan.has_other_vocabulary:
            return None
        shape = self._shape(size, tokens > sequences, plan.adapter_rank, len(plan.adapters))
        fields = self._builder.fields(plan)
        rows = len(fields["logit_rows"])
        width = fields["block_tables"].shape[1]
        if rows > shape.rows or sequences + shape.mixed > shape.sequences:
            return None
        if width > self._tables.shape[2]:
            self._new_tables(2 * width)
        arrays, tables = self._apart(padded_fields(fields, shape))
        # What earlier steps left in the rest of the tables are valid blocks, which only padding reads.
        self._tables[:, :sequences, :width] = upload(tables, torch.int64, self._tables.device)
        return _Batch(plan, shape, arrays, rows)

    def graph(self, shape: GraphShape) -> _Graph | None:
        """Captures it, if that has not been done."""
        if self._version != self._program.version:  # a RoPE table or the adapters' memory has moved
            self._drop_graphs()
        if shape not in self._graphs and not self._has_failed and (graph := self._record(shape)):
            self._graphs[shape] = graph
        return self._graphs.get(shape)

    def _shape(self, tokens: int, mixed: bool, rank: int, adapters: int) -> GraphShape:
        """The adapters count as the nearest power of four, which the LoRA kernels' grids follow."""
        count = 0 if not adapters else _MANY_ADAPTERS if mixed else 4 ** ((adapters - 1).bit_length() // 2)
        sequences = min(tokens, self._sizes[0][-1]) + mixed
        return GraphShape(tokens, sequences, min(tokens, len(self._logits)), mixed, next_size(_RANKS, rank) or 0, count)

    def _new_tables(self, width: int) -> None:
        """All graphs share one set of block tables, of which a step uploads only the part that it uses."""
        shape = (self._program.num_groups, self._sizes[0][-1] + 1, -(-width // 8) * 8)
        self._tables = torch.zeros(shape, dtype=torch.int64, device=self._program.device)
        self._drop_graphs()

    def _drop_graphs(self) -> None:
        self._graphs: dict[GraphShape, _Graph] = {}
        self._has_failed = False
        self._capture, self._version = self._config.new_capture(), self._program.version

    def _apart(self, fields: Fields) -> tuple[dict[str, Any], list[Any]]:
        """The arrays for a graph's own buffer, and the block tables."""
        arrays = arrays_in(fields)
        return arrays, [arrays.pop(of_group("block_tables", group)) for group in range(len(self._tables))]

    def _record(self, shape: GraphShape) -> _Graph | None:
        """On padding alone: a capture runs the step, which would advance a recurrent state once more."""
        program = self._program
        caches = self._caches
        out = self._logits
        activations = self.activations
        fields = padded_fields(self._builder.fields(StepPlan((dummy_chunk(1),))), shape)
        buffer = StepBuffer(self._apart(fields)[0], program.device)
        tables = {of_group("block_tables", i): own_storage(x[: shape.sequences]) for i, x in enumerate(self._tables)}
        metadata = record_of(fields, buffer.tensors | tables)

        def step() -> None:
            row = 0
            outputs = program(metadata, caches)
            for kept, rows in zip(activations, outputs.activations(), strict=True):
                kept[: len(rows)].copy_(rows)
            for logits in outputs.logits():
                out[row : row + len(logits)].copy_(logits)
                row += len(logits)

        step()  # whatever compiles or tunes must do so now
        graph = None
        reason = "another rank's capture failed"
        try:
            graph = _Graph(buffer, self._capture(step))
        except RuntimeError as error:
            reason = str(error)
        # A rank without the graph would not pad, and so all-reduce other sizes than its peers.
        self._has_failed = program.communicator.any(graph is None, program.device)
        if self._has_failed:
            if not self._has_warned:
                logger.warning("A CUDA graph could not be captured, so steps that lack one run slower: %s", reason)
            self._has_warned = True
            return None
        self.captures += 1
        return graph
