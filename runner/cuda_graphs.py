"""Whole steps replay as CUDA graphs: a large model's step has a thousand kernels, and a graph launches them at once.

A graph repeats its kernels on the same addresses, with the same host values. So steps are padded to a few shapes, and
each shape has fixed buffers. Our kernels read the sequences' lengths on the device, so a mixed or speculative step
needs no piecewise graph that stops at attention. Only `CudaCapture` knows the device.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compile_engine.errors import logger
from compile_engine.metadata.builder import Arrays, PersistentBatch
from compile_engine.metadata.fields import numbered_name
from compile_engine.metadata.graph_inputs import SteeringTable
from compile_engine.metadata.model_spec import HookPoint
from compile_engine.metadata.padding import GraphShape, dummy_chunk, next_size
from compile_engine.metadata.plan import BLOCK_SIZE, StepPlan
from compile_engine.metadata.step import DeviceBuffer, StepMetadata, own_storage, upload
from compile_engine.runner.forward import forward
from compile_engine.runner.model import CompiledModel

# A capture takes a function that has run before, and returns one that repeats what it does.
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
    """The graphs of one capture share their working memory, since one runs at a time and none leaves a result there."""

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
    buffer: DeviceBuffer
    replay: Callable[[], Any]


class _PaddedStep(NamedTuple):
    shape: GraphShape
    arrays: Arrays  # without the block tables, which all graphs share
    num_logit_rows: int  # before padding
    batch: PersistentBatch | None  # advances `arrays`, if the step is decodes alone


def _up_to(sizes: Sequence[int], most: int) -> list[int]:
    """Returns the sizes up to the first that is at least `most`."""
    largest = next_size(sizes, most) or sizes[-1]
    return [size for size in sizes if size <= largest]


def hook_bytes(points: Sequence[HookPoint], sequences: int, itemsize: int) -> int:
    """Returns the size of the steering tables and the graphs' activations, which the profiled step does not have."""
    steering = sum((sequences + 1) * point.shape[-1] for point in points)
    activations = sum(_MIXED_SIZES[-1] * math.prod(point.shape) for point in points)
    return (steering + activations) * itemsize


class StepGraphs:
    """With several ranks, each has the same plans, and so captures the same graphs at the same time."""

    def __init__(self, model: CompiledModel, config: GraphConfig) -> None:
        self._model = model
        self._config = config
        self._decode_sizes = _up_to(_DECODE_SIZES, config.sequences)
        self._mixed_sizes = _up_to(_MIXED_SIZES, config.tokens)
        self.captures = 0
        self._has_warned = False
        self._last_step: _PaddedStep | None = None

        max_rows = max(self._decode_sizes[-1], config.draft_tokens)
        self._logits = torch.empty(max_rows, model.spec.num_logits, dtype=torch.float32, device=model.device)
        max_tokens = max(self._decode_sizes[-1], self._mixed_sizes[-1])
        self.activations = [  # of the last replay
            model.weights[SteeringTable(number)].new_empty(max_tokens, *point.shape)
            for number, point in enumerate(model.spec.hook_points)
        ]
        max_blocks = -(-max(config.length, self._mixed_sizes[-1]) // BLOCK_SIZE)
        self._new_tables(min(max_blocks, _WIDEST_AT_FIRST))

    def shapes(self, adapter_ranks: Collection[int], max_adapters: int) -> list[GraphShape]:
        """Returns all shapes that steps with such adapters can have. The first is largest, so all fit its memory."""
        uses = [(0, 0), *itertools.product(adapter_ranks, range(1, max_adapters + 1))]
        shapes = set()
        for mixed, sizes in ((False, self._decode_sizes), (True, self._mixed_sizes)):
            for size, (adapter_rank, num_adapters) in itertools.product(sizes, uses):
                if num_adapters <= size:
                    shapes.add(self._shape(size, mixed, adapter_rank, num_adapters))
        return sorted(shapes, reverse=True)

    def run(self, plan: StepPlan, fill_in_tokens: Callable[[Tensor], None]) -> Tensor | None:
        """Returns the logits that the plan wants, or None if it is no step for a graph."""
        step = self._advanced(plan) or self._built(plan)
        graph = self.graph(step.shape) if step else None
        if step is None or graph is None:
            return None
        graph.buffer.fill(step.arrays)
        fill_in_tokens(graph.buffer.tensors["token_ids"])
        graph.replay()
        self._last_step = step
        return self._logits[: step.num_logit_rows]

    def graph(self, shape: GraphShape) -> _Graph | None:
        """Returns the graph of this shape, which it captures at the first call. Returns None if capturing fails."""
        if self._weights_version != self._model.weights.version:  # a RoPE table or the adapters' memory has moved
            self._drop_graphs()
        if shape not in self._graphs and not self._has_failed and (graph := self._record(shape)):
            self._graphs[shape] = graph
        return self._graphs.get(shape)

    def _advanced(self, plan: StepPlan) -> _PaddedStep | None:
        """Returns the last step, advanced to this plan, if the plan is the next decode of the same sequences."""
        step = self._last_step
        self._last_step = None
        if step is None or step.batch is None or (new := step.batch.advance(plan)) is None:
            return None
        if new.rows:
            entries = upload([new.rows, new.columns, *new.block_ids], torch.int64, self._tables.device)
            self._tables[:, entries[0], entries[1]] = entries[2:]
        return step

    def _built(self, plan: StepPlan) -> _PaddedStep | None:
        """Builds and pads the plan's arrays and uploads its block tables, if some shape fits it."""
        num_tokens = plan.num_tokens
        num_sequences = len(plan.chunks)
        mixed = num_tokens > num_sequences
        size = next_size(self._mixed_sizes if mixed else self._decode_sizes, num_tokens)
        if size is None or any(plan.columns.pooling_rows) or plan.has_other_vocabulary:
            return None
        shape = self._shape(size, mixed, plan.adapter_rank, len(plan.adapters))
        step = self._model.builder.arrays(plan)
        num_logit_rows = len(step.layout.logit_rows)
        if num_logit_rows > shape.rows or num_sequences + mixed > shape.sequences:
            return None

        tables = self._pop_tables(step.arrays)
        width = tables[0].shape[1]
        if width > self._tables.shape[2]:
            self._new_tables(2 * width)
        # What earlier steps left in the rest of the tables are valid blocks, which only padding reads.
        self._tables[:, :num_sequences, :width] = upload(tables, torch.int64, self._tables.device)
        arrays = shape.pad(step).arrays
        batch = PersistentBatch(plan, arrays, self._tables.shape[2]) if PersistentBatch.can_persist(plan) else None
        return _PaddedStep(shape=shape, arrays=arrays, num_logit_rows=num_logit_rows, batch=batch)

    def _shape(self, tokens: int, mixed: bool, adapter_rank: int, num_adapters: int) -> GraphShape:
        if not num_adapters:
            adapters = 0
        elif mixed:
            adapters = _MANY_ADAPTERS
        else:  # the nearest power of four, which the LoRA kernels' grids follow
            adapters = 4 ** ((num_adapters - 1).bit_length() // 2)
        return GraphShape(
            tokens=tokens,
            sequences=min(tokens, self._decode_sizes[-1]) + mixed,  # a mixed step has its dummy chunk too
            rows=min(tokens, len(self._logits)),
            mixed=mixed,
            adapter_rank=next_size(_RANKS, adapter_rank) or 0,
            adapters=adapters,
        )

    def _new_tables(self, width: int) -> None:
        """Allocates the block tables that all graphs share. A step uploads only the part that it uses."""
        shape = (len(self._model.spec.kv_groups), self._decode_sizes[-1] + 1, -(-width // 8) * 8)
        self._tables = torch.zeros(shape, dtype=torch.int64, device=self._model.device)
        self._drop_graphs()

    def _drop_graphs(self) -> None:
        self._graphs: dict[GraphShape, _Graph] = {}
        self._has_failed = False
        self._capture = self._config.new_capture()
        self._weights_version = self._model.weights.version

    def _pop_tables(self, arrays: Arrays) -> list[np.ndarray]:
        return [arrays.pop(numbered_name("block_tables", group)) for group in range(len(self._tables))]

    def _record(self, shape: GraphShape) -> _Graph | None:
        """Captures a graph on padding alone: a capture runs the step, which would advance a recurrent state again."""
        model = self._model
        dummy = model.builder.arrays(StepPlan((dummy_chunk(1),)))
        self._pop_tables(dummy.arrays)
        layout, arrays = shape.pad(dummy)
        buffer = DeviceBuffer(arrays, model.device)
        tensors = dict(buffer.tensors)
        for group, table in enumerate(self._tables):
            tensors[numbered_name("block_tables", group)] = table[: shape.sequences]
        step = StepMetadata.of(layout, {name: own_storage(tensor) for name, tensor in tensors.items()})
        run = functools.partial(_run_into, model, step, self._logits, self.activations)

        run()  # whatever compiles or tunes must do so now
        graph = None
        reason = "another rank's capture failed"
        try:
            graph = _Graph(buffer, self._capture(run))
        except RuntimeError as error:
            reason = str(error)
        # A rank without the graph would not pad, and so all-reduce other sizes than its peers.
        self._has_failed = model.communicator.any(graph is None, model.device)
        if self._has_failed:
            if not self._has_warned:
                logger.warning("A CUDA graph could not be captured, so steps that lack one run slower: %s", reason)
            self._has_warned = True
            return None
        self.captures += 1
        return graph


def _run_into(model: CompiledModel, step: StepMetadata, logits: Tensor, activations: Sequence[Tensor]) -> None:
    """Runs a step, and copies its logits and activations to the first rows of these buffers."""
    output = forward(model, step)
    for buffer, rows in zip(activations, output.activations(), strict=True):
        buffer[: len(rows)].copy_(rows)
    start = 0
    for rows in output.logits():
        logits[start : start + len(rows)].copy_(rows)
        start += len(rows)
