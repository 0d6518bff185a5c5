"""Lark grammars for the parts of a reply: tool calls, the answer with its header, and the reasoning's opener."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compile_engine.text.grammar.arguments import ArgumentRules
from compile_engine.text.grammar.scalars import Rules
from compile_engine.text.parsing.marks import NAME, SPACE, escape, pattern
from compile_engine.text.parsing.schemas import Schema
from compile_engine.text.parsing.tool_formats import ToolCallFormat

ANSWER = "answer"  # the name of the response format's own grammar
# Left alone, a small model repeats a call until it runs out of room.
MAX_FORCED_CALLS = 16


class Calls(NamedTuple):
    formats: Sequence[ToolCallFormat]
    schemas: Mapping[str, Schema]
    parallel: bool


def lazy_grammar(calls: Calls) -> str:
    """One section, which the model has opened itself."""
    rules = Rules(is_lazy=True)
    sections = [_section(rules, call_format, calls)[0] for call_format in calls.formats]
    return "\n".join([f"start: {' | '.join(sections)}", *rules.lines])


def forced_grammar(calls: Calls) -> tuple[str, set[str]]:
    """Calls and nothing else. Also the functions of whose schemas something was skipped."""
    rules = Rules()
    choices = []
    skipped = set()
    for call_format in calls.formats:
        section, inexact = _section(rules, call_format, calls)
        skipped |= inexact
        if calls.parallel and call_format.between is None and not call_format.is_message:
            glue = call_format.glue.strip() and rules.regex(SPACE + pattern(call_format.glue.strip()))
            section += f" ({glue} {section}){{0,{MAX_FORCED_CALLS - 1}}}"
        choices.append(section)
    return "\n".join([f"start: {' | '.join(choices)}", *rules.lines]), skipped


def answer_grammar(header: str, gap: bool) -> str:
    """The grammar named ANSWER, after the pattern of a header, and after white space if there may be a `gap`."""
    return f"start: {Rules().regex((header and SPACE + header) + SPACE * gap)} @{ANSWER}"


def opener_grammar(mark: str) -> str:
    return f"start: {Rules().regex(SPACE + pattern(mark))}"


def _section(rules: Rules, call_format: ToolCallFormat, calls: Calls) -> tuple[str, set[str]]:
    patterns = call_format.patterns
    firsts = list[str]()
    others = list[str]()
    skipped = set()
    for name, schema in calls.schemas.items():
        arguments = ArgumentRules(rules, call_format, schema)
        whole = arguments.whole()
        body = whole or arguments.body()
        for head, choices in ((SPACE + patterns.head.removeprefix(SPACE), firsts), (patterns.next_head, others)):
            if head:
                head = head.removesuffix(r"\{") if whole else head + SPACE * (call_format.members is None)
                choices.append(f"{rules.regex(head.replace(NAME, escape(name)))} {body}")
        skipped |= set() if arguments.is_exact else {name}
    section = rules.define(" | ".join(firsts))
    if others and calls.parallel:
        section += f" {rules.define(' | '.join(others))}" + ("*" if rules.is_lazy else f"{{0,{MAX_FORCED_CALLS - 1}}}")
    ends = [patterns.end, *([patterns.unclosed] if rules.is_lazy and patterns.unclosed is not None else [])]
    return rules.define(f"{section} {rules.regex('|'.join(ends)) if patterns.end else ''}"), skipped
