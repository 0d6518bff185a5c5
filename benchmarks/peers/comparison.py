"""The contenders' rounds as two tables and a plot."""

import statistics
from pathlib import Path

from benchmarks.inputs.workload import ADAPTERS, LONG_TOKENS, REQUESTS
from benchmarks.peers.contenders import FILE_TYPES, OURS, OURS_16_BITS, OURS_BFLOAT16, OURS_INT8
from benchmarks.running import spread, table

LIMIT = "the machine's limit"
# The title, and whether more is better.
COLUMNS = {
    "decode_one": ("Decode, 1 request (tok/s)", True),
    "prefill_one": ("Prefill, 1 request (tok/s)", True),
    "decode_many": (f"Decode, {REQUESTS} requests (tok/s)", True),
    "job": (f"{REQUESTS}-request job (s)", False),
    "adapter_job": (f"The same over {ADAPTERS} adapters (s)", False),
    "long_prefill": (f"A {LONG_TOKENS}-token prompt (s)", False),
    "long_decode": ("Decode after it (tok/s)", True),
    "start": ("Warm start (s)", False),
    "peak": ("Peak memory (MB)", False),
}
_PEERS = ("llama.cpp", "llama.cpp, -fa off", "OpenVINO")
_BFLOAT16_PEERS = ("llama.cpp, bfloat16", "OpenVINO, bfloat16")
_4_BIT_PEERS = (*(f"{peer}llama.cpp, {kind}" for peer in ("", "ik_") for kind in ("q4_k_m", "q4_0")), "OpenVINO, int4")
# Ours, against whom, and those of whom the best in each column counts.
_MATCHES = (
    (OURS, "the best peer in float32", _PEERS),
    (OURS, "the best peer in bfloat16", _BFLOAT16_PEERS),
    (OURS, "transformers", ("transformers",)),
    (OURS, LIMIT, (LIMIT,)),
    (OURS, OURS_16_BITS, (OURS_16_BITS,)),
    (OURS_16_BITS, LIMIT, (LIMIT,)),
    (OURS_BFLOAT16, "the best peer in either", (*_PEERS, *_BFLOAT16_PEERS)),
    (OURS_INT8, OURS, (OURS,)),
    (OURS_INT8, "llama.cpp, q8_0", ("llama.cpp, q8_0",)),
    *((f"{OURS}, {kind}", "llama.cpp on the same file", (f"llama.cpp, {kind}",)) for kind in FILE_TYPES),
    *((f"{OURS}, {kind}", "the best peer at 4 bits", _4_BIT_PEERS) for kind in ("q4_k_m", "q4_0")),
    (f"{OURS}, q8_0", "the best peer at 8 bits", ("llama.cpp, q8_0", "ik_llama.cpp, q8_0", "OpenVINO, int8")),
)
Rounds = dict[str, list[dict[str, float]]]


def values(rounds: list[dict[str, float]], key: str) -> list[float]:
    return [each[key] for each in rounds if key in each]


def advantage(rounds: Rounds, ours: str, peers: list[str], key: str) -> str:
    """From each round's own ratio, so that a slow spell of the machine hits both sides."""
    own = values(rounds[ours], key)
    theirs = [found for each in peers if (found := values(rounds[each], key))]
    if not own or not theirs:
        return ""
    more = COLUMNS[key][1]
    by_round = zip(own, *theirs, strict=True)
    return spread([each / max(others) if more else min(others) / each for each, *others in by_round], 2)


def figures(rounds: Rounds) -> str:
    rows = [[name, *(spread(values(each, key)) for key in COLUMNS)] for name, each in rounds.items()]
    return table(["", *(title for title, _ in COLUMNS.values())], rows)


def ratios(rounds: Rounds) -> str:
    rows = []
    for ours, label, wanted in _MATCHES:
        if ours in rounds and (peers := [each for each in wanted if each in rounds]):
            rows.append([f"{ours} against {label}", *(advantage(rounds, ours, peers, key) for key in COLUMNS)])
    return table(["Above 1, we are ahead", *(title.partition(" (")[0] for title, _ in COLUMNS.values())], rows)


def plot(rounds: Rounds, title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((13, 3 + len(rounds) * 0.75), layout="constrained")
    figure.suptitle(title)
    names = list(rounds)
    for axes, (key, (label, more)) in zip(figure.subplots(3, 3, sharey=True).flat, COLUMNS.items(), strict=True):
        for row, name in enumerate(names):
            if found := values(rounds[name], key):
                middle = statistics.median(found)
                color = "#1f6feb" if name.startswith(OURS) else "#e3e3e3" if name == LIMIT else "#9a9a9a"
                bar = axes.barh(row, middle, color=color, xerr=[[middle - min(found)], [max(found) - middle]])
                axes.bar_label(bar, [spread([middle])], padding=3, fontsize=8)
        axes.set_title(f"{label}\n{'more' if more else 'less'} is better", fontsize=9)
        axes.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5), xticks=[])
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=90)
