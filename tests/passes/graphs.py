"""Traces a model, and reads its graph."""

from collections import Counter

import torch

from compile_engine.hf.meta_model import meta_model_from_model
from compile_engine.hf.rope import find_rope_modules
from compile_engine.hf.trace.export import trace
from compile_engine.hf.trace.wrappers import ExportSignature
from compile_engine.metadata.graph_inputs import CompileTarget
from compile_engine.passes.pipeline import build_pipeline, run_passes

TARGET = CompileTarget("cpu", torch.float32, torch.float32, torch.float32)
PASSES = build_pipeline(TARGET)


def traced(model):
    meta_model = meta_model_from_model(model)
    return trace(meta_model, find_rope_modules(meta_model), TARGET, ExportSignature())


def op_counts(graph):
    return Counter(node.target.__name__.split(".")[0] for node in graph.graph.nodes if node.op == "call_function")


def around_each_pass(model):
    """By each pass's name: the op counts before it, its sites, and the op counts after it."""
    graph, seen = traced(model), {}
    for step in PASSES:
        seen[step.__name__] = (op_counts(graph), run_passes(graph, [step])[step.__name__], op_counts(graph))
    return seen


def op_changes(graph, graph_pass):
    """Runs one pass. Returns its sites, and how many calls of each op it has added or, if negative, removed."""
    before = op_counts(graph)
    sites = run_passes(graph, [graph_pass])[graph_pass.__name__]
    changes = op_counts(graph)
    changes.subtract(before)
    return sites, {op: change for op, change in changes.items() if change}
