"""Lark rules for the strings and numbers of a tool's arguments, in any notation, and the grammar that collects them."""

import re

from compile_engine.errors import RequestError
from compile_engine.text.grammar.response_format import is_valid, json_rule, literal, regex_rule
from compile_engine.text.parsing.marks import SPACE, escape
from compile_engine.text.parsing.schemas import BOUNDS, Schema, in_bounds
from compile_engine.text.parsing.tool_formats import Notation

# Given any amount of white space, a model may write it forever. It gets less where it is forced to call.
_FREE_SPACE = r"(?: |\n{1,3}[ \t]{0,16})?"
_FORCED_SPACE = r"(?: |\n{1,3}|\n {4})?"
ANY_TEXT = "(?s:.*)"
_KEYWORDS = {"string": ("minLength", "maxLength", "pattern", "format"), "number": (*BOUNDS, "multipleOf")}
_KEYWORDS["integer"] = _KEYWORDS["number"]
_HEX = "[0-9a-fA-F]"
# llguidance's own strings have no \/.
_JSON_STRING = rf'"(?:[^"\\\x00-\x1f]|\\(?:["\\/bfnrt]|u{_HEX}{{4}}))*"'
_EXPONENTS = range(-30, 31)


class Rules:
    """A Lark grammar in the making. Equal rules are defined once."""

    def __init__(self, is_lazy: bool = False) -> None:
        self.is_lazy = is_lazy  # the model has opened the call itself
        self.lines: list[str] = []
        self._space = _FREE_SPACE if is_lazy else _FORCED_SPACE
        self._names = dict[tuple[str, str], str]()

    def new_name(self) -> str:
        return self._names.setdefault(("", str(len(self._names))), f"r{len(self._names)}")

    def define(self, body: str, options: str = "") -> str:
        if (name := self._names.get((body, options))) is None:
            name = self._names[body, options] = f"r{len(self._names)}"
            self.lines.append(f"{name}{options}: {body}")
        return name

    def regex(self, pattern: str) -> str:
        return regex_rule(pattern.replace(SPACE, self._space))

    def terminal(self, body: str) -> str:
        """A single lexeme, whatever it is made of."""
        if (name := self._names.get((body, "terminal"))) is None:
            name = self._names[body, "terminal"] = f"T{len(self._names)}"
            self.lines.append(f"{name}: {body}")
        return name


class ScalarRules:
    """`is_exact` stays true while no keyword has been skipped that JSON's rules would enforce."""

    def __init__(self, rules: Rules, notation: Notation) -> None:
        self._rules = rules
        self._notation = notation
        self.is_exact = True

    def leaf(self, schema: Schema) -> str | None:
        """By llguidance's compiler, if that takes it."""
        try:
            rule = json_rule(schema, "a tool", lenient=True)
        except RequestError:
            return None
        return self._rules.define(rule) if is_valid(f"start: {rule}") else None

    def json(self, schema: Schema) -> str:
        """Keywords that cannot be enforced are dropped, all together if need be."""
        kind = schema["type"]
        kept = {name: schema[name] for name in ("type", "enum", *_KEYWORDS.get(kind, ())) if name in schema}
        if kept == {"type": "string"}:
            return self._rules.terminal(regex_rule(_JSON_STRING))
        plain = {name: value for name, value in kept.items() if name != "pattern"}
        rule = self.leaf(kept) or self.leaf(plain) or self.leaf({"type": kind}) or ""
        is_bounded = kind == "number" and kept.keys() & BOUNDS and not kept.keys() & {"enum", "multipleOf"}
        return f"({rule} | {regex_rule(found)})" if is_bounded and (found := _with_exponent(kept)) else rule

    def string(self, schema: Schema) -> str:
        if quote := escape(self._notation.quote):
            return self.raw(schema, quote, opener=quote)
        choices = [self.json(schema)]
        if self._notation.python and schema.keys() & {"enum", "pattern", "format"}:
            single = literal("'")
            plain = regex_rule(r"[^'\\\n]*")
            choices.append(self._rules.terminal(f"{single} (({self.text(schema) or plain}) & {plain}) {single}"))
        elif self._notation.python:
            count = _length(schema)
            escaped = rf"\\(?:[^uUx]|u{_HEX}{{4}}|U000{_HEX}{{5}}|x{_HEX}{{2}})"
            # An escape that Python does not know is two characters.
            escaped = escaped.replace("[^uUx]", r"[\\'\x22bfnrt]") if count else escaped
            for quote in "'\"":
                if _is_regex(quoted := rf"{quote}(?:[^{quote}\\\x00-\x08]|{escaped}){count or '*'}{quote}"):
                    choices.append(regex_rule(quoted))
                if not count:
                    choices.append(
                        self._rules.define(regex_rule(rf"{quote * 3}(?:[^\\]|{escaped})*{quote * 3}"), "[lazy]")
                    )
        return f"({' | '.join(choices)})"

    def text(self, schema: Schema) -> str:
        """A terminal's expression for a string without quotes or escapes. It is empty if any string fits."""
        if "enum" in schema:
            return " | ".join(map(literal, schema["enum"]))
        wanted: list[str | None] = [f"(?s:.{count})"] if (count := _length(schema)) else []
        wanted += [_anchored(schema["pattern"])] if isinstance(schema.get("pattern"), str) else []
        kept = [regex_rule(part, "dw") for part in wanted if part and _is_regex(part)]
        self.is_exact &= len(kept) == len(wanted) and "format" not in schema
        return " & ".join(kept)

    def raw(self, schema: Schema, closer: str, opener: str = "") -> str:
        """A string that ends at the first `closer`, with that."""
        rules = self._rules
        text = self.text(schema)
        if not text:
            return rules.define(rules.regex(opener + ANY_TEXT + closer), "[lazy]")
        body = f"({text}) {rules.regex(closer)}"
        if "pattern" in schema:
            body = f"(({text}) & ~{rules.regex(ANY_TEXT + closer + ANY_TEXT)}) {rules.regex(closer)}"
        elif type(least := schema.get("minLength")) is int and least > 0:
            # Excluding the closer everywhere, beside two bounds, is more than llguidance's lexer can follow.
            body = f"(({body}) & ~{rules.regex(f'(?s:.{{0,{least - 1}}}){closer}{ANY_TEXT}')})"
        return rules.define(rules.terminal(f"{opener and rules.regex(opener)} {body}"), "[lazy]")


def _with_exponent(schema: Schema) -> str:
    """A pattern for numbers such as 1e-05 that are within the bounds. llguidance's rule for a range has no exponent."""
    choices = []
    for sign in (1, -1):
        for mantissa, top in ((r"[1-9](?:\.[0-9]+)?", 10), (r"1(?:\.0+)?", 1)):
            fitting = [e for e in _EXPONENTS if all(in_bounds(float(f"{sign * m}e{e}"), schema) for m in (1, top))]
            exponents = "|".join(f"{'-' if e < 0 else '[+]?'}0?{abs(e)}" for e in fitting)
            choices += [f"{'-' * (sign < 0)}{mantissa}[eE](?:{exponents})"] if fitting else []
    return "|".join(choices)


def _length(schema: Schema) -> str:
    """As a regular expression's quantifier, if it is bounded."""
    least, most = (schema.get(name) if type(schema.get(name)) is int else "" for name in ("minLength", "maxLength"))
    return f"{{{least or 0},{most}}}" if least or most != "" else ""


def _anchored(pattern: str) -> str | None:
    """JSON schema's patterns match anywhere. None if it has an anchor elsewhere than at its ends."""
    inner = pattern.removeprefix("^")
    inner = inner[:-1] if inner.endswith("$") and not inner.endswith("\\$") else inner
    if re.search(r"(?<![\\\[])\^|(?<!\\)\$", inner):
        return None
    return f"{ANY_TEXT * (not pattern.startswith('^'))}(?:{inner}){ANY_TEXT * pattern.endswith(inner)}"


def _is_regex(pattern: str) -> bool:
    return is_valid(f"start: {regex_rule(pattern, 'dw')}")
