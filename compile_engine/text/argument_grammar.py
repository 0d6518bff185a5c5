"""Compiles a tool's JSON schema to Lark rules for its arguments, in a tool call format's own notation.

llguidance's compiler knows only JSON, and fixes the order of properties, so a model that wrote a later one first could
never give an earlier one. These rules take any order, and leave numbers and JSON's strings to that compiler.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from compile_engine.errors import RequestError
from compile_engine.text.grammar import is_valid, json_rule, literal, regex_rule
from compile_engine.text.marks import SPACE, escape
from compile_engine.text.schemas import Schema, branches, keyword
from compile_engine.text.tool_formats import Notation, ToolCallFormat

_MAX_PROPERTIES = 64  # a parametric rule has so many bits
_MAX_CONTAINERS = 200  # of one tool. llguidance follows rules by recursion
_ANY_KEY = "[A-Za-z0-9_.$@-]{1,128}"
_ANY_JSON_KEY = r'[^"\\\x00-\x1f]{0,128}'
_ANY_TEXT = "(?s:.*)"
_FOR_TYPE = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    **dict.fromkeys(
        ("number", "integer"), ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
    ),
}
_UNENFORCED = {"patternProperties", "minProperties", "maxProperties", "prefixItems"}
_STRUCTURAL = re.compile(f'"(?:{"|".join(_UNENFORCED)}|allOf|\\$id|\\$anchor)":')


class Rules:
    """A Lark grammar in the making. Equal rules are defined once."""

    def __init__(self, space: str) -> None:
        """`space` is the pattern that bounds white space: given any amount, a model may write it forever."""
        self.lines: list[str] = []
        self._space, self._names = space, dict[tuple[str, str], str]()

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


class ArgumentRules:
    """For one tool in one format. `is_exact` stays true while no keyword has been skipped."""

    def __init__(self, rules: Rules, call_format: ToolCallFormat, schema: Schema) -> None:
        self._rules, self._format, self._root, self.is_exact = rules, call_format, schema, True
        self._notation = call_format.notation
        self._values: dict[int, tuple[str, Any]] = {}  # by the schema's identity, which the entry keeps alive
        self._pending: list[tuple[str, Any]] = []
        self._containers = 0

    def whole(self) -> str | None:
        """llguidance's own rule, with the braces, for a JSON schema with keywords that only it enforces."""
        is_json = not self._format.members and not self._notation.quote
        is_wide = len(keyword(self._root, "properties", dict)) > _MAX_PROPERTIES
        if is_json and (is_wide or _STRUCTURAL.search(json.dumps(self._root, default=str, skipkeys=True))):
            return self._leaf(self._root)
        return None

    def body(self) -> str:
        """The arguments of a call, after the opening brace if they have one."""
        objects = [branch for branch in branches(self._root, self._root) if branch["type"] == "object"] or [{}]
        listed = self._format.members is not None
        body = " | ".join(self._members(branch, listed) + ("" if listed else self._mark(r"\}")) for branch in objects)
        while self._pending:
            name, node = self._pending.pop()
            choices = [self._branch(branch) for branch in branches(node, self._root) or branches({}, {})]
            self._rules.lines.append(f"{name}: {' | '.join(choices)}")
        return self._rules.define(body)

    def _mark(self, pattern: str) -> str:
        return " " + self._rules.regex(SPACE + pattern)

    def _value(self, node: Any) -> str:
        if not isinstance(node, Mapping) or not node:
            node = None
        elif self._containers > _MAX_CONTAINERS:
            node, self.is_exact = None, False
        if id(node) not in self._values:
            self._values[id(node)] = self._rules.new_name(), node
            self._pending.append(self._values[id(node)])
        return self._values[id(node)][0]

    def _branch(self, schema: Schema) -> str:
        kind = schema["type"]
        if kind == "string":
            return self._string(schema)
        if kind in ("boolean", "null"):
            values = schema.get("enum") or ([True, False] if kind == "boolean" else [None])
            spellings = [*map(json.dumps, values), *(map(repr, values) if self._notation != Notation() else ())]
            return self._rules.terminal(" | ".join(map(literal, spellings)))
        if "enum" in schema or kind in _FOR_TYPE:
            return self._scalar(schema)
        self._containers += 1
        if kind == "object":
            return self._rules.regex(r"\{" + SPACE) + " " + self._members(schema, listed=False) + self._mark(r"\}")
        self.is_exact &= not _UNENFORCED & schema.keys()
        item = self._value(None if "prefixItems" in schema else schema.get("items"))
        least, most = (schema.get(name) if type(schema.get(name)) is int else None for name in ("minItems", "maxItems"))
        least = min(max(least or 0, 0), 1024)
        limit = "" if most is None or not least <= most <= 1024 else str(most - 1)
        items = "" if most == 0 else f"({item} ({self._mark(',' + SPACE)} {item}){{{max(least - 1, 0)},{limit}}})"
        return self._rules.regex(r"\[" + SPACE) + " " + items + "?" * bool(items and not least) + self._mark(r"\]")

    def _leaf(self, schema: Schema) -> str | None:
        try:
            rule = json_rule(schema, "a tool", lenient=True)
        except RequestError:
            return None
        return self._rules.define(rule) if is_valid(f"start: {rule}") else None

    def _scalar(self, schema: Schema) -> str:
        """In JSON. Keywords that cannot be enforced are dropped, all together if need be."""
        kind = schema["type"]
        kept = {name: schema[name] for name in ("type", "enum", *_FOR_TYPE.get(kind, ())) if name in schema}
        plain = {name: value for name, value in kept.items() if name != "pattern"}
        return self._leaf(kept) or self._leaf(plain) or self._leaf({"type": kind}) or ""

    def _string(self, schema: Schema) -> str:
        if quote := escape(self._notation.quote):
            return self._raw(schema, quote, opener=quote)
        choices = [self._scalar(schema)]
        if self._notation.python and schema.keys() & {"enum", "pattern", "format"}:
            single, plain = literal("'"), regex_rule(r"[^'\\\n]*")
            choices.append(self._rules.terminal(f"{single} (({self._text(schema) or plain}) & {plain}) {single}"))
        elif self._notation.python:
            escaped, count = r"""\\(?:[\\'"bfnrt]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})""", _length(schema) or "*"
            quoted = (rf"{quote}(?:[^{quote}\\\x00-\x08]|{escaped}){count}{quote}" for quote in "'\"")
            choices += [regex_rule(pattern) for pattern in quoted if _is_regex(pattern)]
        return f"({' | '.join(choices)})"

    def _text(self, schema: Schema) -> str:
        """A terminal's expression for a string without quotes or escapes. It is empty if any string fits."""
        if "enum" in schema:
            return " | ".join(map(literal, schema["enum"]))
        wanted: list[str | None] = [f"(?s:.{count})"] if (count := _length(schema)) else []
        wanted += [_anchored(schema["pattern"])] if isinstance(schema.get("pattern"), str) else []
        kept = [regex_rule(part, "dw") for part in wanted if part and _is_regex(part)]
        self.is_exact &= len(kept) == len(wanted) and "format" not in schema
        return " & ".join(kept)

    def _raw(self, schema: Schema, closer: str, opener: str = "") -> str:
        """A string that ends at the first `closer`, with that."""
        rules, text = self._rules, self._text(schema)
        if not text:
            return rules.define(rules.regex(opener + _ANY_TEXT + closer), "[lazy]")
        body = f"(({text}) & ~{rules.regex(_ANY_TEXT + closer + _ANY_TEXT)})"
        return rules.define(rules.terminal(f"{opener and rules.regex(opener)} {body} {rules.regex(closer)}"), "[lazy]")

    def _members(self, schema: Schema, listed: bool) -> str:
        """In any order: each property at most once, and the required ones always."""
        self.is_exact &= not _UNENFORCED & schema.keys()
        properties = {str(key): node for key, node in keyword(schema, "properties", dict).items()}
        required = [key for key in keyword(schema, "required", list) if isinstance(key, str)]
        others = schema.get("additionalProperties", True)
        others = True if "patternProperties" in schema else others
        keys = [key for key in dict.fromkeys([*required, *properties]) if properties.get(key) is not False]
        members = [self._member(self._key(key, listed), properties.get(key, others), listed) for key in keys]
        free = [] if others is False else [self._member(self._other_key([*properties, *keys], listed), others, listed)]
        if len(members) > _MAX_PROPERTIES:
            members, free, self.is_exact = members[:_MAX_PROPERTIES], free + members[_MAX_PROPERTIES:], False
        needed = len(set(required) & set(keys[:_MAX_PROPERTIES]))
        separator = self._format.patterns.separator if listed else f"{SPACE},{SPACE}"
        separator, more = separator and self._rules.regex(separator), self._rules.new_name()
        choices = ['""' + (f" %if is_ones([0:{needed}])" if needed else "")]
        choices += [f"{separator} {rule} {more}::set_bit({i}) %if bit_clear({i})" for i, rule in enumerate(members)]
        choices += [f"{separator} {rule} {more}::_" for rule in free]
        first = [f"{rule} {more}::{1 << i:#x}" for i, rule in enumerate(members)]
        if members:
            self._rules.lines.append(f"{more}::_: {' | '.join(choices)}")
            first += [f"{rule} {more}::0" for rule in free]
        else:
            first += [f"{rule} ({separator} {rule})*" for rule in free]
        return self._rules.define(" | ".join(first + ['""'] * (not needed)))

    def _key(self, key: str, listed: bool) -> str:
        if listed:
            return literal(key)
        is_bare = self._notation.quote and re.fullmatch(_ANY_KEY, key)
        quoted = json.dumps(key, ensure_ascii=False)
        spellings = [
            key if is_bare else quoted,
            *([f"'{key}'"] if self._notation.python and key.isidentifier() else []),
        ]
        return f"({' | '.join(map(literal, spellings))})"

    def _other_key(self, known: list[str], listed: bool) -> str:
        is_bare = listed or self._notation.quote
        key = regex_rule(_ANY_KEY if is_bare else _ANY_JSON_KEY)
        key = f"({key} & ~({' | '.join(map(literal, known))}))" if known else key
        if is_bare:
            return key
        quotes = ['"', *("'" * self._notation.python)]
        return f"({' | '.join(f'{literal(quote)} ({key} & /[^{quote}]*/) {literal(quote)}' for quote in quotes)})"

    def _member(self, key: str, node: Any, listed: bool) -> str:
        rules, patterns, members = self._rules, self._format.patterns, self._format.members

        def head(after_key: str) -> str:
            before = patterns.before_key if listed else ""
            return rules.terminal(f"{before and rules.regex(before)} {key} {rules.regex(after_key)}")

        if not listed or members is None:
            return rules.define(f"{head(f'{SPACE}:{SPACE}')} {self._value(node)}")
        closer = rules.regex(patterns.after_value)
        if not self._notation.raw:
            return rules.define(f"{head(patterns.after_key)} {self._value(node)} {closer}")
        found, choices = branches(node, self._root) or branches({}, {}), []
        # Where any string fits, so does every other value's text.
        is_free = not members.typed and any(each["type"] == "string" and not self._text(each) for each in found)
        for branch in found:
            if branch["type"] == "string":
                choices.append(f"{head(patterns.after_key)} {self._raw(branch, patterns.after_value)}")
            elif not is_free:
                kinds = [branch["type"], *(["integer"] if branch["type"] == "number" else [])]
                marks = dict.fromkeys(members.typed.get(kind, members.after_key) for kind in kinds)
                value = self._value(branch)
                choices += [f"{head(self._format.raw_after_key(mark))} {value} {closer}" for mark in marks]
        return rules.define(" | ".join(choices))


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
    return f"{_ANY_TEXT * (not pattern.startswith('^'))}(?:{inner}){_ANY_TEXT * pattern.endswith(inner)}"


def _is_regex(pattern: str) -> bool:
    return is_valid(f"start: {regex_rule(pattern, 'dw')}")
