"""This module gets the parts of the CPU kernels that a model needs, from a wheel, the cache or the compiler."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path

import torch

from compile_engine.cache.store import Cache, machine
from compile_engine.console import stage
from compile_engine.metadata.graph_inputs import CompileTarget
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.ops.cpu import native, prebuilt
from compile_engine.ops.cpu.parts import ALL, ATTENTION, CORE, LINEAR, LORA, QUANTIZED, SOURCE_OF_OP, Part, part_of

# The core takes over every op of the process, so it must not come after a model that lacks a part.
_has_gone_without = threading.Event()


def likely_parts(target: CompileTarget) -> list[Part]:
    """Lists the parts that any model needs on this target, which is known before a trace."""
    weight_dtype = torch.int8 if target.int8 else target.weight_dtype
    matmuls = part_of(QUANTIZED if target.quantized else LINEAR, weight_dtype)
    return [CORE, matmuls, part_of(ATTENTION, target.kv_dtype)]


def _needed_parts(spec: ModelSpec, target: CompileTarget) -> list[Part]:
    """Lists the parts that the first token needs. One for a rare dtype, as of a router, loads at its first call."""
    op_names = {op.split(".")[-2] for subgraph in spec.subgraphs for op, *_ in subgraph.ops}
    sources = {SOURCE_OF_OP[name] for name in op_names & SOURCE_OF_OP.keys()}
    likely = [part for part in likely_parts(target) if part.source in sources]
    untyped = [Part(source) for source in sorted(sources) if not source.typed_by and source != LORA]
    return list(dict.fromkeys([CORE, *likely, *untyped]))


def load_model_kernels(cache: Cache, spec: ModelSpec, target: CompileTarget) -> None:
    """Loads the parts that a model needs. That for adapters is built meanwhile if it is missing, and not awaited."""
    parts = _needed_parts(spec, target)
    lora = Part(LORA)
    if cache.has("kernels", _key(lora)):
        parts.append(lora)
    load_kernels(cache, parts)
    build_kernels_soon(cache, [lora])


def build_kernels_soon(cache: Cache, parts: Sequence[Part] = (CORE,)) -> None:
    """Starts building the parts on the cores that the caller leaves free, as when it traces a model."""
    if native.find_compiler() and not _prebuilt_folder():
        for part in native.missing(parts):
            cache.fill_soon("kernels", _key(part), partial(native.build, part))


def load_kernels(cache: Cache, parts: Sequence[Part] = (CORE,)) -> None:
    """Loads these parts now, and any other when it is first called. Without a compiler it may load none."""
    if folder := _prebuilt_folder():
        with suppress(OSError):  # it was built against a newer C library
            native.load(parts, lambda part: nullcontext(folder))
            return
    unbuilt = [part for part in native.missing(parts) if not cache.has("kernels", _key(part))]
    if not native.find_compiler():
        if not native.is_loaded() and (unbuilt or _has_gone_without.is_set()):
            _has_gone_without.set()
            return
        # The cache may be deleted meanwhile, and nothing could build them again.
        parts = [*parts, *(part for part in native.missing(ALL) if cache.has("kernels", _key(part)))]
    if unbuilt and cache.is_writable:  # or else each would be built twice
        with stage("Building the CPU kernels"):
            # Other threads build from the first part on, and this one from the last.
            build_kernels_soon(cache, unbuilt[:-1])
            for part in reversed(unbuilt):
                with _cached(cache, part):
                    pass
    native.load(parts, partial(_cached, cache))


def _cached(cache: Cache, part: Part) -> AbstractContextManager[Path]:
    return cache.entry("kernels", _key(part), partial(native.build, part))


def _prebuilt_folder() -> Path | None:
    return prebuilt.best_for_this_cpu(native.source_digest())


def _key(part: Part) -> list[object]:
    return [part.name, native.source_digest(), native.build_flags(), machine()]
