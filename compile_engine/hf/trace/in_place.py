"""This module rewrites a trace's simple in-place ops, such as a router's `weights /= total`, as functional ones.

Export can remove any in-place op, but only by tracing again, which triples the time of a trace.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from compile_engine.ops.torch_private import OpOverload, expression, fake_mode_of, schema_of, symbolic_kernels
from compile_engine.passes.graph.nodes import aten, value

# Each of these views has an op that returns a copy of the viewed tensor with that part replaced.
_SCATTER_OF_VIEW = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}


def is_in_place(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def rewrite_simple_writes(graph: Graph) -> None:
    """Makes each in-place op functional if only its own result, or the tensor that it is a part of, shows the write.

    before:  part = slice(x, 1, 0, 4);  copy_(part, y);            relu(x)
    after:   part = slice(x, 1, 0, 4);  new_part = copy(part, y);  relu(slice_scatter(x, new_part, 1, 0, 4))

    It stops at the first op that is not so simple.
    """
    for node in [node for node in graph.nodes if is_in_place(node)]:
        if not _rewrite(graph, node):
            return


def _rewrite(graph: Graph, write: Any) -> bool:
    functional_op = _functional_op(write.target)
    if functional_op is None:
        return False
    destination = write.args[0]
    with fake_mode_of(value(destination)), symbolic_kernels():
        result = functional_op(*map_arg(write.args, value), **map_arg(write.kwargs, value))
    if not _has_same_layout(result, value(destination)):
        return False

    aliases = _aliases_before(write)
    if any(alias.op == "placeholder" for alias in aliases):
        return False
    read_later = {alias for alias in aliases if any(user > write for user in alias.users)}
    read_later.discard(destination)
    whole = destination.args[0] if destination.target in _SCATTER_OF_VIEW else None
    if read_later - {whole}:
        return False
    # The part and the whole are about to be separate tensors, so only one of them may be used again.
    if read_later and (write.users or any(user > write for user in destination.users)):
        return False

    # The nodes keep their fake values, whose storages tell the later writes what may be shared.
    write.target = functional_op
    destination.replace_all_uses_with(write, lambda user: user > write)
    if whole in read_later:
        _scatter_into_whole(graph, view=destination, new_part=write)
    return True


def _scatter_into_whole(graph: Graph, view: Any, new_part: Node) -> None:
    whole, *place = view.args
    scatter_op = _SCATTER_OF_VIEW[view.target]
    with graph.inserting_after(new_part):
        scatter = graph.call_function(scatter_op, (whole, new_part, *place), view.kwargs)
    scatter.meta = new_part.meta | {"val": value(whole)}
    whole.replace_all_uses_with(scatter, lambda user: user > scatter)


def _functional_op(op: OpOverload) -> OpOverload | None:
    """Returns `aten.add.Tensor` for `aten.add_.Tensor`, or None for an op without such a twin."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.endswith("_") or torch.Tag.inplace_view in op.tags:
        return None
    schema = schema_of(op)
    twin = getattr(getattr(aten, name[:-1], None), schema.overload_name or "default", None)
    if twin is None or _parameters(twin) != _parameters(op):
        return None
    return twin


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(parameter.name, str(parameter.type)) for parameter in schema_of(op).arguments]


def _has_same_layout(first: Tensor, second: Tensor) -> bool:
    def layout(tensor: Tensor) -> list[Any]:
        return [tensor.dtype, *map(expression, tensor.shape), *map(expression, tensor.stride())]

    return layout(first) == layout(second)


def _aliases_before(write: Any) -> set[Node]:
    """Returns the nodes before `write` that may share memory with its destination."""
    aliases = {write.args[0]}
    pending = [write.args[0]]
    while pending:
        node = pending.pop()
        sources = [source for source in node.all_input_nodes if _may_alias(node, source)]
        views = [user for user in node.users if user < write and _may_alias(user, node)]
        unseen = {*sources, *views} - aliases
        aliases |= unseen
        pending += unseen
    return aliases


def _may_alias(node: Node, source: Node) -> bool:
    """Tells whether the node's result may be a view of `source`, which is one of its arguments."""
    if isinstance(source.meta.get("val"), list | tuple):
        # The results of one op are separate tensors, unless they are views, as those of `split` are.
        return any(_may_alias(source, argument) for argument in source.all_input_nodes)
    # Some ops, such as `type_as` and `dropout`, return their argument although their schema does not say so.
    if _storages(node) & _storages(source):
        return True
    if isinstance(node.target, OpOverload) and any(result.alias_info for result in schema_of(node.target).returns):
        return source is node.args[0]
    return False


def _storages(node: Node) -> set[StorageWeakRef]:
    fake = node.meta.get("val")
    tensors = fake if isinstance(fake, list | tuple) else [fake]
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if isinstance(tensor, Tensor)}
