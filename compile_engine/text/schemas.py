"""Takes a tool's JSON schema apart, for the grammar and the parser of its arguments. Malformed keywords are skipped."""

from collections.abc import Mapping
from typing import Any

from compile_engine.text.json_limits import reference_target
from compile_engine.text.tool_formats import json_type

Schema = Mapping[str, Any]
TYPES = ("object", "array", "string", "number", "boolean", "null")
_MAX_BRANCHES = 4096


def keyword(schema: Schema, name: str, kind: Any) -> Any:
    """Its value, or an empty one."""
    value = schema.get(name)
    return value if isinstance(value, (list, tuple) if kind is list else kind) else kind()


def branches(node: Any, root: Schema) -> list[Schema]:
    """Schemas of which a value must fit one. Each has one `type`, and no `$ref`, `allOf`, `anyOf` or `const`."""
    found: list[Schema] = []
    pending: list[tuple[dict[str, Any], list[Any], frozenset[str]]] = [({}, [node], frozenset())]
    for _ in range(_MAX_BRANCHES):
        if not pending:
            return found
        merged, parts, links = pending.pop()
        if not parts:
            found += _by_type(merged)
            continue
        part, *parts = parts
        if not isinstance(part, Mapping):
            pending += [] if part is False else [(merged, parts, links)]
        elif (link := keyword(part, "$ref", str)) not in links:  # or it is a cycle that no value ends
            parts += [*keyword(part, "allOf", list), *([reference_target(root, link)] if link else [])]
            choices = keyword(part, "anyOf", list) or keyword(part, "oneOf", list) or [True]
            merged, links = _merged(merged, part), links | ({link} if link else set())
            pending += [(merged, [*parts, choice], links) for choice in reversed(choices)]
    return _by_type({})


def _merged(first: dict[str, Any], second: Schema) -> dict[str, Any]:
    merged = first | {key: second[key] for key in second if key not in ("$ref", "allOf", "anyOf", "oneOf")}
    for name, kind in (("properties", dict), ("required", list)):
        if name in first and name in second:
            old, new = keyword(first, name, kind), keyword(second, name, kind)
            merged[name] = old | new if kind is dict else [*old, *new]
    return merged


def _by_type(schema: dict[str, Any]) -> list[Schema]:
    given = keyword(schema, "type", list) or [schema.get("type")]
    types = [name for name in (*TYPES, "integer") if name in given]
    values = [schema["const"]] if "const" in schema else keyword(schema, "enum", list)
    if not values:
        return [schema | {"type": name} for name in types or (["object"] if "properties" in schema else TYPES)]
    groups: dict[str, list[Any]] = {}
    for value in values:
        groups.setdefault(json_type(value), []).append(value)
    fitting = [name for name in groups if name in types or (name == "integer" and "number" in types)]
    return [{"type": name, "enum": groups[name]} for name in fitting or groups]


def types_of(key: str, root: Schema) -> set[str]:
    """Of one argument of a function."""
    objects = [branch for branch in branches(root, root) if branch["type"] == "object"]
    nodes = [keyword(branch, "properties", dict).get(key, branch.get("additionalProperties")) for branch in objects]
    return {branch["type"] for node in nodes for branch in branches(node, root)} or set(TYPES)
