"""Quantized safetensors checkpoints equal transformers on their dequantized weights.

The slow tests have the quantizers' own libraries write and dequantize. GPTQ's and AWQ's need other versions of torch,
so those two are packed here, from known codes.
"""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import compile_engine
from compile_engine import CompileEngineError, UnsupportedModelError
from compile_engine.hf.source import open_model
from compile_engine.quant.weight import dense
from tests.executor.threads import load_on_threads, weight_bytes_of
from tests.hf.gguf.files import small
from tests.inside import ops_by_layer
from tests.models import VOCAB, prompts, tiny, with_weights_in_groups
from tests.peft_adapters import assert_serves, edit_config, save_adapter, with_peft
from tests.reference import SCORED, TOLERANCE, assert_matches, error_of
from tests.zoo.shrinking import tiny_of

EXACT = {"compile": False, "matmul_dtype": "float32"}


def save_quantized(model, folder, quantize, config, key="quantization_config"):
    """`quantize` gives a matrix's tensors by their roles, and its dequantized values. Returns the model with those."""
    model.save_pretrained(folder / "plain")
    plain, packed = load_file(folder / "plain/model.safetensors"), {}
    for name, values in plain.items():
        if values.dim() == 2 and ".layers." in name and not name.endswith((".gate.weight", ".router.weight")):
            tensors, plain[name] = quantize(values)
            packed |= {name.removesuffix("weight") + role: each.contiguous() for role, each in tensors.items()}
        else:
            packed[name] = values
    save_file({name: each.float().contiguous() for name, each in plain.items()}, folder / "plain/model.safetensors")
    save_file(packed, folder / "model.safetensors")
    shutil.copy(folder / "plain/config.json", folder)
    edit_config(folder, "config.json", **{key: config})
    return AutoModelForCausalLM.from_pretrained(folder / "plain", attn_implementation="eager")


def assert_exact(folder, reference, ranks=1):
    with load_on_threads(folder, ranks, **EXACT) as engine:
        assert_matches(reference, *engine.generate(prompts(1, 40), max_tokens=4, **SCORED))
        return weight_bytes_of(engine)


def words_of(fields, bits):
    """Along the last dimension, lowest first."""
    stream = (fields.numpy()[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(fields), -1)
    return torch.from_numpy(np.packbits(stream, -1, bitorder="little").view(np.int32))


def affine(values, bits, size, symmetric=False, shuffled=False):
    """Codes, and each group's scale and zero point."""
    groups, top = torch.arange(values.shape[1]) // size, 2**bits - 1
    groups = groups[torch.randperm(len(groups))] if shuffled else groups
    shape = (len(values), int(groups.max()) + 1)
    scales = (values.std() * 5 / top * (0.8 + 0.4 * torch.rand(shape))).half()
    zeros = torch.full(shape, top // 2 + 1) if symmetric else torch.randint(top // 2, top // 2 + 2, shape)
    zeros[0, 0] *= symmetric  # which borrows in GPTQ's version 1
    codes = ((values / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, top)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(bits, version, symmetric, act_order):
    def quantize(values):
        codes, scales, zeros, groups, result = affine(values, bits, 64, symmetric, act_order)
        ones = words_of(torch.ones_like(zeros.T), bits) * (version == 1)
        tensors = {"qweight": words_of(codes, bits).T, "qzeros": words_of(zeros.T, bits) - ones, "scales": scales.T}
        return tensors | {"g_idx": groups.int(), "bias": torch.zeros(len(values))}, result

    config = {"quant_method": "gptq", "bits": bits, "group_size": 64, "sym": symmetric, "desc_act": act_order}
    return quantize, config | {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"}


def awq(values):
    codes, scales, zeros, _, result = affine(values, 4, 128)
    packed = [
        words_of(each.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4) for each in (codes, zeros)
    ]
    return {"qweight": packed[0], "qzeros": packed[1], "scales": scales.T}, result


def block_fp8(values):
    scales = 0.001 + 0.001 * torch.rand(-(-len(values) // 96), values.shape[1] // 128)
    spread = scales.repeat_interleave(96, 0)[: len(values)].repeat_interleave(128, 1)
    codes = (values / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


AWQ = awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
FP8 = block_fp8, {"quant_method": "fp8", "weight_block_size": [96, 128]}
SCHEMES = {
    "GPTQ v1": gptq(4, 1, False, False),
    "GPTQ v1, symmetric, act-order": gptq(4, 1, True, True),
    "GPTQ v2, 8 bits, act-order": gptq(8, 2, False, True),
    "GPTQ v2, 3 bits": gptq(3, 2, False, False),
    "GPTQ, mislabelled": (gptq(4, 2, True, False)[0], gptq(4, 1, True, False)[1]),
    "AutoRound's own packing": (
        gptq(4, 2, False, False)[0],
        {"quant_method": "auto-round", "packing_format": "auto_round:gptqmodel", "bits": 4, "sym": False},
    ),
    "AWQ": AWQ,
    "block FP8": FP8,
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_schemes_whole_and_on_two_ranks(scheme, tmp_path):
    torch.manual_seed(0)
    reference = save_quantized(small("llama"), tmp_path, *SCHEMES[scheme])
    assert assert_exact(tmp_path, reference)[0] < 1.1 * (tmp_path / "model.safetensors").stat().st_size
    assert_exact(tmp_path, reference, ranks=2)


@pytest.mark.parametrize("scheme", ["GPTQ v1, symmetric, act-order", "block FP8"])
def test_experts_that_are_saved_one_by_one(scheme, tmp_path):
    model = small("mixtral", num_hidden_layers=1, num_local_experts=3)
    assert_exact(tmp_path, save_quantized(model, tmp_path, *SCHEMES[scheme]), ranks=2)


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param("kimi_linear", marks=pytest.mark.slow),
        "qwen3_5",
        pytest.param("nemotron_h", marks=pytest.mark.slow),
    ],
)
def test_hybrids(model_type, tmp_path):
    def fp8(values):
        scale = values.abs().max() / 448
        codes = (values / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scale.view(1, 1)}, codes.float() * scale

    config = {"quant_method": "fp8", "weight_block_size": [512, 512]}
    assert_exact(tmp_path, save_quantized(tiny_of(model_type, vocab_size=VOCAB), tmp_path, fp8, config))


def test_the_quantizers_own_file_may_name_the_packing(tmp_path):
    quantize, config = gptq(4, 2, False, False)
    packing = {"checkpoint_format": config.pop("checkpoint_format")}
    reference = save_quantized(small("llama", num_hidden_layers=1), tmp_path, quantize, config)
    edit_config(tmp_path, "quantize_config.json", **packing)
    assert_exact(tmp_path, reference)
    edit_config(tmp_path, "config.json", quantization_config=config | {"checkpoint_format": "gptq"})
    with pytest.raises(UnsupportedModelError, match="name different packings"):
        compile_engine.load(tmp_path)
    edit_config(tmp_path, "quantize_config.json", checkpoint_format="gptq", is_marlin_format=True)
    with pytest.raises(UnsupportedModelError, match=r"quantize_config\.json.*'is_marlin_format'"):
        compile_engine.load(tmp_path)


@pytest.mark.parametrize(
    "key", ["mlp.up_proj.pre_quant_scale", "mlp.up_proj.lora_A.weight", "mlp.up_proj.weight", "self_attn.q_norm.weight"]
)
def test_a_tensor_that_the_scheme_does_not_read_is_refused(key, tmp_path):
    save_quantized(small("llama", num_hidden_layers=1), tmp_path, *AWQ)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {f"model.layers.0.{key}": torch.ones(4, 4)}, tmp_path / "model.safetensors")
    with pytest.raises(UnsupportedModelError, match=key):
        compile_engine.load(tmp_path)


@pytest.mark.parametrize(
    ("weights", "lacking"), [({"symmetric": False}, "zero_point"), ({"actorder": "group"}, "g_idx")]
)
def test_compressed_tensors_that_lack_what_their_config_states(weights, lacking, tmp_path):
    def quantize(values):
        codes, scales, _, _, result = affine(values, 4, 64)
        return {"weight_packed": words_of(codes, 4), "weight_scale": scales}, result

    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}
    save_quantized(small("llama", num_hidden_layers=1), tmp_path, quantize, config)
    with pytest.raises(CompileEngineError, match=f"no weight_{lacking}"):
        compile_engine.load(tmp_path)


def test_gpt_oss_as_released(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = {"num_hidden_layers": 2, "intermediate_size": 64, "head_dim": 16}
    model = tiny("gpt_oss", num_local_experts=4, num_experts_per_tok=2, **sizes)
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, depth, width = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, width, depth // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        model.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, "config.json", quantization_config={"quant_method": "mxfp4"})
    for ranks in (1, 2):
        assert_exact(tmp_path, model, ranks)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_int4_as_it_loads(model_type):
    with compile_engine.load(tiny(model_type, num_hidden_layers=1), quantization="int4", **EXACT) as engine:
        completions = engine.generate(prompts(1, 30), max_tokens=3, **SCORED)
    assert_matches(with_weights_in_groups(tiny(model_type, num_hidden_layers=1), 4), *completions)


def test_int8_weights_with_int8_activations():
    with compile_engine.load(tiny("llama"), quantization="int8", matmul_dtype="int8", compile=False) as engine:
        assert all(ops.count("quantized_linear") == 4 for ops in ops_by_layer(engine))
        (completion,) = engine.generate(prompts(30), max_tokens=3, **SCORED)
    assert TOLERANCE < error_of(with_weights_in_groups(tiny("llama"), 8), completion) < 0.15
    with pytest.raises(compile_engine.RequestError, match="quantized to integer levels"):
        compile_engine.load(tiny("llama"), matmul_dtype="int8")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"quant_method": "awq", "version": "GEMV"}, "version='gemv'"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "LLM.int8"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        ({"quant_method": "fp8"}, "'qweight'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_others_are_refused_by_name(config, cause, tmp_path):
    save_quantized(small("llama"), tmp_path, awq, config)
    with pytest.raises(UnsupportedModelError, match=cause):
        compile_engine.load(tmp_path)


@pytest.mark.parametrize("scheme", ["GPTQ v2, 8 bits, act-order", "AWQ", "block FP8"])
def test_a_tensor_that_is_missing_or_of_another_shape_is_refused_or_does_not_matter(scheme, tmp_path):
    save_quantized(small("llama", num_hidden_layers=1), tmp_path, *SCHEMES[scheme])
    whole, chance, refused = load_file(tmp_path / "model.safetensors"), random.Random(0), 0
    names = sorted(name for name in whole if "proj" in name and "bias" not in name)
    changes = [lambda t: t[:-1], lambda t: t[..., :-1], lambda t: t[None], lambda t: t[:0], lambda t: t.flatten()]
    changes += [lambda t: t.float().long(), lambda t: torch.cat([t, t]), None]

    def read():
        source = open_model(tmp_path, None, False)
        return {
            name: dense(each).clone() for name, each in source.read_state(set(source.meta_model.state_dict())).items()
        }

    expected = read()
    for _ in range(60):
        name, change = chance.choice(names), chance.choice(changes)
        tensors = {key: each for key, each in whole.items() if key != name}
        (tmp_path / "model.safetensors").unlink()
        save_file(
            tensors | ({name: change(whole[name]).contiguous()} if change else {}), tmp_path / "model.safetensors"
        )
        try:
            torch.testing.assert_close(read(), expected)
        except CompileEngineError:
            refused += 1
    assert refused > 45


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset", ["W8A8", "W4A16", "W4A16_ASYM", "W8A16", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"]
)
def test_compressed_tensors(preset, tmp_path):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    name, how = infer_module_format(torch.nn.Linear, scheme).value, scheme.weights
    compressor = BaseCompressor.get_value_from_registry(name)

    def quantize(values):
        height, span = how.block_structure or (
            len(values) if how.strategy == "tensor" else 1,
            how.group_size or values.shape[1],
        )
        blocks = torch.nn.functional.pad(values, (0, 0, 0, -len(values) % height)).view(
            -1, height, values.shape[1] // span, span
        )
        state = {"weight": values}
        if preset.startswith("NV"):
            state["weight_global_scale"] = generate_gparam(values.min(), values.max())
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), how, state.get("weight_global_scale"))
        tensors = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        own.append(compressor.decompress(tensors, scheme)["weight"])
        return tensors, own[-1]

    own, config = [], {"quant_method": "compressed-tensors", "format": name}
    config["config_groups"] = {"group_0": json.loads(scheme.model_dump_json())}
    reference = save_quantized(small("llama"), tmp_path, quantize, config)
    state = open_model(tmp_path, None, False).read_state(set())
    for key, expected in reference.named_parameters():  # the library gives some in bfloat16
        torch.testing.assert_close(dense(state[key]).to(own[0].dtype), expected.data.to(own[0].dtype))
        expected.data = dense(state[key])
    assert_exact(tmp_path, reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bits", "mode"),
    [(2, "affine"), (3, "affine"), (4, "affine"), (5, "affine"), (6, "affine"), (8, "affine"), (4, "mxfp4")],
)
def test_mlx(bits, mode, tmp_path):
    mx = pytest.importorskip("mlx.core")
    config = {"group_size": 32 if mode == "mxfp4" else 64, "bits": bits, "mode": mode}

    def quantize(values):
        parts = mx.quantize(mx.array(values.numpy()), **config)
        tensors = {
            role: torch.from_numpy(np.array(each))
            for role, each in zip(("weight", "scales", "biases"), parts, strict=False)
        }
        return tensors, torch.from_numpy(np.array(mx.dequantize(*parts, **config).astype(mx.float32)))

    assert_exact(tmp_path, save_quantized(small("llama"), tmp_path, quantize, config, "quantization"))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "double"), [("nf4", True), ("fp4", False)])
def test_a_qlora_on_its_own_base_equals_peft(kind, double, tmp_path):
    small("llama", intermediate_size=352).save_pretrained(tmp_path / "plain")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double)
    AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=config, device_map="cpu"
    ).save_pretrained(tmp_path / "base")

    def base():
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", device_map="cpu", attn_implementation="eager")
        for module in model.modules():  # on some CPUs it would change to bfloat16
            module.support_avx512bf16_for_cpu = False
        return model

    adapter = save_adapter(base(), tmp_path / "adapter", spread=0.03)
    with compile_engine.load(tmp_path / "base", compile=False, adapters={"it": adapter}) as engine:
        assert_serves(engine, "it", with_peft(base(), adapter), base())
