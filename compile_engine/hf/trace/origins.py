"""This module notes where each node of a trace came from: its module, its line of source and its layer."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from compile_engine.errors import UnsupportedModelError
from compile_engine.ops.markers import MIXER_MARKERS
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import calls

_LIBRARY_FILE = re.compile(r"/torch/|-packages/kernels/|hub_kernels|compile_engine/(hf|ops)/|/ops/\w+\.py")
_STACK_FRAME = re.compile(r'File "([^"]+)", line (\d+), in \S+\n *(.*)')
_LIST_ELEMENT = re.compile(r"(.*?)\.\d+(?=\.|$)")


class _ListElement(NamedTuple):
    path: str  # An example is "model.layers.3".
    list_path: str  # An example is "model.layers".


def is_library_file(file: str) -> bool:
    """Tells whether a file is torch's or ours, so that its stack frames say nothing about the model."""
    return bool(_LIBRARY_FILE.search(file))


def note_origins(graph: GraphModule, mixer_ops: Sequence[Any]) -> None:
    """Replaces export's metadata of each node with ours, and lists the graph's layers.

    A layer is an element of a module list in which one of `mixer_ops` runs: attention,
    or a recurrent layer.
    """
    mixer_elements = filter(None, map(_outermost_list_element, calls(graph, *mixer_ops)))
    layer_lists = {element.list_path for element in mixer_elements}
    layer_numbers: dict[str, int] = {}
    for node in graph.graph.nodes:
        layer = None
        element = _outermost_list_element(node)
        if node.op == "call_function" and element and element.list_path in layer_lists:
            layer = layer_numbers.setdefault(element.path, len(layer_numbers))
        module_paths = _module_paths(node)
        module = module_paths[-1] if module_paths else None
        if layer is None and node.target in MIXER_MARKERS:
            raise UnsupportedModelError(f"The attention or recurrent layer {module} is not in a list of layers.")
        node.meta = {
            "val": node.meta.get("val"),
            "input": node.meta.get("input"),
            "module": module,
            "source": _source_line(node),
            "layer": layer,
        }
    info_of(graph).layers = list(layer_numbers)


def _module_paths(node: Node) -> list[str]:
    """Returns the paths of the modules that were running when the node was traced, outermost first."""
    stack = node.meta.get("nn_module_stack", {})
    return [path.removeprefix("root").lstrip(".") for path, _ in stack.values()]


def _outermost_list_element(node: Node) -> _ListElement | None:
    for path in _module_paths(node):
        if match := _LIST_ELEMENT.match(path):
            return _ListElement(path=match[0], list_path=match[1])
    return None


def _source_line(node: Node) -> str | None:
    """Returns the innermost line of the model's own code that led to the node, as "file:line: code"."""
    frames = _STACK_FRAME.findall(node.meta.get("stack_trace") or "")
    for file, line, code in reversed(frames):
        if not is_library_file(file):
            return f"{file.rpartition('/')[2]}:{line}: {code}"
    return None
