"""The graph as the user's passes get it, for the compile cache. So a changed pass needs no new trace."""

import dataclasses
import pickle

import torch
from torch.fx import Graph, GraphModule, Node

from compile_engine.compiler.partition import encode_op, spec_of
from compile_engine.metadata.program_spec import TensorSpec, decode_op
from compile_engine.ops.torch_private import expression, hint_of, new_fake_mode, new_size, size_one_is_dynamic
from compile_engine.passes.graph.editing import propagate
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.history import History


def save_trace(graph: GraphModule, history: History) -> bytes:
    """Without its fake values. Their shape environment would carry one pass's guards over to the next."""
    info = info_of(graph)
    (*nodes, output) = graph.graph.nodes
    numbers = {node: number for number, node in enumerate(nodes)}
    size_names = {expression(size): name for name, size in info.sizes.items()}
    saved = [
        (
            node.name,
            spec_of(node, size_names) if node.op == "placeholder" else encode_op(node, numbers),
            {key: item for key, item in node.meta.items() if key != "val"},
        )
        for node in nodes
    ]
    plain = dataclasses.replace(info, fake_mode=None, sizes={name: hint_of(n) for name, n in info.sizes.items()})
    return pickle.dumps((saved, [numbers[node] for node in output.args[0]], plain, history.stages))


def restore_trace(data: bytes, history: History) -> GraphModule:
    saved, outputs, info, history.stages = pickle.loads(data)  # the cache is private, and holds code anyway
    info.fake_mode = new_fake_mode(takes_real_tensors=True)
    graph = Graph()
    nodes = list[Node]()
    info.sizes = {name: new_size(info.fake_mode, name, hint) for name, hint in info.sizes.items()}
    for name, what, meta in saved:
        if isinstance(what, TensorSpec):
            nodes.append(graph.placeholder(name))
            with info.fake_mode, size_one_is_dynamic():
                meta["val"] = torch.empty([info.sizes.get(n, n) for n in what.shape], dtype=what.torch_dtype)
        else:
            nodes.append(graph.create_node("call_function", *decode_op(what, nodes, "cpu"), name))
        nodes[-1].meta = meta
    graph.output(tuple(nodes[number] for number in outputs))
    info.attach(module := GraphModule(torch.nn.Module(), graph))
    with size_one_is_dynamic():
        for node in (node for node in nodes if node.op != "placeholder"):
            propagate(module, node)
    return module
