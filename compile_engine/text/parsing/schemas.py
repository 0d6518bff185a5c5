"""This module takes a tool's JSON schema apart, for the grammar and the parser of its arguments.

A branch is a schema with one `type`, and no `$ref`, `allOf`, `anyOf` or `const`. A value fits a
schema if it fits one of its branches. Malformed keywords are skipped.
"""

from collections.abc import Mapping
from operator import ge, gt, le, lt
from typing import Any

from compile_engine.text.json_limits import reference_target
from compile_engine.text.parsing.tool_formats import json_type
from compile_engine.text.step_budget import StepBudget, TooManyStepsError

Schema = Mapping[str, Any]
BOUNDS = {"minimum": ge, "maximum": le, "exclusiveMinimum": gt, "exclusiveMaximum": lt}
_TYPES = ("object", "array", "string", "number", "boolean", "null")
_COMBINING_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf")
# Each question has this budget, since unions multiply, and the parser asks in the engine's thread.
_MAX_STEPS = 8192
_ENTRIES_PER_STEP = 32


def keyword(schema: Schema, name: str, kind: Any) -> Any:
    """Returns a keyword's value if it has the type `kind`, and otherwise an empty value of that type."""
    value = schema.get(name)
    accepted_types = (list, tuple) if kind is list else kind
    return value if isinstance(value, accepted_types) else kind()


def integer_keyword(schema: Schema, name: str) -> int | None:
    value = schema.get(name)
    return value if type(value) is int else None


def any_value_branches() -> list[Schema]:
    return _split_by_type({})


def exact_branches(node: Any, root: Schema) -> list[Schema] | None:
    """Returns the branches of a schema inside `root`, or None if they are too many."""
    try:
        return _branches(node, root, StepBudget(_MAX_STEPS))
    except TooManyStepsError:
        return None


def argument_branches(key: str, root: Schema) -> list[Schema]:
    """Returns the branches of one argument of a function.

    If they are too many, they allow any value.
    """
    budget = StepBudget(_MAX_STEPS)
    branches: list[Schema] = []
    try:
        for branch in _branches(root, root, budget):
            if branch["type"] == "object":
                node = keyword(branch, "properties", dict).get(key, branch.get("additionalProperties"))
                branches += _branches(node, root, budget)
    except TooManyStepsError:
        return any_value_branches()
    return branches or any_value_branches()


def fits(value: Any, branches: list[Schema], root: Schema) -> bool:
    """Returns whether a value fits one of these branches.

    It checks types, bounds and members, which is enough to tell a union's branches apart. A value
    that takes too many steps to check is taken to fit.
    """
    budget = StepBudget(_MAX_STEPS)
    try:
        return any(_fits_branch(value, branch, root, budget) for branch in branches)
    except TooManyStepsError:
        return True


def in_bounds(number: float, schema: Schema) -> bool:
    for name, holds in BOUNDS.items():
        if type(schema.get(name)) in (int, float) and not holds(number, schema[name]):
            return False
    return True


def _steps_for(num_entries: int) -> int:
    """Returns the cost of a step that copies this many entries of lists and dicts."""
    return 1 + num_entries // _ENTRIES_PER_STEP


def _count_entries(schema: Schema, keywords: tuple[str, ...]) -> int:
    """Counts the schema's own entries, and those in the values of these keywords."""
    values = (schema.get(name) for name in keywords)
    return len(schema) + sum(len(value) for value in values if isinstance(value, dict | list | tuple))


def _branches(node: Any, root: Schema, budget: StepBudget) -> list[Schema]:
    branches: list[Schema] = []
    # Each entry has the keywords merged so far, the schemas still to merge, and the links followed.
    pending: list[tuple[dict[str, Any], list[Any], frozenset[str]]] = [({}, [node], frozenset())]
    while pending:
        merged, parts, links = pending.pop()
        if not parts:
            budget.spend(_steps_for(_count_entries(merged, ("type", "enum"))))
            branches += _split_by_type(merged)
            continue
        part, *parts = parts
        budget.spend(_steps_for(len(parts) + len(links)))
        if not isinstance(part, Mapping):
            if part is not False:
                pending.append((merged, parts, links))
            continue
        link = keyword(part, "$ref", str)
        if link in links:  # It is a cycle that no value ends.
            continue
        parts += keyword(part, "allOf", list)
        if link:
            parts.append(reference_target(root, link))
        choices = keyword(part, "anyOf", list) or keyword(part, "oneOf", list) or [True]
        merged = _merge(merged, part)
        num_copied = len(link) + len(choices) * (len(parts) + 1)
        num_copied += _count_entries(merged, ("properties", "required"))
        budget.spend(_steps_for(num_copied))
        if link:
            links = links | {link}
        pending += [(merged, [*parts, choice], links) for choice in reversed(choices)]
    return branches


def _merge(first: dict[str, Any], second: Schema) -> dict[str, Any]:
    merged = first | {key: second[key] for key in second if key not in _COMBINING_KEYWORDS}
    if "properties" in first and "properties" in second:
        merged["properties"] = keyword(first, "properties", dict) | keyword(second, "properties", dict)
    if "required" in first and "required" in second:
        merged["required"] = [*keyword(first, "required", list), *keyword(second, "required", list)]
    return merged


def _split_by_type(schema: dict[str, Any]) -> list[Schema]:
    stated_types = keyword(schema, "type", list) or [schema.get("type")]
    types = [name for name in (*_TYPES, "integer") if name in stated_types]
    if types and "null" not in types and schema.get("nullable") is True:
        # This is OpenAPI's spelling.
        types.append("null")
    values = [schema["const"]] if "const" in schema else keyword(schema, "enum", list)
    if not values:
        if not types:
            types = ["object"] if "properties" in schema else list(_TYPES)
        return [schema | {"type": name} for name in types]
    values_by_type: dict[str, list[Any]] = {}
    for value in values:
        values_by_type.setdefault(json_type(value), []).append(value)
    allowed_types = [name for name in values_by_type if name in types or (name == "integer" and "number" in types)]
    return [{"type": name, "enum": values_by_type[name]} for name in allowed_types or values_by_type]


def _fits_branch(value: Any, branch: Schema, root: Schema, budget: StepBudget) -> bool:
    def fits_schema(item: Any, node: Any) -> bool:
        return any(_fits_branch(item, choice, root, budget) for choice in _branches(node, root, budget))

    budget.spend(_steps_for(_count_entries(branch, ("enum", "required"))))
    kind = json_type(value)
    if kind != branch["type"] and (kind, branch["type"]) != ("integer", "number"):
        return False
    if "enum" in branch:
        return value in branch["enum"]
    if kind == "array":
        return all(fits_schema(item, branch.get("items")) for item in value)
    if kind == "object":
        required = keyword(branch, "required", list)
        if not all(key in value for key in required if isinstance(key, str)):
            return False
        properties = keyword(branch, "properties", dict)
        additional = branch.get("additionalProperties")
        return all(fits_schema(item, properties.get(key, additional)) for key, item in value.items())
    if kind in ("integer", "number"):
        return in_bounds(value, branch)
    return True
