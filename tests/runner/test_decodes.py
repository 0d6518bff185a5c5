"""Decodes that advance a persistent batch give the tokens of those whose record is built anew."""

import threading
from unittest import mock

import pytest

import compile_engine
from compile_engine.frontend.text_stream import TextStream
from compile_engine.metadata.builder import PersistentBatch
from tests.inside import is_idle, noting_advances, worker_of
from tests.models import LENGTH, prompts, tiny
from tests.peft_adapters import trained
from tests.reference import assert_matches
from tests.zoo.shrinking import VOCAB, tiny_of


def assert_same(engine, batch, **options):
    """Returns the completions of the steps that were built anew, which have log-probabilities."""
    with noting_advances() as advanced:
        persisted = engine.generate(batch, cache_salt="persisted", **options)
    assert any(advanced)
    with noting_advances() as advanced, mock.patch.object(PersistentBatch, "can_persist", lambda plan: False):
        built = engine.generate(batch, logprobs=2, cache_salt="built", **options)
    assert not any(advanced) and is_idle(engine)
    assert [(c.token_ids, c.finish_reason) for c in persisted] == [(c.token_ids, c.finish_reason) for c in built]
    return built


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 1, "top_k": 20, "top_p": 0.9, "n": 2}], ids=str)
def test_the_same_tokens_greedy_or_sampled(llama, options):
    batch, lengths = prompts(1, 16, 17, 70), [50, 33, 2, 64]
    assert_matches(tiny("llama"), *assert_same(llama, batch, max_tokens=lengths, ignore_eos=True, **options))


def test_stop_tokens_end_the_choices_one_by_one(llama):
    completions = assert_same(llama, prompts(3), n=3, max_tokens=200, seed=0, stop_token_ids=range(12))
    assert {c.finish_reason for c in completions} == {"stop"} and len({len(c.token_ids) for c in completions}) == 3


def test_adapters_preemption_a_longer_rope_table_and_the_prefix_cache(llama_folder):
    options = {"kv_cache_tokens": 352, "long_context": {"rope_type": "linear", "factor": 2.0}}
    with compile_engine.load(llama_folder, **options) as engine:
        engine.add_adapter("it", adapted := trained(tiny("llama")))
        request = {"max_tokens": 130, "seed": 0, "ignore_eos": True}
        _, tuned, _ = assert_same(engine, prompts(40, 41, 42), adapter=[None, "it", None], **request)
        assert engine.stats().preemptions
        assert_matches(adapted, tuned)
        assert_same(engine, prompts(LENGTH - 21), **request | {"max_tokens": 50})
        (first,) = engine.generate(prompts(9), **request)
        (again,) = engine.generate(first.prompt_token_ids + first.token_ids, max_tokens=3, logprobs=2)
        assert again.num_cached_tokens == 128
        assert_matches(tiny("llama"), again)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: tiny_of("qwen3_5_text", vocab_size=VOCAB), id="recurrent"),
        pytest.param(lambda: tiny("gemma2"), id="windows"),
    ],
)
def test_several_cache_groups(make, compiled):
    model, request = make(), {"max_tokens": 75, "seed": 0, "ignore_eos": True}
    with compile_engine.load(model, compile=compiled, kv_cache_tokens=2048, max_num_batched_tokens=64) as engine:
        assert_matches(model, *assert_same(engine, prompts(5, 30, vocab=VOCAB), **request))
        (first,) = engine.generate(prompts(9, vocab=VOCAB), **request)
        (again,) = engine.generate(first.prompt_token_ids + first.token_ids, max_tokens=3, logprobs=2)
        assert again.num_cached_tokens == 80
        assert_matches(model, again)


def test_a_stream_gets_each_token_at_once_from_a_batch_that_persists(llama):
    request = {"max_tokens": 40, "seed": 3, "ignore_eos": True}
    with noting_advances() as advanced:
        streamed = [delta.token_ids for delta in llama.stream([5, 6], **request)]
    assert len(advanced[-38:]) == 38 and advanced[-38:].count(False) == 2, "a new one for each new block"
    assert streamed == [[token] for token in llama.generate([5, 6], logprobs=0, **request)[0].token_ids]


def test_logits_that_are_not_finite_fail_the_request(llama_folder, monkeypatch):
    with compile_engine.load(llama_folder, kv_cache_tokens=128) as engine:
        advance, cache = PersistentBatch.advance, worker_of(engine).runner.caches.kv[1]
        monkeypatch.setattr(PersistentBatch, "advance", lambda *args: (cache.fill_(float("nan")), advance(*args))[1])
        with noting_advances() as advanced, pytest.raises(compile_engine.CompileEngineError, match="not finite"):
            engine.generate([5, 6], max_tokens=30, ignore_eos=True)
        assert advanced == [True] and is_idle(engine)


@pytest.mark.parametrize(("stop", "thread"), [(None, "MainThread"), ("zzz", "compile_engine")])
def test_text_is_made_in_the_callers_thread_unless_it_can_end_the_request(smol, monkeypatch, stop, thread):
    threads, push = set(), TextStream.push
    monkeypatch.setattr(TextStream, "push", lambda *args: threads.add(threading.current_thread().name) or push(*args))
    (completion,) = smol.generate("Café ☕ and", max_tokens=70, temperature=0, ignore_eos=True, stop=stop)
    assert threads == {thread}
    assert completion.text == smol._client.tokenizer(None).decode(completion.token_ids)
