"""Takes a tool's JSON schema apart, for the grammar and the parser of its arguments. Malformed keywords are skipped."""

from collections.abc import Mapping
from operator import ge, gt, le, lt
from typing import Any

from compile_engine.text.json_limits import reference_target
from compile_engine.text.tool_formats import json_type

Schema = Mapping[str, Any]
TYPES = ("object", "array", "string", "number", "boolean", "null")
BOUNDS = {"minimum": ge, "maximum": le, "exclusiveMinimum": gt, "exclusiveMaximum": lt}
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
    types += ["null"] if types and "null" not in types and schema.get("nullable") is True else []  # OpenAPI's spelling
    values = [schema["const"]] if "const" in schema else keyword(schema, "enum", list)
    if not values:
        return [schema | {"type": name} for name in types or (["object"] if "properties" in schema else TYPES)]
    groups: dict[str, list[Any]] = {}
    for value in values:
        groups.setdefault(json_type(value), []).append(value)
    fitting = [name for name in groups if name in types or (name == "integer" and "number" in types)]
    return [{"type": name, "enum": groups[name]} for name in fitting or groups]


def argument_branches(key: str, root: Schema) -> list[Schema]:
    """Of one argument of a function."""
    objects = [branch for branch in branches(root, root) if branch["type"] == "object"]
    nodes = [keyword(branch, "properties", dict).get(key, branch.get("additionalProperties")) for branch in objects]
    return [branch for node in nodes for branch in branches(node, root)] or _by_type({})


def in_bounds(number: float, schema: Schema) -> bool:
    return all(holds(number, schema[name]) for name, holds in BOUNDS.items() if type(schema.get(name)) in (int, float))


def fits(value: Any, branch: Schema, root: Schema) -> bool:
    """By types, bounds and members: enough to tell a union's branches apart."""

    def fits_any(item: Any, node: Any) -> bool:
        return any(fits(item, choice, root) for choice in branches(node, root))

    kind = json_type(value)
    if kind != branch["type"] and (kind, branch["type"]) != ("integer", "number"):
        return False
    if "enum" in branch:
        return value in branch["enum"]
    if kind == "array":
        return all(fits_any(item, branch.get("items")) for item in value)
    if kind == "object":
        properties, others = keyword(branch, "properties", dict), branch.get("additionalProperties")
        is_whole = all(key in value for key in keyword(branch, "required", list) if isinstance(key, str))
        return is_whole and all(fits_any(item, properties.get(key, others)) for key, item in value.items())
    return kind not in ("integer", "number") or in_bounds(value, branch)
