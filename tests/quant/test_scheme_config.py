"""Each key of a quantization config is used, known to be harmless, or refused by name."""

import json

import pytest
import transformers

from compile_engine import UnsupportedModelError
from compile_engine.quant.scheme_config import checked_config

GPTQ = {"quant_method": "gptq", "bits": 4}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4}


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"targets": [], "weights": weights}}}


@pytest.mark.parametrize(
    ("kind", "settings", "method"),
    [
        ("GPTQConfig", {"bits": 4, "dataset": "c4", "meta": {"quantizer": ["x"]}}, "gptq"),
        ("AwqConfig", {"modules_to_not_convert": ["gate"]}, "awq"),
        ("AutoRoundConfig", {}, "gptq"),
        ("FineGrainedFP8Config", {"scale_fmt": "ue8m0"}, "fp8"),
        ("Mxfp4Config", {"modules_to_not_convert": ["lm_head"]}, "mxfp4"),
        ("BitsAndBytesConfig", {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, "bitsandbytes"),
    ],
)
def test_what_transformers_writes_is_known(kind, settings, method):
    written = json.loads(json.dumps(getattr(transformers, kind)(**settings).to_dict()))
    assert checked_config(written)["quant_method"] == method


@pytest.mark.parametrize(
    ("config", "packing"),
    [
        (GPTQ, "gptq"),
        (GPTQ | {"format": "gptq_v2"}, "gptq_v2"),
        (AUTO_ROUND, "gptq"),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, "gptq"),
        (AUTO_ROUND | {"packing_format": "auto_round"}, "gptq_v2"),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, "gemm"),
    ],
)
def test_the_packing(config, packing):
    assert checked_config(config)["checkpoint_format"] == packing


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (GPTQ | {"zero_offset": 2}, "'zero_offset'"),
        (GPTQ | {"is_marlin_format": True}, "'is_marlin_format'"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_p"}, "format='gptq_p'"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "both gptq and gptq_v2"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        (GPTQ | {"adapter": {"name": "lora"}}, "'adapter'"),
        (GPTQ | {"rotation": "hadamard"}, "'rotation'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "'llm-awq'"),
        (AUTO_ROUND | {"packing_format": "auto_round:new_gptq"}, "new_gptq"),
        (AUTO_ROUND | {"backend": "auto_round:exllamav2"}, "exllamav2"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "mx_fp"),
        (AUTO_ROUND | {"spinquant_config": {"r4": True}}, "'spinquant_config'"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"rotation_config": {"size": 32}}}}, "'rotation_config'"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "'weight_scale_semantics'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "int4_awq"),
        (compressed() | {"format": "mxfp6-pack-quantized"}, "mxfp6"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (compressed(type="codebook"), "type='codebook'"),
        (compressed(sub_block_structure=[1, 16]), "'sub_block_structure'"),
        ({"bits": 4, "mode": "nvfp4"}, "mode='nvfp4'"),
        ({"bits": 4, "model.layers.0.mlp.up_proj": {"bits": 4, "global_scale": True}}, "'global_scale'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_unknown_setting_is_refused_by_name(config, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        checked_config(config)
