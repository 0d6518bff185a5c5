"""Sparse attention's token indexers. Until a sequence outgrows an indexer's budget, it selects every earlier token.

So the trace has a marker in its place, the attention is dense, and the model's length is capped at the budget.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from compile_engine.ops.attention import visible
from compile_engine.ops.markers import attention_marker, selection_marker
from compile_engine.passes.graph.editing import remove_dead_nodes
from compile_engine.passes.graph.nodes import ancestors, arguments, aten, calls, evaluate, unsupported

_PROBE_TOKENS = 40


def _indexers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__.endswith("Indexer")]


def indexer_budget(model: Any) -> int | None:
    """In tokens. None if the model has no indexer, or its config spells the budget in no known way."""
    config = model.config.get_text_config(decoder=True)
    in_blocks = (getattr(config, "index_topk_blocks", None) or 0) * (getattr(config, "index_block_size", None) or 0)
    budgets = (getattr(config, "index_topk", None), getattr(config, "indexer_budget", None), in_blocks)
    return min(filter(None, budgets), default=None) if _indexers(model) else None


def mark_indexers(model: nn.Module) -> None:
    """Edits `model`, which must be our own copy."""
    for module in _indexers(model) if indexer_budget(model) else ():
        returns_pair = str(inspect.signature(module.forward).return_annotation).startswith("tuple")
        module.forward = partial(_select_all, returns_pair)


def _select_all(returns_pair: bool, *args: Any, **kwargs: Any) -> Any:
    """The first argument is the hidden states or the queries, with the tokens next to last."""
    indices = selection_marker((*args, *kwargs.values())[0].shape[-2])
    indices.selects_all = True
    return (indices, None) if returns_pair else indices


def selects_all(argument: Any) -> bool:
    return isinstance(argument, Tensor) and hasattr(argument, "selects_all")


def drop_selections(graph: GraphModule) -> None:
    """A mask that is made from a selection must be the causal one, and nothing else may use a selection."""
    if not (selections := set(calls(graph, selection_marker))):
        return
    for attention in calls(graph, attention_marker):
        if (mask := arguments(attention)["mask"]) and not selections.isdisjoint(ancestors(mask)):
            if arguments(attention)["window"] or not _is_causal(graph, mask):
                raise unsupported(attention, "It is sparse attention over compressed keys, or under a further mask")
            attention.update_arg(3, None)
    remove_dead_nodes(graph)
    for marker in calls(graph, selection_marker):
        raise unsupported(
            marker, "The indexer selects something other than tokens to attend to, which is not supported"
        )


def _is_causal(graph: GraphModule, mask: Node) -> bool:
    try:
        values = evaluate(mask, dict.fromkeys(calls(graph, aten.sym_size), _PROBE_TOKENS))
        at = torch.arange(_PROBE_TOKENS)
    except KeyError:  # it depends on more than the selection
        return False
    allowed = values == 0 if values.is_floating_point() else values
    return allowed.shape[-1] == len(at) and bool((allowed == visible(at[:, None], at, 0, 0)).all())
