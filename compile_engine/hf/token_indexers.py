"""This module finds the token indexers of a model with sparse attention, and how many tokens they select."""

from typing import Any

from torch import nn


def indexers_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__.endswith("Indexer")]


def indexer_budget(model: Any) -> int | None:
    """Returns the budget in tokens, or None if the model has no indexer or spells its budget in no known way."""
    if not indexers_of(model):
        return None
    config = model.config.get_text_config(decoder=True)
    num_blocks = getattr(config, "index_topk_blocks", None) or 0
    block_tokens = getattr(config, "index_block_size", None) or 0
    budgets = [
        getattr(config, "index_topk", None),
        getattr(config, "indexer_budget", None),
        num_blocks * block_tokens,
    ]
    return min(filter(None, budgets), default=None)
