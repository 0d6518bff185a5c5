"""GGUF files of hybrid models, laid out as llama.cpp's converter does."""

import re

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.executor.threads import load_on_threads
from tests.hf.gguf.files import finish, interleaved
from tests.models import prompts
from tests.reference import SCORED, assert_matches
from tests.zoo.shrinking import VOCAB, tiny_of

COMMON = {"block_count": 3, "context_length": 256, "embedding_length": 64, "feed_forward_length": 96}
COMMON |= {"attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-6}
SSM = {"ssm.conv_kernel": 4, "ssm.inner_size": 128}
QWEN = SSM | {"ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 4, "full_attention_interval": 3}
QWEN |= {"attention.head_count_kv": 2, "attention.key_length": 16, "rope.dimension_count": 8, "rope.freq_base": 1e4}
QWEN |= {"block_count": 4, "nextn_predict_layers": 1, "rope.dimension_sections": [2, 1, 1, 0]}
LFM2 = {"attention.head_count_kv": [0, 0, 2], "shortconv.l_cache": 3, "rope.freq_base": 1e6}
GRANITE = SSM | {"ssm.state_size": 12, "ssm.group_count": 1, "ssm.time_step_rank": 8, "residual_scale": 0.22}
GRANITE |= {"attention.head_count_kv": [0, 4, 0], "rope.scaling.finetuned": False, "expert_count": 0}
GRANITE |= {"attention.scale": 1.0}
CASES = {
    "qwen35": ("qwen3_5_text", {"linear_value_head_dim": 32}, QWEN),
    "lfm2": ("lfm2", {"block_auto_adjust_ff_dim": False, "norm_eps": 1e-6}, LFM2),
    "granitehybrid": ("granitemoehybrid", {"num_local_experts": 0, "shared_intermediate_size": 96}, GRANITE),
}


def tiled(rows, before=0):
    """Of four value heads for two key heads, the file has 0, 2, 1, 3."""
    heads = rows[before:].chunk(4)
    return torch.cat((rows[:before], *(heads[number] for number in (0, 2, 1, 3))))


def tensors_of(model, architecture):
    """Matrices are rounded to Q8_0, in the model too."""
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, 3), {}
    for name, parameter in model.named_parameters():
        values, prefix = parameter.data, "blk.{}.".format(*re.findall(r"\d+|$", name))
        if values.dim() == 2:
            values.copy_(torch.tensor(gguf.dequantize(gguf.quantize(values.numpy(), Type.Q8_0), Type.Q8_0)))
        values = -values.exp() if name.endswith("A_log") else values.squeeze()
        if architecture == "qwen35" and "linear_attn" not in name:
            values = values + name.endswith("norm.weight")
        elif architecture == "qwen35" and "norm" not in name:
            values = (
                tiled(values.t()).t() if "out_proj" in name else tiled(values, 64 * bool(re.search("qkv|conv", name)))
            )
        elif architecture == "granitehybrid" and re.search("[qk]_proj", name):
            values = interleaved(values, 16)
        if "shared_mlp" in name:
            parts = zip(("gate", "up"), values.chunk(2), strict=True) if "input" in name else [("down", values)]
            tensors |= {f"{prefix}ffn_{part}.weight": rows for part, rows in parts}
        else:
            tensors[names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))] = values
    if architecture == "qwen35":  # one layer as newer files have it, and a draft head
        for merged, parts in {
            "attn_qkv_gate": ("attn_qkv", "attn_gate"),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        }.items():
            tensors[f"blk.1.{merged}.weight"] = torch.cat([tensors.pop(f"blk.1.{part}.weight") for part in parts])
        tensors["blk.3.nextn.enorm.weight"] = torch.ones(64)
    return tensors


@pytest.mark.parametrize("architecture", CASES)
def test_on_two_ranks(architecture, tmp_path):
    model_type, settings, keys = CASES[architecture]
    model, writer = tiny_of(model_type, **settings), gguf.GGUFWriter(tmp_path / "a.gguf", architecture)
    for key, value in (COMMON | keys).items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors_of(model, architecture).items():
        kind = Type.Q8_0 if values.dim() == 2 and values.shape[1] % 32 == 0 else Type.F32
        writer.add_tensor(name, gguf.quantize(values.contiguous().numpy(), kind), raw_dtype=kind)
    with load_on_threads(finish(writer, tmp_path / "a.gguf"), 2, matmul_dtype="float32") as engine:
        assert_matches(model, *engine.generate(prompts(1, 50, vocab=VOCAB), max_tokens=4, **SCORED))
