"""This module records the graph after each pass, as text that needs no torch to read.

The record is cached, so a warm start can show it too.
"""

import inspect
import json
import operator
import zlib
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from compile_engine.ops.torch_private import OpOverload, expression
from compile_engine.passes.graph.graph_info import info_of

_SHORT_DTYPES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


class Line(NamedTuple):
    """A Line describes one node."""

    name: str
    op: str  # "input", "output", or a function such as "aten.add.Tensor"
    arguments: str  # for an input, what it stands for
    type: str
    inputs: tuple[str, ...]
    module: str | None
    source: str | None
    layer: int | None


class Stage(NamedTuple):
    """A Stage is the graph as the trace or one pass left it."""

    name: str
    description: str
    sites: int | None  # None for the trace
    seconds: float
    note: str  # the warning about a user pass that matched nothing, or not all that it looked for
    lines: list[Line]


class History:
    def __init__(self) -> None:
        self.stages: list[Stage] = []
        # Each node's last line, with the state of the node that it describes.
        self._last_lines: dict[Node, tuple[tuple[Any, ...], Line]] = {}

    def record(self, graph: GraphModule, step: Any, sites: int | None, seconds: float) -> None:
        """Adds a stage. `step` is the function that has just made or rewritten the graph."""
        size_names = {str(expression(size)): name for name, size in info_of(graph).sizes.items()}
        stage = Stage(
            name=step.__name__,
            description=inspect.getdoc(step) or "",
            sites=sites,
            seconds=seconds,
            note=getattr(step, "note", ""),
            lines=[self._current_line(node, size_names) for node in graph.graph.nodes],
        )
        self.stages.append(stage)

    def _current_line(self, node: Node, size_names: dict[str, str]) -> Line:
        """Reuses the node's line if the last pass left the node alone, as it does most nodes."""
        state = (node.target, node.args, node.kwargs, node.meta.get("val"))
        if node in self._last_lines:
            last_state, line = self._last_lines[node]
            if all(map(operator.is_, last_state, state)):
                return line
        line = _describe(node, size_names)
        self._last_lines[node] = (state, line)
        return line

    def to_bytes(self) -> bytes:
        """Stores each distinct line once. A stage refers to its lines by their numbers."""
        line_numbers: dict[Line, int] = {}
        stages = []
        for stage in self.stages:
            numbers = [line_numbers.setdefault(line, len(line_numbers)) for line in stage.lines]
            stages.append(stage._asdict() | {"lines": numbers})
        text = json.dumps([list(line_numbers), stages])
        return zlib.compress(text.encode(), level=1)


def read_stages(packed: bytes) -> list[Stage]:
    """Returns the stages that `History.to_bytes` has packed."""
    rows, stored_stages = json.loads(zlib.decompress(packed))
    lines = []
    for row in rows:
        line = Line(*row)
        lines.append(line._replace(inputs=tuple(line.inputs)))  # JSON has made it a list
    stages = []
    for fields in stored_stages:
        fields["lines"] = [lines[number] for number in fields["lines"]]
        stages.append(Stage(**fields))
    return stages


def _describe(node: Node, size_names: dict[str, str]) -> Line:
    return Line(
        name=node.name,
        op=_op_text(node),
        arguments=_arguments_text(node),
        type=type_text(node.meta.get("val"), size_names),
        inputs=tuple(source.name for source in node.all_input_nodes),
        module=node.meta.get("module"),
        source=node.meta.get("source"),
        layer=node.meta.get("layer"),
    )


def _op_text(node: Node) -> str:
    if node.op == "placeholder":
        return "input"
    if node.op == "output":
        return "output"
    if isinstance(node.target, OpOverload):
        return str(node.target).removesuffix(".default")
    module = getattr(node.target, "__module__", "torch").lstrip("_")
    name = getattr(node.target, "__name__", node.target)
    return f"{module}.{name}"


def _arguments_text(node: Node) -> str:
    if node.op == "placeholder":
        return repr(node.meta.get("input"))
    positional = [_argument_text(arg) for arg in node.args]
    keywords = [f"{key}={_argument_text(arg)}" for key, arg in node.kwargs.items()]
    return ", ".join(positional + keywords)


def _argument_text(argument: Any) -> str:
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_argument_text, argument))}]"
    if isinstance(argument, torch.device):
        return f"torch.{argument!r}"
    return repr(argument)


def type_text(fake: Any, size_names: dict[str, str]) -> str:
    """Returns a fake value's type, such as "f32[tokens, 64]". `size_names` has a name for each symbol."""
    if isinstance(fake, torch.Tensor):
        dtype = str(fake.dtype).removeprefix("torch.")
        kind = dtype.rstrip("0123456789")
        short_dtype = dtype.replace(kind, _SHORT_DTYPES.get(kind, kind))
        sizes = ", ".join(_size_text(size, size_names) for size in fake.shape)
        return f"{short_dtype}[{sizes}]"
    if isinstance(fake, list | tuple):
        items = ", ".join(type_text(item, size_names) for item in fake)
        return f"({items})"
    if isinstance(fake, torch.SymInt):
        return _size_text(fake, size_names)
    return ""


def _size_text(size: Any, size_names: dict[str, str]) -> str:
    text = str(expression(size))
    if text.isdigit():
        return text
    # The longest symbols go first, since "s1" is also the start of "s12".
    for symbol in sorted(size_names, key=len, reverse=True):
        text = text.replace(symbol, size_names[symbol])
    return text
