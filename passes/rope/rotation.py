"""The second half of the RoPE rewrite: the rotation becomes one op.

Models spell a rotation in many ways, so it is recognized by what it computes. A candidate subgraph is run on random
numbers and compared with the op. That also leaves alone whatever merely looks like a rotation.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from compile_engine.ops import batched_rotary, rotary_lookup
from compile_engine.passes.graph.editing import Builder
from compile_engine.passes.graph.nodes import (
    DATA_MOVEMENT,
    ancestors,
    aten,
    dynamic_dims,
    evaluate,
    is_call,
    shape,
    unsupported,
    value,
)

_DATA_MOVEMENT = (*DATA_MOVEMENT, aten.neg, aten.view_as_complex, aten.view_as_real, aten.complex)
_ARITHMETIC = (aten.mul, aten.add, aten.sub)
_PROBE_TOKENS = 3


class _Form(NamedTuple):
    interleaved: bool
    regrouped: bool = False  # the pairs are adjacent in the input, and half a head apart in the output
    backwards: bool = False  # by the negative angle


_FORMS = (_Form(False), _Form(True), _Form(False, regrouped=True), _Form(False, backwards=True))


def rotation(graph: GraphModule) -> int:
    """Replaces each RoPE rotation with one op, be it half-split (NeoX), interleaved (GPT-J), complex or partial.

    before:  y = x * cos + cat(-x[..., half:], x[..., :half]) * sin
    after:   y = batched_rotary(x, table, positions, rotary_offsets, interleaved=False)
    """
    angles = _angle_nodes(graph)
    replaced: set[Node] = set()
    changed = 0
    for node in list(graph.graph.nodes):
        lookups = {angles[arg] for arg in node.all_input_nodes if arg in angles}
        if lookups and node not in angles and node not in replaced:
            replaced |= _replace_site(graph, node, lookups.pop(), angles)
            changed += 1
    return changed


def _tensor_inputs(node: Node) -> list[Node]:
    return [arg for arg in node.all_input_nodes if not isinstance(value(arg), torch.SymInt | int)]


def _angle_nodes(graph: GraphModule) -> dict[Node, Node]:
    """The nodes that only rearrange a lookup's cosines and sines, each with its lookup."""
    angles: dict[Node, Node] = {}
    for node in graph.graph.nodes:
        if is_call(node, rotary_lookup):
            angles[node] = node
        elif is_call(node, *_DATA_MOVEMENT):
            lookups = {angles.get(arg) for arg in _tensor_inputs(node)}
            if len(lookups) == 1 and (lookup := lookups.pop()):
                angles[node] = lookup
    return angles


def _replace_site(graph: GraphModule, mul: Node, lookup: Node, angles: dict[Node, Node]) -> set[Node]:
    """Replaces the rotation of which `mul` is the first multiplication. Returns the nodes that it consisted of."""
    for x in _candidate_inputs(mul, angles, 2 * shape(lookup)[-1]):
        region = _region(x, angles)
        for out in region:
            if isinstance(value(out), Tensor) and shape(out) == shape(x) and (form := _probe(graph, x, out, lookup)):
                out.replace_all_uses_with(_emit(Builder(graph, out), x, out, lookup, form))
                return ancestors(out).intersection(region)
    raise unsupported(mul, f"{mul.target} uses the rotary angles for something that is no known rotation")


def _candidate_inputs(mul: Node, angles: dict[Node, Node], rotary_dim: int) -> Iterator[Node]:
    """What the rotated tensor may be, nearest first."""
    pending = [arg for arg in _tensor_inputs(mul) if arg not in angles]
    for node in pending:
        fake = value(node)
        floating = isinstance(fake, Tensor) and fake.is_floating_point()
        if floating and len(dynamic_dims(node)) == 1 and shape(node)[-1] == rotary_dim:
            yield node
        if is_call(node, *_DATA_MOVEMENT):
            pending += [arg for arg in _tensor_inputs(node) if arg not in pending]


def _region(x: Node, angles: dict[Node, Node]) -> list[Node]:
    """The nodes that are computed from x and the angles alone, in order."""
    inside = {x}
    pending = list(x.users)
    for node in pending:
        known = all(arg in inside or arg in angles for arg in _tensor_inputs(node))
        if node not in inside and known and is_call(node, *_DATA_MOVEMENT, *_ARITHMETIC):
            inside.add(node)
            pending += node.users
    return sorted(inside - {x})


def _probe(graph: GraphModule, x: Node, out: Node, lookup: Node) -> _Form | None:
    random = torch.Generator().manual_seed(0)
    sizes = [size if isinstance(size, int) else _PROBE_TOKENS for size in shape(x)]
    sample = torch.randn(sizes, generator=random, dtype=value(x).dtype)
    table = torch.randn(_PROBE_TOKENS, 2, shape(lookup)[-1], generator=random, dtype=torch.float32)
    positions: Any = torch.arange(_PROBE_TOKENS)
    known: dict[Any, Tensor] = {x: sample, lookup: table, lookup.args[1]: positions}
    try:
        actual = evaluate(out, known)
    except KeyError:  # it needs more than x and these angles
        return None
    rows, actual = (
        tensor.movedim(dynamic_dims(x)[0], 0).reshape(_PROBE_TOKENS, -1, sizes[-1]) for tensor in (sample, actual)
    )
    tolerance = 32 * max(torch.finfo(dtype).eps for dtype in (sample.dtype, value(out).dtype))
    for form in _FORMS:
        expected = _rotate(lambda op, *args: op(*args), rows, (table, positions, positions * 0), form, sizes[-1])
        if torch.allclose(actual.float(), expected.float(), rtol=tolerance, atol=tolerance):
            return form
    return None


def _rotate(call: Any, rows: Any, lookup_args: Any, form: _Form, rotary_dim: int) -> Any:
    """The one definition of each form: `call` either runs an op or adds it to the graph."""

    def swap_halves(x: Any) -> Any:
        return call(aten.roll.default, x, [rotary_dim // 2], [2])

    if form.regrouped:
        pairs = call(aten.unflatten.int, rows, 2, [rotary_dim // 2, 2])
        rows = call(aten.flatten.using_ints, call(aten.transpose.int, pairs, 2, 3), 2)
    if form.backwards:
        return swap_halves(call(batched_rotary, swap_halves(rows), *lookup_args, form.interleaved))
    return call(batched_rotary, rows, *lookup_args, form.interleaved)


def _emit(emit: Builder, x: Node, out: Node, lookup: Node, form: _Form) -> Node:
    # With only sizes of 1 before the tokens, a reshape gives the op's shape.
    token_dim = dynamic_dims(x)[0]
    first = next(dim for dim, size in enumerate(shape(x)) if size != 1)
    order = [*range(first), token_dim, *(dim for dim in range(first, len(shape(x))) if dim != token_dim)]
    swapped = order != sorted(order)
    moved = x
    if swapped:
        adjacent = token_dim == first + 1
        moved = emit.transpose(x, first, token_dim) if adjacent else emit(aten.permute.default, x, order)
    heads = torch.Size(shape(moved)[first + 1 : -1]).numel()
    rows = emit.reshape(moved, (shape(x)[token_dim], heads, shape(x)[-1]))
    result = emit.reshape(_rotate(emit, rows, lookup.args, form, shape(x)[-1]), shape(moved))
    if swapped:
        back = [order.index(dim) for dim in range(len(order))]
        result = emit.transpose(result, first, token_dim) if adjacent else emit(aten.permute.default, result, back)
    return result if value(out).dtype == value(x).dtype else emit(aten.to.dtype, result, value(out).dtype)
