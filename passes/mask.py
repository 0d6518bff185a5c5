"""Classifies a traced attention mask: causal, sliding-window, chunked or bidirectional."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import Constant, MetadataInput, Task
from compile_engine.metadata.plan import WHOLE, MaskSpec
from compile_engine.ops.markers import mask_marker, mask_spec_of
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import arguments, evaluate, input_of, is_call, placeholders, unsupported


def read_mask_spec(graph: GraphModule, attention: Node) -> MaskSpec:
    """The mask decides, as it does in transformers' eager attention. The arguments count only where there is none."""
    mask_spec = _read_mask_spec(graph, attention)
    if mask_spec.bidirectional and info_of(graph).task == Task.GENERATE:
        raise unsupported(attention, "The attention is bidirectional, so the model cannot generate")
    return mask_spec


def _read_mask_spec(graph: GraphModule, attention: Node) -> MaskSpec:
    given = arguments(attention)
    if given["mask"] is None:
        return MaskSpec(given["window"], 0 if given["causal"] else WHOLE)
    if not is_call(given["mask"], mask_marker):
        raise unsupported(
            given["mask"], f"The model builds or edits its attention mask itself, with {given['mask'].target}"
        )
    mask = arguments(given["mask"])
    allowed, padding = (_evaluate(graph, attention, mask[name]) for name in ("allowed", "padding"))
    mask_spec = mask_spec_of(allowed, mask["probes"], mask["size"])
    if mask_spec and (padding is None or padding.all()):
        return mask_spec
    problem = "lets a token see later ones" if allowed.triu(1).any() else "is not causal, windowed or chunked"
    raise unsupported(attention, f"The attention mask {problem}")


def _evaluate(graph: GraphModule, attention: Node, node: Node | None) -> Any:
    known = {}
    for placeholder in placeholders(graph):
        source = input_of(placeholder)
        if isinstance(source, Constant):
            known[placeholder] = info_of(graph).constants[source.name]
        elif source == MetadataInput("positions"):
            known[placeholder] = torch.arange(4)
    try:
        return None if node is None else evaluate(node, known)
    except (KeyError, IndexError) as error:
        raise unsupported(attention, "The attention mask depends on more than the positions") from error
