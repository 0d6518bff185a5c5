"""This module takes a model to its program spec, by export, passes and partition, through the compile cache."""

import dataclasses
import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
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
from compile_engine.hf.draft_heads.head import DraftHead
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

_SPEC_FILE = "spec.pickle"
_TRACE_FILE = "trace.pickle"
# Our packages that shape a graph, or the entry that holds it.
GRAPH_SOURCES = ("cache", "compiler", "hf", "metadata", "ops", "passes")


@dataclass(frozen=True)
class ModelBundle:
    """A model bundle holds all that is known of a model before it is traced."""

    source: ModelSource
    target: CompileTarget
    pass_config: PassConfig
    wants_images: bool = True
    draft_feature_paths: Sequence[str] = ()  # these are among the hook points of `pass_config`
    has_assistant: bool = False  # what reads those features reads the model's KV cache too

    @cached_property
    def rope_modules(self) -> list[RopeModule]:
        return find_rope_modules(self.source.meta_model)

    @cached_property
    def numbering(self) -> PositionNumbering:
        if self.rope_modules:
            return PositionNumbering()
        return numbering_of(self.source.meta_model)

    @property
    def signature(self) -> ExportSignature:
        model = self.source.meta_model
        task = self.source.task
        runs_flattened = task == Task.GENERATE or has_attention_hook(model) or has_recurrent_layers(model)
        return ExportSignature(task, self.numbering.offset, padded=not runs_flattened)

    @property
    def takes_images(self) -> bool:
        return self.wants_images and why_no_images(self.source.meta_model) is None

    @property
    def passes(self) -> list[Pass]:
        return build_pipeline(
            self.target,
            padded=self.signature.padded,
            extra=self.pass_config.extra_passes,
            disabled=self.pass_config.disable_passes,
            hooked=bool(self.pass_config.hook_points),
            images=self.takes_images or isinstance(self.source.meta_model, DraftHead),
        )

    @cached_property
    def spec_key(self) -> list[Any] | None:
        """Returns the cache key of the program spec, or None if only a trace can tell what the spec is."""
        if self.pass_config.extra_passes:  # what a user's pass does may depend on anything that it can reach
            return None
        return self.key_after(self.passes)

    def key_after(self, passes: Sequence[Pass]) -> list[Any] | None:
        """Returns the cache key of the graph that these passes of ours leave, or None if only a trace can tell."""
        model_fingerprint = fingerprint(self.source.meta_model)
        if model_fingerprint is None:
            return None
        return [
            model_fingerprint,
            repr(self.target),
            [graph_pass.__name__ for graph_pass in passes],
            self.pass_config.hook_points,
            machine(),
            source_digest(*GRAPH_SOURCES),
        ]

    def trace(self) -> GraphModule:
        model = self.source.meta_model
        image_sites = None
        with suppress(UnsupportedModelError):  # then it serves text, and a request with an image is told why
            if self.takes_images:
                image_sites = find_image_sites(model, self.rope_modules)
        return trace(model, self.rope_modules, self.target, self.signature, self.pass_config.hook_points, image_sites)

    def without_weights(self) -> "ModelBundle":
        """Returns a bundle that holds neither the checkpoint nor the user's model."""
        return dataclasses.replace(self, source=self.source.without_files())


def build_spec(bundle: ModelBundle, cache: Cache) -> CompileInfo:
    """Returns the model's program spec with its history, from the cache if possible."""
    if bundle.spec_key is None:
        # The compiled subgraphs are still cached, since their keys come from the result.
        return _build(bundle, trace_cache=cache)
    built: CompileInfo | None = None

    def build(folder: Path) -> None:
        nonlocal built
        if built is None:  # this is called again if the folder had no room
            built = _build(bundle, trace_cache=None)
        (folder / _SPEC_FILE).write_bytes(pickle.dumps(built))

    with cache.entry("spec", bundle.spec_key, build) as folder:
        info: CompileInfo = pickle.loads((folder / _SPEC_FILE).read_bytes())  # the cache is private, and holds code
    return info._replace(traces=0 if built is None else 1)


def _build(bundle: ModelBundle, trace_cache: Cache | None) -> CompileInfo:
    """Traces, rewrites and partitions the model.

    `trace_cache` keeps the graph as the user's passes get it.
    """
    history = History()
    passes = bundle.passes
    early_passes = [graph_pass for graph_pass in passes if graph_pass in EARLY]
    later_passes = passes[len(early_passes) :]
    key = None
    saved = None
    if trace_cache:
        key = bundle.key_after(early_passes)
        if key:
            saved = trace_cache.read("trace", key)

    with stage("Tracing"):
        if saved:
            graph = restore_trace(saved[_TRACE_FILE], history)
        else:
            started = time.perf_counter()
            graph = bundle.trace()
            history.record(graph, trace, None, time.perf_counter() - started)
        with _refusing_with_graphs(bundle, history):
            if not saved:
                run_passes(graph, early_passes, history)
                if trace_cache and key:
                    trace_cache.write("trace", key, {_TRACE_FILE: save_trace(graph, history)})
            run_passes(graph, later_passes, history)
            if not bundle.signature.padded:  # after the passes, whose refusals say more about layers of other kinds
                check_generation(bundle.source.meta_model, bundle.source.task)
            return CompileInfo(spec=partition(graph), history=history.to_bytes(), traces=0 if saved else 1)


@contextmanager
def _refusing_with_graphs(bundle: ModelBundle, history: History) -> Iterator[None]:
    """Makes any error of its body one of ours, which carries the graphs so far for a dump."""
    try:
        yield
    except CompileEngineError as error:
        error.graphs = history.stages
        raise
    except Exception as error:
        name = type(bundle.source.meta_model).__name__
        refusal = UnsupportedModelError(f"The graph of {name} cannot be rewritten: {first_line(error)}")
        refusal.graphs = history.stages
        raise refusal from error
