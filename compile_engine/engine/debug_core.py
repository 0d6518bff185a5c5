"""TEMPORARY: import from debug_thread.py."""

from typing import Any

from compile_engine.engine.debug_thread import DebugThread


def DebugCore(scheduler: Any, executor: Any, on_gpu: bool = False) -> Any:
    return DebugThread(scheduler, executor)
