"""From a model's source to its rewritten graph, through the cache."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from compile_engine.compiling.binding import Assignment
from compile_engine.compiling.cache import Cache, machine, source_digest
from compile_engine.compiling.calling import Calling
from compile_engine.compiling.cut import cut
from compile_engine.compiling.layout import Layout
from compile_engine.compiling.trace import trace
from compile_engine.compiling.weights import state_of_rank
from compile_engine.errors import CompileEngineError, UnsupportedModelError, first_line
from compile_engine.models.fingerprint import fingerprint
from compile_engine.models.positions import Numbering, numbering_of
from compile_engine.models.rotary import RotarySite
from compile_engine.models.source import ModelSource
from compile_engine.models.tasks import has_attention_hook
from compile_engine.options import Options
from compile_engine.passes.history import History
from compile_engine.passes.inputs import Target
from compile_engine.passes.pipeline import Pass, pipeline, run_passes
from compile_engine.progress import stage
from compile_engine.runner.ranks import Ranks

_HISTORY = "history.zlib"


@dataclass(frozen=True)
class Parts:
    """All that is known of a model before it is traced."""

    source: ModelSource
    sites: Sequence[RotarySite]
    target: Target
    options: Options

    @cached_property
    def numbering(self) -> Numbering:
        return Numbering() if self.sites else numbering_of(self.source.skeleton)

    @property
    def calling(self) -> Calling:
        task = self.source.task
        return Calling(task, self.numbering.offset, task != "generate" and not has_attention_hook(self.source.skeleton))

    @property
    def passes(self) -> list[Pass]:
        options = self.options
        return pipeline(options.extra_passes, options.disable_passes, self.calling.padded, self.target)

    def assignment(self, layout: Layout, rank: int = 0) -> Assignment:
        read = partial(state_of_rank, self.source.read_weights, layout, rank)
        return Assignment(layout, self.target, self.options, Ranks(rank, layout.ranks), read, self.source.owns_weights)


class Rewritten(NamedTuple):
    layout: Layout
    history: bytes  # see passes/history.py
    traces: int


def rewritten(parts: Parts, cache: Cache) -> Rewritten:
    model: Any = fingerprint(parts.source.skeleton)
    # What a user's pass does may depend on anything that it can reach, so it is run. Its result keys the blocks.
    if model is None or parts.options.extra_passes:
        return _rewrite(parts)
    ours = source_digest("metadata", "ops", "passes", "models", "compiling")
    built = []

    def build(folder: Path) -> None:
        built.append(_rewrite(parts))
        built[0].layout.save(folder)
        (folder / _HISTORY).write_bytes(built[0].history)

    key = [model, repr(parts.target), [each.__name__ for each in parts.passes], machine(), ours]
    with cache.entry("layout", key, build) as folder:
        return Rewritten(Layout.read(folder), (folder / _HISTORY).read_bytes(), len(built))


def _rewrite(parts: Parts) -> Rewritten:
    history, passes, started = History(), parts.passes, time.perf_counter()
    with stage("Tracing"):
        graph = trace(parts.source.skeleton, parts.sites, parts.target, parts.calling)
        history.record(graph, trace, None, time.perf_counter() - started)
        try:
            run_passes(graph, passes, history)
            return Rewritten(cut(graph), history.to_bytes(), 1)
        except Exception as error:
            if parts.options.dump_dir:
                from compile_engine.inspecting.dump import dump_graphs

                dump_graphs(history.stages, parts.options.dump_dir)
            if isinstance(error, CompileEngineError):
                raise
            name = type(parts.source.skeleton).__name__
            raise UnsupportedModelError(f"The graph of {name} cannot be rewritten: {first_line(error)}") from error
