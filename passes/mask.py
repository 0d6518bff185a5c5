"""This module classifies a traced attention mask: causal, sliding-window, chunked or bidirectional."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import Constant, MetadataInput, Task
from compile_engine.metadata.plan import WHOLE, MaskSpec
from compile_engine.ops.markers import mask_marker, mask_spec_of
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import arguments, evaluate, input_of, is_call, placeholders, unsupported


def read_mask_spec(graph: GraphModule, attention: Node) -> MaskSpec:
    """Returns which keys each query of an attention marker sees.

    The mask decides, as it does in transformers' eager attention. The attention's other arguments
    count only where it has no mask.
    """
    args = arguments(attention)
    if args["mask"] is not None:
        mask_spec = _classify(graph, attention, args["mask"])
    elif args["causal"]:
        mask_spec = MaskSpec(window=args["window"])
    else:
        mask_spec = MaskSpec(window=args["window"], chunk=WHOLE)
    if mask_spec.bidirectional and info_of(graph).task == Task.GENERATE:
        raise unsupported(attention, "The attention is bidirectional, so the model cannot generate")
    return mask_spec


def _classify(graph: GraphModule, attention: Node, mask: Node) -> MaskSpec:
    if not is_call(mask, mask_marker):
        problem = f"The model builds or edits its attention mask itself, with {mask.target}"
        raise unsupported(mask, problem)
    args = arguments(mask)
    allowed = _evaluate(graph, attention, args["allowed"])
    has_padding = False
    if args["padding"] is not None:
        has_padding = not _evaluate(graph, attention, args["padding"]).all()

    mask_spec = mask_spec_of(allowed, args["probes"], args["size"])
    if mask_spec and not has_padding:
        return mask_spec
    if allowed.triu(1).any():
        raise unsupported(attention, "The attention mask lets a token see later ones")
    raise unsupported(attention, "The attention mask is not causal, windowed or chunked")


def _evaluate(graph: GraphModule, attention: Node, node: Node) -> Any:
    """Computes a part of the mask, which may depend only on constants and on the positions."""
    known = {}
    for placeholder in placeholders(graph):
        source = input_of(placeholder)
        if isinstance(source, Constant):
            known[placeholder] = info_of(graph).constants[source.name]
        elif source == MetadataInput("positions"):
            known[placeholder] = torch.arange(4)
    try:
        return evaluate(node, known)
    except (KeyError, IndexError) as error:
        raise unsupported(attention, "The attention mask depends on more than the positions") from error
