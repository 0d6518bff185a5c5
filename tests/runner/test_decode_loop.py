"""Decode steps that run in C++, several in a call, give the tokens of those that Python drives one by one."""

import threading

import pytest

import compile_engine
from compile_engine.frontend.generation import GenerationState
from compile_engine.ops.cpu.chain import Chain
from tests.inside import is_idle, worker_of
from tests.models import LENGTH, prompts, tiny
from tests.peft_adapters import trained
from tests.reference import assert_matches
from tests.zoo.shrinking import VOCAB, tiny_of


@pytest.fixture
def calls(monkeypatch):
    """For each call: its batch, the steps that it was offered, and those that it ran."""
    seen, decode = [], Chain.decode

    def noting(self, batch, settings, *rest):
        rows, result = len(batch.advancing[0]), decode(self, batch, settings, *rest)
        seen.append((batch, len(settings) // 6 // rows, len(result[0]) // rows))
        return result

    monkeypatch.setattr(Chain, "decode", noting)
    return seen


def assert_same(engine, calls, batch, **options):
    """Log-probabilities need Python at each step. Returns the completions that have them."""
    looped = engine.generate(batch, cache_salt="looped", **options)
    assert max(ran for _, _, ran in calls) > 1
    calls.clear()
    scored = engine.generate(batch, logprobs=2, cache_salt="scored", **options)
    assert not calls and is_idle(engine)
    assert [(c.token_ids, c.finish_reason) for c in looped] == [(c.token_ids, c.finish_reason) for c in scored]
    return scored


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 1, "top_k": 20, "top_p": 0.9, "n": 2}], ids=str)
def test_the_same_tokens_greedy_or_sampled(llama, calls, options):
    batch, lengths = prompts(1, 16, 17, 70), [50, 33, 2, 64]
    assert_matches(tiny("llama"), *assert_same(llama, calls, batch, max_tokens=lengths, ignore_eos=True, **options))


def test_a_stop_token_ends_the_call(llama, calls):
    completions = assert_same(llama, calls, prompts(3), n=3, max_tokens=200, seed=0, stop_token_ids=range(12))
    assert {c.finish_reason for c in completions} == {"stop"} and len({len(c.token_ids) for c in completions}) == 3


def test_adapters_preemption_a_longer_rope_table_and_the_prefix_cache(llama_folder, calls):
    options = {"kv_cache_tokens": 352, "long_context": {"rope_type": "linear", "factor": 2.0}}
    with compile_engine.load(llama_folder, **options) as engine:
        engine.add_adapter("it", adapted := trained(tiny("llama")))
        request = {"max_tokens": 130, "seed": 0, "ignore_eos": True}
        _, tuned, _ = assert_same(engine, calls, prompts(40, 41, 42), adapter=[None, "it", None], **request)
        assert engine.stats().preemptions
        assert_matches(adapted, tuned)
        assert_same(engine, calls, prompts(LENGTH - 21), **request | {"max_tokens": 50})
        (first,) = engine.generate(prompts(9), **request)
        (again,) = engine.generate(first.prompt_token_ids + first.token_ids, max_tokens=3, logprobs=2)
        assert again.num_cached_tokens == 128
        assert_matches(tiny("llama"), again)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: tiny_of("qwen3_5_text", vocab_size=VOCAB), id="recurrent"),
        pytest.param(lambda: tiny("gemma2"), id="windows", marks=pytest.mark.slow),
    ],
)
def test_several_cache_groups(make, calls):
    model, request = make(), {"max_tokens": 75, "seed": 0, "ignore_eos": True}
    with compile_engine.load(model, kv_cache_tokens=2048, max_num_batched_tokens=64) as engine:
        assert_matches(model, *assert_same(engine, calls, prompts(5, 30, vocab=VOCAB), **request))
        (first,) = engine.generate(prompts(9, vocab=VOCAB), **request)
        (again,) = engine.generate(first.prompt_token_ids + first.token_ids, max_tokens=3, logprobs=2)
        assert again.num_cached_tokens == 80
        assert_matches(model, again)


def test_a_stream_gets_each_token_at_once_from_a_batch_that_persists(llama, calls):
    request = {"max_tokens": 40, "seed": 3, "ignore_eos": True}
    streamed = [delta.token_ids for delta in llama.stream([5, 6], **request)]
    assert [offered for _, offered, _ in calls] == [1] * 39
    assert len({id(batch) for batch, _, _ in calls}) == 3, "a new one for each new block"
    assert streamed == [[token] for token in llama.generate([5, 6], logprobs=0, **request)[0].token_ids]


def test_a_command_ends_the_call_after_one_step(llama, calls, monkeypatch):
    decode = Chain.decode
    monkeypatch.setattr(Chain, "decode", lambda *args: llama._client.core.call_soon(id) or decode(*args))
    llama.generate([5, 6], max_tokens=30, ignore_eos=True)
    assert calls[0][1:] == (16, 1) and len(calls) == 29


def test_logits_that_are_not_finite_fail_the_request(llama_folder, calls, monkeypatch):
    with compile_engine.load(llama_folder, kv_cache_tokens=128) as engine:
        decode, cache = Chain.decode, worker_of(engine).runner._caches[1]
        monkeypatch.setattr(Chain, "decode", lambda *args: (cache.fill_(float("nan")), decode(*args))[1])
        with pytest.raises(compile_engine.CompileEngineError, match="not finite"):
            engine.generate([5, 6], max_tokens=30)
        assert calls[0][2] == 1 and is_idle(engine)


@pytest.mark.parametrize(("stop", "thread"), [(None, "MainThread"), ("zzz", "compile_engine")])
def test_text_is_made_in_the_callers_thread_unless_it_can_end_the_request(smol, monkeypatch, stop, thread):
    threads, push = set(), GenerationState._push_token
    monkeypatch.setattr(
        GenerationState, "_push_token", lambda *args: threads.add(threading.current_thread().name) or push(*args)
    )
    (completion,) = smol.generate("Café ☕ and", max_tokens=70, temperature=0, ignore_eos=True, stop=stop)
    assert threads == {thread}
    assert completion.text == smol._client.tokenizer(None).decode(completion.token_ids)
