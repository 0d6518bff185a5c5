"""The whole engine on the Triton kernels, against transformers and PEFT in float32."""

import copy
import gc
import warnings

import pytest
import torch
import transformers

from tests.gpu.device import DTYPES, INTERPRETED, load, needs_gpu
from tests.inside import model_of, ops_by_layer, worker_of
from tests.models import prompts, rounded, tiny, with_weights_in_groups
from tests.reference import SCORED, TOLERANCE, assert_matches, error_of, logprobs_of
from tests.zoo.shrinking import VOCAB, tiny_of

X2 = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
SMALL = {"max_num_batched_tokens": 40, "max_num_seqs": 4, "kv_cache_tokens": 512}


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow if INTERPRETED else ())])
def test_mixed_adapters(compiled):
    pytest.importorskip("peft")
    from tests.peft_adapters import trained

    def llama(**settings):
        return tiny("llama", num_hidden_layers=2, **settings)

    references = {
        None: llama(),
        "plain": trained(llama(), 1, target_modules=["q_proj", "v_proj", "embed_tokens"], r=20),
        "long": trained(llama(rope_parameters=X2), 2, use_dora=True, modules_to_save=["input_layernorm", "lm_head"]),
    }
    with load(llama(), compile=compiled, **SMALL) as engine, torch.compiler.set_stance("fail_on_recompile"):
        assert all(
            {"linear", "add_sorted_lora"} <= {*ops} and "packed_linear" not in ops for ops in ops_by_layer(engine)
        )
        assert_matches(llama(), *engine.generate(prompts(2), max_tokens=2, **SCORED))
        version = model_of(engine).weights.version
        engine.add_adapter("plain", references["plain"])
        engine.generate(prompts(1), "plain", max_tokens=1)
        assert model_of(engine).weights.version == version, "it fits the reserved memory, so the graphs hold"
        engine.add_adapter("long", references["long"])
        completions = engine.generate(prompts(3, 1, 50), [*references], max_tokens=4, **SCORED)
    for reference, completion in zip(references.values(), completions, strict=True):
        assert_matches(reference, completion)
    assert min(error_of(llama(), each) for each in completions[1:]) > 0.01


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(each, marks=pytest.mark.slow) for each in ("gemma2", "mixtral")]
    if INTERPRETED
    else ["gemma2", "mixtral", "gpt2", "qwen2", "qwen3", "mistral"],
)
def test_other_models(model_type):
    model = tiny(model_type, num_hidden_layers=2)
    with load(model, compile=not INTERPRETED, **SMALL) as engine:
        assert_matches(model, *engine.generate(prompts(1, 45), max_tokens=3, **SCORED))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "model_type",
    [pytest.param(each, marks=pytest.mark.slow if INTERPRETED else ()) for each in ("kimi_linear", "falcon_h1")],
)
def test_recurrent_layers_and_latent_attention_with_an_adapter(model_type, compiled):
    pytest.importorskip("peft")
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers is too old")
    from tests.peft_adapters import trained

    targets = ["q_proj", "kv_b_proj", "in_proj"]
    references = {None: tiny_of(model_type), "it": trained(tiny_of(model_type), target_modules=targets)}
    with load(references[None], compile=compiled, **SMALL) as engine:
        engine.add_adapter("it", references["it"])
        completions = engine.generate(prompts(1, 19, vocab=VOCAB), [*references], max_tokens=3, **SCORED)
    for reference, completion in zip(references.values(), completions, strict=True):
        assert_matches(reference, completion)


@pytest.mark.parametrize("model_type", [pytest.param("mixtral", marks=pytest.mark.slow if INTERPRETED else ())])
def test_8_bit_weights(model_type):
    with load(tiny(model_type, num_hidden_layers=1), compile=not INTERPRETED, quantization="int8", **SMALL) as engine:
        completions = engine.generate(prompts(1, 35), max_tokens=2, **SCORED)
    assert_matches(rounded(tiny(model_type, num_hidden_layers=1)), *completions)


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_16_bits_are_no_further_from_float32_than_transformers_is(dtype):
    exact = tiny("llama").to(dtype).float()
    narrow = copy.deepcopy(exact).to(dtype)
    with load(narrow) as engine:
        completions = engine.generate(prompts(3, 100, 40), max_tokens=8, **SCORED)
    sequences = [each.prompt_token_ids + each.token_ids for each in completions]
    theirs = max(
        float((logprobs_of(narrow, each).float() - logprobs_of(exact, each)).abs().max()) for each in sequences
    )
    assert max(error_of(exact, each) for each in completions) <= theirs


@needs_gpu
def test_steps_replay_graphs_and_never_wait_for_the_whole_stream():
    with load(tiny("llama"), max_num_seqs=16) as engine:
        graphs = worker_of(engine).runner.graphs
        captures = graphs.captures
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            engine.generate(prompts(3, 20, 9), max_tokens=12, top_k=9, logprobs=2, presence_penalty=1, ignore_eos=True)
            torch.cuda.set_sync_debug_mode("default")
        assert not any("called a synchronizing" in str(each.message) for each in caught)
        assert graphs.captures == captures > 0


@needs_gpu
def test_a_profile_has_the_time_per_op():
    with load(tiny("llama"), **SMALL) as engine, engine.profile() as profile:
        engine.generate(prompts(3), max_tokens=4, ignore_eos=True)
    assert min(profile.ops[name] for name in ("decode_attention", "write_kv", "linear", "sample_tokens")) > 0


@needs_gpu
def test_gpu_memory_utilization():
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    with load(tiny("llama", max_position_embeddings=2**20), gpu_memory_utilization=0.2):
        assert 0.15 < (free - torch.cuda.mem_get_info()[0]) / total < 0.21


@needs_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensor_parallelism():
    with load(tiny("llama"), tensor_parallel_size=2, **SMALL) as engine:
        assert_matches(tiny("llama"), *engine.generate(prompts(3, 50), max_tokens=8, logprobs=3, temperature=0))


def test_an_fp8_cache():
    model = tiny("llama", num_hidden_layers=1)
    with load(model, compile=False, kv_cache_dtype="fp8", **SMALL) as engine:
        assert TOLERANCE < error_of(model, *engine.generate(prompts(9), max_tokens=2, **SCORED)) < 0.15


@needs_gpu
def test_closing_returns_the_devices_memory():
    gc.collect()
    torch.cuda.empty_cache()  # of what earlier tests held past their engines
    free = torch.cuda.mem_get_info()[0]
    with load(tiny("llama")):
        assert torch.cuda.mem_get_info()[0] < free / 2
    assert torch.cuda.mem_get_info()[0] > free * 0.9


@pytest.mark.parametrize("model_type", [pytest.param("mixtral", marks=pytest.mark.slow if INTERPRETED else ())])
def test_int4_with_experts(model_type):
    model = tiny(model_type, num_hidden_layers=1, num_local_experts=2)
    with load(model, compile=False, quantization="int4", **SMALL) as engine:
        assert_matches(with_weights_in_groups(model, 4), *engine.generate(prompts(5), max_tokens=2, **SCORED))


@pytest.mark.parametrize(
    "model_type", [pytest.param(each, marks=pytest.mark.slow if INTERPRETED else ()) for each in ("gemma3", "qwen3_vl")]
)
def test_images(model_type, tmp_path):
    for name in ("PIL", "greenlet"):
        pytest.importorskip(name)
    from tests.zoo.image_models import picture, save_tiny
    from tests.zoo.image_trial import GREEDY, image_error_of, reference_in, turn

    processor, chat = save_tiny(model_type, tmp_path), [turn("Look: ", picture(0), "What?")]
    with load(tmp_path, compile=not INTERPRETED, **SMALL) as engine:
        (completion,) = engine.chat(chat, max_tokens=3, **GREEDY)
    assert image_error_of(reference_in(tmp_path), processor, chat, completion) < TOLERANCE
