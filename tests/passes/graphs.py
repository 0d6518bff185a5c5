"""Traces a model, and reads its graph."""

from collections import Counter

import torch

from compile_engine.compiling.trace import trace
from compile_engine.models.rotary import find_rotary_sites
from compile_engine.models.skeleton import skeleton_from_model
from compile_engine.passes.inputs import Target
from compile_engine.passes.pipeline import PASSES, run_passes


def traced(model):
    skeleton = skeleton_from_model(model)
    return trace(skeleton, find_rotary_sites(skeleton), Target("cpu", torch.float32, torch.float32, torch.float32))


def op_counts(graph):
    return Counter(node.target.__name__.split(".")[0] for node in graph.graph.nodes if node.op == "call_function")


def around_each_pass(model):
    """By each pass's name: the op counts before it, its sites, and the op counts after it."""
    graph, seen = traced(model), {}
    for each in PASSES:
        seen[each.__name__] = (op_counts(graph), run_passes(graph, [each])[each.__name__], op_counts(graph))
    return seen
