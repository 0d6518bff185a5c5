"""transformers' `rope_parameters`, from a GGUF file's keys and its tensors of frequency divisors."""

import math
from typing import Any

import torch

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.gguf.architectures import Architecture
from compile_engine.hf.gguf.keys import unsupported_key
from compile_engine.quant.gguf_file import GGUFFile

_DIVISORS = "rope_freqs.weight"
_SHORT = "rope_factors_short.weight"
_LONG = "rope_factors_long.weight"
ROPE_TENSORS = frozenset((_DIVISORS, _SHORT, _LONG))


def rope_parameters(
    keys: dict[str, Any], file: GGUFFile, architecture: Architecture, head_size: int, defaults: dict[str, Any]
) -> dict[str, Any]:
    """Pops the keys that it uses. `defaults` are the config class's `rope_parameters`."""
    rope = {"rope_type": "default", "rope_theta": keys.pop("rope.freq_base", 10_000.0)}
    rotated = keys.pop("rope.dimension_count", head_size)
    if architecture.partial_rope:
        rope["partial_rotary_factor"] = rotated / head_size
    elif rotated != head_size:
        advice = f"With this architecture, RoPE must cover all {head_size} dimensions of a head, not {rotated}."
        raise unsupported_key(file, "rope.dimension_count", advice, of_architecture=True)
    # For text, M-RoPE's first three sections all have the token's position. A fourth would not.
    if not any(keys.get("rope.dimension_sections", ())[3:]):
        keys.pop("rope.dimension_sections", None)
    rope |= _scaling(keys, file, rope["rope_theta"], defaults)

    if architecture.local_rope_theta:
        local = {"rope_type": "default", "rope_theta": keys.pop("rope.freq_base_swa", architecture.local_rope_theta)}
        return {"full_attention": rope, "sliding_attention": local}
    if keys.get("rope.freq_base_swa") == rope["rope_theta"]:
        del keys["rope.freq_base_swa"]
    return rope


def _scaling(keys: dict[str, Any], file: GGUFFile, theta: float, defaults: dict[str, Any]) -> dict[str, Any]:
    kind = keys.pop("rope.scaling.type", "linear")
    factor = keys.pop("rope.scaling.factor", keys.pop("rope.scale_linear", 0))
    original_length = keys.get("rope.scaling.original_context_length") or keys["context_length"]
    is_scaled = kind != "none" and factor not in (0, 1)
    divisors = {name: file.tensors[name].floats().float() for name in ROPE_TENSORS & file.tensors.keys()}

    if divisors.keys() == {_SHORT, _LONG} and not is_scaled:
        return {
            "rope_type": "longrope",
            "short_factor": divisors[_SHORT].tolist(),
            "long_factor": divisors[_LONG].tolist(),
            "original_max_position_embeddings": original_length,
            "attention_factor": keys.pop("rope.scaling.attn_factor", 1.0),
        }
    if kind not in ("none", "linear", "yarn") or divisors.keys() - {_DIVISORS} or (divisors and is_scaled):
        tensors = ", ".join(sorted(divisors)) or "no tensor"
        problem = f"has the RoPE scaling {kind!r} with the factor {factor} and {tensors}"
        raise UnsupportedModelError(f"{file.path} {problem}, which is not supported.")
    if divisors:
        return _from_divisors(divisors[_DIVISORS], theta, keys["context_length"])
    if kind == "yarn":
        yarn = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original_length,
            "truncate": keys.pop("rope.scaling.yarn_truncate", defaults.get("truncate", True)),
            "beta_fast": keys.pop("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.pop("rope.scaling.yarn_beta_slow", 1.0),
        }
        return yarn if is_scaled else {}
    return {"rope_type": "linear", "factor": factor} if is_scaled else {}


def _from_divisors(divisors: torch.Tensor, theta: float, length: int) -> dict[str, Any]:
    """Llama 3's scaling is stored as a divisor for each frequency. Any other divisors are LongRoPE's short factors."""
    factor = float(divisors.max())
    turns = 8192 / (2 * math.pi * theta ** (torch.arange(len(divisors)) / len(divisors)))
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
