"""Quantized checkpoints in published layouts: side files, stacks of experts, and real converters' output."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import compile_engine
from compile_engine import UnsupportedModelError
from compile_engine.hf.source import open_model
from compile_engine.quant.weight import QuantizedWeight
from tests.hf.gguf.files import small
from tests.models import VOCAB, prompts, tiny
from tests.peft_adapters import edit_config
from tests.quant.test_schemes import AWQ, EXACT, FP8, assert_exact, gptq, save_quantized
from tests.reference import SCORED, TOLERANCE
from tests.zoo.shrinking import tiny_of


def without_settings(folder):
    config = json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    return settings


def tensor_fp8(values):
    scale = values.abs().max() / 448
    codes = (values / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * scale


@pytest.mark.parametrize(
    ("scheme", "file", "settings"),
    [
        (gptq(4, 1, False, True), "quantize_config.json", {"bits": 4, "group_size": 64, "sym": False}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"}),
        ((tensor_fp8, {"a": 1}), "hf_quant_config.json", {"producer": {}, "quantization": {"quant_algo": "FP8"}}),
        (FP8, "config.json", {"compression_config": FP8[1]}),
    ],
    ids=["GPTQ", "AWQ", "ModelOpt", "an older key"],
)
def test_a_scheme_that_stands_elsewhere(scheme, file, settings, tmp_path):
    reference = save_quantized(small("llama", num_hidden_layers=1), tmp_path, *scheme)
    without_settings(tmp_path)
    with pytest.raises(UnsupportedModelError):
        compile_engine.load(tmp_path, **EXACT)
    edit_config(tmp_path, file, **settings)
    assert_exact(tmp_path, reference)


def test_awqs_activation_scales(tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "sliding_window": None}
    reference = save_quantized(tiny("starcoder2", **sizes), tmp_path, *AWQ)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    for number, scales in enumerate([torch.linspace(0.5, 2, 256), torch.ones(256)]):
        tensors[f"model.layers.{number}.mlp.act.scales"] = scales
        reference.model.layers[number].mlp.act.register_forward_hook(lambda _, inputs, output, by=scales: output / by)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_exact(tmp_path, reference)


def test_a_model_that_was_only_pruned_is_plain(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, "config.json", compression_config={"sparsity_config": {"format": "dense"}})
    assert not open_model(tmp_path, None, False).quantized


def test_mlxs_settings_beside_tensors_in_transformers_layout_shift_no_norm(tmp_path):
    model = tiny_of("qwen3_5_text", vocab_size=VOCAB)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, "config.json", quantization={"bits": 8, "group_size": 32})
    assert torch.equal(
        open_model(tmp_path, None, False).read_state(set())["model.norm.weight"], model.model.norm.weight
    )


def test_a_quantizers_file_beside_plain_weights_is_ignored(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, "quantize_config.json", bits=4, group_size=64)
    assert not open_model(tmp_path, None, False).quantized


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_algo": "NVFP4_AWQ"},
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}},
    ],
)
def test_modelopts_other_algorithms_are_refused(settings, tmp_path):
    save_quantized(small("llama", num_hidden_layers=1), tmp_path, tensor_fp8, {"quant_method": "modelopt"} | settings)
    with pytest.raises(UnsupportedModelError, match="_awq"):
        compile_engine.load(tmp_path)


def test_a_quantized_embedder_needs_no_head(tmp_path):
    reference = save_quantized(small("qwen3", num_hidden_layers=1, tie_word_embeddings=False), tmp_path, *FP8)
    tensors = load_file(tmp_path / "model.safetensors")
    body = {name.removeprefix("model."): each.clone() for name, each in tensors.items() if "lm_head" not in name}
    save_file(body, tmp_path / "model.safetensors")
    (text,) = prompts(12)
    with compile_engine.load(tmp_path, **EXACT) as engine:
        expected = reference.model(torch.tensor([text])).last_hidden_state[0, -1]
        torch.testing.assert_close(engine.embed([text])[0], expected.detach(), atol=TOLERANCE, rtol=0)


def save_stacks(model, folder, to_tensors, settings):
    """`to_tensors` takes a stack's name, codes and scales, by blocks of 32. The model gets their values."""
    tensors = dict(model.state_dict())
    for name, stack in model.named_parameters():
        if stack.dim() == 3:
            scales = stack.data.unflatten(1, (-1, 32)).unflatten(3, (-1, 32)).abs().amax((2, 4)) / 448
            steps = scales.repeat_interleave(32, 1).repeat_interleave(32, 2)
            codes = (tensors.pop(name) / steps).to(torch.float8_e4m3fn)
            stack.data = codes.float() * steps
            tensors |= to_tensors(name, codes, scales)
    model.config.save_pretrained(folder)
    edit_config(folder, "config.json", quantization_config=settings)
    save_file({name: each.clone().contiguous() for name, each in tensors.items()}, folder / "model.safetensors")


def one_by_one(name, codes, scales):
    path, _, leaf = name.rpartition(".")
    parts = ["down_proj"] if leaf == "down_proj" else ["gate_proj", "up_proj"]
    tensors = {}
    for role, stack in (("weight", codes), ("weight_scale_inv", scales)):
        for part, rows in zip(parts, stack.chunk(len(parts), 1), strict=True):
            tensors |= {f"{path}.{number}.{part}.{role}": own for number, own in enumerate(rows)}
    return tensors


_GEMMA4 = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "hidden_size_per_layer_input": 0}


@pytest.mark.parametrize(
    ("model_type", "sizes", "to_tensors"),
    [
        ("qwen3_moe", {}, lambda name, codes, scales: {name: codes, f"{name}_scale_inv": scales}),
        ("qwen3_moe", {}, lambda name, codes, scales: {name: codes.mT, f"{name}_scale_inv": scales.mT}),
        ("gemma4_text", _GEMMA4, one_by_one),
    ],
    ids=["stacked", "stacked and transposed", "one by one, though the model's own are stacked"],
)
@pytest.mark.parametrize("expert_size", [96, 32], ids=["oblong", "square"])
def test_experts(model_type, sizes, to_tensors, expert_size, tmp_path):
    experts = sizes or {"num_local_experts": 3, "num_experts_per_tok": 2}
    model = tiny(model_type, num_hidden_layers=2, hidden_size=64, moe_intermediate_size=expert_size, **experts)
    save_stacks(model, tmp_path, to_tensors, {"quant_method": "fp8", "weight_block_size": [32, 32]})
    state = open_model(tmp_path, None, False).read_state(set())
    assert isinstance(
        state["model.layers.0.experts.down_proj" if sizes else "model.layers.0.mlp.experts.down_proj"], QuantizedWeight
    )
    assert_exact(tmp_path, model)


def test_a_config_that_names_remote_code_for_a_type_of_transformers_loads_without_it(tmp_path):
    tiny_of("mistral3", vocab_size=VOCAB).save_pretrained(tmp_path)
    edit_config(
        tmp_path, "config.json", auto_map={"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}
    )
    assert type(open_model(tmp_path, None, False).meta_model) is transformers.Mistral3ForConditionalGeneration


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset",
    ["FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "NVFP4_DEFAULT_CFG"],
)
def test_what_modelopt_exports(preset, tmp_path):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = small("llama", num_hidden_layers=1)
    model.config.architectures = [type(model).__name__]
    model.config.dtype = torch.float32
    originals = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    quantization.quantize(model, getattr(quantization, preset), lambda model: model(torch.tensor(prompts(16))))
    export_hf_checkpoint(model, export_dir=tmp_path)

    tensors = load_file(tmp_path / "model.safetensors")
    reference = small("llama", num_hidden_layers=1)
    for name, weight in reference.named_parameters():
        codes = tensors[name]
        scales = tensors.get(f"{name}_scale")
        if codes.dtype == torch.uint8:
            packed = NVFP4QTensor(weight.shape, torch.float32, codes)
            weight.data = packed.dequantize(scale=scales, double_scale=tensors[f"{name}_scale_2"], block_sizes={-1: 16})
        elif scales is not None and scales.dim() == 4:
            weight.data = (codes.float().view(len(scales), 128, -1, 128) * scales).view_as(weight)
        elif scales is not None:
            weight.data = codes.float() * scales.reshape(-1, 1)
        assert (weight - originals[name]).norm() <= 0.11 * originals[name].norm()
    assert sum(name.endswith("weight_scale") for name in tensors) == 7
    assert_exact(tmp_path, reference)


_GATED_DELTA = {"num_hidden_layers": 4, "layer_types": None, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_MLX_MODELS = {
    "glm4_moe": {"moe_intermediate_size": 32},
    "lfm2": {},
    "mixtral": {"sliding_window": None},
    "olmoe": {},
    "qwen2_moe": {"use_sliding_window": False, "norm_topk_prob": False},
    "qwen3_moe": {"use_sliding_window": False, "moe_intermediate_size": 32},
    "qwen3_next": _GATED_DELTA | {"moe_intermediate_size": 32},
    "qwen3_5": _GATED_DELTA,
    "qwen3_5_moe": _GATED_DELTA | {"moe_intermediate_size": 32},
}


def save_as_published(model, folder):
    """mlx-lm reads the keys that the published configs have, and not those that transformers writes today."""
    config = model.config
    model.save_pretrained(folder, save_original_format=not hasattr(config, "text_config"))
    if hasattr(config, "text_config"):
        return
    older_keys = {
        "rope_scaling": None,
        "head_dim": config.hidden_size // getattr(config, "num_attention_heads", 1),
        "block_dim": config.hidden_size,
        "num_experts": getattr(config, "num_local_experts", None),
        **getattr(config, "rope_parameters", {}),
    }
    saved = json.loads((folder / "config.json").read_text())
    edit_config(folder, "config.json", **{key: value for key, value in older_keys.items() if key not in saved})


@pytest.mark.slow
@pytest.mark.parametrize("model_type", _MLX_MODELS)
def test_what_mlx_lm_converts_equals_its_own_model(model_type, tmp_path):
    mx = pytest.importorskip("mlx.core")
    utils = pytest.importorskip("mlx_lm.utils")
    save_as_published(tiny_of(model_type, vocab_size=VOCAB, **_MLX_MODELS[model_type]), tmp_path / "plain")
    model, config = utils.load_model(tmp_path / "plain")
    model, config = utils.quantize_model(model, config, 32, 8)
    utils.save_model(tmp_path / "mlx", model)
    utils.save_config(config, tmp_path / "mlx/config.json")

    (prompt,) = prompts(20)
    with compile_engine.load(tmp_path / "mlx", max_model_len=64, **EXACT) as engine:
        (completion,) = engine.generate([prompt], max_tokens=3, **SCORED)
    logits = torch.from_numpy(np.array(model(mx.array([prompt + completion.token_ids[:-1]]))))
    expected = logits[0, -3:].log_softmax(-1)[range(3), completion.token_ids]
    torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=TOLERANCE, rtol=0)
