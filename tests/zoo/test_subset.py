"""A varied part of the sweep, and the shrinking that it rests on. `make zoo` has all of it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import compile_engine
from tests.reference import logprobs_of
from tests.zoo.generation import generated_logprobs
from tests.zoo.shrinking import LENGTH, WINDOW, tiny_of
from tests.zoo.trial import try_type

ROOT = Path(__file__).parents[2]
FULL = "full_attention"
SLIDING = "sliding_attention"


def layers(*layer_types):
    return {"num_hidden_layers": len(layer_types), "layer_types": list(layer_types)}


# A trace takes time for each layer, so these models have one layer of each kind. The sweep's have at least three.
ONE_LAYER = {"num_hidden_layers": 1}
RIGHT = {
    "llama4_text": layers("chunked_attention", FULL) | {"no_rope_layers": [1, 0], "moe_layers": [0, 1]},
    "deepseek_v3": {"num_hidden_layers": 2},  # The first layer is dense.
    "qwen3_moe": ONE_LAYER,
    "gemma3": layers(SLIDING, FULL),
    "smollm3": layers(FULL, SLIDING) | {"no_rope_layers": [1, 0]},
    "olmo2": ONE_LAYER,
    "phi": ONE_LAYER,
    "roberta": ONE_LAYER,
    "gpt_bigcode": {"n_layer": 1},
    "mistral3": ONE_LAYER,
    "qwen2_5_vl": ONE_LAYER,
}
WRAPPERS = ["mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "muse_glimmer", "kimi_k25", "glm5_next"]
ONE_CYCLE = {"H_cycles": 1, "L_cycles": 1}
ONE_SHARING_LAYER = layers(FULL, FULL) | {"intermediate_size": [96, 96], "activation_sparsity_pattern": [0.95, 0.0]}


@pytest.mark.parametrize(
    ("model_type", "compiled"),
    [*((model_type, False) for model_type in RIGHT), pytest.param("gpt_oss", True, marks=pytest.mark.slow)],
)
def test_right(model_type, compiled, caplog):
    verdict = try_type(model_type, compiled, **RIGHT.get(model_type, {}))
    assert verdict.outcome == "right", verdict.detail
    assert "could not be checked" not in caplog.text
    assert bool(verdict.sites["sparse_experts"]) == (
        model_type in ("llama4_text", "deepseek_v3", "qwen3_moe", "gpt_oss")
    )


@pytest.mark.parametrize(
    ("model_type", "settings", "layer_type"),
    [
        ("minimax", layers(FULL, "linear_attention"), "linear attention"),
        ("recurrent_gemma", {}, "recurrent layer"),
        ("bloom", {"n_layer": 1}, "attention"),
    ],
)
def test_refused_by_layer_type_before_the_weights_are_read(model_type, settings, layer_type, monkeypatch):
    monkeypatch.delattr("compile_engine.hf.checkpoint.SafetensorsCheckpoint._load")
    verdict = try_type(model_type, False, **settings)
    assert verdict.outcome == "refused" and verdict.detail.startswith(f"The model's {layer_type} ("), verdict.detail


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("hrm_text", ONE_CYCLE, "is a prefix LM"),
        ("paligemma", {}, "is a prefix LM"),
        ("dory", {"recurrent_kv_cache_mode": "last_loop"}, "shares keys and values between layers or loops"),
        ("unlimited_ocr", {}, "attends to other tokens when it has a KV cache"),
        (
            "moshi",
            {"sliding_window": WINDOW, **ONE_LAYER},
            f"window of {WINDOW} tokens in its KV cache and not in its attention mask",
        ),
    ],
)
def test_a_model_that_generates_unlike_its_trace_is_refused(model_type, settings, reason, tmp_path, monkeypatch):
    model, prompt, output = tiny_of(model_type, **settings), [5, 6, 7, 8], list(range(9, 13 + WINDOW))
    traced = logprobs_of(model, prompt + output)[len(prompt) - 1 : -1]
    assert (generated_logprobs(model, prompt, output) - traced).abs().max() > 0.01
    model.save_pretrained(tmp_path)
    monkeypatch.delattr("compile_engine.hf.checkpoint.SafetensorsCheckpoint._load")
    with pytest.raises(compile_engine.UnsupportedModelError, match=reason):
        compile_engine.load(tmp_path, compile=False)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("hrm_text", {"prefix_lm": False, **ONE_CYCLE}),
        ("dory", {"recurrent_kv_cache_mode": "per_loop"}),
        ("dory", {"recurrent_kv_cache_mode": "last_loop", "n_recurrent_loops": 1}),
        pytest.param(
            "gemma3n_text", ONE_SHARING_LAYER, marks=pytest.mark.slow
        ),  # It shares keys and values with or without a cache.
        ("moshi", {"sliding_window": LENGTH, **ONE_LAYER}),
    ],
)
def test_a_look_alike_is_served(model_type, settings, caplog):
    verdict = try_type(model_type, False, **settings)
    assert verdict.outcome == "right", verdict.detail
    assert "could not be checked" not in caplog.text


def test_keys_that_are_shared_only_with_a_cache_are_refused_in_any_model():
    model = tiny_of("llama")
    model.model.layers[2].self_attn.layer_idx = 1
    with pytest.raises(compile_engine.UnsupportedModelError, match=r"shares keys.*model\.layers\.[12]\.self_attn"):
        compile_engine.load(model, compile=False)


def test_a_model_that_cannot_run_with_a_cache_is_served_with_a_warning(caplog):
    def old_api(module, args, kwargs):
        if kwargs["cache"] is not None:
            kwargs["cache"].get_usable_length()

    model = tiny_of("llama", **ONE_LAYER)
    model.model.layers[0].register_forward_pre_hook(old_api, with_kwargs=True)
    compile_engine.load(model, compile=False, kv_cache_tokens=1024).close()
    assert "could not be checked" in caplog.text and "get_usable_length" in caplog.text


def test_shrinking_keeps_each_kind_of_layer_and_lowers_the_thresholds():
    config = tiny_of("llama4_text").config
    assert set(config.layer_types) == {"chunked_attention", "full_attention"} and set(config.no_rope_layers) == {0, 1}
    assert config.attention_chunk_size == config.floor_scale == WINDOW


@pytest.mark.slow
def test_the_whole_sweep():
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.zoo",
            "--no-compile",
            "--no-switches",
            *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            *WRAPPERS,
        ],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:]
    assert len(re.findall(r"^\S+ right ", result.stdout, re.M)) >= 165 + len(WRAPPERS)
