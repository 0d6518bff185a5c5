"""This module writes Lark grammars for the parts of a reply: calls, the answer, and the reasoning's opener."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compile_engine.text.grammar.arguments import ArgumentRules
from compile_engine.text.grammar.response_format import Grammar, within_limits
from compile_engine.text.grammar.rules import Rules
from compile_engine.text.matching.plain import are_plain_schemas
from compile_engine.text.parsing.marks import NAME, SPACE, escape, pattern
from compile_engine.text.parsing.schemas import Schema
from compile_engine.text.parsing.tool_formats import ToolCallFormat

ANSWER = "answer"  # A grammar refers to the response format's own grammar by this name.
# Left alone, a small model repeats a call until it runs out of room.
MAX_FORCED_CALLS = 16
_MORE_FORCED_CALLS = f"{{0,{MAX_FORCED_CALLS - 1}}}"


class Calls(NamedTuple):
    """Calls describes the tool calls that a reply may have."""

    formats: Sequence[ToolCallFormat]
    schemas: Mapping[str, Schema]
    parallel: bool


class ForcedGrammar(NamedTuple):
    grammar: Grammar
    inexact_names: set[str]  # Of these functions' schemas, the grammar skips some keyword.


class _Section(NamedTuple):
    rule: str
    inexact_names: set[str]


def lazy_grammar(calls: Calls) -> Grammar:
    """Returns the grammar of one section of calls, which the model has opened itself."""
    if are_plain_schemas(calls.schemas.values()):
        return Grammar(_write_lazy(calls), is_plain=True)
    return Grammar(within_limits(_write_lazy, calls, "tools"))


def forced_grammar(calls: Calls) -> ForcedGrammar:
    """Returns the grammar of a reply that has calls and nothing else."""
    is_plain = are_plain_schemas(calls.schemas.values())
    if is_plain:
        lark, inexact_names = _write_forced(calls)
    else:
        lark, inexact_names = within_limits(_write_forced, calls, "tools")
    return ForcedGrammar(Grammar(lark, is_plain), inexact_names)


def answer_grammar(header_pattern: str, with_gap: bool) -> Grammar:
    """Returns a grammar of the header, then white space if `with_gap`, and then the grammar named ANSWER."""
    before_answer = SPACE + header_pattern if header_pattern else ""
    if with_gap:
        before_answer += SPACE
    return Grammar(f"start: {Rules().regex(before_answer)} @{ANSWER}", is_plain=True)


def opener_grammar(mark: str) -> Grammar:
    return Grammar(f"start: {Rules().regex(SPACE + pattern(mark))}", is_plain=True)


def _write_lazy(calls: Calls) -> str:
    rules = Rules(is_lazy=True)
    return rules.lark([_define_section(rules, call_format, calls).rule for call_format in calls.formats])


def _write_forced(calls: Calls) -> tuple[str, set[str]]:
    rules = Rules()
    alternatives = []
    inexact_names = set()
    for call_format in calls.formats:
        section = _define_section(rules, call_format, calls)
        inexact_names |= section.inexact_names
        alternative = section.rule
        if calls.parallel and call_format.between is None and not call_format.is_message:
            glue = call_format.glue.strip()
            glue_rule = rules.regex(SPACE + pattern(glue)) if glue else ""
            alternative += f" ({glue_rule} {section.rule}){_MORE_FORCED_CALLS}"
        alternatives.append(alternative)
    return rules.lark(alternatives), inexact_names


def _define_section(rules: Rules, call_format: ToolCallFormat, calls: Calls) -> _Section:
    patterns = call_format.patterns
    first_head = SPACE + patterns.head.removeprefix(SPACE)

    def head_rule(head: str, name: str, has_braces: bool) -> str:
        if has_braces:  # The arguments' rule has the opening brace.
            head = head.removesuffix(r"\{")
        elif call_format.members is None:
            head += SPACE
        return rules.regex(head.replace(NAME, escape(name)))

    first_calls = []
    later_calls = []
    inexact_names = set()
    for name, schema in calls.schemas.items():
        arguments = ArgumentRules(rules, call_format, schema)
        json_rule = arguments.llguidance_rule()
        body = json_rule or arguments.body()
        first_calls.append(f"{head_rule(first_head, name, bool(json_rule))} {body}")
        if patterns.next_head:
            later_calls.append(f"{head_rule(patterns.next_head, name, bool(json_rule))} {body}")
        if not arguments.is_exact:
            inexact_names.add(name)

    section = rules.define(" | ".join(first_calls))
    if later_calls and calls.parallel:
        later_call = rules.define(" | ".join(later_calls))
        repetition = "*" if rules.is_lazy else _MORE_FORCED_CALLS
        section += f" {later_call}{repetition}"
    end = ""
    if patterns.end:
        ends = [patterns.end]
        if rules.is_lazy and patterns.unclosed is not None:
            ends.append(patterns.unclosed)
        end = rules.regex("|".join(ends))
    return _Section(rules.define(f"{section} {end}"), inexact_names)
