"""TEMPORARY: import from thread.py."""

from typing import Any

from compile_engine.engine.thread import EngineThread


def AsyncCore(scheduler: Any, executor: Any, on_gpu: bool = False) -> Any:
    return EngineThread(scheduler, executor, on_gpu=on_gpu, overlaps_steps=True)
