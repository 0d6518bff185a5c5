"""What is different under IPython."""

import re
import sys
from typing import Any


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
    for number in [number for number, each in outputs.items() if isinstance(each, kind)]:
        del outputs[number]
    for names in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)):
        for name in [name for name, each in names.items() if isinstance(each, kind) and re.fullmatch(r"_+|_\d+", name)]:
            names[name] = None
    if isinstance(getattr(shell.last_execution_result, "result", None), kind):
        shell.last_execution_result.result = None
