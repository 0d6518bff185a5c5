"""MTP heads are read from GGUF files and quantized checkpoints. LLAMA_CPP may name a tree, whose converter is run."""

import os
import re
from unittest import mock

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import compile_engine
from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.draft_heads.finding import find_head
from compile_engine.hf.source import open_model
from compile_engine.quant.weight import QuantizedWeight, dense
from tests.hf.gguf.files import convert, finish
from tests.hf.gguf.test_recurrent import COMMON, QWEN, tensors_of
from tests.passes.shallow import shallow
from tests.peft_adapters import edit_config
from tests.quant.test_schemes import AWQ, FP8, affine, gptq, words_of
from tests.scheduler.speculation import heads
from tests.scheduler.speculation.drafting import drafting_freely, with_an_exact_head
from tests.scheduler.speculation.test_heads import (
    GREEDY,
    OPTIONS,
    PROMPT,
    assert_drafts_like,
    assert_is_accepted,
    greedy_sequence,
    noting_drafts,
)
from tests.zoo.shrinking import tiny_of


def load_in_float32(location, speculative="mtp"):
    return with_an_exact_head(compile_engine.load, location, speculative=speculative, matmul_dtype="float32", **OPTIONS)


def found_head(location, speculative="mtp"):
    return find_head(open_model(location, None, False), speculative)


def state_of_head(location):
    return found_head(location).open().mapped_weights.state


def assert_has_no_head(location, message):
    with pytest.raises(UnsupportedModelError, match=message):
        found_head(location)
    assert found_head(location, "auto") is None


def round_to_q8_0(module):
    for weight in module.parameters():
        if weight.dim() > 1 and weight.shape[-1] % 32 == 0:
            blocks = gguf.quantize(weight.detach().numpy(), Type.Q8_0)
            weight.data.copy_(torch.tensor(gguf.dequantize(blocks, Type.Q8_0)))


def qwen_in_q8_0(model_type="qwen3_5_text", steps=80, **settings):
    torch.manual_seed(0)
    model = tiny_of(model_type, linear_value_head_dim=32, **settings)
    round_to_q8_0(model)
    head = heads.train(heads.Mtp(model), model, greedy_sequence(model), steps)
    round_to_q8_0(head.head.layers)
    return model, head


def write_qwen(path, model, head, changes=None):
    """`changes` has further tensors, and None for those to leave out."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, 4)
    tensors = tensors_of(model, "qwen35")
    for name, values in head.head.layers[0].state_dict().items():
        if name.startswith("mtp_block."):
            name = names.get_name(name.replace("mtp_block", "model.layers.3"), (".weight",))
        else:
            name = "blk.3.nextn." + name.replace("post_norm", "shared_head_norm")
        tensors[name] = values + name.endswith("norm.weight")
    writer = gguf.GGUFWriter(path, "qwen35")
    for key, value in (COMMON | QWEN).items():
        writer.add_key_value(f"qwen35.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, values in (tensors | (changes or {})).items():
        if values is not None:
            kind = Type.Q8_0 if values.dim() == 2 and values.shape[1] % 32 == 0 else Type.F32
            writer.add_tensor(name, gguf.quantize(values.contiguous().numpy(), kind), raw_dtype=kind)
    return finish(writer, path)


def test_a_gguf_file(tmp_path):
    model, head = qwen_in_q8_0()
    with load_in_float32(write_qwen(tmp_path / "a.gguf", model, head), "auto") as engine:
        assert_drafts_like(head, model, engine)
        assert_is_accepted(engine)


@pytest.mark.slow
def test_a_gguf_file_with_the_default_matmuls(tmp_path):
    model, head = qwen_in_q8_0(steps=1)
    with compile_engine.load(
        write_qwen(tmp_path / "plain.gguf", model, head), speculative="off", compile=False
    ) as plain:
        (completion,) = plain.generate(PROMPT, **GREEDY)
    # With int8 activations a random model goes another way than in float32, and the head must learn that one.
    head = heads.train(head, model, PROMPT + completion.token_ids, 80)
    round_to_q8_0(head.head.layers)
    file = write_qwen(tmp_path / "a.gguf", model, head)
    with drafting_freely(compile_engine.load(file, speculative="mtp", **OPTIONS | {"compile": True})) as engine:
        with noting_drafts():
            engine.generate(PROMPT, **GREEDY)
        assert_is_accepted(engine)


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP names no tree")
@pytest.mark.parametrize(
    ("model_type", "file_type", "is_tied"),
    [("qwen3_5_text", "q8_0", True), ("qwen3_5_moe_text", "q8_0", False), ("qwen3_5_moe_text", "f32", False)],
)
def test_a_file_from_the_converter(model_type, file_type, is_tied, tmp_path):
    model, head = qwen_in_q8_0(model_type, tie_word_embeddings=is_tied)
    model.save_pretrained(tmp_path)
    head.save(tmp_path, "mtp")
    with load_in_float32(convert(tmp_path, file_type)) as engine:
        assert_drafts_like(head, model, engine)
        assert_is_accepted(engine)


def test_which_tensors_a_gguf_head_takes(tmp_path):
    model, head = qwen_in_q8_0(steps=1, tie_word_embeddings=True)
    embeddings = model.get_input_embeddings().weight

    changes = {"blk.3.nextn.shared_head_norm.weight": None}
    state = state_of_head(write_qwen(tmp_path / "shared.gguf", model, head, changes))
    assert isinstance(state["mtp.layers.0.eh_proj.weight"], QuantizedWeight)
    assert state["mtp.shared_head.weight"] is state["mtp.embed_tokens.weight"]
    torch.testing.assert_close(state["mtp.layers.0.post_norm.weight"], model.model.norm.weight)

    changes = {"blk.3.nextn.embed_tokens.weight": -embeddings, "blk.3.nextn.shared_head_head.weight": 2 * embeddings}
    state = state_of_head(write_qwen(tmp_path / "own.gguf", model, head, changes))
    torch.testing.assert_close(dense(state["mtp.embed_tokens.weight"]), -embeddings)
    torch.testing.assert_close(dense(state["mtp.shared_head.weight"]), 2 * embeddings)


def test_a_gguf_head_that_is_not_whole_is_refused_by_name(tmp_path):
    model, head = qwen_in_q8_0(steps=1)
    names = [tensor.name for tensor in gguf.GGUFReader(write_qwen(tmp_path / "a.gguf", model, head)).tensors]
    changes_by_message = {
        "has no MTP tensors": {name: None for name in names if name.startswith("blk.3.")},
        "lacks 'blk.3.attn_k.weight'": {"blk.3.attn_k.weight": None},
        "'blk.3.nextn.hnorm.weight' in .* has the shape": {"blk.3.nextn.hnorm.weight": torch.ones(32)},
        "has the tensor 'blk.3.nextn.eh_proj.scale'": {"blk.3.nextn.eh_proj.scale": torch.ones(1)},
    }
    for number, (message, changes) in enumerate(changes_by_message.items()):
        assert_has_no_head(write_qwen(tmp_path / f"{number}.gguf", model, head, changes), message)


def packed_int4(values):
    codes, scales, _, _, rounded = affine(values, 4, 64, symmetric=True)
    return {"weight_packed": words_of(codes, 4), "weight_scale": scales}, rounded


def small_block_fp8(values):
    """Blocks of 24 by 32 leave a part of one at the end of most tiny matrices."""
    num_rows, num_columns = values.shape
    scales = values.abs().max() / 400 * (1 + torch.rand(-(-num_rows // 24), -(-num_columns // 32)))
    spread = scales.repeat_interleave(24, 0).repeat_interleave(32, 1)[:num_rows, :num_columns]
    codes = (values / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


SCHEMES = {
    "FP8": (small_block_fp8, FP8[1] | {"weight_block_size": [24, 32]}, 1),
    "GPTQ": (*gptq(4, 1, symmetric=False, act_order=False), 64),
    "AWQ": (*AWQ, 128),
    "compressed-tensors": (packed_int4, {"quant_method": "compressed-tensors", "format": "pack-quantized"}, 64),
}


def quantize_layers(tensors, scheme):
    """Returns the tensors to store, and the values that they stand for. Routers and odd sizes stay plain."""
    quantize, _, group_size = SCHEMES[scheme]
    stored = {}
    values = {}
    for key, tensor in tensors.items():
        is_projection = tensor.dim() == 2 and re.search(r"layers\..*_proj", key)
        if is_projection and tensor.shape[1] % group_size == 0 and (group_size == 1 or len(tensor) % 8 == 0):
            roles, values[key] = quantize(tensor)
            stored |= {key.removesuffix("weight") + role: part.contiguous() for role, part in roles.items()}
        else:
            stored[key] = tensor
            values[key] = tensor
    return stored, values


def save_quantized(folder, model, layout, scheme, quantizes_head, steps=80):
    """Returns the model and a trained head, both with the values that the checkpoint holds."""
    file = folder / "model.safetensors"
    model.save_pretrained(folder)
    stored, values = quantize_layers(load_file(file), scheme)
    save_file({key: tensor.float().contiguous() for key, tensor in values.items()}, file)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")

    head = heads.train(heads.Mtp(model), model, greedy_sequence(model), steps)
    head_tensors = head.tensors(layout)
    if quantizes_head:
        head_stored, head_values = quantize_layers(head_tensors, scheme)
    else:
        head_stored = head_values = {key: tensor.bfloat16() for key, tensor in head_tensors.items()}
    for key, tensor in head_tensors.items():
        tensor.copy_(head_values[key])
    save_file({key: tensor.clone() for key, tensor in (stored | head_stored).items()}, file)
    edit_config(folder, "config.json", quantization_config=SCHEMES[scheme][1])
    return model, head


@pytest.mark.parametrize(
    ("model_type", "layout", "scheme", "quantizes_head"),
    [
        ("deepseek_v3", "last layer", "FP8", True),
        pytest.param("glm4_moe", "last layer", "compressed-tensors", True, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe_text", "mtp", "GPTQ", False, marks=pytest.mark.slow),
    ],
)
def test_a_quantized_checkpoint(model_type, layout, scheme, quantizes_head, tmp_path):
    torch.manual_seed(0)
    model, head = save_quantized(tmp_path, shallow(model_type, 2), layout, scheme, quantizes_head)
    with load_in_float32(tmp_path) as engine:
        assert_drafts_like(head, model, engine)
        assert_is_accepted(engine)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantized_head_keeps_its_format(scheme, tmp_path):
    model = shallow("glm4_moe", 2, hidden_size=128)
    _, head = save_quantized(tmp_path, model, "last layer", scheme, quantizes_head=True, steps=1)
    state = state_of_head(tmp_path)
    assert state["mtp.layers.0.eh_proj.weight"].sources[0].dtype in (torch.int32, torch.float8_e4m3fn)
    for name, expected in head.head.state_dict().items():
        torch.testing.assert_close(dense(state[f"mtp.{name}"]), expected, msg=name)


def test_a_quantized_head_that_is_not_whole_is_refused_by_name(tmp_path):
    save_quantized(tmp_path, shallow("glm4_moe", 2), "last layer", "FP8", quantizes_head=True, steps=1)
    file = tmp_path / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    message_by_dropped = {
        "layers.2.": "has no MTP tensors",
        "layers.2.hnorm": "hnorm.weight is missing",
        "layers.2.eh_proj.weight_scale_inv": "model.layers.2.eh_proj.weight .* has no scales",
        "layers.2.mlp.experts.1.up_proj": "lacks some of the experts",
    }
    for dropped, message in message_by_dropped.items():
        save_file({key: tensor for key, tensor in tensors.items() if dropped not in key}, file)
        assert_has_no_head(tmp_path, message)


def test_auto_builds_no_head_for_a_checkpoint_without_one(tmp_path):
    """The layer after the language model's last is that of a deeper vision tower here."""
    tiny_of("llava", num_hidden_layers=1).save_pretrained(tmp_path)
    assert any(".layers.1." in key for key in load_file(tmp_path / "model.safetensors"))
    with mock.patch("compile_engine.hf.draft_heads.mtp.build_on_meta") as build:
        assert_has_no_head(tmp_path, "has no MTP tensors")
    build.assert_not_called()
