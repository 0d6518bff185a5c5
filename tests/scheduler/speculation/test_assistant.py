"""An assistant gives transformers' drafts, and a trained one is accepted. No published one can be downloaded."""

import json
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

import compile_engine
from compile_engine.errors import CompileEngineError
from compile_engine.metadata.graph_inputs import KVCache
from compile_engine.scheduler.speculation.assistant_caches import AssistantCaches
from compile_engine.scheduler.speculation.draft import Match, NgramProposer
from tests.executor.threads import load_on_threads
from tests.inside import is_idle, load_as_for_a_gpu, worker_of
from tests.models import SMOL, prompts, tiny
from tests.peft_adapters import trained
from tests.reference import assert_matches
from tests.replaying import Replaying
from tests.scheduler.speculation import assistants
from tests.scheduler.speculation.assistants import FULL, SLIDING, assistant_for, config_for, served_model
from tests.scheduler.speculation.drafting import drafting_freely

PROMPT, OTHER_PROMPT = prompts(13, 37, vocab=100)
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 1, "max_tokens": 30}
OPTIONS = {"compile": False, "kv_cache_tokens": 512, "max_num_batched_tokens": 16}
NUM_DRAFTS = 3
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_ngrams():
    with mock.patch.object(NgramProposer, "propose", lambda *_: Match(0, ())):
        yield


def load(model, assistant, folder, load=compile_engine.load, **options):
    assistant.save_pretrained(folder / "assistant")
    options = OPTIONS | {"num_speculative_tokens": NUM_DRAFTS} | options
    return drafting_freely(load(model, speculative=folder / "assistant", **options))


def trained_for(model, *args, **settings):
    token_ids = list(PROMPT)
    with torch.no_grad():
        for _ in range(GREEDY["max_tokens"] + NUM_DRAFTS):
            token_ids.append(int(model(torch.tensor([token_ids]), use_cache=False).logits[0, -1].argmax()))
    return assistants.train(assistant_for(model, *args, **settings), model, token_ids)


@contextmanager
def noting_drafts():
    """Yields, for each sequence so far, the assistant's drafts with their log-probabilities."""
    noted = defaultdict(list)
    guesses = AssistantCaches.guesses

    def noting(caches, draft, result):
        noted[tuple(draft.sequence.token_ids)] += guesses(caches, draft, result)
        return guesses(caches, draft, result)

    with mock.patch.object(AssistantCaches, "guesses", noting):
        yield noted


def assert_drafts_like(assistant, model, engine, batch, **options):
    with noting_drafts() as noted:
        completions = engine.generate(batch, **GREEDY | options)
    assert_matches(model, *completions)
    assert len(noted) > 5 and max(map(len, noted.values())) > 1
    for known_ids, drafts in noted.items():
        expected = assistants.drafts_of(assistant, model, known_ids, len(drafts))
        assert [token_id for token_id, _ in drafts] == [token_id for token_id, _ in expected]
        assert [logprob for _, logprob in drafts] == pytest.approx([logprob for _, logprob in expected], abs=1e-3)
    return completions


def assert_is_accepted(engine):
    stats = engine.stats()
    assert stats.accepted_draft_tokens > 0.9 * stats.draft_tokens > 10


def assert_is_right(assistant, model, engine):
    assert_drafts_like(assistant, model, engine, [PROMPT])
    assert_is_accepted(engine)
    # It has not learned these, so its drafts depend on every key, and many are taken back.
    assert_drafts_like(assistant, model, engine, [OTHER_PROMPT, PROMPT[:5]])
    (completion,) = assert_drafts_like(assistant, model, engine, [OTHER_PROMPT])
    assert completion.num_cached_tokens == 32


@pytest.fixture(scope="module")
def assisted(tmp_path_factory):
    """All heads have one size, so the sliding layers free their blocks. The last layer shares another's keys."""
    model = served_model(layer_types=(SLIDING, SLIDING, FULL, FULL), global_head_dim=16, num_kv_shared_layers=1)
    assistant = trained_for(model, use_ordered_embeddings=True)
    with load(model, assistant, tmp_path_factory.mktemp("assisted"), kv_cache_tokens=160) as engine:
        yield assistant, model, engine


def test_it_drafts_as_transformers_does(assisted):
    assert_is_right(*assisted)


def test_it_drafts_after_preemption(assisted):
    assistant, model, engine = assisted
    before = engine.stats().preemptions
    assert_drafts_like(assistant, model, engine, prompts(9, 10, 11, 12, seed=1, vocab=100), max_tokens=45)
    assert engine.stats().preemptions > before
    assert is_idle(engine)


def test_a_pass_changes_no_block_and_the_embeddings_are_held_once(assisted):
    _, _, engine = assisted
    worker = worker_of(engine)
    run = worker.drafter.run

    def checked(plan):
        before = [cache.clone() for cache in worker.runner.caches.kv]
        results = run(plan)
        assert all(map(torch.equal, before, worker.runner.caches.kv))
        return results

    with mock.patch.object(worker.drafter, "run", side_effect=checked) as passes:
        engine.generate([OTHER_PROMPT, OTHER_PROMPT], seed=0, max_tokens=20)
    assert passes.called
    own, served = worker.drafter.model, worker.model
    assert not any("write_kv" in target for subgraph in own.spec.subgraphs for target, *_ in subgraph.ops)
    assert all(own.weights[cache] is served.weights[cache] for cache in own.weights.specs(KVCache))
    (embeddings,) = (weight for weight in own.spec.weights if weight.names == ("served_embeddings.weight",))
    assert any(own.weights[embeddings] is served.weights[weight] for weight in served.spec.weights)


@slow
@pytest.mark.parametrize(
    ("model_type", "assistant_type", "ordered", "loader", "options"),
    [
        ("gemma4", "gemma4_assistant", True, compile_engine.load, {"compile": True}),
        ("gemma4_unified", "gemma4_unified_assistant", False, compile_engine.load, {}),
        ("gemma4_unified_text", "gemma4_unified_assistant", True, partial(load_as_for_a_gpu, capture=Replaying), {}),
        ("gemma4_text", "gemma4_assistant", False, partial(load_on_threads, ranks=2), {}),
        ("gemma4", "gemma4_assistant", True, compile_engine.load, {"tensor_parallel_size": 2}),
    ],
    ids=["compiled", "unified", "graphs", "ranks on threads", "ranks in processes"],
)
def test_other_models_and_ways_to_run(model_type, assistant_type, ordered, loader, options, tmp_path):
    model = served_model(model_type)
    model.save_pretrained(tmp_path / "model")
    assistant = trained_for(model, assistant_type, use_ordered_embeddings=ordered)
    with load(tmp_path / "model", assistant, tmp_path, loader, **options) as engine:
        assert_is_right(assistant, model, engine)


@slow
def test_a_cached_trace_serves_only_models_with_the_same_cache_slots(tmp_path):
    for layer_types in ((SLIDING, FULL, FULL), (FULL, SLIDING, FULL)):
        model = served_model(layer_types=layer_types)
        assistant = assistant_for(model)
        with load(model, assistant, tmp_path) as engine:
            assert_drafts_like(assistant, model, engine, [PROMPT])


@slow
def test_it_follows_an_adapter_and_its_rope_table(tmp_path):
    rope = served_model().config.rope_parameters
    scaled = {FULL: rope[FULL] | {"rope_theta": 50.0}, SLIDING: rope[SLIDING] | {"rope_type": "linear", "factor": 4.0}}
    assistant = assistant_for(served_model())
    for parameters, model in ((None, served_model()), (scaled, served_model(rope_parameters=scaled))):
        # An engine soon learns to take only one draft from this untrained assistant, so each adapter has a new one.
        with load(served_model(), assistant, tmp_path) as engine:
            engine.add_adapter("it", trained(served_model()), rope_parameters=parameters)
            assert_drafts_like(assistant_for(model), trained(model), engine, [OTHER_PROMPT], adapter="it")


@slow
@pytest.mark.parametrize(
    ("ordered", "options"),
    [(True, {"quantization": "int4"}), (False, {"quantization": "int8", "kv_cache_dtype": "int8"})],
    ids=str,
)
def test_quantized_weights_and_keys(ordered, options, tmp_path):
    model = served_model()
    options = options | {"compile": True}  # op by op, torch's rounding depends on a step's size
    with compile_engine.load(model, speculative="off", **OPTIONS | options) as plain:
        (expected,) = plain.generate(PROMPT, **GREEDY)
    assistant = assistant_for(model, use_ordered_embeddings=ordered)
    assistants.train(assistant, model, PROMPT + expected.token_ids + [0] * NUM_DRAFTS)
    with load(model, assistant, tmp_path, **options) as engine:
        (completion,) = engine.generate(PROMPT, **GREEDY)
        stats = engine.stats()
    assert (completion.token_ids, completion.logprobs) == (expected.token_ids, expected.logprobs)
    assert stats.accepted_draft_tokens > 0.5 * stats.draft_tokens > 5


@slow
def test_its_drafts_follow_a_grammar(tmp_path):
    model = served_model(vocab_size=49152, vocab_size_per_layer_input=49152)
    schema = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 8, "maxItems": 8}
    options = {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}, "seed": 0}
    with load(model, assistant_for(model), tmp_path, tokenizer=SMOL) as engine:
        (completion,) = engine.generate(PROMPT, max_tokens=150, **options)
        assert engine.stats().accepted_draft_tokens > 3  # without the masks, a random one would never be right
    with compile_engine.load(model, speculative="off", tokenizer=SMOL, **OPTIONS) as plain:
        assert completion.token_ids == plain.generate(PROMPT, max_tokens=150, **options)[0].token_ids
    assert len(json.loads(completion.text)) == 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone_hidden_size": 48}, "does not fit gemma4_text: it is for a model whose hidden size is 48, not 64"),
        ({"text_settings": {"vocab_size": 320}}, "whose vocabulary size is 320, not 160"),
        ({"text_settings": {"num_key_value_heads": 1}}, "whose number of KV heads in sliding_attention is 1, not 2"),
        ({"text_settings": {"global_head_dim": 8}}, "whose head size in full_attention is 8, not 32"),
    ],
    ids=str,
)
def test_an_assistant_of_another_model_is_refused(settings, message, tmp_path):
    model = served_model()
    config_for(model, **settings).save_pretrained(tmp_path)
    with pytest.raises(CompileEngineError, match=message):
        compile_engine.load(model, speculative=tmp_path, **OPTIONS)


def test_other_refusals(tmp_path):
    model = served_model()
    config_for(model).save_pretrained(tmp_path)
    with pytest.raises(CompileEngineError, match="a model of the type llama shares no keys and values"):
        compile_engine.load(tiny("llama"), speculative=tmp_path, **OPTIONS)
    with pytest.raises(CompileEngineError, match="An assistant is not supported with attention_data_parallel_size"):
        compile_engine.load(model, speculative=tmp_path, attention_data_parallel_size=2, **OPTIONS)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4_assistant", "num_centroids": "many"}))
    with pytest.raises(CompileEngineError, match="Cannot read the config of"):
        compile_engine.load(model, speculative=tmp_path, **OPTIONS)
