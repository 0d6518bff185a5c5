"""This module shows the contenders' rounds as two tables and a plot."""

import statistics
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.running import spread, table
from benchmarks.inputs.workload import ADAPTERS, LONG_TOKENS, REQUESTS
from benchmarks.peers.contenders import FILE_TYPES, OURS, OURS_16_BITS, OURS_BFLOAT16, OURS_INT8

# For each contender, this has the figures of each round, by the key of their column.
Rounds = dict[str, list[dict[str, float]]]

LIMIT = "the machine's limit"


class Column(NamedTuple):
    title: str
    more_is_better: bool


COLUMNS = {
    "decode_one": Column("Decode, 1 request (tok/s)", more_is_better=True),
    "prefill_one": Column("Prefill, 1 request (tok/s)", more_is_better=True),
    "decode_many": Column(f"Decode, {REQUESTS} requests (tok/s)", more_is_better=True),
    "job": Column(f"{REQUESTS}-request job (s)", more_is_better=False),
    "adapter_job": Column(f"The same over {ADAPTERS} adapters (s)", more_is_better=False),
    "long_prefill": Column(f"A {LONG_TOKENS}-token prompt (s)", more_is_better=False),
    "long_decode": Column("Decode after it (tok/s)", more_is_better=True),
    "start": Column("Warm start (s)", more_is_better=False),
    "peak": Column("Peak memory (MB)", more_is_better=False),
}


class _Match(NamedTuple):
    """A match compares one of our configurations with the best of some peers, in each column."""

    ours: str
    label: str
    peers: tuple[str, ...]


_FLOAT32_PEERS = ("llama.cpp", "llama.cpp, -fa off", "OpenVINO")
_BFLOAT16_PEERS = ("llama.cpp, bfloat16", "OpenVINO, bfloat16")
_8_BIT_PEERS = ("llama.cpp, q8_0", "ik_llama.cpp, q8_0", "OpenVINO, int8")
_4_BIT_PEERS = (
    "llama.cpp, q4_k_m",
    "llama.cpp, q4_0",
    "ik_llama.cpp, q4_k_m",
    "ik_llama.cpp, q4_0",
    "OpenVINO, int4",
)
_SAME_FILE_MATCHES = [
    _Match(f"{OURS}, {file_type}", "llama.cpp on the same file", (f"llama.cpp, {file_type}",))
    for file_type in FILE_TYPES
]
_MATCHES = (
    _Match(OURS, "the best peer in float32", _FLOAT32_PEERS),
    _Match(OURS, "the best peer in bfloat16", _BFLOAT16_PEERS),
    _Match(OURS, "transformers", ("transformers",)),
    _Match(OURS, LIMIT, (LIMIT,)),
    _Match(OURS, OURS_16_BITS, (OURS_16_BITS,)),
    _Match(OURS_16_BITS, LIMIT, (LIMIT,)),
    _Match(OURS_BFLOAT16, "the best peer in either", _FLOAT32_PEERS + _BFLOAT16_PEERS),
    _Match(OURS_INT8, OURS, (OURS,)),
    _Match(OURS_INT8, "llama.cpp, q8_0", ("llama.cpp, q8_0",)),
    *_SAME_FILE_MATCHES,
    _Match(f"{OURS}, q4_k_m", "the best peer at 4 bits", _4_BIT_PEERS),
    _Match(f"{OURS}, q4_0", "the best peer at 4 bits", _4_BIT_PEERS),
    _Match(f"{OURS}, q8_0", "the best peer at 8 bits", _8_BIT_PEERS),
)


def values(rounds: list[dict[str, float]], key: str) -> list[float]:
    return [figures[key] for figures in rounds if key in figures]


def figure_table(rounds: Rounds) -> str:
    rows = []
    for name, contender_rounds in rounds.items():
        cells = [spread(values(contender_rounds, key)) for key in COLUMNS]
        rows.append([name, *cells])
    titles = [column.title for column in COLUMNS.values()]
    return table(["", *titles], rows)


def ratio_table(rounds: Rounds) -> str:
    rows = []
    for match in _MATCHES:
        peers = [peer for peer in match.peers if peer in rounds]
        if match.ours in rounds and peers:
            cells = [_advantage(rounds, match.ours, peers, key) for key in COLUMNS]
            rows.append([f"{match.ours} against {match.label}", *cells])
    titles_without_units = [column.title.partition(" (")[0] for column in COLUMNS.values()]
    return table(["Above 1, we are ahead", *titles_without_units], rows)


def _advantage(rounds: Rounds, ours: str, peers: list[str], key: str) -> str:
    """Takes a ratio in each round, so that a slow spell of the machine hits both sides."""
    our_values = values(rounds[ours], key)
    values_by_peer = [values(rounds[peer], key) for peer in peers]
    values_by_peer = [peer_values for peer_values in values_by_peer if peer_values]
    if not our_values or not values_by_peer:
        return ""
    advantages = []
    for our_value, *peer_values in zip(our_values, *values_by_peer, strict=True):
        if COLUMNS[key].more_is_better:
            advantages.append(our_value / max(peer_values))
        else:
            advantages.append(min(peer_values) / our_value)
    return spread(advantages, 2)


def plot(rounds: Rounds, title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((13, 3 + len(rounds) * 0.75), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(3, 3, sharey=True)
    for axes, key in zip(grid.flat, COLUMNS, strict=True):
        _plot_column(axes, rounds, key)
    figure.savefig(file, dpi=90)


def _plot_column(axes: Any, rounds: Rounds, key: str) -> None:
    names = list(rounds)
    for row, name in enumerate(names):
        measured = values(rounds[name], key)
        if not measured:
            continue
        median = statistics.median(measured)
        whiskers = [[median - min(measured)], [max(measured) - median]]
        bar = axes.barh(row, median, color=_bar_color(name), xerr=whiskers)
        axes.bar_label(bar, [spread([median])], padding=3, fontsize=8)
    column = COLUMNS[key]
    direction = "more" if column.more_is_better else "less"
    axes.set_title(f"{column.title}\n{direction} is better", fontsize=9)
    axes.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5), xticks=[])
    axes.margins(x=0.2)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _bar_color(name: str) -> str:
    if name.startswith(OURS):
        return "#1f6feb"
    if name == LIMIT:
        return "#e3e3e3"
    return "#9a9a9a"
