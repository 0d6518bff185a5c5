"""Tries every type, or those that are named. A run of all rewrites docs/model-sweep.md."""

import argparse
import multiprocessing
import os
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.passes.graphs import PASSES
from tests.zoo.trial import COMPILED, work

PAGE = Path(__file__).parents[2] / "docs/model-sweep.md"


def reason(verdict):
    """Without quoted source lines and paths."""
    why = re.sub(r"(\.py:\d+): .*", r"\1).", re.sub(r"\S*/", "", " ".join(verdict.detail.split())))
    return why[:260].replace("|", "/").replace("<", "&lt;")


def page(verdicts, switched):
    counts, names = Counter(each.outcome for each in verdicts.values()), [each.__name__ for each in PASSES[:-1]]
    lines = [
        "# Model sweep",
        "",
        "`make zoo` generates this page. Do not edit it. [The models page](models.md#the-model-sweep) has the method.",
        "",
        f"Of the {len(verdicts)} causal-LM types in transformers {transformers.__version__},",
        ", ".join(f"{counts[each]} are {each}" for each in ("right", "refused", "untested", "wrong"))
        + f", and {counts['crashed']} crash.",
        "Types in bold ran compiled. The error is the largest in any log-probability.",
        "The other columns count the sites that each pass rewrote.",
        "",
        f"| Type | Error | {' | '.join(each.replace('_', ' ') for each in names)} |",
        "|---" * (len(names) + 2) + "|",
    ]
    for name, each in verdicts.items():
        if each.outcome == "right":
            cells = [f"**{name}**" if name in COMPILED else name, each.detail, *(str(each.sites[key]) for key in names)]
            lines.append(f"| {' | '.join(cells)} |")
    lines += ["", "| Type | Outcome | Why |", "|---|---|---|"]
    for name, each in verdicts.items():
        if each.outcome != "right":
            lines.append(f"| {name} | {each.outcome} | {reason(each)} |")
    lines += ["", "## Config switches", "", "| Type | Settings | Outcome | Error, or why |", "|---|---|---|---|"]
    for (name, settings), each in switched.items():
        lines.append(f"| {name} | {settings} | {each.outcome} | {reason(each)} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.zoo", description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--no-switches", action="store_true")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    types = arguments.types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    jobs = [(each, each in COMPILED and not arguments.no_compile, not arguments.no_switches) for each in types]
    verdicts, switched = {}, {}
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for name, verdict, others in pool.map(work, jobs):
            verdicts[name] = verdict
            print(name, verdict.outcome, " ".join(verdict.detail.split()), flush=True)
            for settings, other in others.items():
                switched[name, settings] = other
                print(f"  with {settings}:", other.outcome, " ".join(other.detail.split()), flush=True)
    if not (arguments.types or arguments.no_compile or arguments.no_switches):
        PAGE.write_text(page(verdicts, switched))
    sys.exit(any(each.outcome in ("wrong", "crashed") for each in (*verdicts.values(), *switched.values())))


if __name__ == "__main__":
    main()
