"""Bounds on JSON from users, wherever it stands: in a body, in a string inside one, or behind a schema's references."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from compile_engine.errors import RequestError, first_line

MAX_JSON_DEPTH = 100
# Python parses JSON without letting other threads run, so the number of values bounds how long streams can pause.
MAX_JSON_VALUES = 1 << 20
MAX_JSON_CONTAINERS = 1 << 17
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_CHARS = 1 << 20
# llguidance follows references by recursion, and overflows a stack of 8 MiB at 2,000 to 4,000 of these levels.
MAX_RECURSION_LEVELS = 1024
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_DEFINITIONS = ("$defs", "definitions")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


def check_json_size(raw: bytes, label: str = "The body") -> None:
    """Before parsing. What is not JSON at all is left to the parser."""
    if len(raw) < MAX_JSON_CONTAINERS and raw.count(b"[") + raw.count(b"{") <= MAX_JSON_DEPTH:
        return
    if (encoding := json.detect_encoding(raw)) != "utf-8":  # the parser takes these too
        raw = raw.decode(encoding, "replace").encode()
    text = np.frombuffer(raw.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = text[~np.logical_xor.accumulate(text == ord('"'))]
    opens, closes = (np.isin(outside, np.frombuffer(pair, np.uint8), kind="sort") for pair in (b"[{", b"]}"))
    steps = opens[opens | closes][: 2 * MAX_JSON_CONTAINERS] * 2 - 1
    if steps.cumsum().max(initial=0) > MAX_JSON_DEPTH:
        raise RequestError(f"{label} is nested more than {MAX_JSON_DEPTH} deep.")
    if opens.sum() > MAX_JSON_CONTAINERS or (outside == ord(",")).sum() > MAX_JSON_VALUES:
        limit = f"{MAX_JSON_VALUES} values, or {MAX_JSON_CONTAINERS} lists and objects"
        raise RequestError(f"{label} has more than {limit}.")


def parse_json(text: str | bytes) -> Any:
    """`json.loads`, which holds the GIL to its end unless it has Python hooks to call."""
    if len(text) < MAX_JSON_CONTAINERS:
        return json.loads(text)
    return json.loads(text, parse_int=lambda n: int(n), parse_float=lambda n: float(n), object_hook=lambda node: node)


def parse_json_string(text: str, label: str) -> Any:
    """JSON that came inside a string has the limits of a body."""
    check_json_size(text.encode(errors="replace"), label)
    try:
        return parse_json(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{label} is not valid JSON: {first_line(error)}") from None


class _Extent(NamedTuple):
    """Of one schema, without what it refers to."""

    depth: int
    chars: int
    references: list[tuple[int, str, int]]  # each one's depth and link, and the identity of the `$id` around it, or 0


def check_schema(schema: Mapping[str, Any], label: str) -> int:
    """Its limits hold with each reference replaced by its target. Returns its size, in characters.

    Schemas that refer to each other in a cycle count once, side by side.
    """
    whole = _extent(schema, with_definitions=True)
    depth = whole.depth
    chars = whole.chars
    levels = 0
    if whole.references and depth <= MAX_SCHEMA_DEPTH and chars <= MAX_SCHEMA_CHARS:
        depth, chars, levels = map(max, (depth, chars, 0), _resolved(schema))
        if any(scope or reference_target(schema, link) is None for _, link, scope in whole.references):
            # We follow only JSON pointers. However the others lead, none is followed twice on one path.
            levels = sum({(link, scope): at + 1 for at, link, scope in sorted(whole.references)}.values())
    if depth > MAX_SCHEMA_DEPTH:
        raise RequestError(f"The schema of {label} is nested more than {MAX_SCHEMA_DEPTH} deep, with its references.")
    if chars > MAX_SCHEMA_CHARS:
        raise RequestError(f"The schema of {label} has more than {MAX_SCHEMA_CHARS} characters, with its references.")
    if levels > MAX_RECURSION_LEVELS:
        raise RequestError(f"The references of {label} may be nested more than {MAX_RECURSION_LEVELS} deep.")
    return chars


def _extent(schema: Any, with_definitions: bool = False) -> _Extent:
    """It stops once it is past a limit, so even a Python object that holds itself is safe."""
    deepest = 0
    chars = 0
    references = []
    pending = [(schema, 1, 0, False)]
    while pending and deepest <= MAX_SCHEMA_DEPTH and chars <= MAX_SCHEMA_CHARS:
        node, depth, scope, keys_are_names = pending.pop()
        if not isinstance(node, Mapping | list | tuple):
            chars += len(node) + 2 if isinstance(node, str) else 1
            continue
        deepest = max(deepest, depth)
        chars = chars + 1 + len(node)
        if not isinstance(node, Mapping):
            pending += [(item, depth + 1, scope, False) for item in node]
            continue
        has_old_ids = isinstance(version := node.get("$schema"), str) and "draft-04" in version
        has_id = (depth > 1 and isinstance(node.get("$id"), str)) or (scope and isinstance(node.get("id"), str))
        if has_id or has_old_ids:
            scope = id(node)
        for key, child in node.items():
            chars += len(str(key)) + 3
            if key in _REFERENCES and isinstance(child, str):
                references.append((depth, child, scope))
            if with_definitions or keys_are_names or key not in _DEFINITIONS:
                pending.append((child, depth + 1, scope, not keys_are_names and key in _NAMED_SCHEMAS))
    return _Extent(deepest, chars, references)


def reference_target(schema: Any, link: str) -> Any:
    """None unless the link is a JSON pointer into this schema."""
    base, _, pointer = link.partition("#")
    if base not in ("", schema.get("$id")) or pointer[:1] not in ("", "/"):
        return None
    try:
        for part in unquote(pointer).split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            schema = schema[int(key) if isinstance(schema, list | tuple) else key]
    except (LookupError, ValueError, TypeError):
        return None
    return schema


def _resolved(schema: Any) -> tuple[int, int, int]:
    """The depth, the characters, and a bound on the levels that a recursive walk can be in at once."""
    import networkx

    graph = networkx.DiGraph()
    pending = [(schema, 0)]
    read = 0
    extents: dict[int, tuple[_Extent, list[tuple[int, int]]]] = {}  # with each reference's depth and target
    while pending:
        node, levels = pending.pop()
        if id(node) not in extents:
            if levels > MAX_RECURSION_LEVELS:  # on the path by which it was found, so the rest need not be read
                return 0, 0, levels
            extent = _extent(node)
            if (read := read + extent.chars) > MAX_SCHEMA_CHARS:  # targets may lie inside each other
                return 0, read, 0
            targets = [
                (at, to) for at, link, _ in extent.references if (to := reference_target(schema, link)) is not None
            ]
            extents[id(node)] = extent, [(at, id(found)) for at, found in targets]
            graph.add_node(id(node))
            graph.add_edges_from((id(node), id(found)) for _, found in targets)
            pending += [(found, levels + at + 1) for at, found in targets]
    cycles = networkx.condensation(graph)
    cycle_of = cycles.graph["mapping"]
    totals = dict[int, tuple[int, int, int]]()
    for cycle in reversed(list(networkx.topological_sort(cycles))):
        members = [extents[node] for node in cycles.nodes[cycle]["members"]]
        below = [(at, totals[cycle_of[to]]) for _, links in members for at, to in links if cycle_of[to] != cycle]
        totals[cycle] = (
            max([*(extent.depth for extent, _ in members), *(max(at - 1, 1) + total[0] for at, total in below)]),
            sum(extent.chars for extent, _ in members) + sum(total[1] for _, total in below),
            sum(max((at + 1 for at, _ in links), default=0) for _, links in members)
            + max((total[2] for _, total in below), default=0),
        )
    return totals[cycle_of[id(schema)]]
