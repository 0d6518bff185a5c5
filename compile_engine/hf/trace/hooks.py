"""This module marks the outputs of the modules that `hook_points` names, through real forward hooks."""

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
    """Hooks the outermost modules that each pattern matches, and returns their paths.

    `model` must be our own copy.
    """
    modules = {}
    for path, module in model.named_modules():
        if path and not isinstance(module, nn.ModuleList):  # A list of modules is never called.
            modules[path] = module
    hooked_paths = []
    for pattern in patterns:
        matches = [path for path in modules if fnmatchcase(path, pattern)]
        if not matches:
            problem = f"hook_points has {ascii(pattern)[:200]}, which matches no module"
            raise RequestError(f"{problem}. The nearest are {nearest(pattern, modules)}.")
        inside_a_match = tuple(f"{path}." for path in matches)
        for path in matches:
            if not path.startswith(inside_a_match) and path not in hooked_paths:
                modules[path].register_forward_hook(partial(_mark_output, path))
                hooked_paths.append(path)
    return hooked_paths


def _mark_output(path: str, module: nn.Module, args: Any, output: Any) -> Any:
    """Marks a module's output. Of several outputs, it marks the first."""
    if isinstance(output, dict) and output:
        first_key = next(iter(output))
        output[first_key] = _marked(output[first_key], path)
        return output
    if isinstance(output, tuple | list) and output:
        items = list(output)
        items[0] = _marked(items[0], path)
        rebuild = getattr(output, "_make", type(output))  # A named tuple has `_make`.
        return rebuild(items)
    return _marked(output, path)


def _marked(output: Any, path: str) -> Tensor:
    if not isinstance(output, Tensor) or not output.is_floating_point():
        raise RequestError(f"{path} cannot be a hook point: its output is no tensor of floats.")
    return hook_marker(output, path)


def check_marks(graph: GraphModule, paths: Sequence[str]) -> None:
    """Refuses a hook point that has not left exactly one marker, and moves each marker out of its module."""
    all_markers = calls(graph, hook_marker)
    for path in paths:
        markers = [node for node in all_markers if node.args[1] == path]
        if not markers:
            raise RequestError(f"{path} cannot be a hook point: no text passes through it.")
        if len(markers) > 1:
            raise RequestError(f"{path} cannot be a hook point: it runs {len(markers)} times in a step.")
        # As a node of the parent module, the marker follows whatever a pass appends to this one.
        markers[0].meta["module"] = path.rpartition(".")[0]
