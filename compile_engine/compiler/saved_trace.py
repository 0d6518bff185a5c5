"""This module saves the graph as the user's passes get it, so that a changed pass needs no new trace."""

import dataclasses
import pickle
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from compile_engine.compiler.partition import encode_op, spec_of
from compile_engine.metadata.model_spec import TensorSpec, decode_op
from compile_engine.ops.torch_private import expression, hint_of, new_fake_mode, new_size, size_one_is_dynamic
from compile_engine.passes.graph.editing import propagate
from compile_engine.passes.graph.graph_info import GraphInfo, info_of
from compile_engine.passes.graph.history import History, Stage


class _SavedNode(NamedTuple):
    name: str
    definition: Any  # a TensorSpec for a placeholder, and for any other node its encoded op
    meta: dict[str, Any]


class _SavedTrace(NamedTuple):
    nodes: list[_SavedNode]
    outputs: list[int]  # by the nodes' numbers
    info: GraphInfo  # without a fake mode, and with a hint in the place of each dynamic size
    stages: list[Stage]


def save_trace(graph: GraphModule, history: History) -> bytes:
    """Leaves out the fake values, whose shape environment would carry one pass's guards over to the next."""
    info = info_of(graph)
    *nodes, output = graph.graph.nodes
    numbers = {node: number for number, node in enumerate(nodes)}
    size_names = {expression(size): name for name, size in info.sizes.items()}
    saved_nodes = []
    for node in nodes:
        definition = spec_of(node, size_names) if node.op == "placeholder" else encode_op(node, numbers)
        meta = {key: value for key, value in node.meta.items() if key != "val"}
        saved_nodes.append(_SavedNode(node.name, definition, meta))
    hints = {name: hint_of(size) for name, size in info.sizes.items()}
    saved = _SavedTrace(
        nodes=saved_nodes,
        outputs=[numbers[node] for node in output.args[0]],
        info=dataclasses.replace(info, fake_mode=None, fake_results={}, sizes=hints),
        stages=history.stages,
    )
    return pickle.dumps(saved)


def restore_trace(data: bytes, history: History) -> GraphModule:
    """Returns the saved graph with new fake values, and gives `history` the saved stages."""
    saved = pickle.loads(data)  # the cache is private, and holds code anyway
    history.stages = saved.stages
    info = saved.info
    info.fake_mode = new_fake_mode(takes_real_tensors=True)
    info.sizes = {name: new_size(info.fake_mode, name, hint) for name, hint in info.sizes.items()}

    graph = Graph()
    nodes: list[Node] = []
    for name, definition, meta in saved.nodes:
        if isinstance(definition, TensorSpec):
            node = graph.placeholder(name)
            shape = [info.sizes.get(size, size) for size in definition.shape]
            with info.fake_mode, size_one_is_dynamic():
                meta["val"] = torch.empty(shape, dtype=definition.torch_dtype)
        else:
            function, args, kwargs = decode_op(definition, nodes, "cpu")
            node = graph.create_node("call_function", function, args, kwargs, name)
        node.meta = meta
        nodes.append(node)
    graph.output(tuple(nodes[number] for number in saved.outputs))

    module = GraphModule(torch.nn.Module(), graph)
    info.attach(module)
    with size_one_is_dynamic():
        for node in nodes:
            if node.op != "placeholder":
                propagate(module, node)
    return module
