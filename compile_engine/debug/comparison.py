"""What `engine.compare(other, prompts)` gives."""

import difflib
import hashlib
import re
import secrets
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from compile_engine.debug.listing import pieces, printable
from compile_engine.debug.rendering import Table, render
from compile_engine.debug.report import Report
from compile_engine.errors import RequestError
from compile_engine.metadata.graph_inputs import Constant
from compile_engine.metadata.program_spec import layer_numbers

_MOST_PROMPTS = 20
_MOST_LINES = 40
_OUTSIDE_LAYERS = {-1: "the embedding", None: "the LM head"}


@dataclass(frozen=True, repr=False)
class Comparison:
    """Each pair has the first engine's value, and then the other's."""

    graphs: dict[str, list[str]]  # for each place that differs: the ops that the other engine lacks (-) or adds (+)
    logprobs: list[tuple[list[float], list[float]]]  # for each prompt, of its tokens and the first engine's next ones
    ops: dict[str, tuple[float, float]]  # seconds

    @property
    def max_logprob_difference(self) -> float:
        return max(_largest(*pair) for pair in self.logprobs)

    @property
    def tables(self) -> list[Table]:
        changes = [("" if i else place, line) for place, own in self.graphs.items() for i, line in enumerate(own)]
        changes[_MOST_LINES:] = [("", f"and {len(changes) - _MOST_LINES} more")] * (len(changes) > _MOST_LINES)
        scores = [
            (str(number), str(len(first)), f"{sum(first):.3f}", f"{sum(other):.3f}", f"{_largest(first, other):.1e}")
            for number, (first, other) in enumerate(self.logprobs[:_MOST_PROMPTS])
        ]
        times = [(name, *(f"{seconds * 1e3:.1f}" for seconds in pair)) for name, pair in self.ops.items()]
        return [
            Table("Graphs", ("Where they differ", "Ops"), changes or [("Nowhere", "")]),
            Table("Log-probabilities", ("Prompt", "Tokens", "This engine", "The other", "Largest difference"), scores),
            Table("Time per op", ("Op", "This engine (ms)", "The other (ms)"), times),
        ]

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self.tables)

    def _repr_html_(self) -> str:
        return render("comparison.html", tables=self.tables)


def compare(first: Any, other: Any, prompts: Any, max_tokens: int) -> Comparison:
    """Both are Engines. They get the first one's token ids, and salts that keep the prefix cache out of the times."""
    greedy = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    if not (completions := first.generate(prompts, **greedy)):
        raise RequestError("compare needs at least one prompt.")
    sequences = [own.prompt_token_ids + own.token_ids for own in completions]
    scored = []
    times = []
    for engine in (first, other):
        scored.append([own.prompt_logprobs[1:] for own in engine.generate(sequences, max_tokens=0, prompt_logprobs=0)])
        with engine.profile() as profile:
            engine.generate([own.prompt_token_ids for own in completions], cache_salt=secrets.token_hex(), **greedy)
        times.append(profile.ops)
    ops = {name: (times[0].get(name, 0.0), times[1].get(name, 0.0)) for name in times[0] | times[1]}
    return Comparison(_graph_changes(first.explain(), other.explain()), list(zip(*scored, strict=True)), ops)


def _largest(first: list[float], other: list[float]) -> float:
    return max((abs(a - b) for a, b in zip(first, other, strict=True)), default=0.0)


def _graph_changes(first: Report, other: Report) -> dict[str, list[str]]:
    """Layers that changed in the same way are named together."""
    before = dict(_ops_by_piece(first))
    after = dict(_ops_by_piece(other))
    alike: dict[Any, list[Any]] = defaultdict(list)
    for piece in before | after:
        diff = list(difflib.unified_diff(before.get(piece, []), after.get(piece, []), lineterm="", n=0))[2:]
        if changes := tuple(f"{line[0]} {line[1:]}" for line in diff if line[0] != "@"):
            alike[changes, _OUTSIDE_LAYERS.get(piece)].append(piece)
    return {place or layer_numbers(layers): list(changes) for (changes, place), layers in alike.items()}


def _ops_by_piece(report: Report) -> Iterator[tuple[int | None, list[str]]]:
    """Without the nodes' names, which one new node shifts. An input shows its type, and a constant also a digest."""
    lines = report.stages[-1].lines
    constants = report.compile_info.spec.constants
    digests = {repr(Constant(name)): f" #{_digest(tensor)}" for name, tensor in constants.items()}
    shown = {line.name: line.type + digests.get(line.arguments, "") if line.op == "input" else "_" for line in lines}
    for piece, own in pieces(lines).items():
        texts = (re.sub(r"[A-Za-z_]\w*", lambda name: shown.get(name[0], name[0]), line.arguments) for line in own)
        yield piece, [printable(f"{line.op}({text})") for line, text in zip(own, texts, strict=True)]


def _digest(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).hexdigest()[:6]
