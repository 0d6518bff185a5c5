"""Terminals and notebooks: progress bars, which show only for slow work, and what differs under IPython."""

import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from compile_engine.errors import logger

_DELAY_S = 0.5


def progress(items: Iterable[Any] | None, label: str, logged: bool = True, **options: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # a notebook without ipywidgets gets text bars, and a warning
        from tqdm.auto import tqdm

    if logged and not (sys.stderr and sys.stderr.isatty()):  # where no bar shows
        logger.info("%s...", label)
    return tqdm(items, desc=label, **{"disable": None, "leave": False, "delay": _DELAY_S, **options})


@contextmanager
def stage(label: str) -> Iterator[None]:
    """For one long piece of work that cannot say how far it is."""
    with progress(None, label, delay=0, bar_format="{desc}..."):
        yield


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return hasattr(_shell(), "kernel")


def drop_from_history(kind: type) -> None:
    """IPython keeps every value that a cell ever showed. For engines, that would keep the weights of each run."""
    shell = _shell()
    if shell is None:
        return
    outputs = shell.user_ns.get("Out", {})
    for number in [number for number, value in outputs.items() if isinstance(value, kind)]:
        del outputs[number]
    for names in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)):
        for name in [key for key, value in names.items() if isinstance(value, kind) and re.fullmatch(r"_+|_\d+", key)]:
            names[name] = None
    if isinstance(getattr(shell.last_execution_result, "result", None), kind):
        shell.last_execution_result.result = None
