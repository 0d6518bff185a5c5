"""Names a layer in the user's terms, for refusals. Only messages depend on it."""

import re
from collections.abc import Iterable

_LAYER_TYPES = {
    "Lightning|LinearAttention|Delta": "linear attention",
    "Mamba": "state-space layer",
    "Rwkv|LSTM|Recurrent": "recurrent layer",
    "Conv(?!1D)|CCA": "convolution over tokens",
    "Experts|Router|Gating|Mo[eE](?!.*(Attention|Layer|Model|LM))": "mixture of experts (MoE)",
    "Adapter": "built-in adapter layer",
    "Attention": "attention",
    "MLP|FeedForward": "MLP",
}


def layer_type(class_name: str) -> str | None:
    return next((term for pattern, term in _LAYER_TYPES.items() if re.search(pattern, class_name)), None)


def not_supported(class_names: Iterable[str]) -> str:
    """The beginning of a refusal, from the modules around its cause, innermost first. Empty if none is known."""
    named = ((name, layer_type(name)) for name in class_names)
    return next((f"The model's {term} ({name}) is not supported: " for name, term in named if term), "")
