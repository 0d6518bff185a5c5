"""A layout whose blocks are compiled and whose inputs are bound."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compile_engine.compiling.compilers import BlockFunction
from compile_engine.compiling.layout import Layout
from compile_engine.metadata.record import StepMetadata
from compile_engine.passes.inputs import Input, KVCache, Step

# Scoring a long prompt asks for rows times vocabulary logits, so the head runs on this many at a time.
_MAX_LOGITS = 1 << 24

# Is given each layer's number, or -1 for what comes before them, and the outputs of its block.
Observer = Callable[[int, Sequence[Tensor]], Any]


class CompiledProgram:
    def __init__(self, layout: Layout, functions: Sequence[BlockFunction], device: torch.device) -> None:
        self.layout, self.functions, self.device = layout, functions, device
        self.seconds = 0.0  # spent in it so far
        self.version = 0
        self._numbers = {source: number for number, (source, _) in enumerate(layout.inputs)}
        self._values: list[Any] = [None] * (layout.calls[-1].outputs[-1] + 1)
        self._fields = [(number, each.field) for each, number in self._numbers.items() if isinstance(each, Step)]
        caches = sorted((each.index, number) for each, number in self._numbers.items() if isinstance(each, KVCache))
        self._caches = [number for _, number in caches]
        last_use = {number: call for call in layout.calls for number in call.inputs if number >= len(layout.inputs)}
        self._calls = [
            (functions[call.block], call, [number for number in call.inputs if last_use.get(number) is call])
            for call in layout.calls
        ]

    @property
    def num_logits(self) -> int:
        return self.layout.num_logits

    @property
    def kv_blocks(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        specs = [self.layout.inputs[number][1] for number in self._caches]
        return [(tuple(map(int, spec.shape[1:])), spec.torch_dtype) for spec in specs]

    def bind(self, tensors: Mapping[Any, Tensor]) -> None:
        """Sets inputs that last from step to step. Those that the program does not have are skipped."""
        source: Input
        for source, tensor in tensors.items():
            if source in self._numbers and self.bound(source) is not tensor:
                self._values[self._numbers[source]] = tensor
                self.version += 1

    def bound(self, source: Input) -> Tensor:
        return self._values[self._numbers[source]]

    def __call__(
        self, metadata: StepMetadata, kv_caches: Sequence[Tensor], observer: Observer | None = None
    ) -> Iterator[Tensor]:
        started, values = time.perf_counter(), self._values.copy()
        for number, field in self._fields:
            values[number] = getattr(metadata, field)
        for number, cache in zip(self._caches, kv_caches, strict=True):
            values[number] = cache
        for function, call, dead in self._calls[:-1]:
            outputs = function([values[each] for each in call.inputs])
            for number, output in zip(call.outputs, outputs, strict=True):
                values[number] = output
            for number in dead:
                values[number] = None
            if observer:
                observer(-1 if call.layer is None else call.layer, outputs)
        self.seconds += time.perf_counter() - started
        return self._logits(values, metadata.logit_rows)

    def _logits(self, values: list[Any], rows: Tensor) -> Iterator[Tensor]:
        if Step("logit_rows") not in self._numbers:  # select_logit_rows has not run
            yield from [self._head(values)[rows]] if len(rows) else []
            return
        count = max(_MAX_LOGITS // self.layout.num_logits, 1)
        for start in range(0, len(rows), count):
            some = rows if len(rows) <= count else rows[start : start + count].clone()
            values[self._numbers[Step("logit_rows")]] = some
            yield self._head(values)

    def _head(self, values: list[Any]) -> Tensor:
        started, (function, call, _) = time.perf_counter(), self._calls[-1]
        logits = function([values[each] for each in call.inputs])[0]
        self.seconds += time.perf_counter() - started
        return logits
