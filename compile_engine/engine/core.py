"""TEMPORARY: import from thread.py."""

from typing import Any

from compile_engine.engine.thread import CLOSED, FORKED, OWN_THREAD, EngineThread  # noqa: F401

EngineCore: Any = lambda scheduler, executor, on_gpu=False: EngineThread(scheduler, executor, on_gpu=on_gpu)  # noqa: E731
