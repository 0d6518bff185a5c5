"""This module traces an assistant for the served model's target, and loads it into that model's workers."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from compile_engine.cache.store import Cache
from compile_engine.compiler.backends import is_compiled
from compile_engine.compiler.build import ModelBundle, build_spec
from compile_engine.compiler.loader import WorkerConfig
from compile_engine.compiler.manifest import Manifest
from compile_engine.compiler.weights import state_shard
from compile_engine.config import EngineConfig, PassConfig
from compile_engine.engine.background import CompileJob
from compile_engine.errors import RequestError
from compile_engine.executor.worker import Executor
from compile_engine.hf.draft_heads.assistant import OpenedAssistant, open_assistant
from compile_engine.hf.draft_heads.pinned import STATE_HOOK_POINT
from compile_engine.hf.pinned_model import PinnedModel, pin_model, read_pinned
from compile_engine.hf.source import open_model
from compile_engine.metadata.graph_inputs import Input, KVCache, RopeCacheInput
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.passes.adapters import adapt_matrices, adapt_vectors
from compile_engine.startup.cold_start import worker_config
from compile_engine.startup.resolve import ResolvedOptions

# An assistant takes no adapters.
_PASSES = PassConfig(hook_points=(STATE_HOOK_POINT,), disable_passes=(adapt_matrices.__name__, adapt_vectors.__name__))


class LoadedAssistant(NamedTuple):
    spec: ModelSpec
    nbytes: int  # that it adds to the first rank
    compile_job: CompileJob | None


class _Traced(NamedTuple):
    assistant: OpenedAssistant
    bundle: ModelBundle
    spec: ModelSpec


def load_assistant(
    served: PinnedModel,
    manifest: Manifest,
    executor: Executor,
    config: EngineConfig,
    resolved: ResolvedOptions,
    cache: Cache,
) -> LoadedAssistant:
    """Loads the assistant that `speculative` names. `manifest` is the served model's."""

    def load(pinned: PinnedModel) -> LoadedAssistant:
        with _traced(pinned, served, manifest, config, cache) as traced:
            defers_compile = resolved.compiles_in_background and not is_compiled(traced.spec, cache)
            configs = _worker_configs(traced, manifest.spec, config, defers_compile)
            nbytes = executor.load_drafter(configs, traced.assistant.source)
        compile_job = CompileJob(traced.spec, config) if defers_compile else None
        return LoadedAssistant(traced.spec, nbytes, compile_job)

    return read_pinned(config.speculation.draft_model, EngineConfig(), load)


def trace_assistant(served: PinnedModel, manifest: Manifest, config: EngineConfig, cache: Cache) -> ModelSpec:
    """Returns the spec that `load_assistant` would load, and leaves it in the compile cache."""
    pinned = pin_model(config.speculation.draft_model, EngineConfig())
    with _traced(pinned, served, manifest, config, cache) as traced:
        return traced.spec


@contextmanager
def _traced(
    pinned: PinnedModel, served: PinnedModel, manifest: Manifest, config: EngineConfig, cache: Cache
) -> Iterator[_Traced]:
    """Yields the assistant while its files and the served model's are open."""
    with pinned.opened(EngineConfig()) as own_files, served.opened(config) as served_files:
        checkpoint = open_model(own_files.model, revision=None, trust_remote_code=False)
        checkpoint = dataclasses.replace(checkpoint, files=own_files.files)
        served_source = open_model(served_files.model, config.model.revision, config.model.trust_remote_code)
        assistant = open_assistant(checkpoint, served_source, manifest.spec)
        bundle = ModelBundle(assistant.source, manifest.target, _PASSES, wants_images=False)
        try:
            spec = build_spec(bundle, cache).spec
        except RequestError as error:  # its words would be taken for the served model's
            raise RequestError(f"The assistant {checkpoint.name} cannot be used: {error}") from None
        yield _Traced(assistant, bundle, spec)


def _borrowed(assistant: OpenedAssistant, spec: ModelSpec, served: ModelSpec) -> dict[Input, Input]:
    """Maps the KV caches and the RoPE tables to the served model's, and the embeddings if the ranks hold them alike."""
    borrowed: dict[Input, Input] = {}
    for source, _ in spec.inputs:
        if isinstance(source, KVCache | RopeCacheInput):
            borrowed[source] = source
    for weight in spec.weights:
        name = weight.names[0]
        if served_name := assistant.served_names.get(name):
            served_weight = dataclasses.replace(weight, names=(served_name,))
            if served_weight in served.weights and served.shards.get(served_name) == spec.shards.get(name):
                borrowed[weight] = served_weight
    return borrowed


def _worker_configs(
    traced: _Traced, served: ModelSpec, config: EngineConfig, defers_compile: bool
) -> list[WorkerConfig]:
    """Returns a config for each rank, which reads none of the borrowed weights."""
    assistant, bundle, spec = traced
    borrowed = _borrowed(assistant, spec, served)
    own_inputs = tuple((source, tensor) for source, tensor in spec.inputs if source not in borrowed)
    read_shard = partial(state_shard, bundle.source.read_weights, dataclasses.replace(spec, inputs=own_inputs))
    return [
        worker_config(bundle, spec, config, rank)._replace(
            read_state=partial(read_shard, rank), borrowed=borrowed, defers_compile=defers_compile
        )
        for rank in range(spec.ranks)
    ]
