"""This module names a layer in the user's terms, for refusals. Only messages depend on it."""

import re
from collections.abc import Iterable

# The first pattern that a module's class name contains gives the term.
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


def not_supported(class_names: Iterable[str]) -> str:
    """Returns the opening of a refusal, or "" if none of the classes is a known kind of layer.

    `class_names` are those of the modules around the refusal's cause, innermost first.
    """
    for class_name in class_names:
        for pattern, term in _LAYER_TYPES.items():
            if re.search(pattern, class_name):
                return f"The model's {term} ({class_name}) is not supported: "
    return ""
