"""A bad adapter is refused with its file and the cause, and what was loaded stays as it was."""

import dataclasses

import peft
import pytest
import torch

import compile_engine
from compile_engine import AdapterError, RequestError
from compile_engine.lora.files import config as settings
from tests.models import prompts, tiny
from tests.peft_adapters import CONFIG, WEIGHTS, edit_config, edit_tensors, save_adapter
from tests.reference import SCORED

A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
B = A.replace("lora_A", "lora_B")


@pytest.fixture
def refused(llama, folder):
    """Tries to replace a loaded adapter."""
    llama.add_adapter("it", folder)
    before = llama.generate(prompts(9), adapter="it", max_tokens=3, **SCORED)

    def check(cause, source=folder, **options):
        with pytest.raises(AdapterError, match=cause):
            llama.add_adapter("it", source, **options)
        assert llama.generate(prompts(9), adapter="it", max_tokens=3, **SCORED) == before

    yield check
    llama.remove_adapter("it")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"r": 300}, "max_lora_rank=300"),
        ({"r": 10**12}, "max_lora_rank"),
        ({"rank_pattern": {"q_proj": 512}}, "max_lora_rank=512"),
        ({"r": 0}, "r must be"),
        ({"r": "4"}, "r must be"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"alpha_pattern": {"(": 1}}, "pattern"),
        ({"alpha_pattern": {"(.|..|.?)*(?<=!)": 1}}, "pattern"),
        ({"peft_type": "PROMPT_TUNING"}, "PROMPT_TUNING"),
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"alora_invocation_tokens": ["a"]}, "alora_invocation_tokens"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"use_tomorrows_lora": True}, "use_tomorrows_lora"),
        ({"use_mora": True}, "use_mora"),
        ({"tomorrows_scale": 2, "peft_version": "0.99.0"}, "tomorrows_scale"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"context_length": 10**12}, "context_length"),
        ({"context_length": "32k"}, "context_length"),
        ({"context_length": 512, "rope_theta": 77}, "rope_theta and context_length"),
        ({"rope_scaling": {"type": "linear", "factor": 1e9}}, "factor"),
        ({"rope_scaling": "linear"}, "RoPE parameters"),
    ],
    ids=str,
)
def test_a_bad_config(refused, folder, changes, cause):
    edit_config(folder, **changes)
    refused(rf"adapter_config\.json: .*{cause}")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"r": 8}, r"shape \[4, 112\], where .* \[8, 112\]"),
        ({"use_dora": True}, "lacks its lora_magnitude_vector"),
        ({"target_modules": ["q_proj"]}, "does not target"),
        (
            {
                "target_modules": [f"{each}_proj" for each in ["q", "k", "v", "o", "up", "gate", "down"]],
                "layers_to_transform": 0,
            },
            "not target",
        ),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_the_tensors(refused, folder, changes, cause):
    edit_config(folder, **changes)
    refused(rf"adapter_model\.safetensors: base_model.*{cause}")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t | {A: torch.ones(4, 65)}, r"q_proj\.lora_A\.weight has the shape \[4, 65\]"),
        (lambda t: t | {A: t[A] * torch.inf}, r"lora_A\.weight .*not finite"),
        (lambda t: t | {B: torch.full_like(t[B], 3e38)}, r"lora_B\.weight .*not finite"),
        (lambda t: t | {A: t[A].to(torch.int8)}, "int8"),
        (lambda t: {key: each for key, each in t.items() if key != B}, "lacks its other matrix"),
        (lambda t: t | {A.replace("layers.0", "layers.7"): t[A].clone()}, r"1 keys match no module.*layers\.7"),
        (lambda t: {key.replace("layers", "blocks"): each for key, each in t.items()}, "42 keys match no module"),
        (lambda t: t | {"base_model.model.score.weight": torch.ones(2, 64)}, r"score\.weight"),
        (lambda t: t | {A.replace("lora_A", "lora_E"): t[A].clone()}, "lora_E"),
        (lambda t: t | {A.replace(".weight", ".other.weight"): t[A] + 1}, "other values"),
        (lambda t: t | {"base_model.model.model.norm.lora_A.weight": t[A].clone()}, "not a plain linear"),
        (lambda t: {}, "no tensors"),
    ],
)
def test_bad_tensors(refused, folder, edit, cause):
    edit_tensors(folder, edit)
    refused(rf"adapter_model\.safetensors.*{cause}")


@pytest.mark.parametrize("name", [WEIGHTS, CONFIG])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_truncated_file(refused, folder, name, kept):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(len(content) * kept)])
    refused(f"{name} is (truncated|not valid JSON)")


@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_truncated_bin_file(refused, folder, kept):
    file = folder / "trainable_params.bin"
    torch.save({"model.norm.weight": torch.ones(64)}, file)
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    refused(r"trainable_params\.bin is .*damaged")


def test_what_is_no_adapter(refused, folder, tmp_path):
    refused("is not a folder", tmp_path / "absent")
    refused("is not a folder", folder / WEIGHTS)
    refused(f"has no {CONFIG}. Did you mean .*my adapter", tmp_path)
    refused("not a LlamaForCausalLM", tiny("llama"))
    with pytest.raises(compile_engine.CompileEngineError, match="holds an adapter"):
        compile_engine.load(folder)
    (folder / WEIGHTS).unlink()
    refused(f"has no {WEIGHTS}")


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"rope_type": "ntk", "factor": 2}, "rope_type must be"),
        ({"rope_type": "linear"}, "needs factor"),
        ({"factor": 2}, "'factor' is not a parameter of rope_type 'default'"),
        ({"rope_type": "linear", "factr": 2}, "factr"),
        ({"rope_type": "yarn", "factor": 0.5}, "factor must be"),
        ({"rope_type": "dynamic", "factor": float("inf")}, "factor must be"),
        ({"rope_type": "yarn", "factor": 1000, "original_max_position_embeddings": 10**6}, "length of"),
        ({"rope_type": "longrope", "short_factor": [1.0] * 3, "long_factor": [2.0] * 3}, "cannot build"),
        ({"rope_type": "linear", "factor": 2, "partial_rotary_factor": 0.5}, "another number"),
        ({"rope_theta": -1}, "rope_theta"),
        ({"sliding_attention": {"rope_theta": 5}}, "layer type"),
        (4, "must be like"),
    ],
    ids=str,
)
def test_bad_rotary_parameters(refused, parameters, cause):
    refused(f"rope_parameters: .*{cause}", rope_parameters=parameters)


def test_what_the_graph_cannot_change(tmp_path):
    with compile_engine.load(tiny("opt", ffn_dim=64, word_embed_proj_dim=64), compile=False) as engine:
        folder = save_adapter(
            tiny("opt", ffn_dim=64, word_embed_proj_dim=64), tmp_path, target_modules=["embed_positions"]
        )
        with pytest.raises(AdapterError, match="embed_positions, which is not a plain"):
            engine.add_adapter("it", folder)
        with pytest.raises(AdapterError, match="no rotary embedding"):
            engine.add_adapter("it", folder, {"rope_type": "linear", "factor": 2})


def test_bad_names(llama, llama_folder, folder):
    for name in ("", "a\nb", 3, llama_folder):
        with pytest.raises(AdapterError, match="name"):
            llama.add_adapter(name, folder)
    with pytest.raises(AdapterError, match="no adapter 'absent'"):
        llama.remove_adapter("absent")
    with pytest.raises(RequestError, match="no adapter 'absent'"):
        llama.generate([1], adapter="absent")
    with pytest.raises(RequestError, match="1 names for 2 prompts"):
        llama.generate([[1], [2]], adapter=[None])


def test_every_option_of_peft_has_been_considered():
    known = settings._IMPLEMENTED | settings._HARMLESS | set(settings._REFUSED)
    assert {each.name for each in dataclasses.fields(peft.LoraConfig)} <= known
