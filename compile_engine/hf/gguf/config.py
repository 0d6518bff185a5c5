"""This module makes a transformers config from a GGUF file's metadata.

transformers' own mapping leaves out head sizes, RoPE scalings and most of what an MoE needs,
without a word. Here each key is used, known to be harmless, or refused by name: each step pops the
keys that it uses, and what is left at the end must be harmless. A "key" is the file's, and a
"setting" is the config's.
"""

from typing import Any

from transformers import CONFIG_MAPPING

from compile_engine.errors import CompileEngineError
from compile_engine.hf.files.malformed import reason_for
from compile_engine.hf.gguf.architectures import (
    LAYER_NORM_EPSILON,
    REQUIRED,
    RMS_EPSILON,
    ROPE_PATTERN,
    WINDOW,
    WINDOW_PATTERN,
    Architecture,
    architecture_of,
)
from compile_engine.hf.gguf.keys import check_namespaces, keys_under, unsupported_key
from compile_engine.hf.gguf.recurrent import recurrent_settings, split_merged_projections
from compile_engine.hf.gguf.rope import ROPE_TENSORS, rope_parameters
from compile_engine.quant.gguf_file import GGUFFile, GGUFTensor

# Each key goes to those of its settings that the config class has.
# A size that has no setting there is checked by the tensors' shapes.
_SIZE_SETTINGS = {
    "block_count": ("num_hidden_layers", "n_layer"),
    "context_length": ("max_position_embeddings", "n_positions"),
    "embedding_length": ("hidden_size", "n_embd"),
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
}
# These keys are used only by the architectures that list them.
_OPTIONAL_SETTINGS = {
    "expert_count": ("num_experts", "num_local_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "leading_dense_block_count": ("num_dense_layers", "first_k_dense_replace"),
    "expert_shared_count": ("n_shared_experts",),
    "expert_weights_scale": ("routed_scaling_factor",),
    "expert_weights_norm": ("norm_topk_prob",),
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
}
_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}  # by the values of pooling_type
_SOFTCAPS = ("attn_logit_softcapping", "final_logit_softcapping")
_EPSILON_SETTINGS = ("rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon")
_HARMLESS_KEYS = {
    # The tensors say the same as these.
    "vocab_size",
    "attention.value_length",
    "use_parallel_residual",
    # The converter may write both, and a model has one kind of norm.
    RMS_EPSILON,
    LAYER_NORM_EPSILON,
    # These say how the model was trained.
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    # This orders M-RoPE's sections, which for text all have the same position.
    "rope.section_order",
    # This counts the layers to which images add features.
    "n_deepstack_layers",
}
# These are not implemented, or not for each architecture, and change nothing at one
# of these values.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "pooling_type": (0,),
    WINDOW: (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "attention.causal": (1,),
    "rope.scaling.attn_factor": (1,),
    "classifier_free_guidance": (False,),
    "tensor_data_layout": ("Meta AI original pth",),
}


def model_tensors(file: GGUFFile) -> dict[str, GGUFTensor]:
    """Returns the tensors without the last layers, if those are a draft head for multi-token prediction."""
    architecture_name = file.metadata["general.architecture"]
    num_layers = file.metadata.get(f"{architecture_name}.block_count", 0)
    num_draft_layers = file.metadata.get(f"{architecture_name}.nextn_predict_layers", 0)
    # A damaged file may state any number.
    num_draft_layers = min(num_draft_layers, len(file.tensors))
    draft_prefixes = tuple(f"blk.{layer}." for layer in range(num_layers - num_draft_layers, num_layers))
    tensors = split_merged_projections(file.tensors)
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(draft_prefixes)}


def config_of(file: GGUFFile) -> Any:
    file_type = file.metadata.get("general.type", "model")
    if file_type != "model":
        raise CompileEngineError(
            f"{file.path} is of the type {file_type!r}, and no model. Give an adapter in adapters=."
        )
    architecture = architecture_of(file)
    check_namespaces(file, checked_elsewhere=(file.metadata["general.architecture"], "tokenizer"))
    try:
        return _build_config(file, architecture)
    except CompileEngineError:
        raise
    except Exception as error:  # A value may be of any type, and transformers raises many kinds.
        raise CompileEngineError(f"The metadata of {file.path} is inconsistent: {reason_for(error)}") from None


def _build_config(file: GGUFFile, architecture: Architecture) -> Any:
    keys = _architecture_keys(file, architecture)
    config_class = CONFIG_MAPPING[architecture.model_type]
    defaults = config_class().to_dict()

    # Families spell their settings differently.
    # This collects every spelling, and the class's are kept at the end.
    settings = _implied_by_tensors(file)
    if architecture.recurrent_layer_type:
        settings |= recurrent_settings(keys, file, architecture)
    _check_sizes(keys, file)

    usual_head_size = keys["embedding_length"] // keys["attention.head_count"]
    head_size = keys.pop("attention.key_length", usual_head_size)
    if keys.get("attention.head_dim") == head_size:
        # Ollama's converter repeats it under this name.
        del keys["attention.head_dim"]
    is_27b = keys["block_count"] == architecture.layers_of_27b
    settings["query_pre_attn_scalar"] = usual_head_size if is_27b else head_size

    original_length = keys.get("rope.scaling.original_context_length", keys["context_length"])
    settings["original_max_position_embeddings"] = original_length
    settings |= dict.fromkeys(_EPSILON_SETTINGS, keys.pop(architecture.epsilon_key))
    settings |= _window_settings(keys, architecture)
    settings |= _granite_settings(keys, architecture, head_size)
    default_rope = defaults.get("rope_parameters")
    if default_rope and settings.get("position_embedding_type") != "nope":
        settings["rope_parameters"] = rope_parameters(keys, file, architecture, head_size, default_rope)
    else:
        _drop_rope(keys, file)
    settings |= _renamed_settings(keys, architecture)
    pooling = _POOLINGS.get(keys.get("pooling_type", 0))
    if pooling:
        del keys["pooling_type"]
    _refuse_unused_keys(keys, file, architecture)

    arguments = {name: value for name, value in settings.items() if name in defaults}
    arguments.update(architecture.settings)
    if "head_dim" in defaults or head_size * keys["attention.head_count"] != keys["embedding_length"]:
        arguments["head_dim"] = head_size
    if pooling:
        arguments["gguf_pooling"] = pooling
    return config_class(**arguments)


def _architecture_keys(file: GGUFFile, architecture: Architecture) -> dict[str, Any]:
    """Returns a new dict of the keys under the architecture's name, with defaults for those that the file lacks."""
    keys = {key: default for key, default in architecture.keys.items() if default is not REQUIRED}
    keys |= keys_under(file, f"{file.metadata['general.architecture']}.")
    keys["block_count"] -= keys.pop("nextn_predict_layers", 0)
    keys.setdefault("attention.head_count_kv", keys["attention.head_count"])
    _check_layer_count(keys["block_count"], file)
    return keys


def _renamed_settings(keys: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """Returns the settings that are a key's value under another name."""
    settings: dict[str, Any] = {}
    if ROPE_PATTERN in architecture.keys and (has_rope := keys.pop(ROPE_PATTERN)):
        settings["no_rope_layers"] = list(map(int, has_rope))  # which is 1 for a layer with RoPE, despite its name
    for key in architecture.keys.keys() & _SOFTCAPS:
        settings[key] = keys.pop(key) or None
    if keys.get("expert_weights_scale") == 0:  # which means none
        keys["expert_weights_scale"] = 1.0
    for key in architecture.keys.keys() & _OPTIONAL_SETTINGS:
        settings |= dict.fromkeys(_OPTIONAL_SETTINGS[key], keys.pop(key))
    for key in keys.keys() & _SIZE_SETTINGS:
        settings |= dict.fromkeys(_SIZE_SETTINGS[key], keys[key])
    return settings


def _implied_by_tensors(file: GGUFFile) -> dict[str, Any]:
    """Returns the settings that no key states, or none reliably."""
    tensors = file.tensors
    # These are names like "attn_q.bias", without the layer's prefix.
    layer_tensors = {name.split(".", 2)[-1] for name in model_tensors(file) if name.startswith("blk.")}
    has_attention_bias = "attn_q.bias" in layer_tensors
    settings = {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": has_attention_bias,
        "use_qkv_bias": has_attention_bias,
        "qkv_bias": has_attention_bias,
        "use_bias": has_attention_bias,
        "mlp_bias": "ffn_up.bias" in layer_tensors,
        "qk_layernorm": "attn_q_norm.weight" in layer_tensors,
        "use_qk_norm": "attn_q_norm.weight" in layer_tensors,
        "use_parallel_residual": "ffn_norm.weight" not in layer_tensors,
        # The tokenizer has these.
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    # Older files have no keys for these sizes.
    if experts := tensors.get("blk.0.ffn_down_exps.weight"):
        settings["moe_intermediate_size"] = experts.shape[-1]
    if shared_expert := tensors.get("blk.0.ffn_down_shexp.weight"):
        settings["shared_expert_intermediate_size"] = shared_expert.shape[-1]
    return settings


def _window_settings(keys: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    if keys.get(WINDOW, 0) >= keys["context_length"] and WINDOW not in architecture.keys:
        del keys[WINDOW]  # It hides no token.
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
    shared_size_key = "feed_forward_length"
    if keys["expert_count"]:
        shared_size_key = "expert_shared_feed_forward_length"
    if not architecture.recurrent_layer_type and not keys["rope.scaling.finetuned"]:
        raise ValueError("it turns RoPE off, which only a hybrid can do.")
    return {
        "attention_multiplier": keys.pop("attention.scale") or head_size**-0.5,
        "embedding_multiplier": keys.pop("embedding_scale") or 1.0,
        "residual_multiplier": keys.pop("residual_scale") or 1.0,
        "logits_scaling": keys.pop("logit_scale") or 1.0,
        "position_embedding_type": "rope" if keys.pop("rope.scaling.finetuned") else "nope",
        "shared_intermediate_size": keys.get(shared_size_key, 0),
    }


def _drop_rope(keys: dict[str, Any], file: GGUFFile) -> None:
    """Drops the RoPE keys of a model that has no RoPE. The converter writes them anyway."""
    for key in [key for key in keys if key.startswith("rope.")]:
        del keys[key]
    if unread := sorted(file.tensors.keys() & ROPE_TENSORS):
        raise ValueError(f"it has the tensor {unread[0]!r}, and its model has no RoPE.")


def _refuse_unused_keys(keys: dict[str, Any], file: GGUFFile, architecture: Architecture) -> None:
    idle_values = _IDLE_VALUES | {"expert_gating_func": (0, *architecture.gating_functions)}
    for key in sorted(keys.keys() - _SIZE_SETTINGS.keys() - _HARMLESS_KEYS):
        if keys[key] not in idle_values.get(key, ()):
            raise unsupported_key(file, key, of_architecture=True)


def _check_layer_count(count: int, file: GGUFFile) -> None:
    layers = {name.split(".")[1] for name in model_tensors(file) if name.startswith("blk.")}
    if count != len(layers):
        raise ValueError(f"its block_count is {count}, and it has tensors for {len(layers)} layers.")


def _check_sizes(keys: dict[str, Any], file: GGUFFile) -> None:
    """Refuses a size that no tensor could have, before a model of that size is built."""
    largest_dimension = max(max(tensor.shape) for tensor in file.tensors.values())
    limit = max(largest_dimension, 1 << 16)
    for key, value in keys.items():
        if "context" in key or key == "block_count":
            continue
        is_size = key.endswith(("_length", "_count", "_count_kv"))
        if is_size and not (type(value) is int and 0 <= value <= limit):
            raise ValueError(f"its {key} is no size of its tensors.")
