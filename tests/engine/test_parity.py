"""The default, compiled engine gives transformers' log-probabilities, however a request is scheduled."""

import threading
from typing import Any, NamedTuple

import pytest
import torch

import compile_engine
from tests.inside import is_idle, ops_by_layer
from tests.models import GPT2, SMOL, prompts, save_tiny, tiny
from tests.reference import SCORED, TOLERANCE, assert_matches, error_of, pretrained

BUDGET = 48
# Two models are always compiled. The others run op by op, and compiled in the slow suite.
OTHERS = (GPT2, "qwen3", "mistral")
CASES = [
    *(pytest.param((name, True), id=name) for name in (SMOL, "llama")),
    *(pytest.param((name, False), id=f"{name} uncompiled") for name in OTHERS),
    *(pytest.param((name, True), id=name, marks=pytest.mark.slow) for name in (*OTHERS, "qwen2")),
]


class Pair(NamedTuple):
    engine: Any
    reference: Any


@pytest.fixture(scope="module", params=CASES)
def pair(request, tmp_path_factory):
    name, compiled = request.param
    location = name if "/" in name else save_tiny(name, tmp_path_factory.mktemp("model"))
    with compile_engine.load(location, compile=compiled, max_num_batched_tokens=BUDGET, kv_cache_tokens=256) as engine:
        yield Pair(engine, pretrained(location))


def test_every_layer_is_rewritten(pair):
    layers = ops_by_layer(pair.engine)
    assert len(layers) == pair.reference.config.num_hidden_layers
    for ops in layers:
        assert [ops.count(each) for each in ("write_kv", "prefill_attention", "decode_attention")] == [1, 1, 1]
        assert ops.count("batched_rotary") == (0 if pair.reference.config.model_type == "gpt2" else 2)
        assert "packed_linear" in ops
        assert not {"linear", "addmm", "attention_marker", "cos", "sin"} & set(ops)


@pytest.mark.parametrize("length", [1, 2, 16, 33])
def test_alone(pair, length):
    assert_matches(pair.reference, *pair.engine.generate(prompts(length, seed=length), max_tokens=8, **SCORED))


def test_in_a_mixed_batch(pair):
    """The first prompts are decoding while the later ones are still in prefill."""
    completions = pair.engine.generate(prompts(3, 1, 40, 17, 45, seed=1), max_tokens=9, **SCORED)
    assert_matches(pair.reference, *completions)


def test_chunked(pair):
    assert_matches(pair.reference, *pair.engine.generate(prompts(3 * BUDGET + 1, seed=2), max_tokens=4, **SCORED))


def test_on_a_prefix_hit(pair):
    shared, first, second = prompts(50, 7, 9, seed=3)
    pair.engine.generate(shared + first, max_tokens=1)
    before = pair.engine.stats().prefix_hit_tokens
    completions = pair.engine.generate([shared + second, shared[:48]], max_tokens=6, logprobs=3)
    assert [each.num_cached_tokens for each in completions] == [48, 32]
    assert pair.engine.stats().prefix_hit_tokens - before == 80
    assert_matches(pair.reference, *completions)
    # The cache holds no logits, so scoring the prompt must not skip it.
    assert_matches(pair.reference, *pair.engine.generate(shared + second, max_tokens=2, **SCORED))


def test_after_preemption(pair):
    """All nine fit at first. Later they need more than the pool's 16 blocks, even if a window frees some."""
    before = pair.engine.stats().preemptions
    completions = pair.engine.generate(prompts(*range(4, 13), seed=4), max_tokens=30, **SCORED)
    assert pair.engine.stats().preemptions > before
    assert_matches(pair.reference, *completions)
    assert is_idle(pair.engine)


def test_greedy_tokens_are_those_of_transformers(pair):
    (prompt,) = prompts(12, seed=5)
    expected = pair.reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12, eos_token_id=None)
    (completion,) = pair.engine.generate(prompt, max_tokens=12, temperature=0, ignore_eos=True)
    assert completion.token_ids == expected[0, 12:].tolist()


def test_the_comparison_notices_a_lost_window():
    with compile_engine.load(tiny("mistral", sliding_window=None), compile=False) as engine:
        (completion,) = engine.generate(prompts(40), max_tokens=2, **SCORED)
    assert error_of(tiny("mistral"), completion) > 10 * TOLERANCE


@pytest.mark.parametrize("options", [{"compile": False}, {"backend": "eager"}, {"backend": "inductor"}], ids=str)
def test_the_other_compilers_agree(llama, llama_folder, options):
    batch = prompts(1, 5, 70, 33)
    with compile_engine.load(llama_folder, max_num_batched_tokens=BUDGET, **options) as engine:
        completions = engine.generate(batch, max_tokens=8, **SCORED)
        assert ("async_compile" in engine.explain().html()) == (options.get("backend") == "inductor")
    assert_matches(pretrained(llama_folder), *completions)
    for ours, default in zip(completions, llama.generate(batch, max_tokens=8, **SCORED), strict=True):
        assert ours.token_ids == default.token_ids
        assert ours.logprobs == pytest.approx(default.logprobs, abs=1e-4)


def test_threads_share_the_engine(llama, llama_folder):
    results = {}

    def call(seed):
        results[seed] = llama.generate(prompts(5 + seed, 30, seed=seed), max_tokens=20, **SCORED)

    threads = [threading.Thread(target=call, args=(seed,)) for seed in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in range(6):
        assert [each.prompt_token_ids for each in results[seed]] == prompts(5 + seed, 30, seed=seed)
        assert_matches(pretrained(llama_folder), *results[seed])
