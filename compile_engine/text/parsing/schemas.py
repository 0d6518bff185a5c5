"""Takes a tool's JSON schema apart, for the grammar and the parser of its arguments. Malformed keywords are skipped."""

from collections.abc import Mapping
from operator import ge, gt, le, lt
from typing import Any

from compile_engine.text.json_limits import reference_target
from compile_engine.text.parsing.tool_formats import json_type

Schema = Mapping[str, Any]
TYPES = ("object", "array", "string", "number", "boolean", "null")
BOUNDS = {"minimum": ge, "maximum": le, "exclusiveMinimum": gt, "exclusiveMaximum": lt}
_MAX_STEPS = 8192
_ENTRIES_PER_STEP = 32


def keyword(schema: Schema, name: str, kind: Any) -> Any:
    """Its value, or an empty one."""
    value = schema.get(name)
    return value if isinstance(value, (list, tuple) if kind is list else kind) else kind()


class _TooManyBranchesError(Exception):
    pass


class _Steps:
    """Bounds the work for one question, since unions multiply, and the parser asks in the engine's thread."""

    def __init__(self) -> None:
        self._left = _MAX_STEPS

    def spend(self, copied: int = 0) -> None:
        """Counts one step, which copies so many entries of lists and dicts."""
        self._left -= 1 + copied // _ENTRIES_PER_STEP
        if self._left < 0:
            raise _TooManyBranchesError


def exact_branches(node: Any, root: Schema) -> list[Schema] | None:
    """Returns schemas of which a value must fit one, or None if they are too many.

    Each has one `type`, and no `$ref`, `allOf`, `anyOf` or `const`.
    """
    try:
        return _branches(node, root, _Steps())
    except _TooManyBranchesError:
        return None


def branches(node: Any, root: Schema) -> list[Schema]:
    """Like `exact_branches`, but a schema with too many allows any value."""
    found = exact_branches(node, root)
    return _by_type({}) if found is None else found


def _branches(node: Any, root: Schema, steps: _Steps) -> list[Schema]:
    found: list[Schema] = []
    pending: list[tuple[dict[str, Any], list[Any], frozenset[str]]] = [({}, [node], frozenset())]
    while pending:
        merged, parts, links = pending.pop()
        if not parts:
            steps.spend(_size(merged, ("type", "enum")))
            found += _by_type(merged)
            continue
        part, *parts = parts
        steps.spend(len(parts) + len(links))
        if not isinstance(part, Mapping):
            pending += [] if part is False else [(merged, parts, links)]
        elif (link := keyword(part, "$ref", str)) not in links:  # or it is a cycle that no value ends
            parts += [*keyword(part, "allOf", list), *([reference_target(root, link)] if link else [])]
            choices = keyword(part, "anyOf", list) or keyword(part, "oneOf", list) or [True]
            merged = _merged(merged, part)
            steps.spend(len(link) + len(choices) * (len(parts) + 1) + _size(merged, ("properties", "required")))
            if link:
                links = links | {link}
            pending += [(merged, [*parts, choice], links) for choice in reversed(choices)]
    return found


def _size(schema: Schema, keywords: tuple[str, ...]) -> int:
    """Counts the schema's own entries, and those in the values of these keywords."""
    values = (schema.get(name) for name in keywords)
    return len(schema) + sum(len(value) for value in values if isinstance(value, dict | list | tuple))


def _merged(first: dict[str, Any], second: Schema) -> dict[str, Any]:
    merged = first | {key: second[key] for key in second if key not in ("$ref", "allOf", "anyOf", "oneOf")}
    for name, kind in (("properties", dict), ("required", list)):
        if name in first and name in second:
            old = keyword(first, name, kind)
            new = keyword(second, name, kind)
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
    """Returns the branches of one argument of a function. If they are too many, they allow any value."""
    steps = _Steps()
    found: list[Schema] = []
    try:
        for branch in _branches(root, root, steps):
            if branch["type"] == "object":
                node = keyword(branch, "properties", dict).get(key, branch.get("additionalProperties"))
                found += _branches(node, root, steps)
    except _TooManyBranchesError:
        return _by_type({})
    return found or _by_type({})


def in_bounds(number: float, schema: Schema) -> bool:
    return all(holds(number, schema[name]) for name, holds in BOUNDS.items() if type(schema.get(name)) in (int, float))


def fits(value: Any, choices: list[Schema], root: Schema) -> bool:
    """Says if a value fits one of these branches, by types, bounds and members: enough to tell a union's apart.

    A value that takes too many steps to check is taken to fit.
    """
    steps = _Steps()
    try:
        return any(_fits(value, branch, root, steps) for branch in choices)
    except _TooManyBranchesError:
        return True


def _fits(value: Any, branch: Schema, root: Schema, steps: _Steps) -> bool:
    def fits_any(item: Any, node: Any) -> bool:
        return any(_fits(item, choice, root, steps) for choice in _branches(node, root, steps))

    steps.spend(_size(branch, ("enum", "required")))
    kind = json_type(value)
    if kind != branch["type"] and (kind, branch["type"]) != ("integer", "number"):
        return False
    if "enum" in branch:
        return value in branch["enum"]
    if kind == "array":
        return all(fits_any(item, branch.get("items")) for item in value)
    if kind == "object":
        properties = keyword(branch, "properties", dict)
        others = branch.get("additionalProperties")
        is_whole = all(key in value for key in keyword(branch, "required", list) if isinstance(key, str))
        return is_whole and all(fits_any(item, properties.get(key, others)) for key, item in value.items())
    return kind not in ("integer", "number") or in_bounds(value, branch)
