"""A transformers config from a GGUF file's metadata. A key that could change the model is honored or refused.

transformers' own mapping leaves out head sizes, RoPE scalings and most of what an MoE needs, without a word.
"""

import math
from typing import Any, NamedTuple

import torch
from transformers import CONFIG_MAPPING

from compile_engine.errors import CompileEngineError, UnsupportedModelError, first_line
from compile_engine.hf.gguf_recurrent import recurrent_settings, unmerged
from compile_engine.quant.gguf_file import GGUFFile, GGUFTensor


class Architecture(NamedTuple):
    """What llama.cpp knows from an architecture's name, and so leaves out of the file."""

    model_type: str
    settings: dict[str, Any] = {}  # noqa: RUF012
    interleaves_rope: bool = False  # the rows of each head of Q and K are permuted
    adds_one_to_norms: bool = False
    local_rope_theta: float | None = None
    recurrent_layer_type: str | None = None


ARCHITECTURES = {
    "llama": Architecture("llama", interleaves_rope=True),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe", {"norm_topk_prob": False}),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", {"norm_topk_prob": True}),
    "gemma2": Architecture("gemma2", adds_one_to_norms=True),
    "gemma3": Architecture("gemma3_text", adds_one_to_norms=True, local_rope_theta=10_000.0),
    "phi3": Architecture("phi3"),
    "gpt-oss": Architecture("gpt_oss"),
    "minimax-m2": Architecture("minimax_m2"),
    "nemotron": Architecture("nemotron", adds_one_to_norms=True),
    "stablelm": Architecture("stablelm"),
    "starcoder2": Architecture("starcoder2"),
    "gpt2": Architecture("gpt2"),
    "qwen35": Architecture("qwen3_5_text", adds_one_to_norms=True, recurrent_layer_type="linear_attention"),
    "qwen35moe": Architecture("qwen3_5_moe_text", adds_one_to_norms=True, recurrent_layer_type="linear_attention"),
    "lfm2": Architecture("lfm2", {"block_auto_adjust_ff_dim": False}, recurrent_layer_type="conv"),
    "lfm2moe": Architecture("lfm2_moe", recurrent_layer_type="conv"),
    "granitehybrid": Architecture("granitemoehybrid", interleaves_rope=True, recurrent_layer_type="linear_attention"),
}
# Each key goes to those of its names that the config class has.
_NAMES = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size n_inner",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon norm_eps norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "use_parallel_residual": "use_parallel_residual",
}
# The tensors' shapes say the same, or the architecture's name does.
_HARMLESS = {"vocab_size", "attention.value_length", "rope.scaling.finetuned", "expert_gating_func"}
# Gemma 27B scales its queries by the hidden size for a head, and llama.cpp tells it by its depth.
_LAYERS_OF_GEMMA_27B = {"gemma2": 46, "gemma3": 62}


def architecture_of(file: GGUFFile) -> Architecture:
    name = file.metadata.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise UnsupportedModelError(
            f"{file.path} has the architecture {name!r}. GGUF files of these are read: {known}."
        )
    return ARCHITECTURES[name]


def model_tensors(file: GGUFFile) -> dict[str, GGUFTensor]:
    """Without the last layers, if those are a draft head for multi-token prediction."""
    prefix = file.metadata["general.architecture"]
    count, drafting = (file.metadata.get(f"{prefix}.{key}", 0) for key in ("block_count", "nextn_predict_layers"))
    unused = tuple(f"blk.{layer}." for layer in range(count - min(drafting, len(file.tensors)), count))
    return {name: tensor for name, tensor in unmerged(file.tensors).items() if not name.startswith(unused)}


def config_of(file: GGUFFile) -> Any:
    if file.metadata.get("general.type", "model") != "model":
        kind = file.metadata["general.type"]
        raise CompileEngineError(f"{file.path} is of the type {kind!r}, and no model. Give an adapter in adapters=.")
    architecture = architecture_of(file)
    try:
        return _config(file, architecture)
    except CompileEngineError:
        raise
    except Exception as error:  # a value may be of any type, and transformers raises many kinds
        reason = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise CompileEngineError(f"The metadata of {file.path} is inconsistent: {reason}") from None


def _config(file: GGUFFile, architecture: Architecture) -> Any:
    name, tensors = file.metadata["general.architecture"], file.tensors
    keys = {key.removeprefix(f"{name}."): value for key, value in file.metadata.items() if key.startswith(f"{name}.")}
    kind = CONFIG_MAPPING["mixtral" if name == "llama" and keys.get("expert_count") else architecture.model_type]
    defaults, (vocabulary, hidden) = kind().to_dict(), tensors["token_embd.weight"].shape
    keys["block_count"] -= keys.pop("nextn_predict_layers", 0)
    layer_type = architecture.recurrent_layer_type
    recurrent = (
        recurrent_settings(keys, file, layer_type, defaults)
        if layer_type and len(tensors) > keys["block_count"]
        else {}
    )
    _check_sizes(keys, file)
    head = keys.pop("attention.key_length", hidden // keys["attention.head_count"])
    found = {
        "vocab_size": vocabulary,
        "tie_word_embeddings": "output.weight" not in tensors,
        "query_pre_attn_scalar": hidden // keys["attention.head_count"]
        if keys["block_count"] == _LAYERS_OF_GEMMA_27B.get(name)
        else head,
        **dict.fromkeys(("attention_bias", "use_qkv_bias", "use_bias"), "blk.0.attn_q.bias" in tensors),
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "qk_layernorm": "blk.0.attn_q_norm.weight" in tensors,
        "num_key_value_heads": keys["attention.head_count"],
        "sliding_window": None,
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length", keys["context_length"]),
        **{f"{role}_token_id": file.metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos", "pad")},
        **recurrent,
    }
    for key in keys.keys() & _NAMES:
        found |= dict.fromkeys(_NAMES[key].split(), keys[key])
    found["sliding_window"] = found["sliding_window"] or None
    if name == "stablelm":  # the key is not always right, and llama.cpp goes by the tensors
        found["use_parallel_residual"] = "blk.0.ffn_norm.weight" not in tensors
    settings = {key: value for key, value in found.items() if key in defaults} | architecture.settings
    if "head_dim" in defaults or head * keys["attention.head_count"] != hidden:
        settings["head_dim"] = head
    if defaults.get("rope_parameters"):
        rope = _rope(keys, file, head, defaults["rope_parameters"])
        local = {"rope_type": "default", "rope_theta": keys.pop("rope.freq_base_swa", architecture.local_rope_theta)}
        by_layer = {"full_attention": rope, "sliding_attention": local}
        settings["rope_parameters"] = by_layer if architecture.local_rope_theta else rope
    if unknown := sorted(keys.keys() - _NAMES.keys() - _HARMLESS):
        raise UnsupportedModelError(f"{file.path} sets {name}.{unknown[0]!s}, which is not supported.")
    return kind(**settings)


def _check_sizes(keys: dict[str, Any], file: GGUFFile) -> None:
    """Before a model of that size is built."""
    layers = {name.split(".")[1] for name in model_tensors(file) if name.startswith("blk.")}
    if keys["block_count"] != len(layers):
        raise ValueError(f"its block_count is {keys['block_count']}, and it has tensors for {len(layers)} layers.")
    largest = max(size for tensor in file.tensors.values() for size in tensor.shape)
    for key, value in keys.items():
        is_size = key.endswith(("_length", "_count", "_count_kv")) and "context" not in key and key != "block_count"
        if is_size and not (type(value) is int and 0 <= value <= max(largest, 1 << 16)):
            raise ValueError(f"its {key} is no size of its tensors.")


def _rope(keys: dict[str, Any], file: GGUFFile, head: int, defaults: dict[str, Any]) -> dict[str, Any]:
    """Takes the keys that it understands."""
    rope = {"rope_type": "default", "rope_theta": keys.pop("rope.freq_base", 10_000.0)}
    rotated = keys.pop("rope.dimension_count", head)
    if rotated != head or "partial_rotary_factor" in defaults:
        rope["partial_rotary_factor"] = rotated / head
    kind, factor = (
        keys.pop("rope.scaling.type", "linear"),
        keys.pop("rope.scaling.factor", keys.pop("rope.scale_linear", 0)),
    )
    original = {
        "original_max_position_embeddings": keys.pop("rope.scaling.original_context_length", keys["context_length"])
    }
    names = {"rope_freqs", "rope_factors_short", "rope_factors_long"}
    divisors = {
        name: file.tensors[f"{name}.weight"].floats().float() for name in names if f"{name}.weight" in file.tensors
    }
    if "rope_factors_long" in divisors:
        factors = {f"{which}_factor": divisors[f"rope_factors_{which}"].tolist() for which in ("short", "long")}
        attention = {"attention_factor": keys.pop("rope.scaling.attn_factor", 1.0)}
        return rope | {"rope_type": "longrope"} | factors | original | attention
    is_scaled = kind != "none" and factor not in (0, 1)
    if kind not in ("none", "linear", "yarn") or (is_scaled and divisors):
        raise UnsupportedModelError(f"{file.path} has the RoPE scaling {kind!r} in a form that is not supported.")
    if divisors:
        return rope | _from_divisors(divisors["rope_freqs"], rope["rope_theta"], keys["context_length"])
    if is_scaled and kind == "yarn":
        truncate = keys.pop("rope.scaling.yarn_truncate", defaults.get("truncate", True))
        betas = {
            f"beta_{speed}": keys.pop(f"rope.scaling.yarn_beta_{speed}", usual)
            for speed, usual in (("fast", 32.0), ("slow", 1.0))
        }
        return rope | {"rope_type": "yarn", "factor": factor, "truncate": truncate} | original | betas
    return rope | ({"rope_type": "linear", "factor": factor} if is_scaled else {})


def _from_divisors(divisors: torch.Tensor, theta: float, length: int) -> dict[str, Any]:
    """Llama 3's scaling is stored as a divisor for each frequency. Any other divisors are LongRoPE's short factors."""
    factor, turns = float(divisors.max()), 8192 / (2 * math.pi * theta ** (torch.arange(len(divisors)) / len(divisors)))
    kept = ((turns - 1) / 3).clamp(0, 1)
    if torch.allclose(divisors, 1 / ((1 - kept) / factor + kept), rtol=1e-4):
        bounds = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
        return {"rope_type": "llama3", "factor": factor} | bounds
    factors = dict.fromkeys(("short_factor", "long_factor"), divisors.tolist())
    return {
        "rope_type": "longrope",
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": length,
    } | factors
