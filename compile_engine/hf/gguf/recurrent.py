"""This module reads what GGUF files of hybrid models add: the layers' kinds, and the recurrent layers' layout."""

import re
from typing import Any

import torch
from torch import Tensor

from compile_engine.hf.gguf.architectures import Architecture
from compile_engine.quant.gguf_file import GGUFFile, GGUFTensor

# Each key goes to those of its settings that the config class has.
_SSM_SETTINGS = {
    "ssm.conv_kernel": ("linear_conv_kernel_dim", "mamba_d_conv"),
    "ssm.state_size": ("linear_key_head_dim", "mamba_d_state"),
    "ssm.group_count": ("linear_num_key_heads", "mamba_n_groups"),
    "ssm.time_step_rank": ("linear_num_value_heads", "mamba_n_heads"),
}
# These tensors of a gated delta rule have a row or a column for each value head, or for
# each of its channels.
_BY_VALUE_HEAD = re.compile(r"\.(attn_qkv|attn_gate|ssm_(?:a|alpha|beta|dt|conv1d|out))(?:\.|$)")


def recurrent_settings(keys: dict[str, Any], file: GGUFFile, architecture: Architecture) -> dict[str, Any]:
    """Returns a hybrid model's settings.

    It pops the keys that it uses, and makes the KV head count one number.
    """
    layer_types = [
        architecture.recurrent_layer_type if is_recurrent else "full_attention"
        for is_recurrent in _recurrent_layers(keys, architecture)
    ]
    if "shortconv.l_cache" in architecture.keys:
        return {"layer_types": layer_types, "conv_L_cache": keys.pop("shortconv.l_cache")}

    inner_size = keys.pop("ssm.inner_size")
    head_size = inner_size // keys["ssm.time_step_rank"]
    settings = {
        "layer_types": layer_types,
        "linear_value_head_dim": head_size,
        "mamba_d_head": head_size,
        "mamba_expand": inner_size // keys["embedding_length"],
        "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in file.tensors),
    }
    for key, names in _SSM_SETTINGS.items():
        settings |= dict.fromkeys(names, keys.pop(key))
    return settings


def _recurrent_layers(keys: dict[str, Any], architecture: Architecture) -> list[bool]:
    """Returns a flag for each layer.

    Where no key says which are recurrent, they are those without KV heads.
    """
    layers = range(keys["block_count"])
    kv_heads = keys["attention.head_count_kv"]
    if not isinstance(kv_heads, list):
        kv_heads = [kv_heads for _ in layers]
    attention_kv_heads = set(kv_heads) - {0}
    if len(attention_kv_heads) != 1:
        raise ValueError("its attention.head_count_kv must be the same in all attention layers, and there must be one.")
    keys["attention.head_count_kv"] = attention_kv_heads.pop()

    if "full_attention_interval" in architecture.keys:
        interval = keys.pop("full_attention_interval")
        if flags := keys.pop("attention.recurrent_layers"):
            return [bool(flags[layer]) for layer in layers]
        if 0 not in kv_heads:  # Ollama's files have zeros.
            return [(layer + 1) % interval != 0 for layer in layers]
    return [kv_heads[layer] == 0 for layer in layers]


def split_merged_projections(tensors: dict[str, GGUFTensor]) -> dict[str, GGUFTensor]:
    """Splits the input projections of a gated delta rule, which newer files join in pairs."""
    result = {}
    for name, tensor in tensors.items():
        layer, _, kind = name.removesuffix(".weight").rpartition(".")
        rows_by_part = _merged_parts(kind, tensor.shape[0], tensors.get(f"{layer}.ssm_out.weight"))
        if not rows_by_part:
            result[name] = tensor
            continue
        data_by_part = tensor.data.view(tensor.shape[0], -1).split(list(rows_by_part.values()))
        for (part, num_rows), data in zip(rows_by_part.items(), data_by_part, strict=True):
            shape = (num_rows, *tensor.shape[1:])
            result[f"{layer}.{part}.weight"] = tensor._replace(shape=shape, data=data.flatten())
    return result


def _merged_parts(kind: str, num_rows: int, output_projection: GGUFTensor | None) -> dict[str, int]:
    """Returns the number of rows of each part of a merged tensor.

    For any other tensor, the result is empty.
    """
    if kind == "ssm_beta_alpha":
        return {"ssm_beta": num_rows // 2, "ssm_alpha": num_rows - num_rows // 2}
    if kind == "attn_qkv_gate" and output_projection:
        gate_rows = output_projection.shape[-1]
        if gate_rows < num_rows:
            return {"attn_qkv": num_rows - gate_rows, "attn_gate": gate_rows}
    return {}


def value_head_order(name: str, config: Any) -> tuple[int, Tensor] | None:
    """Returns a dimension and the file's index for each of the model's along it, or None if the orders are the same.

    transformers puts the value heads of one key head side by side.
    llama.cpp repeats the key heads as a whole.
    """
    num_key_heads = getattr(config, "linear_num_key_heads", 0)
    num_value_heads = getattr(config, "linear_num_value_heads", 0)
    match = _BY_VALUE_HEAD.search(name)
    if num_key_heads == num_value_heads or not match:
        return None
    kind = match[1]
    entries_per_head = config.linear_value_head_dim
    if kind in ("ssm_a", "ssm_alpha", "ssm_beta", "ssm_dt"):
        entries_per_head = 1
    # In these, the queries and the keys come first, and keep their order.
    first_value = 0
    if kind in ("attn_qkv", "ssm_conv1d"):
        first_value = 2 * num_key_heads * config.linear_key_head_dim

    entries = torch.arange(num_value_heads * entries_per_head)
    value_order = entries.view(-1, num_key_heads, entries_per_head).transpose(0, 1).flatten()
    dim = 1 if kind == "ssm_out" else 0
    return dim, torch.cat((torch.arange(first_value), first_value + value_order))
