"""A weight is never served without a tensor that belongs to it, and what checkpoints carry harmlessly still loads."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import compile_engine
from compile_engine import UnsupportedModelError
from compile_engine.hf.sentence_transformers import read_pooler_config
from compile_engine.hf.source import open_model
from compile_engine.hf.vision_tower import tower_names
from compile_engine.metadata.graph_inputs import Task
from tests.models import prompts, tiny
from tests.peft_adapters import edit_config
from tests.reference import SCORED, assert_matches
from tests.zoo.shrinking import tiny_of

LAYER = "model.layers.0"
ONES = torch.ones(4)


def save_with(model, folder, changes):
    """A change is a tensor, or a dtype for one that the file has."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key, change in changes.items():
        tensors[key] = tensors[key].to(change) if isinstance(change, torch.dtype) else change
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def read_all(folder):
    source = open_model(folder, None, False)
    return source.read_state(set(source.meta_model.state_dict()))


@pytest.mark.parametrize(
    ("model_type", "key", "change"),
    [
        ("llama", f"{LAYER}.mlp.up_proj.weight", torch.int8),
        ("llama", "model.embed_tokens.weight", torch.float8_e5m2),
        ("llama", f"{LAYER}.mlp.up_proj.weight_scale", ONES),
        ("llama", f"{LAYER}.mlp.up_proj.weight_zero_point", ONES.int()),
        ("llama", f"{LAYER}.mlp.up_proj.input_quantizer._pre_quant_scale", ONES),
        ("llama", f"{LAYER}.self_attn.q_proj.bias", ONES),
        ("llama", f"{LAYER}.self_attn.q_norm.weight", ONES),
        ("llama", f"{LAYER}.self_attn.q_proj.lora_A.default.weight", ONES),
        ("llama", f"base_model.model.{LAYER}.self_attn.q_proj.lora_B.weight", ONES),
        ("llama", "model.embedding_norm.weight", ONES),
        ("llama", "lm_head.bias", ONES),
        ("llama", f"{LAYER}.mlp.act_fn.scales", ONES),
        ("llama", "model.rotary_emb.learned_angles", ONES),
        ("olmo", f"{LAYER}.input_layernorm.weight", ONES),
        ("mixtral", f"{LAYER}.block_sparse_moe.experts.1.w2.weight", torch.float8_e4m3fn),
        ("mixtral", f"{LAYER}.block_sparse_moe.experts.1.w1.weight_scale", ONES),
        ("mixtral", f"{LAYER}.block_sparse_moe.gate.e_score_correction_bias", ONES),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_it_is_refused_by_name(model_type, key, change, tmp_path):
    with pytest.raises(UnsupportedModelError, match=key):
        read_all(save_with(tiny(model_type, num_hidden_layers=1), tmp_path, {key: change}))


def test_what_published_checkpoints_carry_is_harmless(tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    keys = [
        f"{LAYER}.self_attn.{leaf}" for leaf in ("rotary_emb.inv_freq", "masked_bias", "k_proj.k_scale", "kv_scale")
    ]
    keys += ["model.position_ids", "model.layers.3.eh_proj.weight", "mtp.fc.weight", "model.mtp_block.0.weight"]
    keys += ["model.vision_tower.weight", "model.pooler.dense.weight", "v_head.summary.weight", "anything.weight"]
    changes = dict.fromkeys(keys, ONES) | {
        f"{LAYER}.self_attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool).tril(),
        f"{LAYER}.mlp.up_proj.bias": torch.zeros(112),
        "lm_head.weight": model.lm_head.weight.detach(),
    }
    with compile_engine.load(save_with(model, tmp_path, changes), compile=False) as engine:
        assert_matches(model, *engine.generate(prompts(9), max_tokens=2, **SCORED))


def test_a_scale_in_the_vision_tower_matters_only_to_images(tmp_path):
    key = "model.connector.modality_projection.proj.weight_scale"
    source = open_model(save_with(tiny_of("idefics3"), tmp_path, {key: ONES}), None, False)
    tower = tower_names(source.meta_model)
    assert "lm_head.weight" in source.read_state(source.meta_model.state_dict().keys() - tower)
    with pytest.raises(UnsupportedModelError, match=key):
        source.read_state(tower)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.float32])
def test_a_model_in_memory_with_scales_that_nothing_reads(dtype):
    model = tiny("llama", num_hidden_layers=1)
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = torch.nn.Parameter(layer.weight.to(dtype), requires_grad=False)
    layer.register_buffer("weight_scale", torch.tensor(2.0))
    with pytest.raises(UnsupportedModelError, match=r"up_proj"):
        compile_engine.load(model, compile=False)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"linear.weight": torch.eye(4, dtype=torch.int8)}, r"linear\.weight in dense is torch\.int8"),
        ({"linear.weight_scale": ONES}, r"has linear\.weight_scale"),
        ({"linear.bias": ONES}, r"has linear\.bias"),
    ],
)
def test_an_embedders_dense_module(tensors, cause, tmp_path):
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for kind, path in (("Transformer", ""), ("Pooling", "pooling"), ("Dense", "dense"))
    ]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "dense").mkdir()
    edit_config(tmp_path / "dense", "config.json", in_features=4, out_features=4, bias=False)
    save_file({"linear.weight": torch.eye(4)} | tensors, tmp_path / "dense/model.safetensors")
    with pytest.raises(UnsupportedModelError, match=cause):
        read_pooler_config(str(tmp_path), None, None, Task.EMBED, causal=False)
