"""From a model to its program spec: export, passes and partition, through the compile cache."""

import dataclasses
import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from compile_engine.cache.store import Cache, machine, source_digest
from compile_engine.compiler.compile_info import CompileInfo
from compile_engine.compiler.partition import partition
from compile_engine.compiler.saved_trace import restore_trace, save_trace
from compile_engine.config import PassConfig
from compile_engine.console import stage
from compile_engine.errors import CompileEngineError, UnsupportedModelError, first_line
from compile_engine.hf.meta_model import has_attention_hook
from compile_engine.hf.positions import PositionNumbering, numbering_of
from compile_engine.hf.rope import RopeModule, find_rope_modules
from compile_engine.hf.source import ModelSource
from compile_engine.hf.trace.export import trace
from compile_engine.hf.trace.fingerprint import fingerprint
from compile_engine.hf.trace.generation_check import check_generation
from compile_engine.hf.trace.images import find_image_sites, why_no_images
from compile_engine.hf.trace.recurrent import has_recurrent_layers
from compile_engine.hf.trace.wrappers import ExportSignature
from compile_engine.metadata.graph_inputs import CompileTarget, Task
from compile_engine.passes.graph.history import History
from compile_engine.passes.pipeline import EARLY, Pass, build_pipeline, run_passes

_FILE = "spec.pickle"
_TRACE = "trace.pickle"


@dataclass(frozen=True)
class ModelBundle:
    """All that is known of a model before it is traced."""

    source: ModelSource
    target: CompileTarget
    pass_config: PassConfig
    wants_images: bool = True

    @cached_property
    def rope_modules(self) -> list[RopeModule]:
        return find_rope_modules(self.source.meta_model)

    @cached_property
    def numbering(self) -> PositionNumbering:
        return PositionNumbering() if self.rope_modules else numbering_of(self.source.meta_model)

    @property
    def signature(self) -> ExportSignature:
        model = self.source.meta_model
        padded = self.source.task != Task.GENERATE and not (has_attention_hook(model) or has_recurrent_layers(model))
        return ExportSignature(self.source.task, self.numbering.offset, padded)

    @property
    def takes_images(self) -> bool:
        return self.wants_images and why_no_images(self.source.meta_model) is None

    @cached_property
    def spec_key(self) -> list[Any] | None:
        """None if only a trace can tell. What a user's pass does may depend on anything that it can reach."""
        return None if self.pass_config.extra_passes else self.key_after(self.passes)

    def key_after(self, passes: Sequence[Pass]) -> list[Any] | None:
        """Of the graph that these passes of ours leave."""
        if (model := fingerprint(self.source.meta_model)) is None:
            return None
        ours = source_digest("metadata", "ops", "passes", "hf", "compiler")
        names = [one.__name__ for one in passes]
        return [model, repr(self.target), names, self.pass_config.hook_points, machine(), ours]

    def trace(self) -> GraphModule:
        model = self.source.meta_model
        hook_points = self.pass_config.hook_points
        images = None
        with suppress(UnsupportedModelError):  # then it serves text, and a request with an image is told why
            images = find_image_sites(model, self.rope_modules) if self.takes_images else None
        return trace(model, self.rope_modules, self.target, self.signature, hook_points, images)

    def without_weights(self) -> "ModelBundle":
        source = dataclasses.replace(self.source, generation_fields=dict, read_state=dict.fromkeys)  # type: ignore[arg-type]
        return dataclasses.replace(self, source=source)

    @property
    def passes(self) -> list[Pass]:
        config = self.pass_config
        own = (config.extra_passes, config.disable_passes, bool(config.hook_points), self.takes_images)
        return build_pipeline(self.target, self.signature.padded, *own)


def build_spec(bundle: ModelBundle, cache: Cache) -> CompileInfo:
    if bundle.spec_key is None:  # the result keys the subgraphs
        return _build(bundle, cache=cache)
    built = list[CompileInfo]()

    def build(folder: Path) -> None:
        built[:] = built or [_build(bundle)]  # it is called again if the folder had no room
        (folder / _FILE).write_bytes(pickle.dumps(built[0]))

    with cache.entry("spec", bundle.spec_key, build) as folder:  # the cache is private, and holds code anyway
        return pickle.loads((folder / _FILE).read_bytes())._replace(traces=len(built))


def _build(bundle: ModelBundle, cache: Cache | None = None) -> CompileInfo:
    """With a `cache`, that keeps the graph as the user's passes get it."""
    history = History()
    passes = bundle.passes
    started = time.perf_counter()
    early = [graph_pass for graph_pass in passes if graph_pass in EARLY]
    key = bundle.key_after(early) if cache else None
    with stage("Tracing"):
        if saved := cache.read("trace", key) if cache and key else None:
            graph = restore_trace(saved[_TRACE], history)
        else:
            history.record(graph := bundle.trace(), trace, None, time.perf_counter() - started)
        try:
            if not saved:
                run_passes(graph, early, history)
                if cache and key:
                    cache.write("trace", key, {_TRACE: save_trace(graph, history)})
            run_passes(graph, passes[len(early) :], history)
            if not bundle.signature.padded:  # after the passes, whose refusals say more about layers of other kinds
                check_generation(bundle.source.meta_model, bundle.source.task)
            return CompileInfo(partition(graph), history.to_bytes(), traces=int(not saved))
        except CompileEngineError as error:
            error.graphs = history.stages
            raise
        except Exception as error:
            name = type(bundle.source.meta_model).__name__
            refusal = UnsupportedModelError(f"The graph of {name} cannot be rewritten: {first_line(error)}")
            refusal.graphs = history.stages
            raise refusal from error
