"""This module spells a recorded graph as readable Python, and splits it into pieces."""

import difflib
from collections.abc import Iterator, Sequence
from typing import Final

from compile_engine.passes.graph.history import Line

# A piece of a graph goes by its layer's number, or by one of the next two.
PieceKey = int | None
BEFORE_LAYERS: Final = -1
LM_HEAD: Final = None

_IMPORTS = """import operator

import torch

import compile_engine.ops

aten, compile_engine = torch.ops.aten, torch.ops.compile_engine
"""


def printable(text: str) -> str:
    """Escapes what would break a line or control a terminal.

    Names come from models and adapters.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def statements(lines: Sequence[Line]) -> Iterator[str]:
    """Yields a statement for each node, below a comment with its module and its line of transformers."""
    last_origin = None
    for line in lines:
        if line.op == "input":
            continue
        if line.op == "output":
            yield f"return {line.arguments}"
            continue
        origin = (line.module, line.source)
        if origin != last_origin and any(origin):
            yield "# " + printable("  ".join(part for part in origin if part))
        last_origin = origin
        annotation = f': "{line.type}"' if line.type else ""
        yield f"{line.name}{annotation} = {line.op}({line.arguments})"


def as_python(title: str, lines: Sequence[Line]) -> str:
    parameters = [f'    {line.name}: "{line.type}",  # {line.arguments}' for line in lines if line.op == "input"]
    body = [f"    {statement}" for statement in statements(lines)]
    return "\n".join([f"# {printable(title)}", _IMPORTS, "", "def forward(", *parameters, "):", *body, ""])


def diff(before: str, after: str, before_name: str, after_name: str) -> str:
    """Compares two results of `as_python`, without their titles."""
    before_lines = before.splitlines(keepends=True)[1:]
    after_lines = after.splitlines(keepends=True)[1:]
    return "".join(difflib.unified_diff(before_lines, after_lines, before_name, after_name, n=2))


def hunks(before: Sequence[str], after: Sequence[str], context_lines: int) -> list[str]:
    """Returns the lines of a unified diff, without the two that would name its files."""
    return list(difflib.unified_diff(before, after, lineterm="", n=context_lines))[2:]


def pieces(lines: Sequence[Line]) -> dict[PieceKey, list[Line]]:
    """Splits a graph as it is partitioned: what precedes the layers, each layer with what follows it, the LM head."""
    calls = [line for line in lines if line.op not in ("input", "output")]
    layers_end = max((index + 1 for index, line in enumerate(calls) if line.layer is not None), default=0)
    lines_by_piece: dict[PieceKey, list[Line]] = {BEFORE_LAYERS: []}
    piece: int = BEFORE_LAYERS
    for line in calls[:layers_end]:
        if line.layer is not None:
            piece = line.layer
        lines_by_piece.setdefault(piece, []).append(line)
    lines_by_piece[LM_HEAD] = calls[layers_end:]
    return lines_by_piece


def subgraph_lines(lines: Sequence[Line], names: Sequence[str], num_inputs: int, outputs: Sequence[int]) -> list[Line]:
    """Picks a subgraph's lines out of the final graph's `lines`, by the names of the subgraph's values."""
    lines_by_name = {line.name: line for line in lines}
    inputs = []
    for name in names[:num_inputs]:
        line = lines_by_name[name]
        if line.op != "input":
            line = line._replace(op="input", arguments="from another subgraph")
        inputs.append(line)
    # The subgraph's last values are its outputs, which the partition has added.
    body = [lines_by_name[name] for name in names[num_inputs : outputs[0]]]
    results = ", ".join(names[number].removesuffix("_out") for number in outputs)
    output = Line(
        name="output",
        op="output",
        arguments=f"[{results}]",
        type="",
        inputs=(),
        module=None,
        source=None,
        layer=None,
    )
    return [*inputs, *body, output]
