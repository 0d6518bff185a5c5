"""This module limits JSON from users: in a body, in a string inside one, and behind a schema's references."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from compile_engine.errors import RequestError, first_line

MAX_JSON_DEPTH = 100
# Python parses JSON without letting other threads run, so these bound how long streams can pause.
MAX_JSON_VALUES = 1 << 20
MAX_JSON_CONTAINERS = 1 << 17
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_CHARS = 1 << 20
# llguidance follows references by recursion, and overflows a stack of 8 MiB at 2,000 to 4,000
# levels.
MAX_RECURSION_LEVELS = 1024
_KEYWORDS_WITH_NAMES = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_DEFINITION_KEYWORDS = ("$defs", "definitions")
_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")


def check_json_size(raw: bytes, label: str = "The body") -> None:
    """Refuses JSON that is too deep or too large to parse.

    What is not JSON at all is left to the parser.
    """
    if len(raw) < MAX_JSON_CONTAINERS and raw.count(b"[") + raw.count(b"{") <= MAX_JSON_DEPTH:
        return
    encoding = json.detect_encoding(raw)
    if encoding != "utf-8":  # The parser takes UTF-16 and UTF-32 too.
        raw = raw.decode(encoding, "replace").encode()
    text = np.frombuffer(raw.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = text[~np.logical_xor.accumulate(text == ord('"'))]
    is_opener = np.isin(outside_strings, np.frombuffer(b"[{", np.uint8), kind="sort")
    is_closer = np.isin(outside_strings, np.frombuffer(b"]}", np.uint8), kind="sort")
    bracket_is_opener = is_opener[is_opener | is_closer][: 2 * MAX_JSON_CONTAINERS]
    depths = np.where(bracket_is_opener, 1, -1).cumsum()
    if depths.max(initial=0) > MAX_JSON_DEPTH:
        raise RequestError(f"{label} is nested more than {MAX_JSON_DEPTH} deep.")
    if is_opener.sum() > MAX_JSON_CONTAINERS or (outside_strings == ord(",")).sum() > MAX_JSON_VALUES:
        limit = f"{MAX_JSON_VALUES} values, or {MAX_JSON_CONTAINERS} lists and objects"
        raise RequestError(f"{label} has more than {limit}.")


def parse_json(text: str | bytes) -> Any:
    """Parses JSON, and lets other threads run if it is large."""
    if len(text) < MAX_JSON_CONTAINERS:
        return json.loads(text)
    # json.loads holds the GIL to its end, unless it has Python hooks to call.
    return json.loads(
        text,
        parse_int=lambda digits: int(digits),
        parse_float=lambda digits: float(digits),
        object_hook=lambda node: node,
    )


def parse_json_string(text: str, label: str) -> Any:
    """Parses JSON that came inside a string, within the limits of a body."""
    check_json_size(text.encode(errors="replace"), label)
    try:
        return parse_json(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{label} is not valid JSON: {first_line(error)}") from None


class _Reference(NamedTuple):
    depth: int
    link: str
    scope: int  # This is the identity of the schema around it that has an `$id`, or 0.


class _Extent(NamedTuple):
    """An _Extent measures one schema, without what it refers to."""

    depth: int
    chars: int
    references: list[_Reference]


class _ResolvedSize(NamedTuple):
    """A _ResolvedSize measures a schema with each reference replaced by its target."""

    depth: int = 0
    chars: int = 0
    levels: int = 0  # A recursive walk can be in at most this many levels at once.


def check_schema(schema: Mapping[str, Any], label: str) -> int:
    """Refuses a schema that is past a limit, and returns its size in characters.

    The limits hold with each reference replaced by its target. Schemas that refer to each other in
    a cycle count once, side by side.
    """
    extent = _measure(schema, with_definitions=True)
    depth = extent.depth
    chars = extent.chars
    levels = 0
    if extent.references and depth <= MAX_SCHEMA_DEPTH and chars <= MAX_SCHEMA_CHARS:
        resolved = _resolved_size(schema)
        depth = max(depth, resolved.depth)
        chars = max(chars, resolved.chars)
        levels = resolved.levels
        if any(scope or reference_target(schema, link) is None for _, link, scope in extent.references):
            # We follow only JSON pointers. Wherever the others lead, none is followed twice on one
            # path.
            deepest_use = {(link, scope): link_depth for link_depth, link, scope in sorted(extent.references)}
            levels = sum(link_depth + 1 for link_depth in deepest_use.values())
    if depth > MAX_SCHEMA_DEPTH:
        raise RequestError(f"The schema of {label} is nested more than {MAX_SCHEMA_DEPTH} deep, with its references.")
    if chars > MAX_SCHEMA_CHARS:
        raise RequestError(f"The schema of {label} has more than {MAX_SCHEMA_CHARS} characters, with its references.")
    if levels > MAX_RECURSION_LEVELS:
        raise RequestError(f"The references of {label} may be nested more than {MAX_RECURSION_LEVELS} deep.")
    return chars


def reference_target(schema: Any, link: str) -> Any:
    """Returns what a link refers to, or None unless it is a JSON pointer into this schema."""
    base, _, pointer = link.partition("#")
    if base not in ("", schema.get("$id")) or pointer[:1] not in ("", "/"):
        return None
    target = schema
    try:
        for part in unquote(pointer).split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list | tuple) else key]
    except (LookupError, ValueError, TypeError):
        return None
    return target


def _measure(schema: Any, with_definitions: bool = False) -> _Extent:
    """Measures a schema.

    It stops once it is past a limit, so even a Python object that holds itself is safe.
    """
    max_depth = 0
    chars = 0
    references = []
    pending = [(schema, 1, 0, False)]
    while pending and max_depth <= MAX_SCHEMA_DEPTH and chars <= MAX_SCHEMA_CHARS:
        node, depth, scope, keys_are_names = pending.pop()
        if not isinstance(node, Mapping | list | tuple):
            chars += len(node) + 2 if isinstance(node, str) else 1
            continue
        max_depth = max(max_depth, depth)
        chars += 1 + len(node)
        if not isinstance(node, Mapping):
            pending += [(item, depth + 1, scope, False) for item in node]
            continue
        if _opens_a_scope(node, depth, scope):
            scope = id(node)
        for key, child in node.items():
            chars += len(str(key)) + 3
            if key in _REFERENCE_KEYWORDS and isinstance(child, str):
                references.append(_Reference(depth, child, scope))
            if with_definitions or keys_are_names or key not in _DEFINITION_KEYWORDS:
                child_has_names = not keys_are_names and key in _KEYWORDS_WITH_NAMES
                pending.append((child, depth + 1, scope, child_has_names))
    return _Extent(max_depth, chars, references)


def _opens_a_scope(node: Mapping[str, Any], depth: int, scope: int) -> bool:
    """Returns whether the references inside a schema may be relative to it, and not to the root."""
    version = node.get("$schema")
    if isinstance(version, str) and "draft-04" in version:  # That draft spells `$id` as `id`.
        return True
    if depth > 1 and isinstance(node.get("$id"), str):
        return True
    return bool(scope) and isinstance(node.get("id"), str)


class _Link(NamedTuple):
    depth: int
    target: int  # This is the identity of a schema.


def _resolved_size(schema: Any) -> _ResolvedSize:
    extents: dict[int, _Extent] = {}  # The keys are the identities of the root and of each target.
    links: dict[int, list[_Link]] = {}
    chars_read = 0
    pending = [(schema, 0)]
    while pending:
        node, levels = pending.pop()
        if id(node) in extents:
            continue
        if levels > MAX_RECURSION_LEVELS:
            # This path alone is too long, so the rest need not be read.
            return _ResolvedSize(levels=levels)
        extent = _measure(node)
        chars_read += extent.chars
        if chars_read > MAX_SCHEMA_CHARS:
            # Targets may lie inside each other, and so be read many times.
            return _ResolvedSize(chars=chars_read)
        extents[id(node)] = extent
        links[id(node)] = []
        for reference in extent.references:
            target = reference_target(schema, reference.link)
            if target is not None:
                links[id(node)].append(_Link(reference.depth, id(target)))
                pending.append((target, levels + reference.depth + 1))
    return _total_size(id(schema), extents, links)


def _total_size(root: int, extents: dict[int, _Extent], links: dict[int, list[_Link]]) -> _ResolvedSize:
    """Adds up the graph of references from its leaves to its root, with each cycle as one node."""
    import networkx

    graph = networkx.DiGraph()
    graph.add_nodes_from(extents)
    graph.add_edges_from((source, link.target) for source in links for link in links[source])
    cycles = networkx.condensation(graph)
    cycle_of = cycles.graph["mapping"]
    totals: dict[int, _ResolvedSize] = {}
    for cycle in reversed(list(networkx.topological_sort(cycles))):
        depth = 0
        chars = 0
        levels_inside = 0
        levels_below = 0
        for member in cycles.nodes[cycle]["members"]:
            depth = max(depth, extents[member].depth)
            chars += extents[member].chars
            levels_inside += max((link.depth + 1 for link in links[member]), default=0)
            for link in links[member]:
                if cycle_of[link.target] != cycle:
                    below = totals[cycle_of[link.target]]
                    depth = max(depth, max(link.depth - 1, 1) + below.depth)
                    chars += below.chars
                    levels_below = max(levels_below, below.levels)
        totals[cycle] = _ResolvedSize(depth, chars, levels_inside + levels_below)
    return totals[cycle_of[root]]
