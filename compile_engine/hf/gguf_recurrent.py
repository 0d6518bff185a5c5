"""What GGUF files of hybrid models add: each layer's kind, the recurrent ones' sizes, and their tensors' order."""

import re
from typing import Any

import torch
from torch import Tensor

from compile_engine.quant.gguf_file import GGUFFile, GGUFTensor

# Each key goes to those of its names that the config class has.
_NAMES = {
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv",
    "ssm.state_size": "linear_key_head_dim mamba_d_state",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads",
    "leading_dense_block_count": "num_dense_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def recurrent_settings(keys: dict[str, Any], file: GGUFFile, layer_type: str, known: Any) -> dict[str, Any]:
    """Takes the keys that it understands, and that one of the config's `known` names stands for."""
    count, kv_heads = keys["block_count"], keys["attention.head_count_kv"]
    interval, listed = keys.pop("full_attention_interval", 4), keys.pop("attention.recurrent_layers", None)
    recurrent = listed or [(layer + 1) % interval != 0 for layer in range(count)]
    if isinstance(kv_heads, list):
        recurrent, (keys["attention.head_count_kv"],) = [not heads for heads in kv_heads], set(kv_heads) - {0}
    keys.pop("rope.dimension_sections", None)  # M-RoPE's, which for text all have the same position
    found = {
        "layer_types": [layer_type if own else "full_attention" for own in recurrent[:count]],
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned") else "nope",
        "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in file.tensors),
        "shared_intermediate_size": keys.get(
            "expert_shared_feed_forward_length" if keys.get("expert_count") else "feed_forward_length"
        ),
        "num_local_experts": keys.get("expert_count", 0),
    }
    if inner := keys.pop("ssm.inner_size", None):
        found |= dict.fromkeys(("linear_value_head_dim", "mamba_d_head"), inner // keys["ssm.time_step_rank"])
        found["mamba_expand"] = inner // keys["embedding_length"]
    for key in keys.keys() & _NAMES:
        if names := [name for name in _NAMES[key].split() if name in known]:
            found |= dict.fromkeys(names, keys.pop(key))
    return found


def unmerged(tensors: dict[str, GGUFTensor]) -> dict[str, GGUFTensor]:
    """Newer files join the projections of a gated delta rule's input in pairs."""
    found = {}
    for name, tensor in tensors.items():
        layer, _, kind = name.removesuffix(".weight").rpartition(".")
        if kind == "ssm_beta_alpha":
            parts = {"ssm_beta": tensor.shape[0] // 2, "ssm_alpha": tensor.shape[0] - tensor.shape[0] // 2}
        elif (
            kind == "attn_qkv_gate"
            and (out := tensors.get(f"{layer}.ssm_out.weight"))
            and out.shape[-1] < tensor.shape[0]
        ):
            parts = {"attn_qkv": tensor.shape[0] - out.shape[-1], "attn_gate": out.shape[-1]}
        else:
            found[name] = tensor
            continue
        for (part, rows), data in zip(
            parts.items(), tensor.data.view(tensor.shape[0], -1).split([*parts.values()]), strict=True
        ):
            found[f"{layer}.{part}.weight"] = tensor._replace(shape=(rows, *tensor.shape[1:]), data=data.flatten())
    return found


def value_head_order(name: str, config: Any) -> tuple[int, Tensor] | None:
    """A dimension, and the file's index for each of the model's along it.

    transformers puts the value heads of one key head side by side. llama.cpp repeats the key heads as a whole.
    """
    key_heads, heads = (getattr(config, f"linear_num_{side}_heads", 0) for side in ("key", "value"))
    found = re.search(r"\.(attn_qkv|attn_gate|ssm_(a|alpha|beta|dt|conv1d|out))(\.|$)", name)
    if key_heads == heads or not found:
        return None
    size = 1 if found[2] in ("a", "alpha", "beta", "dt") else config.linear_value_head_dim
    before = 2 * key_heads * config.linear_key_head_dim if found[1] in ("attn_qkv", "ssm_conv1d") else 0
    values = torch.arange(heads * size).view(-1, key_heads, size).transpose(0, 1).flatten()
    return int(found[2] == "out"), torch.cat((torch.arange(before), before + values))
