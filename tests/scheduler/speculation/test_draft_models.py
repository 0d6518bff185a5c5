"""A draft model changes how many steps a completion takes, and nothing else.

A drafter that is given the wrong context only makes the engine slow, so each test also asserts its acceptance. Where
the drafter is the served model itself, that must be total.
"""

import functools
import gc
import json
import weakref
from unittest import mock
from urllib.request import urlopen

import pytest
import torch
from transformers import AutoTokenizer

import compile_engine
from compile_engine.errors import CompileEngineError, RequestError
from compile_engine.executor.worker import Worker
from compile_engine.scheduler.speculation.draft import Match, NgramProposer
from tests import models
from tests.executor.threads import load_on_threads
from tests.inside import is_idle, load_as_for_a_gpu, worker_of
from tests.models import GPT2, LENGTH, SMOL, tiny
from tests.passes.shallow import shallow
from tests.peft_adapters import trained
from tests.reference import assert_matches
from tests.replaying import Replaying
from tests.scheduler.speculation.drafting import drafting_freely
from tests.zoo import shrinking

prompts = functools.partial(models.prompts, vocab=min(models.VOCAB, shrinking.VOCAB))
OPTIONS = {"ignore_eos": True, "logprobs": 2, "max_tokens": 40}
UNCOMPILED = {"compile": False, "kv_cache_tokens": 1024}
LONG = {"long_context": {"rope_type": "linear", "factor": 2.0}}


@pytest.fixture(autouse=True)
def without_ngrams():
    """A random model's n-gram drafts are often wrong, and would blur the acceptance."""
    with mock.patch.object(NgramProposer, "propose", lambda *_: Match(0, ())):
        yield


def load(model, speculative, load=compile_engine.load, **options):
    return drafting_freely(load(model, speculative=speculative, **UNCOMPILED | options))


def acceptance(engine, plain, batch, **options):
    """Checks that both engines give the same, and returns the share of drafts that were right."""
    before = engine.stats()
    completions = engine.generate(batch, **OPTIONS | options)
    for ours, expected in zip(completions, plain.generate(batch, **OPTIONS | options), strict=True):
        assert (ours.token_ids, ours.finish_reason) == (expected.token_ids, expected.finish_reason)
        assert ours.logprobs == pytest.approx(expected.logprobs, abs=1e-5)
    after = engine.stats()
    assert is_idle(engine)
    num_drafts = after.draft_tokens - before.draft_tokens
    assert num_drafts > sum(len(completion.token_ids) for completion in completions) / 5
    return (after.accepted_draft_tokens - before.accepted_draft_tokens) / num_drafts


@pytest.fixture(scope="module")
def plain():
    with compile_engine.load(tiny("llama"), speculative="off", **UNCOMPILED, **LONG) as engine:
        yield engine


@pytest.fixture(scope="module")
def twinned():
    with load(tiny("llama"), tiny("llama"), kv_cache_tokens=320, **LONG) as engine:
        yield engine


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"seed": 1},
        {"seed": 2, "top_p": 0.8, "n": 2},
        {"seed": 3, "frequency_penalty": 0.5, "logit_bias": {7: 3}},
    ],
    ids=str,
)
def test_a_twin_is_always_right_greedy_or_sampled(twinned, plain, options):
    assert acceptance(twinned, plain, prompts(3, 37), **options) == 1


def test_a_twin_is_right_after_preemption_and_a_prefix_hit(twinned, plain):
    before = twinned.stats()
    for _ in range(2):
        assert acceptance(twinned, plain, prompts(40, 41, 42, seed=3), max_tokens=100, seed=0) == 1
    assert twinned.stats().preemptions > before.preemptions
    assert twinned.stats().prefix_hit_tokens > before.prefix_hit_tokens
    drafter_caches = twinned._client.thread.loop.scheduler.drafter.model.caches._caches
    assert drafter_caches.pool.num_held == 0


def test_drafts_stop_at_the_end_of_the_drafters_context(twinned, plain):
    assert acceptance(twinned, plain, prompts(LENGTH - 30), max_tokens=60, temperature=0) == 1


def test_the_metrics_count_the_drafts(twinned):
    twinned.generate(prompts(5), **OPTIONS)
    stats = twinned.stats()
    with twinned.serve(port=0, block=False) as server:
        text = urlopen(server.url.removesuffix("/v1") + "/metrics").read().decode()
    assert f"compile_engine_draft_tokens_total {stats.draft_tokens}.0" in text
    assert f"compile_engine_accepted_draft_tokens_total {stats.accepted_draft_tokens}.0" in text


def failing(engine):
    model = engine._client.thread.loop.scheduler.drafter.model
    return mock.patch.object(model, "_run", side_effect=MemoryError("no room"))


def test_a_draft_model_that_fails_is_given_up_and_fails_no_request(plain, caplog):
    with load(tiny("llama"), tiny("llama")) as engine, failing(engine) as run:
        for batch in prompts(50, 9, seed=8):
            (ours,) = engine.generate(batch, **OPTIONS, seed=0)
            assert ours.token_ids == plain.generate(batch, **OPTIONS, seed=0)[0].token_ids
        assert run.call_count == 1
        assert is_idle(engine)
    assert "no room" in caplog.text


def test_a_copy_that_fails_in_the_served_caches_fails_its_step_and_no_later_one(plain):
    with load(tiny("llama"), "self") as engine:
        with failing(engine), pytest.raises(CompileEngineError, match="no room"):
            engine.generate(prompts(50, seed=8), **OPTIONS)
        assert acceptance(engine, plain, prompts(50, seed=8), temperature=0) > 0


@pytest.mark.parametrize("vocab_size", [150, 300])
def test_a_wrong_drafter_with_another_vocabulary_changes_nothing(plain, vocab_size):
    options = {"seed": 0, "repetition_penalty": 1.3, "logit_bias": {205: 4}, "allowed_token_ids": range(20, 210)}
    with load(tiny("llama"), tiny("llama", seed=1, num_hidden_layers=1, vocab_size=vocab_size)) as engine:
        ours = engine.generate(prompts(30, 9), **OPTIONS, **options)
        assert engine.stats().accepted_draft_tokens < engine.stats().draft_tokens / 4
    expected = plain.generate(prompts(30, 9), **OPTIONS, **options)
    assert [each.token_ids for each in ours] == [each.token_ids for each in expected]


def test_windows_and_a_prompt_that_takes_the_drafter_several_steps():
    options = {"max_num_batched_tokens": 16}
    with load(tiny("gemma2"), tiny("gemma2"), **options) as engine, load(tiny("gemma2"), "off", **options) as plain:
        assert acceptance(engine, plain, prompts(70, 3), max_tokens=60, seed=0) == 1


def test_it_drafts_again_once_an_overlapped_batch_has_shrunk(plain):
    batch = prompts(*[4] * 14, seed=2)
    with load(tiny("llama"), tiny("llama"), async_scheduling=True, kv_cache_tokens=2048) as engine:
        with mock.patch.object(Worker, "results", autospec=True, side_effect=Worker.results) as results:
            ours = engine.generate(batch, seed=0, max_tokens=200, stop_token_ids=range(3, 12), logprobs=1)
        stats = engine.stats()
    expected = plain.generate(batch, seed=0, max_tokens=200, stop_token_ids=range(3, 12), logprobs=1)
    assert [each.token_ids for each in ours] == [each.token_ids for each in expected]
    assert results.called and stats.accepted_draft_tokens > 0.5 * stats.draft_tokens > 0


def test_closing_frees_the_draft_model():
    engine = load(tiny("llama"), tiny("llama"))
    executor = engine._client.thread.loop.scheduler.drafter.model.close.__self__
    draft_model = weakref.ref(executor.worker.model)
    engine.generate(prompts(5), **OPTIONS)
    engine.close()
    gc.collect()
    assert draft_model() is None


def on_the_4_bit_grid(model):
    """Returns a model that its own 4-bit copy equals, but for the rounding of activations."""
    return models.with_weights_in_groups(model, bits=4)


@pytest.mark.parametrize(
    "loader",
    [
        compile_engine.load,
        functools.partial(load_as_for_a_gpu, capture=Replaying),
        functools.partial(load_on_threads, ranks=2),
    ],
    ids=["alone", "graphs", "ranks"],
)
def test_the_models_own_copy_follows_each_adapter_and_its_rope_table(loader):
    def base():
        # A rank's shard holds whole groups of weights.
        return on_the_4_bit_grid(tiny("llama", num_hidden_layers=2, intermediate_size=128))

    adapted = trained(base(), spread=0.3, modules_to_save=["post_attention_layernorm"])
    scaling = {"rope_type": "linear", "factor": 4.0}
    with load(base(), "self", loader, num_speculative_tokens=3) as engine, load(base(), "off") as plain:
        for each in (engine, plain):
            each.add_adapter("strong", adapted)
            each.add_adapter("long", adapted, rope_parameters=scaling)
        for adapter in (None, "strong", "long"):
            assert acceptance(engine, plain, prompts(20), adapter=adapter, temperature=0) > 0.7, adapter
        assert acceptance(engine, plain, prompts(20, 30), adapter=["long", None], temperature=0) > 0.7
        # A random model's probabilities are so flat that the rounding of activations moves many a sample.
        assert acceptance(engine, plain, prompts(20, 30), adapter=["long", None], seed=1) > 0.5
        assert_matches(adapted, *engine.generate(prompts(9), "strong", **OPTIONS))


@pytest.fixture(scope="module")
def hybrid():
    model = on_the_4_bit_grid(shallow("qwen3_5_text", 2, max_position_embeddings=2048))
    with load(model, "off", max_num_batched_tokens=64) as plain:
        yield model, plain


@pytest.mark.parametrize("drafter", ["twin", "self", "wrong"])
def test_recurrent_layers_take_back_wrong_drafts(hybrid, drafter):
    model, plain = hybrid
    noisy = shallow("qwen3_5_text", 2, max_position_embeddings=2048)
    least, most = {"twin": (1, 1), "self": (0.7, 1), "wrong": (0.05, 0.7)}[drafter]
    source = {"twin": model, "self": "self", "wrong": noisy}[drafter]
    with load(model, source, max_num_batched_tokens=64, state_cache_slots=12) as engine:
        for states in worker_of(engine).runner.caches.states:
            states.fill_(torch.nan)
        assert least <= acceptance(engine, plain, prompts(70, 2), temperature=0) <= most
        # The next turn resumes from a checkpoint among the generated tokens, whose tape it may have to replay.
        for seed in range(4):
            (first,) = engine.generate(prompts(20 + seed, seed=seed), seed=0, **OPTIONS)
            (second,) = engine.generate(first.prompt_token_ids + first.token_ids + [5, 6], **OPTIONS)
            assert second.num_cached_tokens == 48
            assert_matches(model, first, second)


@pytest.mark.slow
def test_a_start_with_drafts_never_takes_the_stored_trace_of_one_without(tmp_path):
    """Only the first has tapes. Each start is compiled, and the last is warm."""
    model = shallow("qwen3_5_text", 2)
    model.save_pretrained(tmp_path)
    for speculative in (None, "self", "self"):
        with compile_engine.load(tmp_path, speculative=speculative, compile=True, kv_cache_tokens=512) as engine:
            if speculative:
                drafting_freely(engine)
            assert_matches(model, *engine.generate(prompts(20, 3), temperature=0, **OPTIONS))
            stats = engine.stats()
            assert not speculative or 0 < stats.accepted_draft_tokens < stats.draft_tokens


def test_a_real_model_drafts_under_a_grammar(smol):
    schema = {"type": "object", "properties": {"city": {"type": "string"}, "river": {"type": "string"}}}
    schema |= {"required": ["city", "river"], "additionalProperties": False}
    chat = [{"role": "user", "content": "Name the capital of France and its river."}]
    options = {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}, "seed": 0}
    with drafting_freely(compile_engine.load(SMOL, speculative=SMOL, kv_cache_tokens=512)) as engine:
        (ours,) = engine.chat(chat, logprobs=1, **options)
        stats = engine.stats()
    (expected,) = smol.chat(chat, logprobs=1, **options)
    assert (ours.token_ids, ours.logprobs) == (expected.token_ids, expected.logprobs)
    assert json.loads(ours.text).keys() == {"city", "river"}
    assert stats.accepted_draft_tokens == stats.draft_tokens > len(ours.token_ids) / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative": "ngrams"}, "speculative must be 'off', 'auto', 'ngram', 'mtp', 'self', or a draft model's"),
        ({"speculative": 3}, "speculative must be"),
        ({"speculative": "./missing"}, "speculative names a draft model, which cannot be used: .*missing"),
        ({"num_speculative_tokens": 3, "speculative": "off"}, "is not supported with speculative=.off."),
        ({"speculative": "self", "debug": True, "compile": True}, "draft model is not supported with debug"),
        ({"speculative": "self", "warmup_shapes": [8]}, "draft model is not supported with warmup_shapes"),
        ({"speculative": "self", "attention_data_parallel_size": 2}, "not supported with attention_data_parallel"),
        ({"speculative": "self", "quantization": "int4"}, "quantized already"),
    ],
    ids=str,
)
def test_refusals(options, message):
    with pytest.raises(CompileEngineError, match=message):
        compile_engine.load(tiny("llama"), **UNCOMPILED | options)


def test_a_draft_model_that_generates_nothing_is_refused():
    with pytest.raises(RequestError, match="cannot be used: llama generates no text"):
        compile_engine.load(tiny("llama"), speculative=tiny("llama").model, **UNCOMPILED)


def test_another_tokenizer_is_refused(tmp_path):
    for name, location in (("served", SMOL), ("draft", GPT2)):
        tiny("llama").save_pretrained(tmp_path / name)
        AutoTokenizer.from_pretrained(location).save_pretrained(tmp_path / name)
    with pytest.raises(RequestError, match=r"draft has another vocabulary: .* tokens differ"):
        compile_engine.load(tmp_path / "served", speculative=tmp_path / "draft", **UNCOMPILED)
