"""`quantization="int8"` computes exactly the model with quantized weights, and that model is nearly the same."""

import pytest
import torch

import compile_engine
from benchmarks.options import perplexity, prose
from tests.executor.threads import weight_bytes_of
from tests.inside import ops_by_layer
from tests.models import SMOL, prompts, rounded, tiny
from tests.peft_adapters import assert_serves, save_adapter, with_peft
from tests.reference import SCORED, TOLERANCE, assert_matches, error_of


@pytest.mark.slow
def test_compiled_with_adapters_on_top(llama, llama_folder, tmp_path):
    with compile_engine.load(llama_folder, quantization="int8") as engine:
        assert all(ops.count("int8_linear") == 4 and "packed_linear" not in ops for ops in ops_by_layer(engine))
        assert weight_bytes_of(engine)[0] < 0.28 * weight_bytes_of(llama)[0]
        (completion,) = engine.generate(prompts(70), max_tokens=5, **SCORED)
        assert_matches(rounded(tiny("llama")), completion)
        assert error_of(tiny("llama"), completion) > 10 * TOLERANCE
        for i, case in enumerate([{"use_dora": True}, {"target_modules": ["embed_tokens", "k_proj", "lm_head"]}]):
            # The second saves the embeddings, untrained and not quantized. That is no replacement.
            folder = save_adapter(tiny("llama"), tmp_path / str(i), **case)
            engine.add_adapter("it", folder)
            save_adapter(tiny("llama"), folder, save_embedding_layers=False, **case)
            assert_serves(engine, "it", with_peft(rounded(tiny("llama")), folder), rounded(tiny("llama")))


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral", "phimoe"])
def test_transposed_matrices_and_experts(model_type):
    with compile_engine.load(tiny(model_type, num_hidden_layers=1), quantization="int8", compile=False) as engine:
        completions = engine.generate(prompts(1, 30), max_tokens=4, **SCORED)
    assert_matches(rounded(tiny(model_type, num_hidden_layers=1)), *completions)


def test_a_row_of_zeros_and_a_16_bit_cache():
    model = tiny("llama")
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight[3] = 0
    with compile_engine.load(model, quantization="int8", kv_cache_dtype="float16", compile=False) as engine:
        assert error_of(rounded(model), *engine.generate(prompts(30), max_tokens=4, **SCORED)) < 0.02


@pytest.mark.slow
def test_perplexity_is_within_one_per_cent(smol):
    with compile_engine.load(SMOL, quantization="int8") as engine:
        assert perplexity(engine, prose()) == pytest.approx(perplexity(smol, prose()), rel=0.01)
