"""Each key of a GGUF file is used, harmless or refused, and an absent one means what it does to llama.cpp."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest

import compile_engine
from compile_engine import CompileEngineError
from compile_engine.hf.gguf.config import config_of
from compile_engine.hf.gguf.keys import sampling_fields
from compile_engine.quant.gguf_file import GGUFFile, read_gguf
from tests.hf.gguf.files import finish, small, write_gguf
from tests.hf.gguf.vocabularies import byte_level, write_model
from tests.models import prompts
from tests.reference import SCORED, assert_matches

SSM = {"ssm.conv_kernel": 4, "ssm.inner_size": 64, "ssm.state_size": 8, "ssm.time_step_rank": 2, "ssm.group_count": 1}
EXPERTS = {"expert_count": 4, "expert_used_count": 2}
WINDOW = "attention.sliding_window"
PUBLISHED = {
    **dict.fromkeys(("general.name", "general.basename", "general.finetune", "general.size_label"), "a"),
    **dict.fromkeys(("general.license", "general.license.link", "general.quantized_by", "general.repo_url"), "a"),
    **dict.fromkeys(("general.base_model.0.name", "general.dataset.0.repo_url", "general.url"), "a"),
    **dict.fromkeys(
        ("general.source.huggingface.repository", "quantize.imatrix.file", "mradermacher.quantized_at"), "a"
    ),
    **dict.fromkeys(("general.tags", "general.languages", "general.datasets"), ("a",)),
    **dict.fromkeys(("general.file_type", "general.parameter_count", "general.quantization_version"), 2),
    **dict.fromkeys(("general.base_model.count", "quantize.imatrix.chunks_count", "split.no", "split.count"), 0),
}


@pytest.fixture(scope="module")
def config_with(tmp_path_factory):
    """Gives the config of a small file with another architecture and keys. None leaves a key out."""
    file = read_gguf(write_model(tmp_path_factory.mktemp("keys") / "a.gguf", byte_level()))
    usual = {key.removeprefix("llama."): value for key, value in file.metadata.items() if key.startswith("llama.")}

    def config(architecture, keys=None, others=None, tensors=()):
        stated = {f"{architecture}.{key}": value for key, value in (usual | (keys or {})).items() if value is not None}
        metadata = {"general.architecture": architecture} | stated | (others or {})
        more = dict.fromkeys(tensors, file.tensors["output_norm.weight"])
        return config_of(file._replace(metadata=metadata, tensors=file.tensors | more))

    return config


def test_keys_that_describe_a_published_file_are_harmless(config_with):
    idle = {"expert_count": 0, "expert_used_count": 0, "attention.causal": True, WINDOW: 256, "attention.head_dim": 16}
    assert config_with("llama", idle, PUBLISHED) == config_with("llama")


@pytest.mark.parametrize(
    "key",
    [
        *("prism.hadamard.version", "xielu.eps", "diffusion.shift_logits", "general.tomorrows", "split.tomorrows"),
        *("adapter.lora.alpha", "qwen2.rope.freq_base", "general.quantization_version", "bare"),
    ],
)
def test_an_unknown_key_of_any_namespace_is_refused(config_with, key):
    with pytest.raises(compile_engine.UnsupportedModelError, match=re.escape(key)):
        config_with("llama", others={key: 3})


@pytest.mark.parametrize(
    ("architecture", "needed", "key", "value"),
    [
        ("llama", {}, WINDOW, 16),
        ("llama", {}, "final_logit_softcapping", 30.0),
        ("llama", {}, "rope.dimension_count", 8),
        ("llama", {}, "rope.scaling.attn_factor", 1.2),
        ("llama", {}, "attention.causal", False),
        ("llama", {}, "attention.head_dim", 8),
        ("llama", EXPERTS, "expert_gating_func", 2),
        ("qwen2", {}, WINDOW, 16),
        ("qwen3", {}, "expert_count", 4),
        ("qwen3moe", EXPERTS, "expert_weights_scale", 2.5),
        ("gemma2", {}, "rope.freq_base_swa", 500.0),
        ("gemma3", {}, "attn_logit_softcapping", 50.0),
        ("minimax-m2", EXPERTS, "expert_gating_func", 1),
        ("lfm2", {"shortconv.l_cache": 3}, WINDOW, 16),
        ("lfm2", {"shortconv.l_cache": 3}, "full_attention_interval", 2),
        ("qwen35", SSM, "rope.dimension_sections", [2, 2, 2, 2]),
        ("granitehybrid", SSM, "rope.dimension_count", 8),
    ],
)
def test_a_key_that_the_architecture_would_drop_is_refused(config_with, architecture, needed, key, value):
    config_with(architecture, needed)
    with pytest.raises(compile_engine.UnsupportedModelError, match=re.escape(f"{architecture}.{key}")):
        config_with(architecture, needed | {key: value})


@pytest.mark.parametrize(
    ("architecture", "keys", "missing"),
    [
        ("llama", {"attention.layer_norm_rms_epsilon": None}, "attention.layer_norm_rms_epsilon"),
        ("starcoder2", {}, "attention.layer_norm_epsilon"),
        ("llama", {"expert_count": 4}, "expert_used_count"),
        ("gpt-oss", EXPERTS, WINDOW),
        ("lfm2", {}, "shortconv.l_cache"),
        ("qwen35", SSM | {"ssm.group_count": None}, "ssm.group_count"),
    ],
)
def test_a_key_without_a_default_is_required(config_with, architecture, keys, missing):
    with pytest.raises(CompileEngineError, match=f"no '{missing}'"):
        config_with(architecture, keys)


@pytest.mark.parametrize(
    ("architecture", "keys", "expected"),
    [
        ("gemma2", {}, {"sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}),
        ("gemma3", {}, {"layer_types": ["full_attention"], "final_logit_softcapping": None}),
        ("gemma3", {WINDOW: 8}, {"layer_types": ["sliding_attention"], "sliding_window": 8}),
        ("gemma3", {WINDOW: 8, f"{WINDOW}_pattern": 1}, {"layer_types": ["full_attention"]}),
        ("gemma2", {f"{WINDOW}_pattern": [False]}, {"layer_types": ["full_attention"]}),
        ("granitehybrid", SSM, {"attention_multiplier": 0.25, "position_embedding_type": "rope"}),
        ("granitehybrid", SSM | {"logit_scale": 0.0}, {"logits_scaling": 1.0, "layer_types": ["full_attention"]}),
        ("nemotron", {"attention.layer_norm_epsilon": 0.5}, {"norm_eps": 0.5}),
    ],
)
def test_what_a_key_or_its_absence_means(config_with, architecture, keys, expected):
    config = config_with(architecture, keys)
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors"),
    [
        ("gpt2", {"attention.layer_norm_epsilon": 1e-5}, ["rope_freqs"]),
        ("llama", {}, ["rope_factors_short"]),
        ("phi3", {}, ["rope_factors_long", "rope_factors_short", "rope_freqs"]),
        ("phi3", {"rope.scaling.factor": 2.0}, ["rope_factors_long", "rope_factors_short"]),
    ],
)
def test_a_rope_tensor_that_nothing_would_read_is_refused(config_with, architecture, keys, tensors):
    with pytest.raises(CompileEngineError, match=tensors[-1]):
        config_with(architecture, keys, tensors=[f"{name}.weight" for name in tensors])


def test_a_gemma_3_without_a_window_attends_to_everything(tmp_path):
    model = small("gemma3_text", layer_types=["full_attention"] * 2, query_pre_attn_scalar=64)
    path = write_gguf(tmp_path / "a.gguf", model, keys={f"gemma3.{WINDOW}": None})
    with compile_engine.load(path, compile=False, matmul_dtype="float32") as engine:
        assert_matches(model, *engine.generate(prompts(40), max_tokens=2, **SCORED))


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        ({"temp": float(np.float32(0.6)), "top_k": -1, "min_p": 0.1}, {"temperature": 0.6, "top_k": 0, "min_p": 0.1}),
        ({"penalty_repeat": 1.5, "penalty_last_n": -1}, {"repetition_penalty": 1.5}),
        ({"penalty_repeat": 1.5, "penalty_last_n": 0}, {"repetition_penalty": 1}),
        ({"penalty_present": 1.5, "penalty_freq": 0.5}, {"presence_penalty": 1.5, "frequency_penalty": 0.5}),
        ({"mirostat": 0, "mirostat_tau": 5.0, "xtc_threshold": 0.1, "penalty_last_n": 64}, {}),
        ({"mirostat": 2}, {"general.sampling.mirostat": 2}),
    ],
)
def test_sampling_defaults(keys, fields):
    metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
    assert sampling_fields(GGUFFile(Path("a.gguf"), metadata, {})) == fields


def test_a_key_that_is_there_twice(tmp_path):
    path = write_model(tmp_path / "a.gguf", byte_level() | {"llama.rope.freq_base": 1.0, "llama.rope.freq_bass": 2.0})
    path.write_bytes(path.read_bytes().replace(b"freq_bass", b"freq_base"))
    with pytest.raises(CompileEngineError, match=r"'llama\.rope\.freq_base' is there twice"):
        read_gguf(path)


def test_a_later_part_with_keys_of_its_own(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama", split_max_tensors=1)
    for name in "ab":
        writer.add_tensor(name, np.ones(4, np.float32))
    finish(writer, None)
    first, second = sorted(tmp_path.iterdir())
    assert read_gguf(first).tensors.keys() == {"a", "b"}
    second.write_bytes(second.read_bytes().replace(b"split.no", b"other.no"))
    with pytest.raises(CompileEngineError, match=r"other\.no"):
        read_gguf(first)
