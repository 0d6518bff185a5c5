"""This module has the progress bars, which show only for slow work, and what differs under IPython."""

import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from compile_engine.errors import logger

_DELAY_S = 0.5


def progress(items: Iterable[Any] | None, label: str, logged: bool = True, **options: Any) -> Any:
    """Returns a tqdm bar, which `options` configure.

    With `logged`, the label is logged where no bar can show.
    """
    with warnings.catch_warnings(action="ignore"):  # a notebook without ipywidgets gets text bars, and a warning
        from tqdm.auto import tqdm

    if logged and not (sys.stderr and sys.stderr.isatty()):
        logger.info("%s...", label)
    arguments: dict[str, Any] = {"iterable": items, "desc": label, "disable": None, "leave": False, "delay": _DELAY_S}
    return tqdm(**arguments | options)


@contextmanager
def stage(label: str) -> Iterator[None]:
    """Shows a label during one long piece of work that cannot say how far it has come."""
    with progress(None, label, delay=0, bar_format="{desc}..."):
        yield


def _shell() -> Any:
    """Returns the running IPython shell, or None. It never imports IPython."""
    if "IPython" not in sys.modules:
        return None
    return sys.modules["IPython"].get_ipython()


def in_notebook() -> bool:
    return hasattr(_shell(), "kernel")


def drop_from_history(kind: type) -> None:
    """Removes the instances of a class from IPython's output history.

    IPython keeps every value that a cell ever showed. For engines, that would keep the weights of
    each run.
    """
    shell = _shell()
    if shell is None:
        return
    outputs = shell.user_ns.get("Out", {})
    for cell, value in list(outputs.items()):
        if isinstance(value, kind):
            del outputs[cell]
    for namespace in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)):
        for name, value in list(namespace.items()):
            if isinstance(value, kind) and re.fullmatch(r"_+|_\d+", name):
                namespace[name] = None
    if isinstance(getattr(shell.last_execution_result, "result", None), kind):
        shell.last_execution_result.result = None
