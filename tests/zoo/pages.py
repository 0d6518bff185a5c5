"""This module writes the pages of the two sweeps, with a verdict and a reason for each type."""

import re
import textwrap
from collections import Counter, defaultdict
from pathlib import Path

import transformers

from tests.zoo.trial import COMPILED

MODEL_PAGE = Path(__file__).parents[2] / "docs/reference/model-sweep.md"
IMAGE_PAGE = MODEL_PAGE.with_name("image-sweep.md")
_MAX_REASON_CHARS = 200


def model_page(verdicts, switched):
    """Returns the page for `verdicts`, which are keyed by type, and `switched`, keyed by type and settings."""
    by_settings = {f"{name} with {settings}": verdict for (name, settings), verdict in switched.items()}
    sections = [
        _introduction("Model sweep", "causal-LM", verdicts),
        _right_types(verdicts, compiled=COMPILED),
        "Types in bold ran compiled.",
        "## Other types",
        _reasons(verdicts, omit=("right",)),
        "## Config switches",
        f"Of {len(switched)} runs with other settings, {_tally(switched)}",
        _reasons(by_settings, omit=("right", "untested")),
    ]
    return "\n\n".join(sections) + "\n"


def image_page(verdicts):
    sections = [
        _introduction("Image sweep", "image-text", verdicts),
        _right_types(verdicts, compiled=()),
        "## Other types",
        _reasons(verdicts, omit=("right",)),
    ]
    return "\n\n".join(sections) + "\n"


def _introduction(title, kind, verdicts):
    return (
        f"# {title}\n\n"
        "`make zoo` generates this page, by [this method](models.md#how-the-sweeps-work). Do not edit it.\n\n"
        f"Of the {len(verdicts)} {kind} types in transformers {transformers.__version__}, {_tally(verdicts)}\n"
        "`load` may serve or refuse the real checkpoint of an untested type."
    )


def _tally(verdicts):
    count = Counter(verdict.outcome for verdict in verdicts.values())
    outcomes = ", ".join(f"{count[outcome]} are {outcome}" for outcome in ("right", "refused", "untested", "wrong"))
    return f"{outcomes}, and {count['crashed']} crash."


def _right_types(verdicts, compiled):
    errors = {name: float(verdict.detail) for name, verdict in verdicts.items() if verdict.outcome == "right"}
    names = ", ".join(f"**{name}**" if name in compiled else name for name in errors)
    return (
        "## Right\n\n"
        f"These types match transformers within {max(errors.values(), default=0):.0e} in every log-probability:\n\n"
        + textwrap.fill(names, 120, break_on_hyphens=False)
    )


def _reasons(verdicts, omit):
    """Returns a table in which the types that have the same outcome and reason share a row."""
    names_by_reason = defaultdict(list)
    for name, verdict in verdicts.items():
        if verdict.outcome not in omit:
            names_by_reason[verdict.outcome, _reason(name, verdict)].append(name)
    rows = ["| Types | Verdict | Reason |", "|---|---|---|"]
    for (outcome, reason), names in sorted(names_by_reason.items()):
        rows.append(f"| {', '.join(names)} | {outcome} | {reason} |")
    return "\n".join(rows)


def _reason(name, verdict):
    """Returns a verdict's detail without the class names, paths and source lines that set equal causes apart."""
    reason = " ".join(verdict.detail.split())
    if verdict.outcome == "untested":
        return reason.partition(":")[0] + "."
    reason = re.sub(r"\S*/", "", reason)
    reason = re.sub(r"(\.py:\d+): .*", r"\1).", reason)  # a quoted source line
    reason = re.sub(r" \((in [^()]*|\w+)\)", "", reason)  # a place or a class
    reason = re.sub(rf"^({re.escape(name)}|\w+ForCausalLM) ", "It ", reason)
    reason = re.sub(r"\w+ForCausalLM ", "it ", reason)
    reason = re.sub(r"\w+Attention passes", "the layer passes", reason)
    reason = reason.replace(", which is wrong when requests share a batch", "")
    return reason[:_MAX_REASON_CHARS].replace("|", "/").replace("<", "&lt;")
