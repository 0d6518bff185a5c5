"""Whatever PEFT writes for LoRA gives PEFT's numbers."""

import copy
import json
import os
import shutil
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

import compile_engine
from tests.inside import worker_of
from tests.models import VOCAB, prompts, tiny
from tests.peft_adapters import (
    CONFIG,
    WEIGHTS,
    assert_serves,
    edit_config,
    edit_tensors,
    save_adapter,
    trained,
    with_peft,
)
from tests.reference import SCORED, assert_matches

EVERYTHING = ["embed_tokens", "q_proj", "v_proj", "down_proj", "lm_head"]
OPTIONS = {
    "all-linear": {},
    "a list": {"target_modules": ["k_proj", "up_proj"], "r": 1},
    "a regex": {"target_modules": r".*\.[01]\.self_attn\.[qv]_proj", "r": 19},
    "excluded": {"exclude_modules": ["k_proj"]},
    "some layers": {"target_modules": ["q_proj", "o_proj"], "layers_to_transform": [0, 2]},
    "rslora": {"use_rslora": True, "r": 9},
    "dora": {"use_dora": True},
    "patterns": {"rank_pattern": {"v_proj": 7, "^model.layers.1.mlp.up_proj": 2}, "alpha_pattern": {"[qk]_proj": 3}},
    "lora_bias": {"lora_bias": True},
    "embeddings and head": {"target_modules": EVERYTHING},
    "dora on embeddings and head": {"target_modules": EVERYTHING, "use_dora": True},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embeddings": {"modules_to_save": ["embed_tokens"]},
    "saved norms": {"modules_to_save": ["input_layernorm", "post_attention_layernorm", "model.norm"]},
    "saved block": {"target_modules": ["q_proj"], "modules_to_save": ["layers.1.mlp", "k_proj"]},
    "saved twice": {"modules_to_save": ["embed_tokens", "lm_head"], "save_embedding_layers": True},
    "trainable tokens": {"trainable_token_indices": [*range(5, 150, 2)]},
    "parameters": {
        "target_modules": ["k_proj"],
        "target_parameters": ["v_proj.weight"],
        "alpha_pattern": {"v_proj": 3},
    },
    "gaussian": {"init_lora_weights": "gaussian", "lora_dropout": 0.5},
    "orthogonal": {"init_lora_weights": "orthogonal"},
}
TIED = {name: OPTIONS[name] for name in ("embeddings and head", "saved head", "saved embeddings", "trainable tokens")}
TIED |= {
    "tokens of the head": {"trainable_token_indices": {"lm_head": [*range(5, 150, 2)]}},
    "kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tied targets": {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
}


@pytest.mark.parametrize("case", OPTIONS)
def test_options(llama, tmp_path, case):
    folder = save_adapter(tiny("llama"), tmp_path, **OPTIONS[case])
    llama.add_adapter("it", folder)
    assert_serves(llama, "it", with_peft(tiny("llama"), folder), tiny("llama"))
    llama.remove_adapter("it")


@pytest.mark.parametrize(
    ("model_type", "settings", "cases"),
    [
        ("llama", {"tie_word_embeddings": True}, TIED.values()),
        ("qwen2", {}, [{"bias": "all"}, {"bias": "lora_only", "use_dora": True}, {"lora_bias": True}]),
        ("qwen3", {}, [{"modules_to_save": ["q_norm", "k_norm"]}]),
        ("phi3", {}, [{"target_modules": ["qkv_proj", "gate_up_proj"]}]),
        ("gemma2", {}, [{"target_modules": EVERYTHING, "use_dora": True, "modules_to_save": ["input_layernorm"]}]),
        ("falcon", {"bias": True}, [{"use_dora": True}]),  # x @ weight.T + bias
        (
            "gpt2",  # Conv1D, layer norms and learned positions
            {},
            [
                {"use_dora": True, "bias": "all"},
                {"target_modules": ["wte", "wpe", "c_attn"], "modules_to_save": ["ln_1", "ln_f", "c_fc"]},
            ],
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_other_models(model_type, settings, cases, tmp_path):
    settings = {"num_hidden_layers": 1, **settings}
    base = tiny(model_type, **settings)
    with compile_engine.load(base, compile=False) as engine:
        for i, options in enumerate(cases):
            folder = save_adapter(tiny(model_type, **settings), tmp_path / str(i), **options)
            engine.add_adapter("it", folder)
            assert_serves(engine, "it", with_peft(tiny(model_type, **settings), folder), base)


def test_a_saved_embedding_that_was_trained_in_place_moves_the_tied_lm_head_too(tmp_path):
    adapted = trained(tiny("llama", tie_word_embeddings=True), target_modules=["embed_tokens", "q_proj"])
    with torch.no_grad():
        adapted.get_input_embeddings().base_layer.weight.mul_(1.5)
    adapted.save_pretrained(tmp_path, save_embedding_layers=True)
    base = tiny("llama", tie_word_embeddings=True)
    with compile_engine.load(base, compile=False, adapters={"it": tmp_path}) as engine:
        assert_serves(engine, "it", with_peft(tiny("llama", tie_word_embeddings=True), tmp_path), base)


def test_a_checkpoint_whose_config_says_tied_and_whose_weights_are_not(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, "config.json", tie_word_embeddings=True)
    folder = save_adapter(tiny("llama"), tmp_path / "adapter", target_modules=["embed_tokens", "q_proj"])
    with compile_engine.load(tmp_path, compile=False, adapters={"it": folder}) as engine:
        assert_serves(engine, "it", with_peft(tiny("llama"), folder), tiny("llama"))


def test_an_adapter_in_memory_leaves_its_own_models_frozen_weights_behind(engine, tmp_path):
    adapted = trained(tiny("llama", seed=5))
    adapted.save_pretrained(tmp_path)
    engine.add_adapter("it", adapted)
    assert_serves(engine, "it", with_peft(tiny("llama"), tmp_path), tiny("llama"))


@pytest.mark.parametrize("case", ["dora", "saved norms", "embeddings and head"])
def test_a_peft_model_in_memory(engine, case):
    adapted = trained(tiny("llama"), **OPTIONS[case])
    adapted.base_model.model.model.layers[0].self_attn.q_proj.set_scale("default", 0.5)
    engine.add_adapter("it", adapted)
    assert_serves(engine, "it", adapted, tiny("llama"))
    before = engine.generate(prompts(9), adapter="it", max_tokens=2, **SCORED)
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter.zero_()
    assert engine.generate(prompts(9), adapter="it", max_tokens=2, **SCORED) == before


def test_one_of_several_adapters_in_memory(engine, folder, tmp_path):
    other = save_adapter(tiny("llama"), tmp_path / "other", seed=1)
    adapted = with_peft(tiny("llama"), folder)
    adapted.load_adapter(other, "second")
    for name, reference in (("second", other), ("active", folder)):
        engine.add_adapter(name, adapted)
        assert_serves(engine, name, with_peft(tiny("llama"), reference), tiny("llama"))


def test_a_hub_id(llama, llama_folder, folder, tmp_path):
    """From the Hub's cache on disk, where a download would put it."""
    repository = tmp_path / "hub/models--someone--sql"
    shutil.copytree(folder, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    script = "import sys, compile_engine as c; e = c.load(sys.argv[1], adapters={'a': 'someone/sql'}); "
    script += "print(e.generate([5, 6], adapter='a', max_tokens=6, temperature=0, ignore_eos=True)[0].token_ids)"
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script, llama_folder], env=environment)
    reference = with_peft(tiny("llama"), folder)
    expected = reference.generate(
        input_ids=torch.tensor([[5, 6]]), do_sample=False, max_new_tokens=6, eos_token_id=None
    )
    assert json.loads(printed) == expected[0, 2:].tolist()


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: key.removeprefix("base_model.model."),
        lambda key: key.replace("model.model.", "model."),
        lambda key: key.replace("model.model.", "model.model.language_model."),
        lambda key: f"_orig_mod.module.{key}".replace(".weight", ".default.weight"),
    ],
    ids=["no prefix", "trained without the head", "inside a multimodal model", "a raw state dict"],
)
def test_keys_with_another_prefix(engine, folder, rename):
    reference = with_peft(tiny("llama"), folder)
    edit_tensors(folder, lambda tensors: {rename(key): each for key, each in tensors.items()})
    engine.add_adapter("it", folder)
    assert_serves(engine, "it", reference, tiny("llama"))


class Bomb:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return (self.file.touch, ())


def test_a_trainers_checkpoint_with_a_bin_file(engine, folder, tmp_path):
    reference = with_peft(tiny("llama"), folder)
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    for name in ("optimizer.pt", "training_args.bin", "rng_state.pth"):
        torch.save(Bomb(tmp_path / "ran"), folder / name)
    edit_config(folder, base_model_name_or_path="D:\\models\\llama")
    engine.add_adapter("it", folder)
    assert_serves(engine, "it", reference, tiny("llama"))
    torch.save({"x": Bomb(tmp_path / "ran")}, folder / "adapter_model.bin")
    with pytest.raises(compile_engine.AdapterError, match=r"adapter_model\.bin.*pickled"):
        engine.add_adapter("it", folder)
    assert not (tmp_path / "ran").exists()


def test_longloras_layout(engine, folder):
    reference, extra = with_peft(tiny("llama"), folder), {}
    with torch.no_grad():
        for key, each in reference.named_parameters():
            if "norm" in key or "embed" in key:
                extra[key] = each.mul_(1.3).clone()
    key = "base_model.model.model.embed_tokens.weight"
    extra[key] = torch.cat((extra[key], torch.ones(1, 64)))
    torch.save(extra, folder / "trainable_params.bin")
    engine.add_adapter("it", folder)
    assert_serves(engine, "it", reference, tiny("llama"))
    with pytest.raises(compile_engine.RequestError, match="out of the range"):
        engine.generate([VOCAB], adapter="it")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_tensors(engine, folder, dtype):
    edit_tensors(folder, lambda tensors: {key: each.to(dtype) for key, each in tensors.items()})
    engine.add_adapter("it", folder)
    assert_serves(engine, "it", with_peft(tiny("llama"), folder), tiny("llama"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_a_windows_editor(engine, folder, encoding):
    reference = with_peft(tiny("llama"), folder)
    (folder / CONFIG).write_text((folder / CONFIG).read_text(), encoding=encoding, newline="\r\n")
    engine.add_adapter("it", folder)
    assert_serves(engine, "it", reference, tiny("llama"))


def test_pissa_once_converted(engine, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights="pissa")
    adapted = peft.get_peft_model(tiny("llama"), config)
    adapted.save_pretrained(tmp_path / "start")
    with pytest.raises(compile_engine.AdapterError, match=r"pissa.*path_initial_model_for_weight_conversion"):
        engine.add_adapter("it", tmp_path / "start")
    edit_config(tmp_path / "start", init_lora_weights=True)
    with torch.no_grad():
        for each in adapted.parameters():
            each.mul_(1.2 if each.requires_grad else 1)
    adapted.save_pretrained(tmp_path / "end", path_initial_model_for_weight_conversion=str(tmp_path / "start"))
    engine.add_adapter("it", tmp_path / "end")
    assert_serves(engine, "it", adapted.eval(), tiny("llama"))


def test_the_other_compilers(llama_folder, tmp_path):
    folder = save_adapter(tiny("llama"), tmp_path, target_modules=EVERYTHING, modules_to_save=["input_layernorm"])
    engine = compile_engine.load(llama_folder, backend="aot_eager")
    with engine, torch.compiler.set_stance("fail_on_recompile"):
        engine.add_adapter("it", folder, {"rope_type": "linear", "factor": 2})
        completions = engine.generate(prompts(9, 1), adapter="it", max_tokens=4, **SCORED)
    scaled = tiny("llama", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4})
    assert_matches(with_peft(scaled, folder), *completions)


def test_trainers_notes_are_ignored_as_peft_ignores_them(llama, tmp_path):
    folder = save_adapter(tiny("llama"), tmp_path)
    edit_config(folder, unsloth_training_method="qlora", trained_by={"steps": 3}, use_qlora=True)
    with pytest.warns(UserWarning, match=r"ignoring \['trained_by', 'use_qlora'\]"):
        llama.add_adapter("it", folder)
    assert_serves(llama, "it", with_peft(tiny("llama"), folder), tiny("llama"))
    llama.remove_adapter("it")


def renamed(folder, now, older):
    edit_tensors(folder, lambda tensors: {key.replace(now, older): tensor for key, tensor in tensors.items()})
    assert any(older in key for key in load_file(folder / WEIGHTS))


@pytest.mark.parametrize(
    ("model_type", "settings", "older"),
    [("mixtral", {}, ".block_sparse_moe."), ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 2}, ".mlp.")],
)
def test_routers_as_they_are_saved_now_and_as_they_were(model_type, settings, older, tmp_path):
    base = tiny(model_type, num_hidden_layers=1, **settings)
    folder = save_adapter(copy.deepcopy(base), tmp_path, target_modules=["gate", "q_proj"])
    with compile_engine.load(base, compile=False, adapters={"it": folder}) as engine:
        assert_serves(engine, "it", with_peft(copy.deepcopy(base), folder), base)
        edit_config(folder, target_modules=["gate", "q_proj"], target_parameters=None)
        renamed(folder, ".mlp.", older)
        engine.add_adapter("it", folder)
        assert_serves(engine, "it", with_peft(copy.deepcopy(base), folder), base)


def test_older_names_in_a_multimodal_model(tmp_path):
    text = tiny("gemma3_text", head_dim=16, num_hidden_layers=1)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(
        text_config=text.config,
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        image_token_index=VOCAB - 1,
    )
    base = Gemma3ForConditionalGeneration(config).eval()
    base.model.language_model.load_state_dict(text.model.state_dict())
    folder = save_adapter(copy.deepcopy(base), tmp_path, target_modules=["q_proj", "v_proj"])
    reference = with_peft(copy.deepcopy(base), folder)
    with compile_engine.load(base, compile=False) as engine:
        for now, older in [
            ("vision_tower.", "vision_tower.vision_model."),
            ("model.vision_tower.", "vision_tower."),
            ("model.language_model.", "language_model.model."),
        ]:
            renamed(folder, now, older)
            engine.add_adapter("it", folder)
            assert_serves(engine, "it", reference, base)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_an_adapter_is_held_in_the_dtype_of_its_file(engine, tmp_path, dtype):
    """Its scaling is no power of two, so B would round if it were folded in."""
    folder = save_adapter(tiny("llama"), tmp_path, r=24, lora_alpha=7, use_dora=True, modules_to_save=["lm_head"])
    edit_tensors(folder, lambda saved: {key: x if "q_proj.lora_A" in key else x.to(dtype) for key, x in saved.items()})
    engine.add_adapter("it", folder)
    assert_serves(engine, "it", with_peft(tiny("llama"), folder), tiny("llama"))
    held = engine._client.served_model("it").variant.adapter.nbytes + worker_of(engine).lora_pool.nbytes
    assert held < 1.05 * (folder / WEIGHTS).stat().st_size
