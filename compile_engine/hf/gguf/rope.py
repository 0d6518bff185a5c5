"""This module makes transformers' `rope_parameters` from a GGUF file's keys and its tensors of frequency divisors."""

import math
from typing import Any

import torch

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.gguf.architectures import QUERY_TEMPERATURE, Architecture
from compile_engine.hf.gguf.keys import unsupported_key
from compile_engine.quant.gguf_file import GGUFFile

_DIVISORS = "rope_freqs.weight"
_SHORT_FACTORS = "rope_factors_short.weight"
_LONG_FACTORS = "rope_factors_long.weight"
ROPE_TENSORS = frozenset((_DIVISORS, _SHORT_FACTORS, _LONG_FACTORS))

# Every Llama 3 has this scaling, but for its factor.
_LLAMA3_LENGTH = 8192
_LLAMA3_LOW_FREQ_FACTOR = 1.0
_LLAMA3_HIGH_FREQ_FACTOR = 4.0


def rope_parameters(
    keys: dict[str, Any],
    file: GGUFFile,
    architecture: Architecture,
    head_size: int,
    defaults: dict[str, Any],
) -> dict[str, Any]:
    """Returns the parameters, and pops the keys that it uses.

    `defaults` are the config class's `rope_parameters`.
    """
    rope = {"rope_type": "default", "rope_theta": keys.pop("rope.freq_base", 10_000.0)}
    rotated_dims = keys.pop("rope.dimension_count", head_size)
    if architecture.partial_rope:
        rope["partial_rotary_factor"] = rotated_dims / head_size
    elif rotated_dims != head_size:
        advice = f"With this architecture, RoPE must cover all {head_size} dimensions of a head, not {rotated_dims}."
        raise unsupported_key(file, "rope.dimension_count", advice, of_architecture=True)
    # For text, M-RoPE's first three sections all have the token's position. A fourth would not.
    if not any(keys.get("rope.dimension_sections", ())[3:]):
        keys.pop("rope.dimension_sections", None)
    rope |= _scaling(keys, file, rope["rope_theta"], defaults)
    if QUERY_TEMPERATURE in architecture.keys:
        rope |= _query_temperature(keys, rope)

    if architecture.local_rope_theta:
        local = {"rope_type": "default", "rope_theta": keys.pop("rope.freq_base_swa", architecture.local_rope_theta)}
        return {"full_attention": rope, "sliding_attention": local}
    if keys.get("rope.freq_base_swa") == rope["rope_theta"]:
        del keys["rope.freq_base_swa"]
    return rope


def _original_length(keys: dict[str, Any]) -> int:
    return keys.get("rope.scaling.original_context_length") or keys["context_length"]


def _query_temperature(keys: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    """Returns how queries grow past the original context, and how much of YaRN's own scaling is then taken back."""
    parameters = {
        "llama_4_scaling_beta": keys.pop(QUERY_TEMPERATURE),
        "original_max_position_embeddings": _original_length(keys),
    }
    multiplier = keys.pop("rope.scaling.yarn_log_multiplier", 0)
    if multiplier and rope["rope_type"] == "yarn":
        parameters |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return parameters


def _scaling(keys: dict[str, Any], file: GGUFFile, theta: float, defaults: dict[str, Any]) -> dict[str, Any]:
    scaling_type = keys.pop("rope.scaling.type", "linear")
    factor_of_older_files = keys.pop("rope.scale_linear", 0)
    factor = keys.pop("rope.scaling.factor", factor_of_older_files)
    original_length = _original_length(keys)
    is_scaled = scaling_type != "none" and factor not in (0, 1)
    divisors = {name: file.tensors[name].floats().float() for name in ROPE_TENSORS & file.tensors.keys()}

    if divisors.keys() == {_SHORT_FACTORS, _LONG_FACTORS} and not is_scaled:
        return {
            "rope_type": "longrope",
            "short_factor": divisors[_SHORT_FACTORS].tolist(),
            "long_factor": divisors[_LONG_FACTORS].tolist(),
            "original_max_position_embeddings": original_length,
            "attention_factor": keys.pop("rope.scaling.attn_factor", 1.0),
        }
    has_stray_tensors = divisors.keys() - {_DIVISORS} or (divisors and is_scaled)
    if scaling_type not in ("none", "linear", "yarn") or has_stray_tensors:
        tensors = ", ".join(sorted(divisors)) or "no tensor"
        problem = f"has the RoPE scaling {scaling_type!r} with the factor {factor} and {tensors}"
        raise UnsupportedModelError(f"{file.path} {problem}, which is not supported.")
    if divisors:
        return _from_divisors(divisors[_DIVISORS], theta, keys["context_length"])
    if scaling_type == "yarn":
        scaling = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original_length,
            "truncate": keys.pop("rope.scaling.yarn_truncate", defaults.get("truncate", True)),
            "beta_fast": keys.pop("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.pop("rope.scaling.yarn_beta_slow", 1.0),
        }
    else:
        scaling = {"rope_type": "linear", "factor": factor}
    return scaling if is_scaled else {}


def _from_divisors(divisors: torch.Tensor, theta: float, length: int) -> dict[str, Any]:
    """Recognizes Llama 3's scaling, which is stored as a divisor for each frequency.

    Any other divisors become LongRoPE's factors, with no switch between two tables.
    """
    factor = float(divisors.max())
    wavelengths = 2 * math.pi * theta ** (torch.arange(len(divisors)) / len(divisors))
    turns = _LLAMA3_LENGTH / wavelengths
    # Fast frequencies are kept, slow ones are divided by the factor, and those between are blended.
    blend_width = _LLAMA3_HIGH_FREQ_FACTOR - _LLAMA3_LOW_FREQ_FACTOR
    kept_share = ((turns - _LLAMA3_LOW_FREQ_FACTOR) / blend_width).clamp(0, 1)
    llama3_divisors = 1 / ((1 - kept_share) / factor + kept_share)
    if torch.allclose(divisors, llama3_divisors, rtol=1e-4):
        return {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": _LLAMA3_LOW_FREQ_FACTOR,
            "high_freq_factor": _LLAMA3_HIGH_FREQ_FACTOR,
            "original_max_position_embeddings": _LLAMA3_LENGTH,
        }
    return {
        "rope_type": "longrope",
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": length,
        "short_factor": divisors.tolist(),
        "long_factor": divisors.tolist(),
    }
