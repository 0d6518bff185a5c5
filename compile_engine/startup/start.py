"""This module drives a start, from a model's name and the options to an engine that has run every kind of step once.

Each stage is a function in a module of its own name, and returns one frozen record. `config` is
always what the user asked for. What the engine has made of it is in those records.

A warm start imports no transformers, so the stages import `cold_start` and `storing` only where
they need them.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from compile_engine.cache.store import Cache
from compile_engine.config import EngineConfig
from compile_engine.errors import CompileEngineError, first_line
from compile_engine.frontend.local import LocalClient
from compile_engine.hf.pinned_model import PinnedModel, read_pinned
from compile_engine.ops.torch_private import without_callers_modes
from compile_engine.startup.assemble import assemble
from compile_engine.startup.describe import describe
from compile_engine.startup.drafters import start_drafter
from compile_engine.startup.load import load
from compile_engine.startup.resolve import resolve
from compile_engine.startup.size import size
from compile_engine.startup.warm_up import warm_up


def start_engine(model: Any, config: EngineConfig) -> LocalClient:
    """Starts an engine in this process, on one version of the model's files."""
    try:
        return read_pinned(model, config, partial(_start, config=config))
    except torch.OutOfMemoryError as error:
        advice = "If an earlier engine is still open, close() it."
        reason = f"The model does not fit the device. {advice} {first_line(error)}"
    except OSError as error:  # torch and transformers have temporary files of their own
        reason = f"The model cannot be loaded: {first_line(error)}"
    # This is raised outside the handlers, because the first error's frames hold all that was loaded
    # so far.
    raise CompileEngineError(reason)


def _start(pinned: PinnedModel, config: EngineConfig) -> LocalClient:
    with without_callers_modes(), ExitStack() as undo:
        cache = Cache()
        cache.remove_stale_scratch()
        resolved = resolve(pinned, config, cache)

        # Closing the files refuses the start if they have changed. Nothing reads them after that.
        with ExitStack() as open_files:
            model = describe(pinned, config, resolved, cache, open_files)
            workers = load(model, config, cache, undo)
        model = model.without_weights()

        drafter = start_drafter(pinned, model, workers, config, resolved, cache)
        caches = size(model, workers, config, resolved, drafter_bytes=drafter.nbytes if drafter else 0)
        program = warm_up(model, workers, caches, config, resolved)
        client = assemble(model, workers, caches, program, drafter, config, resolved, cache, undo)
        undo.pop_all()
        return client
