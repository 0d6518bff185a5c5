"""The first stage settles the options that depend on the device and on this process.

It reads no model.
"""

import sys
from dataclasses import dataclass

from compile_engine.cache.store import Cache
from compile_engine.compiler.stored_manifest import CheckpointKey, identify
from compile_engine.config import BACKGROUND, EngineConfig
from compile_engine.errors import logger
from compile_engine.hf.pinned_model import PinnedModel
from compile_engine.ops.cpu import native
from compile_engine.startup.device_policy import StepLimits, choose_device, schedules_ahead, step_limits


@dataclass(frozen=True, kw_only=True)
class ResolvedOptions:
    """The resolved options are what this start does, where the `EngineConfig` leaves that open or cannot be met.

    The dtypes and the context length depend on the model too, so they are resolved in the manifest.
    """

    device_type: str
    step_limits: StepLimits
    async_scheduling: bool
    compiles_in_background: bool
    checkpoint: CheckpointKey | None  # None if the cache can keep neither the model's weights nor its manifest
    # Once transformers is imported, the user may have patched it. A manifest must neither miss that
    # nor keep it.
    uses_manifest: bool


def resolve(pinned: PinnedModel, config: EngineConfig, cache: Cache) -> ResolvedOptions:
    device_type = choose_device(config.device.device, config.parallel).type
    return ResolvedOptions(
        device_type=device_type,
        step_limits=step_limits(device_type, config),
        async_scheduling=schedules_ahead(device_type, config),
        compiles_in_background=_compiles_in_background(device_type, config, cache),
        checkpoint=identify(pinned, config) if device_type == "cpu" else None,
        uses_manifest="transformers" not in sys.modules,
    )


def _compiles_in_background(device_type: str, config: EngineConfig, cache: Cache) -> bool:
    if config.compile.compile != BACKGROUND:
        return False
    if blocker := _background_blocker(device_type, config, cache):
        logger.info("The start waits for any compiling: %s.", blocker)
        return False
    return True


def _background_blocker(device_type: str, config: EngineConfig, cache: Cache) -> str | None:
    """Returns the reason why no other process can compile for this engine, if there is one."""
    options = config.compile
    if device_type != "cpu":
        return "a GPU compiles as it warms up"
    if options.backend is not None or options.warmup_shapes or options.dump_dir or options.debug:
        return "backend, warmup_shapes, dump_dir and debug are about the compiled program"
    if config.parallel.executor == "ray" or config.parallel.data_parallel_size > 1:
        return "ranks and replicas on Ray may have other caches"
    if not cache.is_writable:
        return "the compile cache cannot be written"
    if not native.find_compiler():
        return "there is no C++ compiler"
    return None
