"""What GGUF files of hybrid models add: each layer's kind, the recurrent ones' sizes, and their tensors' order."""

import re
from typing import Any

import torch
from torch import Tensor

from compile_engine.hf.gguf.architectures import Architecture
from compile_engine.quant.gguf_file import GGUFFile, GGUFTensor

# Each key goes to those of its names that the config class has.
_SSM_NAMES = {
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv",
    "ssm.state_size": "linear_key_head_dim mamba_d_state",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads",
}


def recurrent_settings(keys: dict[str, Any], file: GGUFFile, architecture: Architecture) -> dict[str, Any]:
    """Pops the keys that it uses, and leaves `attention.head_count_kv` as one number."""
    recurrent = _recurrent_layers(keys, architecture)
    kinds = [architecture.recurrent_layer_type if is_recurrent else "full_attention" for is_recurrent in recurrent]
    found: dict[str, Any] = {"layer_types": kinds}
    if "shortconv.l_cache" in architecture.keys:
        return found | {"conv_L_cache": keys.pop("shortconv.l_cache")}

    inner_size = keys.pop("ssm.inner_size")
    found |= dict.fromkeys(("linear_value_head_dim", "mamba_d_head"), inner_size // keys["ssm.time_step_rank"])
    found["mamba_expand"] = inner_size // keys["embedding_length"]
    found["mamba_conv_bias"] = any(name.endswith("ssm_conv1d.bias") for name in file.tensors)
    for key, names in _SSM_NAMES.items():
        found |= dict.fromkeys(names.split(), keys.pop(key))
    return found


def _recurrent_layers(keys: dict[str, Any], architecture: Architecture) -> list[bool]:
    """Returns a flag for each layer. Where no key says which are recurrent, they are those without KV heads."""
    layers = range(keys["block_count"])
    kv_heads = keys["attention.head_count_kv"]
    if not isinstance(kv_heads, list):
        kv_heads = [kv_heads for _ in layers]
    counts = set(kv_heads) - {0}
    if len(counts) != 1:
        raise ValueError("its attention.head_count_kv must be the same in all attention layers, and there must be one.")
    keys["attention.head_count_kv"] = counts.pop()

    if "full_attention_interval" not in architecture.keys:
        return [kv_heads[layer] == 0 for layer in layers]
    interval = keys.pop("full_attention_interval")
    if listed := keys.pop("attention.recurrent_layers"):
        return [bool(listed[layer]) for layer in layers]
    if 0 in kv_heads:  # as in Ollama's files
        return [kv_heads[layer] == 0 for layer in layers]
    return [(layer + 1) % interval != 0 for layer in layers]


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
