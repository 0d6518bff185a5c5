"""Marks the outputs of the modules that `hook_points` names, through real forward hooks."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from compile_engine.errors import RequestError, nearest
from compile_engine.ops.markers import hook_marker
from compile_engine.passes.graph.nodes import calls


def mark_hook_points(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """Edits `model`, which must be our own copy. A pattern takes the outermost modules that it matches."""
    modules = {path: module for path, module in model.named_modules() if path and not isinstance(module, nn.ModuleList)}
    paths: dict[str, None] = {}
    for pattern in patterns:
        found = [path for path in modules if fnmatchcase(path, pattern)]
        if not found:
            problem = f"hook_points has {ascii(pattern)[:200]}, which matches no module"
            raise RequestError(f"{problem}. The nearest are {nearest(pattern, modules)}.")
        paths |= {path: None for path in found if not any(path.startswith(f"{outer}.") for outer in found)}
    for path in paths:
        modules[path].register_forward_hook(partial(_mark, path))
    return list(paths)


def _mark(path: str, module: nn.Module, args: Any, output: Any) -> Any:
    """Of several outputs, the first."""
    key: Any = next(iter(output), None) if isinstance(output, dict) else 0
    first = output[key] if isinstance(output, dict | tuple | list) and output else output
    if not isinstance(first, Tensor) or not first.is_floating_point():
        raise RequestError(f"{path} cannot be a hook point: its output is no tensor of floats.")
    marked = hook_marker(first, path)
    if isinstance(output, dict):
        output[key] = marked
        return output
    if isinstance(output, Tensor):
        return marked
    return getattr(output, "_make", type(output))((marked, *output[1:]))


def check_marks(graph: GraphModule, paths: Sequence[str]) -> None:
    """Each module must have left one marker. That then counts as outside it, so it follows what a pass appends."""
    markers = calls(graph, hook_marker)
    for path in paths:
        own = [node for node in markers if node.args[1] == path]
        if len(own) != 1:
            reason = f"it runs {len(own)} times in a step" if own else "no text passes through it"
            raise RequestError(f"{path} cannot be a hook point: {reason}.")
        own[0].meta["module"] = path.rpartition(".")[0]
