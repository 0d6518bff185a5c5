"""This module writes Lark rules for the strings and numbers of a tool's arguments, in any notation."""

import re

from compile_engine.errors import RequestError
from compile_engine.text.grammar.response_format import is_valid, json_rule, literal, regex_rule
from compile_engine.text.grammar.rules import Rules
from compile_engine.text.parsing.marks import escape
from compile_engine.text.parsing.schemas import BOUNDS, Schema, in_bounds, integer_keyword
from compile_engine.text.parsing.tool_formats import Notation

ANY_TEXT = "(?s:.*)"
_KEYWORDS_OF_TYPE = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": (*BOUNDS, "multipleOf"),
    "integer": (*BOUNDS, "multipleOf"),
}
_HEX = "[0-9a-fA-F]"
# llguidance's own strings have no \/.
_JSON_STRING = rf'"(?:[^"\\\x00-\x1f]|\\(?:["\\/bfnrt]|u{_HEX}{{4}}))*"'
_EXPONENTS = range(-30, 31)
_ASCII_CLASSES = "dw"  # In a JSON schema's pattern, \d and \w match only ASCII.


class ScalarRules:
    """ScalarRules writes the rules of one tool's scalars.

    `is_exact` stays true while it has skipped no keyword that JSON's rules would enforce.
    """

    def __init__(self, rules: Rules, notation: Notation) -> None:
        self._rules = rules
        self._notation = notation
        self.is_exact = True

    def llguidance_rule(self, schema: Schema) -> str | None:
        """Returns a rule that llguidance's compiler of schemas writes, or None if that refuses the schema."""
        try:
            rule = json_rule(schema, "a tool", lenient=True)
        except RequestError:
            return None
        if not is_valid(f"start: {rule}"):
            return None
        return self._rules.define(rule)

    def json_value(self, schema: Schema) -> str:
        """Returns the rule of a value in JSON.

        It drops the keywords that cannot be enforced, or all if need be.
        """
        kind = schema["type"]
        names = ("type", "enum", *_KEYWORDS_OF_TYPE.get(kind, ()))
        kept = {name: schema[name] for name in names if name in schema}
        if kept == {"type": "string"}:
            return self._rules.terminal(regex_rule(_JSON_STRING))
        without_pattern = {name: value for name, value in kept.items() if name != "pattern"}
        rules = map(self.llguidance_rule, (kept, without_pattern, {"type": kind}))
        rule = next(filter(None, rules), "")
        is_range = kind == "number" and kept.keys() & BOUNDS and not kept.keys() & {"enum", "multipleOf"}
        if is_range and (with_exponent := _exponent_pattern(kept)):
            return f"({rule} | {regex_rule(with_exponent)})"
        return rule

    def quoted_string(self, schema: Schema) -> str:
        """Returns the rule of a string between any of the notation's quotes."""
        if quote := escape(self._notation.quote):
            return self.raw_string(schema, closer=quote, opener=quote)
        choices = [self.json_value(schema)]
        if self._notation.python:
            choices += self._python_strings(schema)
        return f"({' | '.join(choices)})"

    def _python_strings(self, schema: Schema) -> list[str]:
        if schema.keys() & {"enum", "pattern", "format"}:
            quote = literal("'")
            no_escapes = regex_rule(r"[^'\\\n]*")
            text = self.text_expression(schema) or no_escapes
            return [self._rules.terminal(f"{quote} (({text}) & {no_escapes}) {quote}")]
        length = _length_quantifier(schema)
        # An escape that Python does not know is two characters, so a string of bounded length has
        # none.
        short_escape = r"[\\'\x22bfnrt]" if length else "[^uUx]"
        any_escape = rf"\\(?:{short_escape}|u{_HEX}{{4}}|U000{_HEX}{{5}}|x{_HEX}{{2}})"
        choices = []
        for quote in "'\"":
            quoted = rf"{quote}(?:[^{quote}\\\x00-\x08]|{any_escape}){length or '*'}{quote}"
            if _is_regex(quoted):
                choices.append(regex_rule(quoted))
            if not length:
                triple_quoted = rf"{quote * 3}(?:[^\\]|{any_escape})*{quote * 3}"
                choices.append(self._rules.define_shortest(regex_rule(triple_quoted)))
        return choices

    def text_expression(self, schema: Schema) -> str:
        """Returns a terminal's expression for a string without quotes or escapes, or "" if any string fits."""
        if "enum" in schema:
            return " | ".join(map(literal, schema["enum"]))
        patterns: list[str | None] = []
        if length := _length_quantifier(schema):
            patterns.append(f"(?s:.{length})")
        if isinstance(schema.get("pattern"), str):
            patterns.append(_full_match_pattern(schema["pattern"]))
        enforced = [regex_rule(pattern, _ASCII_CLASSES) for pattern in patterns if pattern and _is_regex(pattern)]
        if len(enforced) < len(patterns) or "format" in schema:
            self.is_exact = False
        return " & ".join(enforced)

    def raw_string(self, schema: Schema, closer: str, opener: str = "") -> str:
        """Returns the rule of a string without escapes, through the first `closer`.

        Both marks are patterns.
        """
        rules = self._rules
        text = self.text_expression(schema)
        if not text:
            return rules.define_shortest(rules.regex(opener + ANY_TEXT + closer))
        min_length = integer_keyword(schema, "minLength") or 0
        body = f"({text}) {rules.regex(closer)}"
        if "pattern" in schema:
            has_closer = rules.regex(ANY_TEXT + closer + ANY_TEXT)
            body = f"(({text}) & ~{has_closer}) {rules.regex(closer)}"
        elif min_length > 0:
            # Excluding the closer everywhere, beside two bounds, is more than llguidance's lexer
            # can follow.
            closes_early = rules.regex(f"(?s:.{{0,{min_length - 1}}}){closer}{ANY_TEXT}")
            body = f"(({body}) & ~{closes_early})"
        opener_rule = rules.regex(opener) if opener else ""
        return rules.define_shortest(rules.terminal(f"{opener_rule} {body}"))


def _exponent_pattern(schema: Schema) -> str:
    """Returns a pattern for the numbers such as 1e-05 within the bounds.

    llguidance's ranges have no exponent.
    """
    choices = []
    for sign in ("", "-"):
        for mantissa, max_mantissa in ((r"[1-9](?:\.[0-9]+)?", 10), (r"1(?:\.0+)?", 1)):
            exponents = []
            for exponent in _EXPONENTS:
                extremes = (float(f"{sign}1e{exponent}"), float(f"{sign}{max_mantissa}e{exponent}"))
                if all(in_bounds(number, schema) for number in extremes):
                    exponent_sign = "-" if exponent < 0 else "[+]?"
                    exponents.append(f"{exponent_sign}0?{abs(exponent)}")
            if exponents:
                choices.append(f"{sign}{mantissa}[eE](?:{'|'.join(exponents)})")
    return "|".join(choices)


def _length_quantifier(schema: Schema) -> str:
    """Returns a string's length as a regular expression's quantifier, or "" if it has no bounds."""
    min_length = integer_keyword(schema, "minLength") or 0
    max_length = integer_keyword(schema, "maxLength")
    if max_length is not None:
        return f"{{{min_length},{max_length}}}"
    if min_length:
        return f"{{{min_length},}}"
    return ""


def _full_match_pattern(pattern: str) -> str | None:
    """Rewrites a schema's pattern, which matches anywhere, to match a whole string.

    The result is None if the pattern has an anchor elsewhere than at its ends.
    """
    inner = pattern.removeprefix("^")
    if inner.endswith("$") and not inner.endswith("\\$"):
        inner = inner[:-1]
    if re.search(r"(?<![\\\[])\^|(?<!\\)\$", inner):
        return None
    before = "" if pattern.startswith("^") else ANY_TEXT
    after = ANY_TEXT if pattern.endswith(inner) else ""
    return f"{before}(?:{inner}){after}"


def _is_regex(pattern: str) -> bool:
    return is_valid(f"start: {regex_rule(pattern, _ASCII_CLASSES)}")
