"""This module undoes what mlx-lm's converter does to a checkpoint, besides quantizing it.

For some families it also folds constants into weights, which no tensor shows. So only the families
below are undone, and any other's convolutions or experts are refused as not fitting its config.
"""

import re

from compile_engine.quant.schemes import Tensors, unstacked

_WITH_SHIFTED_NORMS = {"qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"}
_FAMILIES = _WITH_SHIFTED_NORMS | {"glm4_moe", "lfm2", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe"}
# transformers adds 1 to these as it runs, and the converter has added it for good.
_SHIFTED_NORM = re.compile(r"(input_layernorm|post_attention_layernorm|model\.norm|[qk]_norm)\.weight$")
_CONVOLUTION = re.compile(r"conv(1d)?\.weight$")
_STACKED_EXPERTS = ".switch_mlp."


def as_transformers_saves(weights: dict[str, Tensors], model_type: str, is_multimodal: bool) -> dict[str, Tensors]:
    """Takes and returns each weight's tensors, by the weight's name. `model_type` is the language model's."""
    if model_type not in _FAMILIES:
        return weights
    # Another converter may have left both the convolutions and the norms as they were.
    turned = {name for name, tensors in weights.items() if _is_turned_convolution(name, tensors)}
    result = {}
    for mlx_name, tensors in weights.items():
        name = mlx_name.replace("language_model.model.", "model.language_model." if is_multimodal else "model.")
        name = name.replace("language_model.lm_head.", "lm_head.")
        if _STACKED_EXPERTS in name:
            for number, expert in enumerate(unstacked(tensors)):
                result[name.replace(_STACKED_EXPERTS, f".experts.{number}.")] = expert
        elif mlx_name in turned:
            result[name] = tensors | {"weight": tensors["weight"].mT}
        elif turned and model_type in _WITH_SHIFTED_NORMS and _SHIFTED_NORM.search(name):
            result[name] = tensors | {"weight": tensors["weight"].float() - 1}
        else:
            result[name] = tensors
    return result


def _is_turned_convolution(name: str, tensors: Tensors) -> bool:
    return bool(_CONVOLUTION.search(name)) and tensors["weight"].shape[2:] == (1,)
