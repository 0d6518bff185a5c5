"""Files from llama.cpp's own converter equal the transformers models that they were made from."""

import os

import pytest
from safetensors.torch import save_file

import compile_engine
from tests.hf.gguf.files import convert
from tests.models import VOCAB, prompts
from tests.reference import SCORED, assert_matches
from tests.zoo.shrinking import tiny_of

pytestmark = [pytest.mark.slow, pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP names no tree")]

_GRANITE = {"attention_multiplier": 0.3, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16, "mscale": 1.0}
_GLM = {"num_nextn_predict_layers": 0, "use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5}
MODELS = {
    "smollm3": {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1], "layer_types": None, "use_sliding_window": False},
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "ministral3": {
        "max_position_embeddings": 256,
        "rope_parameters": _YARN | {"mscale_all_dim": 0.7, "llama_4_scaling_beta": 0.3},
    },
    "glm4_moe": _GLM,
    "qwen2_5_vl": {"use_sliding_window": False},
    "qwen3_vl": {},
    "qwen3_vl_moe": {},
}


@pytest.mark.parametrize("model_type", MODELS)
def test_a_converted_file_equals_its_model(model_type, tmp_path):
    model = tiny_of(model_type, vocab_size=VOCAB, **MODELS[model_type])
    model.save_pretrained(tmp_path)
    if model_type == "qwen3_vl_moe":  # which is published with its experts as [in, out]
        tensors = {name: each.mT if ".experts." in name else each for name, each in model.state_dict().items()}
        save_file({name: each.contiguous() for name, each in tensors.items()}, tmp_path / "model.safetensors")
    with compile_engine.load(convert(tmp_path, "f32"), compile=False, max_model_len=64) as engine:
        assert_matches(model, *engine.generate(prompts(1, 40), max_tokens=4, **SCORED))
