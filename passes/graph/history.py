"""The graph after each pass, as text that needs no torch to read. It is cached, so a warm start can show it too."""

import inspect
import json
import zlib
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from compile_engine.ops.torch_private import OpOverload, expression
from compile_engine.passes.graph.graph_info import info_of

_SHORT = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


class Line(NamedTuple):
    """One node."""

    name: str
    op: str  # "input", "output", or a function such as "aten.add.Tensor"
    arguments: str  # for an input, what it stands for
    type: str
    inputs: tuple[str, ...]
    module: str | None
    source: str | None
    layer: int | None


class Stage(NamedTuple):
    name: str
    description: str
    sites: int | None  # None for the trace
    seconds: float
    note: str  # on a pass of the user's that has matched nothing, or not all that it looked for
    lines: list[Line]


class History:
    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self._known: dict[Node, tuple[Any, Line]] = {}

    def record(self, graph: GraphModule, step: Any, sites: int | None, seconds: float) -> None:
        """`step` is the function that made the graph what it is now."""
        names = {str(expression(size)): name for name, size in info_of(graph).sizes.items()}
        lines = []
        for node in graph.graph.nodes:
            # Most nodes are the same as after the last pass.
            state = (node.target, node.args, node.kwargs, node.meta.get("val"))
            known = self._known.get(node)
            if not known or any(a is not b for a, b in zip(known[0], state, strict=True)):
                known = self._known[node] = (state, _line(node, names))
            lines.append(known[1])
        self.stages.append(
            Stage(step.__name__, inspect.getdoc(step) or "", sites, seconds, getattr(step, "note", ""), lines)
        )

    def to_bytes(self) -> bytes:
        numbers: dict[Line, int] = {}
        stages = [[*s[:-1], [numbers.setdefault(line, len(numbers)) for line in s.lines]] for s in self.stages]
        return zlib.compress(json.dumps([list(numbers), stages]).encode(), 1)


def read_stages(packed: bytes) -> list[Stage]:
    rows, stages = json.loads(zlib.decompress(packed))
    lines = [Line._make([*row[:4], tuple(row[4]), *row[5:]]) for row in rows]
    return [Stage._make([*stage[:-1], [lines[number] for number in stage[-1]]]) for stage in stages]


def _line(node: Node, size_names: dict[str, str]) -> Line:
    if node.op == "placeholder":
        op = "input"
        arguments = repr(node.meta.get("input"))
    else:
        op = "output" if node.op == "output" else _op_name(node.target)
        given = [*map(_show, node.args), *(f"{key}={_show(arg)}" for key, arg in node.kwargs.items())]
        arguments = ", ".join(given)
    inputs = tuple(source.name for source in node.all_input_nodes)
    origin = (node.meta.get(key) for key in ("module", "source", "layer"))
    return Line._make((node.name, op, arguments, type_text(node.meta.get("val"), size_names), inputs, *origin))


def _op_name(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target).removesuffix(".default")
    return f"{getattr(target, '__module__', 'torch').lstrip('_')}.{getattr(target, '__name__', target)}"


def _show(argument: Any) -> str:
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_show, argument))}]"
    return f"torch.{argument!r}" if isinstance(argument, torch.device) else repr(argument)


def type_text(fake: Any, size_names: dict[str, str]) -> str:
    def size(dim: Any) -> str:
        text = str(expression(dim))
        for symbol in sorted(size_names, key=len, reverse=True) if not text.isdigit() else ():
            text = text.replace(symbol, size_names[symbol])
        return text

    if isinstance(fake, torch.Tensor):
        dtype = str(fake.dtype).removeprefix("torch.")
        kind = dtype.rstrip("0123456789")
        return f"{dtype.replace(kind, _SHORT.get(kind, kind))}[{', '.join(map(size, fake.shape))}]"
    if isinstance(fake, list | tuple):
        return f"({', '.join(type_text(item, size_names) for item in fake)})"
    return size(fake) if isinstance(fake, torch.SymInt) else ""
