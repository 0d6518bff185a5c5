"""This module recognizes the plain schemas, whose size bounds their cost in llguidance.

Only those are followed in this process. Any other may take any time or memory: a pattern by its
states, a combination of schemas by their product, a wide union by the cube of its branches, and
recursion by the text that it forces. So whatever is not known to be plain is isolated.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from compile_engine.text.json_limits import reference_target

MAX_PLAIN_CHARS = 8192  # This counts fixed text, and the lengths that the lexer has to count.
_MAX_WIDTH = 256  # A schema's width counts its subschemas and required names.
_MAX_TOTAL_WIDTH = 2048
_FLOAT_RANGE_WIDTH = 8  # A float range's pattern takes as long to write as this many subschemas.
_MAX_OPEN_BRANCHES = 6  # This many branches of unions may hold at once.
_MAX_COUNTS = {"minLength": 16, "minItems": 16, "maxItems": 1024, "maxLength": MAX_PLAIN_CHARS}
_MIN_BOUND = 1e-9
_MAX_BOUND = 2**64

_NULL = {"type": "null"}
_IGNORED = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", "$defs", "definitions"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_COMBINING = {"anyOf", "$ref"}
_MEMBERS = {"properties", "required", "additionalProperties", "items"}
_KNOWN = {"type", "nullable", "enum", "const", "format", *_MAX_COUNTS, *_BOUNDS, *_MEMBERS, *_COMBINING}
_LINK = re.compile(r"#(?:/(?:\$defs|definitions)/[^/%]+)?")


def is_plain_schema(root: Any) -> bool:
    return are_plain_schemas([root])


def are_plain_schemas(roots: Iterable[Any]) -> bool:
    """Returns whether the schemas of a request's tools are plain, each by itself and together."""
    total_width = 0
    for root in roots:
        width = _plain_width(root)
        if width is None or total_width + width > _MAX_TOTAL_WIDTH:
            return False
        total_width += width
    return True


def _plain_width(root: Any) -> int | None:
    """Returns a schema's width, or None unless it is plain.

    It follows references, so recursion is not plain.
    """
    width = 0
    chars = 0
    # Each entry has a schema, the fewest times that its value is written, and how many branches may
    # hold at once.
    pending = [(root, 1, 1)]
    while pending and width <= _MAX_WIDTH and chars <= MAX_PLAIN_CHARS:
        schema, num_repeats, num_open_branches = pending.pop()
        width += 1
        if isinstance(schema, bool):
            continue
        if not isinstance(schema, Mapping) or not _has_plain_keywords(schema):
            return None
        properties = schema.get("properties", {})
        required = schema.get("required", ())
        texts = [*properties, *required, *schema.get("enum", ()), schema.get("const", "")]
        if len(texts) > MAX_PLAIN_CHARS or not all(isinstance(text, str | int | float | None) for text in texts):
            return None
        chars += num_repeats * sum(len(str(text)) + 1 for text in texts) + schema.get("maxLength", 0)
        width += len(set(required) - properties.keys())
        if schema.keys() & _BOUNDS and schema.get("type") != "integer":
            width += _FLOAT_RANGE_WIDTH
        num_repeats *= max(schema.get("minItems", 1), 1)
        num_open_branches *= max(sum(branch != _NULL for branch in schema.get("anyOf", ())), 1)
        if num_open_branches > _MAX_OPEN_BRANCHES:
            return None
        pending += [(subschema, num_repeats, num_open_branches) for subschema in _subschemas(schema, root)]
    if width > _MAX_WIDTH or chars > MAX_PLAIN_CHARS:
        return None
    return width


def _subschemas(schema: Mapping[str, Any], root: Any) -> list[Any]:
    subschemas = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
    subschemas += [schema[name] for name in ("items", "additionalProperties") if name in schema]
    if "$ref" in schema:
        subschemas.append(reference_target(root, schema["$ref"]))
    return subschemas


def _has_plain_keywords(schema: Mapping[str, Any]) -> bool:
    """Checks the keywords of one schema, without those of the schemas inside it."""
    keywords = schema.keys() - _IGNORED
    if not keywords <= _KNOWN or (keywords & _COMBINING and len(keywords) > 1):
        return False
    if isinstance(schema.get("type"), list | tuple) and len(schema["type"]) > _MAX_OPEN_BRANCHES:
        return False
    if not isinstance(schema.get("properties", {}), Mapping):
        return False
    if not all(isinstance(schema.get(name, []), list | tuple) for name in ("required", "enum", "anyOf")):
        return False
    for name in keywords & _MAX_COUNTS.keys():
        count = schema[name]
        if not isinstance(count, int) or not 0 <= count <= _MAX_COUNTS[name] or "format" in schema:
            return False
    for name in keywords & _BOUNDS:
        bound = schema[name]
        if not isinstance(bound, int | float) or (bound and not _MIN_BOUND < abs(bound) <= _MAX_BOUND):
            return False
    link = schema.get("$ref", "#")
    return isinstance(link, str) and _LINK.fullmatch(link) is not None
