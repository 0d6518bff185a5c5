"""This module takes the token indexers of sparse attention out of the trace.

Until a sequence outgrows an indexer's budget, the indexer selects every earlier token. So the trace
has a marker in its place, the attention is dense, and the model's length is capped at the budget.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from compile_engine.hf.token_indexers import indexer_budget, indexers_of
from compile_engine.ops.attention import visible
from compile_engine.ops.markers import attention_marker, selection_marker
from compile_engine.passes.graph.editing import remove_dead_nodes
from compile_engine.passes.graph.nodes import ancestors, arguments, aten, calls, evaluate, unsupported

_PROBE_TOKENS = 40
_MASK_ARGUMENT = 3  # This is the mask's place among the arguments of `attention_marker`.


def mark_indexers(model: nn.Module) -> None:
    """Replaces the `forward` of each indexer with a marker. `model` must be our own copy."""
    if not indexer_budget(model):
        return
    for module in indexers_of(model):
        return_type = inspect.signature(module.forward).return_annotation
        module.forward = partial(_select_all, str(return_type).startswith("tuple"))


def _select_all(returns_pair: bool, *args: Any, **kwargs: Any) -> Any:
    # An indexer's first argument is the hidden states or the queries, with the tokens next to last.
    first_argument = args[0] if args else next(iter(kwargs.values()))
    indices = selection_marker(first_argument.shape[-2])
    indices.selects_all = True
    if returns_pair:
        return indices, None
    return indices


def selects_all(argument: Any) -> bool:
    """Tells whether an argument of an attention function is the selection of a marked indexer."""
    return isinstance(argument, Tensor) and hasattr(argument, "selects_all")


def drop_selections(graph: GraphModule) -> None:
    """Removes each mask that is made from a selection.

    It must be the causal one, and the selection's only use.
    """
    selections = set(calls(graph, selection_marker))
    if not selections:
        return
    for attention in calls(graph, attention_marker):
        mask = arguments(attention)["mask"]
        if mask is None or selections.isdisjoint(ancestors(mask)):
            continue
        if arguments(attention)["window"] or not _is_causal(graph, mask):
            raise unsupported(attention, "It is sparse attention over compressed keys, or under a further mask")
        attention.update_arg(_MASK_ARGUMENT, None)
    remove_dead_nodes(graph)
    if still_used := calls(graph, selection_marker):
        problem = "The indexer selects something other than tokens to attend to, which is not supported"
        raise unsupported(still_used[0], problem)


def _is_causal(graph: GraphModule, mask: Node) -> bool:
    try:
        values = evaluate(mask, dict.fromkeys(calls(graph, aten.sym_size), _PROBE_TOKENS))
    except KeyError:  # The mask depends on more than the selection.
        return False
    allowed = values == 0 if values.is_floating_point() else values
    positions = torch.arange(_PROBE_TOKENS)
    causal = visible(positions[:, None], positions, 0, 0)
    return allowed.shape[-1] == _PROBE_TOKENS and bool((allowed == causal).all())
