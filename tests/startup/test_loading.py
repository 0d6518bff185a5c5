"""Where weights come from, and what `load` refuses."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForTokenClassification

import compile_engine
from compile_engine import CompileEngineError, RequestError, UnsupportedModelError
from compile_engine.runner.memory import free_host_bytes
from tests.inside import tensors_of
from tests.models import LENGTH, prompts, save_tiny, tiny
from tests.reference import SCORED, assert_matches, pretrained
from tests.zoo.shrinking import tiny_of

ONE_LAYER = {"num_hidden_layers": 1}


def check(source, reference, **options):
    with compile_engine.load(source, compile=False, **options) as engine:
        assert_matches(reference, *engine.generate(prompts(30, 4), max_tokens=4, **SCORED))


def weight_bytes(engine):
    tensors = [each for each in tensors_of(engine) if each.shape[-1] == 32]
    return sum({each.data_ptr(): each.nbytes for each in tensors if each.dim() == 3}.values())


@pytest.fixture
def folder(llama_folder, tmp_path):
    return Path(shutil.copytree(llama_folder, tmp_path / "my model ü"))


def test_sharded_checkpoint(tmp_path):
    tiny("llama").save_pretrained(tmp_path, max_shard_size="100KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    check(tmp_path, tiny("llama"))
    shards[1].unlink()
    with pytest.raises(CompileEngineError, match=shards[1].name):
        compile_engine.load(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_stay_narrow_and_lose_nothing(dtype, tmp_path):
    with compile_engine.load(tiny("llama", **ONE_LAYER), compile=False) as in_float32:
        float32_bytes = weight_bytes(in_float32)
    tiny("llama", **ONE_LAYER).to(dtype).save_pretrained(tmp_path)
    with compile_engine.load(tmp_path, compile=False) as engine:
        assert_matches(pretrained(str(tmp_path)), *engine.generate(prompts(30), max_tokens=4, **SCORED))
        assert weight_bytes(engine) * 2 == float32_bytes


def test_float32_norms_beside_16_bit_matrices_are_not_rounded(tmp_path):
    folder = Path(save_tiny("llama", tmp_path, **ONE_LAYER))
    state = load_file(folder / "model.safetensors")
    mixed = {name: each.bfloat16() if each.dim() == 2 else each.clone() for name, each in state.items()}
    save_file(mixed, folder / "model.safetensors", {"format": "pt"})
    check(folder, pretrained(str(folder)))


def test_a_float32_bias_that_transformers_renames_is_not_rounded(tmp_path):
    model = tiny_of("minimax_m2", num_hidden_layers=2).bfloat16()
    for i, layer in enumerate(model.model.layers):  # they choose the experts, and differ below bfloat16's step
        bias = layer.mlp.e_score_correction_bias
        layer.mlp.e_score_correction_bias = 256.0 * (i + 1) + torch.linspace(0, 0.9, len(bias))
    model.save_pretrained(tmp_path)
    assert any("block_sparse_moe.e_score" in name for name in load_file(tmp_path / "model.safetensors"))
    with compile_engine.load(tmp_path, compile=False) as engine:
        completions = engine.generate(prompts(30, vocab=100), max_tokens=2, **SCORED)
    assert_matches(pretrained(str(tmp_path)), *completions)


def test_a_tied_lm_head_shares_the_embedding():
    with (
        compile_engine.load(tiny("llama", **ONE_LAYER), compile=False) as untied,
        compile_engine.load(tiny("llama", tie_word_embeddings=True, **ONE_LAYER), compile=False) as tied,
    ):
        assert weight_bytes(untied) - weight_bytes(tied) == 224 * 64 * 4


def test_a_model_in_memory_is_left_as_it_was():
    model = tiny("llama").train()
    state = {name: each.clone() for name, each in model.state_dict().items()}
    config = model.config.to_dict(), model.config._attn_implementation
    check(model, tiny("llama"))
    assert model.training
    assert (model.config.to_dict(), model.config._attn_implementation) == config
    assert all(torch.equal(each, state[name]) for name, each in model.state_dict().items())
    assert not any(module._forward_hooks for module in model.modules())


def test_training_the_model_later_does_not_change_the_engine():
    model = tiny("llama")
    with compile_engine.load(model, compile=False) as engine, torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        assert_matches(tiny("llama"), *engine.generate(prompts(9), max_tokens=2, **SCORED))


def test_a_truncated_file_is_named(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(CompileEngineError, match=r"model\.safetensors is not a whole"):
        compile_engine.load(folder)


def test_a_missing_weight_is_not_made_up(folder):
    state = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    del state["model.layers.1.mlp.up_proj.weight"]
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(CompileEngineError, match=r"layers\.1\.mlp\.up_proj"):
        compile_engine.load(folder, compile=False)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_json_saved_by_a_windows_editor(folder, name):
    (folder / name).write_bytes(b"\xef\xbb\xbf" + (folder / name).read_bytes().replace(b"\n", b"\r\n"))
    check(folder, tiny("llama"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_length": 5}, "Did you mean 'max_model_len'"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"max_num_batched_tokens": 1.5}, "max_num_batched_tokens"),
        ({"max_model_len": 10**9}, f"limit of {LENGTH}"),
        ({"kv_cache_tokens": 10**14}, "kv_cache_tokens"),
        ({"dtype": "int4"}, "dtype"),
        ({"device": "tpu"}, "device"),
        ({"compile": "no"}, "compile"),
        ({"backend": "nonesuch"}, "nonesuch"),
        ({"backend": "eager", "compile": False}, "backend"),
        ({"tokenizer": 3}, "tokenizer"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(llama, llama_folder, options, cause):
    with pytest.raises(RequestError, match=cause):
        compile_engine.load(llama_folder, **options)


def test_what_is_no_model(tmp_path):
    with pytest.raises(CompileEngineError, match="is not a folder"):
        compile_engine.load(tmp_path / "absent")
    with pytest.raises(CompileEngineError, match="Cannot read the config"):
        compile_engine.load(tmp_path)
    with pytest.raises(RequestError, match="not a Linear"):
        compile_engine.load(torch.nn.Linear(1, 1))
    with pytest.raises(UnsupportedModelError, match="LlamaForTokenClassification is no causal"):
        compile_engine.load(AutoModelForTokenClassification.from_config(tiny("llama").config))


def test_an_encoder_decoder_and_an_unknown_quantization_are_refused(folder, tmp_path):
    AutoConfig.for_model("t5").save_pretrained(tmp_path / "t5")
    with pytest.raises(UnsupportedModelError, match="encoder-decoder"):
        compile_engine.load(tmp_path / "t5")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "aqlm"}}))
    with pytest.raises(UnsupportedModelError, match="aqlm"):
        compile_engine.load(folder)


@pytest.mark.parametrize(
    ("model_type", "settings", "culprit"),
    [
        ("bloom", ONE_LAYER, "BloomAttention|BloomModel"),
        ("rwkv", {"attention_hidden_size": 64, "num_hidden_layers": 2}, r"recurrent layer \(RwkvSelfAttention"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused_by_name(model_type, settings, culprit):
    with pytest.raises(UnsupportedModelError, match=culprit):
        compile_engine.load(tiny(model_type, **settings), compile=False)


def test_free_memory_heeds_a_container_limit(tmp_path):
    group = tmp_path / "sys/fs/cgroup/pod"
    (group / "app").mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/pod/app\n")
    for folder, limit in ((group, "9000"), (group / "app", "max")):
        (folder / "memory.max").write_text(limit)
        (folder / "memory.current").write_text("5000")
        (folder / "memory.stat").write_text("anon 4000\ninactive_file 1000\n")
    assert free_host_bytes(tmp_path) == 5000
