"""This module compiles a tool's JSON schema to Lark rules for its arguments, in a tool call format's notation.

llguidance's compiler knows only JSON, and fixes the order of properties, so a model that wrote a
later one first could never give an earlier one. These rules take any order, and leave numbers and
JSON's strings to that compiler.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from compile_engine.text.grammar.response_format import literal, regex_rule
from compile_engine.text.grammar.rules import Rules
from compile_engine.text.grammar.scalars import ANY_TEXT, ScalarRules
from compile_engine.text.parsing.marks import SPACE, escape
from compile_engine.text.parsing.schemas import (
    Schema,
    any_value_branches,
    exact_branches,
    integer_keyword,
    keyword,
)
from compile_engine.text.parsing.tool_formats import Members, Notation, ToolCallFormat
from compile_engine.text.parsing.values import BARE_KEY

_MAX_PROPERTIES = 64  # A parametric rule has this many bits.
_MAX_UNION_BRANCHES = 200
_MAX_CONTAINERS = 200  # This is for one tool. llguidance follows rules by recursion.
_MAX_COUNTED_ITEMS = 1024
_ANY_JSON_KEY = r'[^"\\\x00-\x1f]{0,128}'
_UNENFORCED_KEYWORDS = {"patternProperties", "minProperties", "maxProperties", "prefixItems"}


class ArgumentRules:
    """ArgumentRules writes the rules of one tool in one format.

    Where a method takes `listed`, that means the top level of a format with `Members`, and not an
    object.
    """

    def __init__(self, rules: Rules, call_format: ToolCallFormat, schema: Schema) -> None:
        self._rules = rules
        self._format = call_format
        self._notation = call_format.notation
        self._root = schema
        self._scalars = ScalarRules(rules, call_format.notation)
        self._is_exact = True
        # The key is a schema's identity. The entry has its rule's name, and keeps the schema alive.
        self._value_rules: dict[int, tuple[str, Any]] = {}
        self._undefined: list[tuple[str, Any]] = []
        self._num_containers = 0

    @property
    def is_exact(self) -> bool:
        """Returns whether the rules so far skip no keyword that JSON's rules would enforce."""
        return self._is_exact and self._scalars.is_exact

    def llguidance_rule(self) -> str | None:
        """Returns llguidance's own rule, with the braces, for JSON with keywords that only it enforces."""
        if self._format.members or self._notation.quote:
            return None
        keywords = [*_UNENFORCED_KEYWORDS, "$id", "$anchor"]
        if not self._rules.is_lazy:
            # Our rules merge allOf, and then a keyword that two of its parts have holds only once.
            keywords.append("allOf")
        is_wide = len(keyword(self._root, "properties", dict)) > _MAX_PROPERTIES or _has_wide_union(self._root)
        text = json.dumps(self._root, default=str, skipkeys=True)
        if is_wide or any(f'"{name}":' in text for name in keywords):
            return self._scalars.llguidance_rule(self._root)
        return None

    def body(self) -> str:
        """Returns the rule of a call's arguments, after their opening brace if they have one."""
        objects = [branch for branch in self._branches(self._root) if branch["type"] == "object"] or [{}]
        listed = self._format.members is not None
        closer = "" if listed else self._mark(r"\}")
        body = " | ".join(self._members(branch, listed) + closer for branch in objects)
        while self._undefined:
            name, node = self._undefined.pop()
            choices = [self._branch_rule(branch) for branch in self._branches(node)]
            self._rules.add_line(name, " | ".join(choices))
        return self._rules.define(body)

    def _branches(self, node: Any) -> list[Schema]:
        """Returns a schema's branches.

        One that no value fits, or that has too many, allows any value.
        """
        branches = exact_branches(node, self._root)
        if branches is None:
            self._is_exact = False
        return branches or any_value_branches()

    def _note_unenforced(self, schema: Schema) -> None:
        if _UNENFORCED_KEYWORDS & schema.keys():
            self._is_exact = False

    def _mark(self, pattern: str) -> str:
        return " " + self._rules.regex(SPACE + pattern)

    # Values

    def _value(self, node: Any) -> str:
        """Returns the name of a schema's rule.

        `body` defines it later, since schemas may be recursive.
        """
        if not isinstance(node, Mapping) or not node:
            node = None
        elif self._num_containers > _MAX_CONTAINERS:
            node = None
            self._is_exact = False
        if id(node) not in self._value_rules:
            entry = (self._rules.new_name(), node)
            self._value_rules[id(node)] = entry
            self._undefined.append(entry)
        name, _ = self._value_rules[id(node)]
        return name

    def _branch_rule(self, branch: Schema) -> str:
        kind = branch["type"]
        if kind == "string":
            return self._scalars.quoted_string(branch)
        if kind == "boolean":
            return self._constants(branch.get("enum") or [True, False])
        if kind == "null":
            return self._constants(branch.get("enum") or [None])
        if "enum" in branch or kind in ("number", "integer"):
            return self._scalars.json_value(branch)
        self._num_containers += 1
        if kind == "object":
            opener = self._rules.regex(r"\{" + SPACE)
            return f"{opener} {self._members(branch, listed=False)}" + self._mark(r"\}")
        opener = self._rules.regex(r"\[" + SPACE)
        return f"{opener} {self._items(branch)}" + self._mark(r"\]")

    def _constants(self, values: list[Any]) -> str:
        spellings = [json.dumps(value) for value in values]
        if self._notation != Notation():
            spellings += [repr(value) for value in values]
        return self._rules.terminal(" | ".join(map(literal, spellings)))

    def _items(self, array: Schema) -> str:
        self._note_unenforced(array)
        item = self._value(None if "prefixItems" in array else array.get("items"))
        min_items = min(max(integer_keyword(array, "minItems") or 0, 0), _MAX_COUNTED_ITEMS)
        max_items = integer_keyword(array, "maxItems")
        if max_items == 0:
            return ""
        # The quantifier counts the items after the first.
        min_more = max(min_items - 1, 0)
        max_more = ""
        if max_items is not None and min_items <= max_items <= _MAX_COUNTED_ITEMS:
            max_more = str(max_items - 1)
        comma = self._mark("," + SPACE)
        items = f"({item} ({comma} {item}){{{min_more},{max_more}}})"
        return items if min_items else items + "?"

    # Members

    def _members(self, schema: Schema, listed: bool) -> str:
        """Returns the rule of an object's members: each property at most once, and the required ones always."""
        self._note_unenforced(schema)
        properties = {str(key): node for key, node in keyword(schema, "properties", dict).items()}
        required = [key for key in keyword(schema, "required", list) if isinstance(key, str)]
        additional = True if "patternProperties" in schema else schema.get("additionalProperties", True)
        # The required keys come first, so that they get the lowest bits.
        keys = [key for key in dict.fromkeys([*required, *properties]) if properties.get(key) is not False]
        never_last = set(required[:-1])
        single_members = []
        for key in keys:
            node = properties.get(key, additional)
            single_members.append(self._member(self._key(key, listed), node, listed, key not in never_last))
        repeatable_members = []
        if additional is not False:
            other_key = self._other_key([*properties, *keys], listed)
            repeatable_members.append(self._member(other_key, additional, listed))
        if len(single_members) > _MAX_PROPERTIES:
            repeatable_members += single_members[_MAX_PROPERTIES:]
            del single_members[_MAX_PROPERTIES:]
            self._is_exact = False
        num_required = len(set(required) & set(keys[:_MAX_PROPERTIES]))
        separator = self._format.patterns.separator if listed else f"{SPACE},{SPACE}"
        return self._in_any_order(single_members, repeatable_members, num_required, separator)

    def _in_any_order(
        self,
        single: list[str],
        repeatable: list[str],
        num_required: int,
        separator: str,
    ) -> str:
        """Returns a rule for members in any order, of which the first `num_required` single ones must come.

        The rule for all after the first member has a parameter, with a bit for each single member
        that has come.
        """
        if separator:
            separator = self._rules.regex(separator)
        rest = self._rules.new_name()
        if single:
            rest_choices = [f'"" %if is_ones([0:{num_required}])' if num_required else '""']
            for bit, member in enumerate(single):
                rest_choices.append(f"{separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})")
            rest_choices += [f"{separator} {member} {rest}::_" for member in repeatable]
            self._rules.add_line(f"{rest}::_", " | ".join(rest_choices))
            choices = [f"{member} {rest}::{1 << bit:#x}" for bit, member in enumerate(single)]
            choices += [f"{member} {rest}::0" for member in repeatable]
        else:
            choices = [f"{member} ({separator} {member})*" for member in repeatable]
        if not num_required:
            choices.append('""')
        return self._rules.define(" | ".join(choices))

    def _key(self, key: str, listed: bool) -> str:
        if listed:
            return literal(key)
        is_bare = self._notation.quote and re.fullmatch(BARE_KEY, key)
        spellings = [key if is_bare else json.dumps(key, ensure_ascii=False)]
        if self._notation.python and key.isidentifier():
            spellings.append(f"'{key}'")
        return f"({' | '.join(map(literal, spellings))})"

    def _other_key(self, known_keys: list[str], listed: bool) -> str:
        """Returns an expression for any key but the known ones."""
        if listed:
            key = regex_rule(self._format.key_pattern)
        elif self._notation.quote:
            key = regex_rule(BARE_KEY)
        else:
            key = regex_rule(_ANY_JSON_KEY)
        if known_keys:
            key = f"({key} & ~({' | '.join(map(literal, known_keys))}))"
        if listed or self._notation.quote:
            return key
        quotes = "\"'" if self._notation.python else '"'
        quoted_keys = [f"{literal(quote)} ({key} & /[^{quote}]*/) {literal(quote)}" for quote in quotes]
        return f"({' | '.join(quoted_keys)})"

    def _member(self, key: str, node: Any, listed: bool, may_be_last: bool = True) -> str:
        rules = self._rules
        patterns = self._format.patterns
        members = self._format.members
        if not listed or members is None:
            head = self._member_head("", key, f"{SPACE}:{SPACE}")
            return rules.define(f"{head} {self._value(node)}")
        if not self._notation.raw:
            head = self._member_head(patterns.before_key, key, patterns.after_key)
            return rules.define(f"{head} {self._value(node)} {rules.regex(patterns.after_value)}")
        return self._raw_member(members, key, node, may_be_last)

    def _member_head(self, before_key: str, key: str, after_key: str) -> str:
        before = self._rules.regex(before_key) if before_key else ""
        return self._rules.terminal(f"{before} {key} {self._rules.regex(after_key)}")

    def _raw_member(self, members: Members, key: str, node: Any, may_be_last: bool) -> str:
        """Returns the rule of a listed member in a notation whose strings have no quotes."""
        patterns = self._format.patterns
        branches = self._branches(node)
        strings = [branch for branch in branches if branch["type"] == "string"]
        # Where any string fits, so does the text of every other value.
        takes_any_text = not members.typed and any(not self._scalars.text_expression(string) for string in strings)
        closer = self._rules.regex(patterns.after_value)
        choices = []
        for branch in branches:
            if branch["type"] == "string":
                head = self._member_head(patterns.before_key, key, patterns.after_key)
                choices.append(f"{head} {self._raw_string(branch, may_be_last)}")
            elif not takes_any_text:
                kinds = ["number", "integer"] if branch["type"] == "number" else [branch["type"]]
                value = self._value(branch)
                for after_key in dict.fromkeys(members.typed.get(kind, members.after_key) for kind in kinds):
                    head = self._member_head(patterns.before_key, key, self._format.raw_after_key(after_key))
                    choices.append(f"{head} {value} {closer}")
        return self._rules.define(" | ".join(choices))

    def _raw_string(self, schema: Schema, may_be_last: bool) -> str:
        """Returns the rule of a string that goes on past its closing tag, unless a member or the call's end follows.

        Where a required member is likely to follow, a tag that stands as the template writes it
        ends the string. Otherwise a model that leaves that member out would be held inside the
        string.
        """
        rules = self._rules
        patterns = self._format.patterns
        through_closer = self._scalars.raw_string(schema, closer=patterns.after_value)
        if not patterns.followers or self._scalars.text_expression(schema):
            return through_closer
        no_follower = rules.regex(_diverging_pattern(patterns.followers))
        if may_be_last:
            return f"{through_closer} ({no_follower} {through_closer})*"
        closer = patterns.after_value.removeprefix("(?:\n)?")
        if closer == patterns.after_value:  # The template does not put the tag on a new line.
            return through_closer
        inline = rules.define_shortest(rules.regex(rf"(?:{ANY_TEXT}[^\n])?{closer}"))
        on_new_line = rules.define_shortest(rules.regex(f"{ANY_TEXT}\n{closer}"))
        return f"({inline} {no_follower})* ({inline} | {on_new_line})"


def _has_wide_union(node: Any) -> bool:
    if isinstance(node, Mapping):
        widest = max(len(keyword(node, name, list)) for name in ("anyOf", "oneOf"))
        return widest > _MAX_UNION_BRANCHES or any(map(_has_wide_union, node.values()))
    return isinstance(node, list | tuple) and any(map(_has_wide_union, node))


def _diverging_pattern(marks: tuple[str, ...]) -> str:
    """Returns a pattern for text up to the first character by which it is none of these marks."""
    prefixes = {mark[:length] for mark in marks for length in range(len(mark))} - set(marks)
    choices = []
    for prefix in sorted(prefixes):
        next_chars = {mark[len(prefix)] for mark in marks if mark.startswith(prefix)}
        char_class = "".join(f"\\x{{{ord(char):x}}}" for char in sorted(next_chars))
        choices.append(f"{escape(prefix)}[^{char_class}]")
    return "|".join(choices)
