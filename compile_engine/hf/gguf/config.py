"""A transformers config from a GGUF file's metadata. Each key is used, known to be harmless, or refused by name.

transformers' own mapping leaves out head sizes, RoPE scalings and most of what an MoE needs, without a word.

Each step here pops the keys that it uses. What is left at the end must be harmless.
"""

from typing import Any

from transformers import CONFIG_MAPPING

from compile_engine.errors import CompileEngineError, first_line
from compile_engine.hf.gguf.architectures import (
    LAYER_NORM_EPSILON,
    REQUIRED,
    RMS_EPSILON,
    WINDOW,
    WINDOW_PATTERN,
    Architecture,
    architecture_of,
)
from compile_engine.hf.gguf.keys import check_namespaces, keys_under, unsupported_key
from compile_engine.hf.gguf.recurrent import recurrent_settings, unmerged
from compile_engine.hf.gguf.rope import ROPE_TENSORS, rope_parameters
from compile_engine.quant.gguf_file import GGUFFile, GGUFTensor

# Each key goes to those of its names that the config class has. A size without one is checked by the tensors' shapes.
_SIZES = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size n_inner",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
# These are used only by the architectures that list them.
_OPTIONAL = {
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "leading_dense_block_count": "num_dense_layers",
}
_SOFTCAPS = ("attn_logit_softcapping", "final_logit_softcapping")
_EPSILON_NAMES = ("rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon")
_HARMLESS = {
    *("vocab_size", "attention.value_length", "use_parallel_residual"),  # the tensors say the same
    *(RMS_EPSILON, LAYER_NORM_EPSILON),  # the converter may write both, and a model has one kind of norm
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),  # they say how it was trained
    "rope.section_order",  # of M-RoPE's sections, which for text all have the same position
}
# These are not implemented, or not for each architecture, and change nothing at one of these values.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_shared_count", "pooling_type", WINDOW), (0,)),
    **dict.fromkeys((*_SOFTCAPS, "attention.max_alibi_bias", "attention.clamp_kqv"), (0,)),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("rope.scaling.attn_factor", "attention.causal"), (1,)),
    "classifier_free_guidance": (False,),
    "tensor_data_layout": ("Meta AI original pth",),
}


def model_tensors(file: GGUFFile) -> dict[str, GGUFTensor]:
    """Returns the tensors without the last layers, if those are a draft head for multi-token prediction."""
    prefix = file.metadata["general.architecture"]
    count, drafting = (file.metadata.get(f"{prefix}.{key}", 0) for key in ("block_count", "nextn_predict_layers"))
    unused = tuple(f"blk.{layer}." for layer in range(count - min(drafting, len(file.tensors)), count))
    return {name: tensor for name, tensor in unmerged(file.tensors).items() if not name.startswith(unused)}


def config_of(file: GGUFFile) -> Any:
    if file.metadata.get("general.type", "model") != "model":
        kind = file.metadata["general.type"]
        raise CompileEngineError(f"{file.path} is of the type {kind!r}, and no model. Give an adapter in adapters=.")
    architecture = architecture_of(file)
    check_namespaces(file, checked_elsewhere=(file.metadata["general.architecture"], "tokenizer"))
    try:
        return _config(file, architecture)
    except CompileEngineError:
        raise
    except Exception as error:  # a value may be of any type, and transformers raises many kinds
        reason = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise CompileEngineError(f"The metadata of {file.path} is inconsistent: {reason}") from None


def _config(file: GGUFFile, architecture: Architecture) -> Any:
    name = file.metadata["general.architecture"]
    keys = {key: default for key, default in architecture.keys.items() if default is not REQUIRED}
    keys |= keys_under(file, f"{name}.")
    keys["block_count"] -= keys.pop("nextn_predict_layers", 0)
    keys.setdefault("attention.head_count_kv", keys["attention.head_count"])
    _check_layer_count(keys["block_count"], file)

    config_class = CONFIG_MAPPING[architecture.model_type]
    defaults = config_class().to_dict()
    found = _implied_by_tensors(file)
    if architecture.recurrent_layer_type:
        found |= recurrent_settings(keys, file, architecture)
    _check_sizes(keys, file)
    even_share = keys["embedding_length"] // keys["attention.head_count"]
    head_size = keys.pop("attention.key_length", even_share)
    if keys.get("attention.head_dim") == head_size:  # Ollama's converter repeats it under this name
        del keys["attention.head_dim"]

    found["query_pre_attn_scalar"] = even_share if keys["block_count"] == architecture.layers_of_27b else head_size
    found["original_max_position_embeddings"] = keys.get("rope.scaling.original_context_length", keys["context_length"])
    found |= dict.fromkeys(_EPSILON_NAMES, keys.pop(architecture.epsilon_key))
    found |= _window_settings(keys, architecture)
    found |= _granite_settings(keys, architecture, head_size)
    if defaults.get("rope_parameters") and found.get("position_embedding_type") != "nope":
        found["rope_parameters"] = rope_parameters(keys, file, architecture, head_size, defaults["rope_parameters"])
    else:
        _drop_rope(keys, file)
    for key in architecture.keys.keys() & _SOFTCAPS:
        found[key] = keys.pop(key) or None
    for key in architecture.keys.keys() & _OPTIONAL:
        found |= dict.fromkeys(_OPTIONAL[key].split(), keys.pop(key))
    for key in keys.keys() & _SIZES:
        found |= dict.fromkeys(_SIZES[key].split(), keys[key])
    _refuse_the_rest(keys, file, architecture)

    settings = {key: value for key, value in found.items() if key in defaults} | dict(architecture.settings)
    if "head_dim" in defaults or head_size * keys["attention.head_count"] != keys["embedding_length"]:
        settings["head_dim"] = head_size
    return config_class(**settings)


def _implied_by_tensors(file: GGUFFile) -> dict[str, Any]:
    """Returns the settings that no key states, or none reliably."""
    tensors = file.tensors
    kinds = {name.split(".", 2)[-1] for name in model_tensors(file) if name.startswith("blk.")}
    found = {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        **dict.fromkeys(("attention_bias", "use_qkv_bias", "qkv_bias", "use_bias"), "attn_q.bias" in kinds),
        "mlp_bias": "ffn_up.bias" in kinds,
        "qk_layernorm": "attn_q_norm.weight" in kinds,
        "use_parallel_residual": "ffn_norm.weight" not in kinds,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # the tokenizer has them
    }
    # Older files have no keys for these sizes.
    for setting, kind in {"moe_intermediate_size": "exps", "shared_expert_intermediate_size": "shexp"}.items():
        if tensor := tensors.get(f"blk.0.ffn_down_{kind}.weight"):
            found[setting] = tensor.shape[-1]
    return found


def _window_settings(keys: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    if keys.get(WINDOW, 0) >= keys["context_length"] and WINDOW not in architecture.keys:
        del keys[WINDOW]  # it hides no token
    if WINDOW not in architecture.keys:
        return {"sliding_window": None}
    window = keys.pop(WINDOW) or None
    if WINDOW_PATTERN not in architecture.keys:
        return {"sliding_window": window}

    # The pattern is a flag for each layer, or the period whose last layer has full attention.
    pattern = keys.pop(WINDOW_PATTERN)
    layers = range(keys["block_count"])
    if not isinstance(pattern, list):
        pattern = [pattern == 0 or (layer + 1) % pattern != 0 for layer in layers]
    layer_types = ["sliding_attention" if window and pattern[layer] else "full_attention" for layer in layers]
    # transformers builds a windowed mask even if no layer takes it.
    return {"sliding_window": window or keys["context_length"], "layer_types": layer_types}


def _granite_settings(keys: dict[str, Any], architecture: Architecture, head_size: int) -> dict[str, Any]:
    """Returns Granite's scales and its shared MLP, for an architecture that has them."""
    if "residual_scale" not in architecture.keys:
        return {}
    shared_size = "expert_shared_feed_forward_length" if keys["expert_count"] else "feed_forward_length"
    return {
        "attention_multiplier": keys.pop("attention.scale") or head_size**-0.5,
        "embedding_multiplier": keys.pop("embedding_scale") or 1.0,
        "residual_multiplier": keys.pop("residual_scale") or 1.0,
        "logits_scaling": keys.pop("logit_scale") or 1.0,
        "position_embedding_type": "rope" if keys.pop("rope.scaling.finetuned") else "nope",
        "shared_intermediate_size": keys[shared_size],
    }


def _drop_rope(keys: dict[str, Any], file: GGUFFile) -> None:
    """Takes the RoPE keys of a model that has no RoPE. The converter writes them anyway."""
    for key in [key for key in keys if key.startswith("rope.")]:
        del keys[key]
    if unread := sorted(file.tensors.keys() & ROPE_TENSORS):
        raise ValueError(f"it has the tensor {unread[0]!r}, and its model has no RoPE.")


def _refuse_the_rest(keys: dict[str, Any], file: GGUFFile, architecture: Architecture) -> None:
    idle_values = _IDLE_VALUES | {"expert_gating_func": (0, *architecture.gating_functions)}
    for key in sorted(keys.keys() - _SIZES.keys() - _HARMLESS):
        if keys[key] not in idle_values.get(key, ()):
            raise unsupported_key(file, key, of_architecture=True)


def _check_layer_count(count: int, file: GGUFFile) -> None:
    layers = {name.split(".")[1] for name in model_tensors(file) if name.startswith("blk.")}
    if count != len(layers):
        raise ValueError(f"its block_count is {count}, and it has tensors for {len(layers)} layers.")


def _check_sizes(keys: dict[str, Any], file: GGUFFile) -> None:
    """Refuses a size that no tensor could have, before a model of that size is built."""
    largest = max(size for tensor in file.tensors.values() for size in tensor.shape)
    for key, value in keys.items():
        is_size = key.endswith(("_length", "_count", "_count_kv")) and "context" not in key and key != "block_count"
        if is_size and not (type(value) is int and 0 <= value <= max(largest, 1 << 16)):
            raise ValueError(f"its {key} is no size of its tensors.")
