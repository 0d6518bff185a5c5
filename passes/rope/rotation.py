"""This pass is the second half of the RoPE rewrite: the rotation becomes one op.

Models spell a rotation in many ways, so it is recognized by what it computes. A candidate subgraph
is run on random numbers and compared with the op. That also leaves alone whatever merely looks like
a rotation.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from compile_engine.ops import batched_rotary, rotary_lookup
from compile_engine.passes.graph.editing import Builder
from compile_engine.passes.graph.nodes import (
    DATA_MOVEMENT,
    PROBE_TOKENS,
    ancestors,
    aten,
    aten_ops,
    dynamic_dims,
    evaluate,
    is_call,
    is_tensor,
    probe_shape,
    shape,
    unsupported,
    value,
)

_DATA_MOVEMENT = DATA_MOVEMENT + aten_ops("neg view_as_complex view_as_real complex")
_ARITHMETIC = aten_ops("mul add sub")

# Each node that only rearranges the cosines and sines of a `rotary_lookup`, with that lookup.
_Angles = dict[Node, Node]


class _Form(NamedTuple):
    """A _Form is one way in which models pair up and rotate a head's features."""

    interleaved: bool = False  # the pairs are adjacent, and not half a head apart
    regrouped: bool = False  # the pairs are adjacent in the input, and half a head apart in the output
    backwards: bool = False  # the rotation is by the negative angle


_FORMS = (_Form(), _Form(interleaved=True), _Form(regrouped=True), _Form(backwards=True))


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


def _angle_nodes(graph: GraphModule) -> _Angles:
    angles: _Angles = {}
    for node in graph.graph.nodes:
        if is_call(node, rotary_lookup):
            angles[node] = node
        elif is_call(node, *_DATA_MOVEMENT):
            lookups = {angles.get(arg) for arg in _tensor_inputs(node)}
            if len(lookups) == 1 and (lookup := lookups.pop()):
                angles[node] = lookup
    return angles


def _replace_site(graph: GraphModule, mul: Node, lookup: Node, angles: _Angles) -> set[Node]:
    """Replaces the rotation whose first multiplication is `mul`. Returns the nodes that it consisted of."""
    rotary_dim = 2 * shape(lookup)[-1]
    for x in _candidate_inputs(mul, angles, rotary_dim):
        region = _region(x, angles)
        for out in region:
            if not is_tensor(out) or shape(out) != shape(x):
                continue
            if form := _recognize(x, out, lookup):
                emit = Builder(graph, out)
                rotated = _emit_rotation(emit, x, lookup, form)
                out.replace_all_uses_with(emit.cast(rotated, value(out).dtype))
                return ancestors(out).intersection(region)
    raise unsupported(mul, f"{mul.target} uses the rotary angles for something that is no known rotation")


def _candidate_inputs(mul: Node, angles: _Angles, rotary_dim: int) -> Iterator[Node]:
    """Yields the nodes that may be the rotated tensor, nearest first."""
    pending = [arg for arg in _tensor_inputs(mul) if arg not in angles]
    for node in pending:  # the list grows as the loop runs
        is_float = is_tensor(node) and value(node).is_floating_point()
        if is_float and len(dynamic_dims(node)) == 1 and shape(node)[-1] == rotary_dim:
            yield node
        if is_call(node, *_DATA_MOVEMENT):
            pending += [arg for arg in _tensor_inputs(node) if arg not in pending]


def _region(x: Node, angles: _Angles) -> list[Node]:
    """Returns the nodes that are computed from `x` and the angles alone, in the graph's order."""
    inside = {x}
    pending = list(x.users)
    for node in pending:  # the list grows as the loop runs
        has_known_inputs = all(arg in inside or arg in angles for arg in _tensor_inputs(node))
        if node not in inside and has_known_inputs and is_call(node, *_DATA_MOVEMENT, *_ARITHMETIC):
            inside.add(node)
            pending += node.users
    return sorted(inside - {x})


def _recognize(x: Node, out: Node, lookup: Node) -> _Form | None:
    """Returns the form of rotation that turns `x` into `out` on random numbers, or None."""
    generator = torch.Generator().manual_seed(0)
    num_pairs = shape(lookup)[-1]
    sample = torch.randn(probe_shape(x), generator=generator, dtype=value(x).dtype)
    table = torch.randn(PROBE_TOKENS, 2, num_pairs, generator=generator, dtype=torch.float32)
    positions = torch.arange(PROBE_TOKENS)
    known: dict[Any, Tensor] = {x: sample, lookup: table, lookup.args[1]: positions}
    try:
        result = evaluate(out, known)
    except KeyError:  # `out` needs more than `x` and these angles
        return None

    rotary_dim = sample.shape[-1]
    token_dim = dynamic_dims(x)[0]
    rows = sample.movedim(token_dim, 0).reshape(PROBE_TOKENS, -1, rotary_dim)
    actual = result.movedim(token_dim, 0).reshape(PROBE_TOKENS, -1, rotary_dim)
    lookup_args = (table, positions, torch.zeros_like(positions))
    tolerance = 32 * max(torch.finfo(sample.dtype).eps, torch.finfo(value(out).dtype).eps)
    for form in _FORMS:
        expected = _rotate(operator.call, rows, lookup_args, form, rotary_dim)
        if torch.allclose(actual.float(), expected.float(), rtol=tolerance, atol=tolerance):
            return form
    return None


def _rotate(call: Any, rows: Any, lookup_args: Any, form: _Form, rotary_dim: int) -> Any:
    """Rotates `rows`, which is [tokens, heads, rotary_dim].

    This is the one definition of each form: `call` either runs an op or adds it to the graph.
    """

    def swap_halves(x: Any) -> Any:
        return call(aten.roll.default, x, [rotary_dim // 2], [2])

    if form.regrouped:
        pairs = call(aten.unflatten.int, rows, 2, [rotary_dim // 2, 2])
        rows = call(aten.flatten.using_ints, call(aten.transpose.int, pairs, 2, 3), 2)
    if form.backwards:
        return swap_halves(call(batched_rotary, swap_halves(rows), *lookup_args, form.interleaved))
    return call(batched_rotary, rows, *lookup_args, form.interleaved)


def _emit_rotation(emit: Builder, x: Node, lookup: Node, form: _Form) -> Node:
    sizes = shape(x)
    rotary_dim = sizes[-1]
    token_dim = dynamic_dims(x)[0]
    # Once only sizes of 1 precede the tokens, a reshape gives the shape that the op takes.
    first_dim = next(dim for dim, size in enumerate(sizes) if size != 1)
    token_major = _move_dim(emit, x, token_dim, first_dim)
    heads = math.prod(shape(token_major)[first_dim + 1 : -1])
    rows = emit.reshape(token_major, (sizes[token_dim], heads, rotary_dim))
    rotated = emit.reshape(_rotate(emit, rows, lookup.args, form, rotary_dim), shape(token_major))
    return _move_dim(emit, rotated, first_dim, token_dim)


def _move_dim(emit: Builder, node: Node, source: int, destination: int) -> Node:
    """Does what `torch.movedim` does, with the ops that the other passes can follow."""
    if source == destination:
        return node
    if abs(source - destination) == 1:
        return emit.transpose(node, min(source, destination), max(source, destination))
    order = list(range(len(shape(node))))
    order.insert(destination, order.pop(source))
    return emit(aten.permute.default, node, order)
