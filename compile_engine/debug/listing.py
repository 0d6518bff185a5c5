"""A recorded graph as readable Python, and its pieces."""

import difflib
from collections.abc import Iterator, Sequence

from compile_engine.passes.graph.history import Line

_IMPORTS = """import operator

import torch

import compile_engine.ops

aten, compile_engine = torch.ops.aten, torch.ops.compile_engine
"""


def printable(text: str) -> str:
    """Names come from models and adapters. This keeps them on one line, and out of a terminal's controls."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def statements(lines: Sequence[Line]) -> Iterator[str]:
    """Each node, below the module and the line of transformers that it comes from."""
    origin = None
    for line in lines:
        if line.op == "output":
            yield f"return {line.arguments}"
        elif line.op != "input":
            if origin != (origin := (line.module, line.source)) and any(origin):
                yield f"# {printable('  '.join(filter(None, origin)))}"
            call = f"{line.op}({line.arguments})"
            yield f'{line.name}: "{line.type}" = {call}' if line.type else f"{line.name} = {call}"


def as_python(title: str, lines: Sequence[Line]) -> str:
    inputs = [f'    {line.name}: "{line.type}",  # {line.arguments}' for line in lines if line.op == "input"]
    body = [f"    {statement}" for statement in statements(lines)]
    return "\n".join([f"# {printable(title)}", _IMPORTS, "", "def forward(", *inputs, "):", *body, ""])


def diff(before: str, after: str, names: tuple[str, str]) -> str:
    """Of two results of `as_python`, without their titles."""
    return "".join(difflib.unified_diff(before.splitlines(True)[1:], after.splitlines(True)[1:], *names, n=2))


def pieces(lines: Sequence[Line]) -> dict[int | None, list[Line]]:
    """As partitioned: what comes before the layers (-1), each layer with what follows it, and the LM head (None)."""
    calls = [line for line in lines if line.op not in ("input", "output")]
    last = max((i for i, line in enumerate(calls) if line.layer is not None), default=-1)
    found: dict[int | None, list[Line]] = {-1: []}
    layer = -1
    for line in calls[: last + 1]:
        layer = layer if line.layer is None else line.layer
        found.setdefault(layer, []).append(line)
    return found | {None: calls[last + 1 :]}


def subgraph_lines(lines: Sequence[Line], names: Sequence[str], num_inputs: int, outputs: Sequence[int]) -> list[Line]:
    """A subgraph of the final graph, from the names of its values."""
    by_name = {line.name: line for line in lines}
    taken = [by_name[name] for name in names[:num_inputs]]
    origin = "from another subgraph"
    inputs = [line if line.op == "input" else line._replace(op="input", arguments=origin) for line in taken]
    results = ", ".join(names[number].removesuffix("_out") for number in outputs)
    ending = Line("output", "output", f"[{results}]", "", (), None, None, None)
    return [*inputs, *(by_name[name] for name in names[num_inputs : outputs[0]]), ending]
