"""Finds the first stage, and in it the first layer, at which the engine parts from the reference."""

import dataclasses
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, cast

import torch

from compile_engine.adapters.packing import PackedAdapter
from compile_engine.adapters.store import AdapterStore
from compile_engine.compiling.binding import bound_program
from compile_engine.compiling.build import Parts
from compile_engine.compiling.compilers import NoCompiler
from compile_engine.compiling.cut import cut
from compile_engine.compiling.layout import Layout
from compile_engine.compiling.program import CompiledProgram
from compile_engine.compiling.trace import trace
from compile_engine.devices import on_device
from compile_engine.executor import InProcess
from compile_engine.inspecting.reference import Values
from compile_engine.inspecting.replay import Errors, replay
from compile_engine.passes.inputs import AdapterIndex, RotaryTable, Weight
from compile_engine.passes.pipeline import run_passes
from compile_engine.scheduling.sequence import Variant
from compile_engine.service import Service

# A layer has parted once its error is this many times what it was in the last stage that was right.
_GROWTH, _NOISE = 20, 1e-6


class Culprit(NamedTuple):
    stage: str
    place: str


def locate(
    parts: Parts,
    service: Service,
    variant: Variant,
    sequences: Sequence[Sequence[int]],
    expected: Sequence[Values],
    tolerance: float,
) -> Culprit | None:
    """None if every stage is right."""
    tables = service.loop.call(lambda: service.loop.executor.each(attrgetter("rotary.tables"))[0])
    usual: Sequence[float] = [0.0] * len(expected[0].hidden)
    with on_device(torch.device(parts.target.device)):
        for stage, program in _programs(parts, service, variant):
            program.bind({RotaryTable(index): table for index, table in enumerate(tables)})
            AdapterStore(program, 1).hold({1: variant.adapter} if variant.adapter else {})
            errors = replay(program, sequences, expected, variant)
            if errors.logprobs > tolerance:
                return Culprit(stage, _place(errors, usual, program.layout))
            usual = errors.hidden
            del program  # with its copy of the weights, before the next stage has one
    return None


def _place(errors: Errors, usual: Sequence[float], layout: Layout) -> str:
    places = ["before the first layer", *(f"in layer {i} ({path})" for i, path in enumerate(layout.layers))]
    for place, error, before in zip(places, errors.hidden, usual, strict=True):
        if error > _GROWTH * max(before, _NOISE):
            return place
    return "in the head"


def _programs(parts: Parts, service: Service, variant: Variant) -> Iterator[tuple[str, CompiledProgram]]:
    """Each stage that can run the variant: the graphs op by op, and last the engine's own compiled blocks."""
    parts = dataclasses.replace(parts, target=dataclasses.replace(parts.target, ranks=1))
    graph = trace(parts.source.skeleton, parts.sites, parts.target, parts.calling)
    layouts = {"the trace": cut(graph)}
    for each in parts.passes:
        run_passes(graph, [each])
        layouts[f"the pass {each.__name__}"] = cut(graph)
    compiler, last = NoCompiler(parts.target.device), None
    for stage, layout in layouts.items():
        if _can_run(layout, variant) and _computation(layout) != last:
            last = _computation(layout)
            yield stage, bound_program(parts.assignment(layout), [compiler.compile(each) for each in layout.blocks])
    if isinstance(executor := service.loop.executor, InProcess):
        own = executor.worker.program
        yield executor.worker.compiler.culprit, bound_program(parts.assignment(own.layout), own.functions)


def _computation(layout: Layout) -> object:
    constants = {name: each.tolist() for name, each in layout.constants.items()}
    return layout.inputs, [each.identity for each in layout.blocks], layout.calls, constants


def _can_run(layout: Layout, variant: Variant) -> bool:
    sources = [source for source, _ in layout.inputs]
    if variant.spans[0].offset and not any(isinstance(each, RotaryTable) for each in sources):
        return False
    if variant.adapter is None:
        return True
    stacks = any(isinstance(each, Weight) and each.stacked for each in sources)
    return any(isinstance(each, AdapterIndex) for each in sources) and (
        stacks or not cast(PackedAdapter, variant.adapter).shares[0].vectors
    )
