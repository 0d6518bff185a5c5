"""This module compares two engines' graphs, log-probabilities and times, for `engine.compare(other, prompts)`."""

import hashlib
import re
import secrets
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from compile_engine.debug.listing import BEFORE_LAYERS, LM_HEAD, PieceKey, hunks, pieces, printable
from compile_engine.debug.rendering import Table, render
from compile_engine.debug.report import Report
from compile_engine.errors import RequestError
from compile_engine.metadata.graph_inputs import Constant
from compile_engine.metadata.model_spec import layer_numbers

_MAX_PROMPT_ROWS = 20
_MAX_GRAPH_ROWS = 40
_OUTSIDE_LAYERS = {BEFORE_LAYERS: "the embedding", LM_HEAD: "the LM head"}
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*")


@dataclass(frozen=True, repr=False)
class Comparison:
    """In a comparison, each pair has the first engine's value, and then the other's."""

    graphs: dict[str, list[str]]  # for each place that differs: the ops that the other engine lacks (-) or adds (+)
    logprobs: list[tuple[list[float], list[float]]]  # for each prompt, of its tokens and the first engine's next ones
    ops: dict[str, tuple[float, float]]  # seconds

    @property
    def max_logprob_difference(self) -> float:
        return max(_max_difference(first, other) for first, other in self.logprobs)

    @property
    def tables(self) -> list[Table]:
        return [self._graph_table(), self._logprob_table(), self._time_table()]

    def _graph_table(self) -> Table:
        rows = []
        for place, (first_line, *other_lines) in self.graphs.items():
            rows.append((place, first_line))
            rows.extend(("", line) for line in other_lines)
        if len(rows) > _MAX_GRAPH_ROWS:
            num_hidden = len(rows) - _MAX_GRAPH_ROWS
            del rows[_MAX_GRAPH_ROWS:]
            rows.append(("", f"and {num_hidden} more"))
        return Table("Graphs", ("Where they differ", "Ops"), rows or [("Nowhere", "")])

    def _logprob_table(self) -> Table:
        rows = []
        for number, (first, other) in enumerate(self.logprobs[:_MAX_PROMPT_ROWS]):
            difference = _max_difference(first, other)
            rows.append((str(number), str(len(first)), f"{sum(first):.3f}", f"{sum(other):.3f}", f"{difference:.1e}"))
        header = ("Prompt", "Tokens", "This engine", "The other", "Largest difference")
        return Table("Log-probabilities", header, rows)

    def _time_table(self) -> Table:
        rows = [(name, f"{first_s * 1e3:.1f}", f"{other_s * 1e3:.1f}") for name, (first_s, other_s) in self.ops.items()]
        return Table("Time per op", ("Op", "This engine (ms)", "The other (ms)"), rows)

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self.tables)

    def _repr_html_(self) -> str:
        return render("comparison.html", tables=self.tables)


def compare(first: Any, other: Any, prompts: Any, max_tokens: int) -> Comparison:
    """Compares two Engines on the first one's token ids, and on its greedy continuations of them."""
    greedy = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    completions = first.generate(prompts, **greedy)
    if not completions:
        raise RequestError("compare needs at least one prompt.")
    prompt_ids = [completion.prompt_token_ids for completion in completions]
    sequences = [completion.prompt_token_ids + completion.token_ids for completion in completions]

    first_logprobs = _score(first, sequences)
    first_seconds = _seconds_by_op(first, prompt_ids, greedy)
    other_logprobs = _score(other, sequences)
    other_seconds = _seconds_by_op(other, prompt_ids, greedy)
    op_names = first_seconds | other_seconds
    return Comparison(
        graphs=_graph_changes(first.explain(), other.explain()),
        logprobs=list(zip(first_logprobs, other_logprobs, strict=True)),
        ops={name: (first_seconds.get(name, 0.0), other_seconds.get(name, 0.0)) for name in op_names},
    )


def _score(engine: Any, sequences: list[list[int]]) -> list[list[float]]:
    completions = engine.generate(sequences, max_tokens=0, prompt_logprobs=0)
    return [completion.prompt_logprobs[1:] for completion in completions]  # the first token has none


def _seconds_by_op(engine: Any, prompt_ids: list[list[int]], sampling: dict[str, Any]) -> dict[str, float]:
    with engine.profile() as profile:
        # The salt keeps prefix hits out of the times.
        engine.generate(prompt_ids, cache_salt=secrets.token_hex(), **sampling)
    return profile.ops


def _max_difference(first: list[float], other: list[float]) -> float:
    return max((abs(a - b) for a, b in zip(first, other, strict=True)), default=0.0)


def _graph_changes(first: Report, other: Report) -> dict[str, list[str]]:
    """Returns the ops that differ, by place.

    Layers that changed in the same way are named together.
    """
    before = _ops_by_piece(first)
    after = _ops_by_piece(other)
    alike_pieces: dict[tuple[tuple[str, ...], str | None], list[Any]] = defaultdict(list)
    for piece in before | after:
        diff = hunks(before.get(piece, []), after.get(piece, []), context_lines=0)
        changes = tuple(f"{line[0]} {line[1:]}" for line in diff if not line.startswith("@"))
        if changes:
            alike_pieces[changes, _OUTSIDE_LAYERS.get(piece)].append(piece)
    return {place or layer_numbers(layers): list(changes) for (changes, place), layers in alike_pieces.items()}


def _ops_by_piece(report: Report) -> dict[PieceKey, list[str]]:
    """Spells the final graph's calls without the nodes' names, since one new node shifts those.

    An input is spelled as its type, and a constant has a digest of its value too. Any other node is
    an underscore.
    """
    lines = report.stages[-1].lines
    constants = report.compile_info.spec.constants
    digests = {repr(Constant(name)): f" #{_short_digest(tensor)}" for name, tensor in constants.items()}
    spellings = {line.name: "_" for line in lines}
    for line in lines:
        if line.op == "input":
            spellings[line.name] = line.type + digests.get(line.arguments, "")

    def respell(identifier: re.Match[str]) -> str:
        return spellings.get(identifier[0], identifier[0])

    ops = {}
    for piece, calls in pieces(lines).items():
        ops[piece] = [printable(f"{call.op}({_IDENTIFIER.sub(respell, call.arguments)})") for call in calls]
    return ops


def _short_digest(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).hexdigest()[:6]
