"""This module lists what llama.cpp knows from the name of an architecture, and so leaves out of a GGUF file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from compile_engine.errors import UnsupportedModelError
from compile_engine.quant.gguf_file import GGUFFile

RMS_EPSILON = "attention.layer_norm_rms_epsilon"
LAYER_NORM_EPSILON = "attention.layer_norm_epsilon"
WINDOW = "attention.sliding_window"
WINDOW_PATTERN = "attention.sliding_window_pattern"
ROPE_PATTERN = "attention.rope_pattern"
QUERY_TEMPERATURE = "attention.temperature_scale"
REQUIRED = ...  # This stands in place of a default where llama.cpp refuses a file without the key.

# These are the values of expert_gating_func.
_SOFTMAX = 1
_SIGMOID = 2
_SOFTMAX_OF_CHOSEN = 3


@dataclass(frozen=True)
class Architecture:
    model_type: str
    # Every file of this architecture has these settings in its config.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # It has these keys beside those of all architectures, each with the value that its
    # absence stands for.
    keys: Mapping[str, Any] = field(default_factory=dict)
    other_model_types: tuple[str, ...] = ()  # The converter also writes these under this name.
    epsilon_key: str = RMS_EPSILON
    gating_functions: tuple[int, ...] = (_SOFTMAX,)  # Any of these describes its router.
    interleaves_rope: bool = False  # The rows of each head of Q and K are permuted.
    partial_rope: bool = False  # transformers' model can rotate only a part of each head.
    adds_one_to_norms: bool = False
    local_rope_theta: float | None = None
    recurrent_layer_type: str | None = None
    # Gemma 27B scales its queries in another way, and is known by its depth.
    layers_of_27b: int | None = None


_EXPERTS = {"expert_count": REQUIRED, "expert_used_count": REQUIRED}
_SSM = {
    "ssm.conv_kernel": REQUIRED,
    "ssm.inner_size": REQUIRED,
    "ssm.state_size": REQUIRED,
    "ssm.time_step_rank": REQUIRED,
    "ssm.group_count": REQUIRED,
}
_GATED_DELTA = {**_SSM, "full_attention_interval": 4, "attention.recurrent_layers": None}
_SHORT_CONV = {"shortconv.l_cache": REQUIRED}
_GRANITE = {
    # A scale of 0 means that there is none.
    "attention.scale": 0,
    "embedding_scale": 0,
    "residual_scale": 0,
    "logit_scale": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "rope.scaling.finetuned": True,  # Here it says whether there is RoPE at all.
}
_GLM_EXPERTS = {
    **_EXPERTS,
    "expert_shared_count": REQUIRED,
    "leading_dense_block_count": 0,
    "expert_weights_scale": 1.0,
    "expert_weights_norm": False,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
}

ARCHITECTURES = {
    "llama": Architecture("llama", other_model_types=("mistral", "ministral", "mixtral"), interleaves_rope=True),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe", settings={"norm_topk_prob": False}, keys=_EXPERTS),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", settings={"norm_topk_prob": True}, keys=_EXPERTS),
    # For text, these are the plain models.
    "qwen2vl": Architecture("qwen2", other_model_types=("qwen2_vl_text", "qwen2_5_vl_text")),
    "qwen3vl": Architecture("qwen3", other_model_types=("qwen3_vl_text",)),
    "qwen3vlmoe": Architecture(
        "qwen3_moe", settings={"norm_topk_prob": True}, keys=_EXPERTS, other_model_types=("qwen3_vl_moe_text",)
    ),
    "smollm3": Architecture(
        "smollm3", settings={"no_rope_layer_interval": 4}, keys={ROPE_PATTERN: None}, interleaves_rope=True
    ),
    "mistral3": Architecture("ministral3", keys={QUERY_TEMPERATURE: 0.0}, interleaves_rope=True),
    "granite": Architecture("granite", keys=_GRANITE, interleaves_rope=True),
    "granitemoe": Architecture("granitemoe", keys=_GRANITE, interleaves_rope=True),
    "glm4moe": Architecture("glm4_moe", keys=_GLM_EXPERTS, gating_functions=(_SIGMOID,), partial_rope=True),
    "gemma2": Architecture(
        "gemma2",
        keys={WINDOW: 4096, WINDOW_PATTERN: 2, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        adds_one_to_norms=True,
        layers_of_27b=46,
    ),
    "gemma3": Architecture(
        "gemma3_text",
        keys={WINDOW: 0, WINDOW_PATTERN: 6, "final_logit_softcapping": 0},
        adds_one_to_norms=True,
        local_rope_theta=10_000.0,
        layers_of_27b=62,
    ),
    "phi3": Architecture("phi3", keys={WINDOW: 0}, partial_rope=True),
    "gpt-oss": Architecture(
        "gpt_oss",
        keys={**_EXPERTS, WINDOW: REQUIRED, WINDOW_PATTERN: 2},
        gating_functions=(_SOFTMAX, _SOFTMAX_OF_CHOSEN),
    ),
    "minimax-m2": Architecture("minimax_m2", keys=_EXPERTS, gating_functions=(_SIGMOID,), partial_rope=True),
    "nemotron": Architecture("nemotron", epsilon_key=LAYER_NORM_EPSILON, partial_rope=True, adds_one_to_norms=True),
    "stablelm": Architecture("stablelm", epsilon_key=LAYER_NORM_EPSILON, partial_rope=True),
    "starcoder2": Architecture("starcoder2", keys={WINDOW: 0}, epsilon_key=LAYER_NORM_EPSILON),
    "gpt2": Architecture("gpt2", epsilon_key=LAYER_NORM_EPSILON),
    "qwen35": Architecture(
        "qwen3_5_text",
        keys=_GATED_DELTA,
        partial_rope=True,
        adds_one_to_norms=True,
        recurrent_layer_type="linear_attention",
    ),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text",
        keys=_GATED_DELTA | _EXPERTS,
        partial_rope=True,
        adds_one_to_norms=True,
        recurrent_layer_type="linear_attention",
    ),
    "lfm2": Architecture(
        "lfm2",
        settings={"block_auto_adjust_ff_dim": False},
        keys=_SHORT_CONV,
        recurrent_layer_type="conv",
    ),
    "lfm2moe": Architecture(
        "lfm2_moe",
        keys={**_SHORT_CONV, **_EXPERTS, "leading_dense_block_count": 0},
        gating_functions=(_SIGMOID,),
        recurrent_layer_type="conv",
    ),
    "granitehybrid": Architecture(
        "granitemoehybrid",
        keys=_GRANITE | _SSM,
        other_model_types=("bamba",),
        interleaves_rope=True,
        recurrent_layer_type="linear_attention",
    ),
}
_MIXTRAL = Architecture("mixtral", keys={**_EXPERTS, WINDOW: 0}, interleaves_rope=True)


def architecture_of(file: GGUFFile) -> Architecture:
    name = file.metadata.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise UnsupportedModelError(
            f"{file.path} has the architecture {name!r}. GGUF files of these are read: {known}."
        )
    if name == "llama" and file.metadata.get("llama.expert_count"):
        return _MIXTRAL
    return ARCHITECTURES[name]
