"""Compiles a tool's JSON schema to Lark rules for its arguments, in a tool call format's own notation.

llguidance's compiler knows only JSON, and fixes the order of properties, so a model that wrote a later one first could
never give an earlier one. These rules take any order, and leave numbers and JSON's strings to that compiler.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from compile_engine.text.grammar.response_format import literal, regex_rule
from compile_engine.text.grammar.scalars import ANY_TEXT, Rules, ScalarRules
from compile_engine.text.parsing.marks import SPACE, escape
from compile_engine.text.parsing.reader import BARE_KEY
from compile_engine.text.parsing.schemas import Schema, branches, exact_branches, keyword
from compile_engine.text.parsing.tool_formats import Notation, ToolCallFormat

_MAX_PROPERTIES = 64  # a parametric rule has so many bits
_MAX_BRANCHES = 200  # of one union
_MAX_CONTAINERS = 200  # of one tool. llguidance follows rules by recursion
_ANY_JSON_KEY = r'[^"\\\x00-\x1f]{0,128}'
_UNENFORCED = {"patternProperties", "minProperties", "maxProperties", "prefixItems"}
_STRUCTURAL = (*_UNENFORCED, "$id", "$anchor")


class ArgumentRules:
    """For one tool in one format."""

    def __init__(self, rules: Rules, call_format: ToolCallFormat, schema: Schema) -> None:
        self._rules = rules
        self._format = call_format
        self._root = schema
        self._is_exact = True
        self._notation = call_format.notation
        self._scalars = ScalarRules(rules, call_format.notation)
        self._values: dict[int, tuple[str, Any]] = {}  # by the schema's identity, which the entry keeps alive
        self._pending: list[tuple[str, Any]] = []
        self._containers = 0

    @property
    def is_exact(self) -> bool:
        """Whether the rules so far skip no keyword that JSON's would enforce."""
        return self._is_exact and self._scalars.is_exact

    def whole(self) -> str | None:
        """llguidance's own rule, with the braces, for a JSON schema with keywords that only it enforces."""
        is_json = not self._format.members and not self._notation.quote
        is_wide = len(keyword(self._root, "properties", dict)) > _MAX_PROPERTIES or _has_wide_union(self._root)
        # allOf is merged here, and then a keyword that two of its parts have holds only once.
        keywords = (*_STRUCTURAL, *(() if self._rules.is_lazy else ["allOf"]))
        text = json.dumps(self._root, default=str, skipkeys=True) if is_json else ""
        if is_json and (is_wide or any(f'"{name}":' in text for name in keywords)):
            return self._scalars.leaf(self._root)
        return None

    def body(self) -> str:
        """The arguments of a call, after the opening brace if they have one."""
        objects = [branch for branch in self._branches(self._root) if branch["type"] == "object"] or [{}]
        listed = self._format.members is not None
        body = " | ".join(self._members(branch, listed) + ("" if listed else self._mark(r"\}")) for branch in objects)
        while self._pending:
            name, node = self._pending.pop()
            choices = [self._branch(branch) for branch in self._branches(node)]
            self._rules.lines.append(f"{name}: {' | '.join(choices)}")
        return self._rules.define(body)

    def _branches(self, node: Any) -> list[Schema]:
        """A schema that no value fits, or that has too many branches, allows any value."""
        found = exact_branches(node, self._root)
        self._is_exact &= found is not None
        return found or branches({}, {})

    def _mark(self, pattern: str) -> str:
        return " " + self._rules.regex(SPACE + pattern)

    def _value(self, node: Any) -> str:
        if not isinstance(node, Mapping) or not node:
            node = None
        elif self._containers > _MAX_CONTAINERS:
            node = None
            self._is_exact = False
        if id(node) not in self._values:
            self._values[id(node)] = self._rules.new_name(), node
            self._pending.append(self._values[id(node)])
        return self._values[id(node)][0]

    def _branch(self, schema: Schema) -> str:
        kind = schema["type"]
        if kind == "string":
            return self._scalars.string(schema)
        if kind in ("boolean", "null"):
            values = schema.get("enum") or ([True, False] if kind == "boolean" else [None])
            spellings = [*map(json.dumps, values), *(map(repr, values) if self._notation != Notation() else ())]
            return self._rules.terminal(" | ".join(map(literal, spellings)))
        if "enum" in schema or kind in ("number", "integer"):
            return self._scalars.json(schema)
        self._containers += 1
        if kind == "object":
            return self._rules.regex(r"\{" + SPACE) + " " + self._members(schema, listed=False) + self._mark(r"\}")
        self._is_exact &= not _UNENFORCED & schema.keys()
        item = self._value(None if "prefixItems" in schema else schema.get("items"))
        least, most = (schema.get(name) if type(schema.get(name)) is int else None for name in ("minItems", "maxItems"))
        least = min(max(least or 0, 0), 1024)
        limit = "" if most is None or not least <= most <= 1024 else str(most - 1)
        items = "" if most == 0 else f"({item} ({self._mark(',' + SPACE)} {item}){{{max(least - 1, 0)},{limit}}})"
        return self._rules.regex(r"\[" + SPACE) + " " + items + "?" * bool(items and not least) + self._mark(r"\]")

    def _members(self, schema: Schema, listed: bool) -> str:
        """In any order: each property at most once, and the required ones always."""
        self._is_exact &= not _UNENFORCED & schema.keys()
        properties = {str(key): node for key, node in keyword(schema, "properties", dict).items()}
        required = [key for key in keyword(schema, "required", list) if isinstance(key, str)]
        others = schema.get("additionalProperties", True)
        others = True if "patternProperties" in schema else others
        keys = [key for key in dict.fromkeys([*required, *properties]) if properties.get(key) is not False]
        never_last = set(required[:-1])
        members = [
            self._member(self._key(key, listed), properties.get(key, others), listed, key not in never_last)
            for key in keys
        ]
        free = [] if others is False else [self._member(self._other_key([*properties, *keys], listed), others, listed)]
        if len(members) > _MAX_PROPERTIES:
            members, free, self._is_exact = members[:_MAX_PROPERTIES], free + members[_MAX_PROPERTIES:], False
        needed = len(set(required) & set(keys[:_MAX_PROPERTIES]))
        separator = self._format.patterns.separator if listed else f"{SPACE},{SPACE}"
        separator = separator and self._rules.regex(separator)
        more = self._rules.new_name()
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
        is_bare = self._notation.quote and re.fullmatch(BARE_KEY, key)
        quoted = json.dumps(key, ensure_ascii=False)
        spellings = [
            key if is_bare else quoted,
            *([f"'{key}'"] if self._notation.python and key.isidentifier() else []),
        ]
        return f"({' | '.join(map(literal, spellings))})"

    def _other_key(self, known: list[str], listed: bool) -> str:
        is_bare = listed or self._notation.quote
        key = regex_rule(self._format.key_pattern if listed else BARE_KEY if is_bare else _ANY_JSON_KEY)
        key = f"({key} & ~({' | '.join(map(literal, known))}))" if known else key
        if is_bare:
            return key
        quotes = ['"', *("'" * self._notation.python)]
        return f"({' | '.join(f'{literal(quote)} ({key} & /[^{quote}]*/) {literal(quote)}' for quote in quotes)})"

    def _member(self, key: str, node: Any, listed: bool, may_be_last: bool = True) -> str:
        rules = self._rules
        patterns = self._format.patterns
        members = self._format.members

        def head(after_key: str) -> str:
            before = patterns.before_key if listed else ""
            return rules.terminal(f"{before and rules.regex(before)} {key} {rules.regex(after_key)}")

        if not listed or members is None:
            return rules.define(f"{head(f'{SPACE}:{SPACE}')} {self._value(node)}")
        closer = rules.regex(patterns.after_value)
        if not self._notation.raw:
            return rules.define(f"{head(patterns.after_key)} {self._value(node)} {closer}")
        found = self._branches(node)
        choices = []
        # Where any string fits, so does every other value's text.
        is_free = not members.typed and any(each["type"] == "string" and not self._scalars.text(each) for each in found)
        for branch in found:
            if branch["type"] == "string":
                choices.append(f"{head(patterns.after_key)} {self._raw(branch, may_be_last)}")
            elif not is_free:
                kinds = [branch["type"], *(["integer"] if branch["type"] == "number" else [])]
                marks = dict.fromkeys(members.typed.get(kind, members.after_key) for kind in kinds)
                value = self._value(branch)
                choices += [f"{head(self._format.raw_after_key(mark))} {value} {closer}" for mark in marks]
        return rules.define(" | ".join(choices))

    def _raw(self, schema: Schema, may_be_last: bool) -> str:
        """A string goes on past its closing tag unless a member or the call's end follows.

        Where a required member is likely to follow, a tag that stands as the template writes it ends the string.
        Otherwise a model that leaves that member out would be held inside the string.
        """
        rules = self._rules
        patterns = self._format.patterns
        whole = self._scalars.raw(schema, patterns.after_value)
        if not patterns.followers or self._scalars.text(schema):
            return whole
        other = rules.regex(_diverging(list(patterns.followers)))
        if may_be_last:
            return f"{whole} ({other} {whole})*"
        if (closer := patterns.after_value.removeprefix("(?:\n)?")) == patterns.after_value:
            return whole
        inline = rules.define(rules.regex(rf"(?:{ANY_TEXT}[^\n])?{closer}"), "[lazy]")
        on_its_line = rules.define(rules.regex(f"{ANY_TEXT}\n{closer}"), "[lazy]")
        return f"({inline} {other})* ({inline} | {on_its_line})"


def _has_wide_union(node: Any) -> bool:
    if isinstance(node, Mapping):
        widest = max(len(keyword(node, name, list)) for name in ("anyOf", "oneOf"))
        return widest > _MAX_BRANCHES or any(map(_has_wide_union, node.values()))
    return isinstance(node, list | tuple) and any(map(_has_wide_union, node))


def _diverging(marks: list[str]) -> str:
    """A pattern for text up to the first character by which it is none of these marks."""
    starts = {mark[:length] for mark in marks for length in range(len(mark))} - set(marks)
    nexts = {start: {mark[len(start)] for mark in marks if mark.startswith(start)} for start in sorted(starts)}
    classes = ("".join(f"\\x{{{ord(char):x}}}" for char in sorted(chars)) for chars in nexts.values())
    return "|".join(f"{escape(start)}[^{chars}]" for start, chars in zip(nexts, classes, strict=True))
