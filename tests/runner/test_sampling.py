"""Sampling options, through the engine."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

import compile_engine
from compile_engine import RequestError
from compile_engine.runner import logit_edits
from tests.inside import is_idle
from tests.models import LENGTH, VOCAB, prompts, tiny
from tests.reference import assert_matches, logprobs_of, pretrained

(PROMPT,) = prompts(10)
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 30}


def tokens(engine, prompt=PROMPT, **options):
    return engine.generate(prompt, **options)[0].token_ids


def with_generation_config(llama_folder, tmp_path, **config):
    shutil.copytree(llama_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    return compile_engine.load(tmp_path)


def test_the_result_is_flat_and_in_order(llama):
    batch = prompts(30, 2, 9)
    completions = llama.generate(batch, n=2, max_tokens=3, ignore_eos=True)
    assert [each.prompt_token_ids for each in completions] == [each for each in batch for _ in range(2)]
    assert {(len(each.token_ids), each.finish_reason, each.logprobs) for each in completions} == {(3, "length", None)}
    assert llama.generate([]) == []


@pytest.mark.parametrize("kind", [tuple, np.array, torch.tensor, lambda ids: torch.tensor([ids])])
def test_token_ids_in_any_container(llama, kind):
    assert tokens(llama, kind(PROMPT), **GREEDY) == tokens(llama, **GREEDY)


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 1e-6}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-9}])
def test_a_filter_at_its_extreme_is_greedy(llama, options):
    assert tokens(llama, **GREEDY | {"temperature": 1} | options) == tokens(llama, **GREEDY)


def test_samples_follow_the_models_distribution(llama, llama_folder):
    expected = (logprobs_of(pretrained(llama_folder), PROMPT)[-1] / 0.7).softmax(0) * 1000
    drawn = Counter(each.token_ids[0] for each in llama.generate(PROMPT, n=1000, max_tokens=1, temperature=0.7, seed=0))
    assert all(abs(drawn[token] - count) < 5 * count.sqrt() + 2 for token, count in enumerate(expected))


def test_seeded_choices_differ_and_repeat_under_load(llama):
    options = {"n": 4, "seed": 0, "max_tokens": 20, "ignore_eos": True}
    alone = [each.token_ids for each in llama.generate(PROMPT, **options)]
    assert len(set(map(tuple, alone))) == 4
    loaded = llama.generate([*prompts(50, 90, 3, seed=1), PROMPT], **options)
    assert [each.token_ids for each in loaded[-4:]] == alone
    assert tokens(llama, **options | {"seed": 1}) not in alone
    assert tokens(llama, max_tokens=20, ignore_eos=True) != tokens(llama, max_tokens=20, ignore_eos=True)


def test_repetition_penalty_is_that_of_transformers(llama, llama_folder):
    expected = pretrained(llama_folder).generate(
        torch.tensor([PROMPT]), do_sample=False, repetition_penalty=1.5, max_new_tokens=30, eos_token_id=None
    )
    assert tokens(llama, repetition_penalty=1.5, **GREEDY) == expected[0, 10:].tolist() != tokens(llama, **GREEDY)


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.4), (-0.5, 0.3)])
def test_openais_penalties_and_bias(llama, llama_folder, presence, frequency):
    expected = []
    for _ in range(30):
        scores = logprobs_of(pretrained(llama_folder), PROMPT + expected)[-1]
        scores[7] += 3
        for token, count in Counter(expected).items():
            scores[token] -= presence + frequency * count
        expected.append(int(scores.argmax()))
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": {7: 3}}
    assert tokens(llama, **options, **GREEDY) == expected != tokens(llama, logit_bias={7: 3}, **GREEDY)


def test_logprobs_are_raw(llama, llama_folder):
    options = {"temperature": 0.3, "top_k": 2, "logit_bias": {9: 5}, "repetition_penalty": 1.3, "seed": 0}
    assert_matches(pretrained(llama_folder), *llama.generate(PROMPT, max_tokens=8, logprobs=5, **options))
    (none,) = llama.generate(PROMPT, max_tokens=2, logprobs=0, ignore_eos=True)
    assert (len(none.logprobs), none.top_logprobs) == (2, [{}, {}])


def test_preemption_changes_no_token(llama, llama_folder):
    options = {"seed": 3, "n": 2, "max_tokens": 50, "ignore_eos": True, "logprobs": 2, "prompt_logprobs": 1}
    options |= {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "top_p": 0.9}
    batch = prompts(20, 35, 9)
    with compile_engine.load(llama_folder, kv_cache_tokens=128, max_num_batched_tokens=24) as small:
        completions = small.generate(batch, **options)
        assert small.stats().preemptions > 0
    assert [each.token_ids for each in completions] == [each.token_ids for each in llama.generate(batch, **options)]
    assert_matches(pretrained(llama_folder), *completions)


def test_each_end_token_stops_and_ignore_eos_disables_all(llama, llama_folder, tmp_path):
    with with_generation_config(llama_folder, tmp_path, eos_token_id=[11, 12]) as engine:
        for end in (11, 12):
            (stopped,) = engine.generate(PROMPT, logit_bias={end: 100})
            assert (stopped.token_ids, stopped.finish_reason) == ([end], "stop")
            assert tokens(engine, logit_bias={end: 100}, ignore_eos=True, max_tokens=3) == [end] * 3
        assert tokens(engine, logit_bias={13: 100}, ignore_eos=True, stop_token_ids=[13]) == [13]


@pytest.mark.parametrize("config", [{"do_sample": True, "top_k": 1}, {"do_sample": False}], ids=str)
def test_defaults_come_from_the_generation_config(llama, llama_folder, tmp_path, config):
    greedy = tokens(llama, **GREEDY)
    with with_generation_config(llama_folder, tmp_path, **config) as engine:
        assert tokens(engine, max_tokens=30, ignore_eos=True) == greedy
        assert tokens(engine, max_tokens=30, ignore_eos=True, top_k=0, temperature=1, seed=0) != greedy


def test_the_default_length_gives_way_to_the_limit(llama):
    (completion,) = llama.generate(prompts(LENGTH - 5), ignore_eos=True)
    assert (len(completion.token_ids), completion.finish_reason) == (5, "length")
    (scored,) = llama.generate(prompts(LENGTH), max_tokens=0, prompt_logprobs=0)
    assert (scored.token_ids, len(scored.prompt_logprobs), scored.prompt_logprobs[0]) == ([], LENGTH, None)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([[]], {}, "empty"),
        ([PROMPT, []], {}, "Prompt 1 is empty"),
        ([1] * (LENGTH + 1), {}, f"limit of {LENGTH}"),
        (PROMPT, {"max_tokens": LENGTH}, "max_tokens"),
        ([1, VOCAB], {}, f"token id {VOCAB}"),
        ([1, -1], {}, "token id -1"),
        ([1, 2.0], {}, "token id 2.0"),
        (None, {}, "text or a list"),
        ("text", {}, "no tokenizer"),
        (PROMPT, {"stop": "x"}, "no tokenizer"),
        (PROMPT, {"temprature": 1}, "temprature"),
        (PROMPT, {"temperature": float("nan")}, "temperature"),
        (PROMPT, {"top_p": 1.1}, "top_p"),
        (PROMPT, {"n": 0}, "n must"),
        (PROMPT, {"max_tokens": -1}, "max_tokens"),
        (PROMPT, {"logprobs": True}, "logprobs"),
        (PROMPT, {"logit_bias": {VOCAB: 1}}, "logit_bias"),
        (PROMPT, {"stop_token_ids": 3}, "stop_token_ids"),
        (PROMPT, {"repetition_penalty": 0}, "repetition_penalty"),
    ],
)
def test_bad_input_names_its_cause_and_disturbs_nobody(llama, prompt, options, cause):
    running = llama.stream(PROMPT, **GREEDY)
    first = next(running)
    with pytest.raises(RequestError, match=cause):
        llama.generate(prompt, **options)
    assert [token for piece in (first, *running) for token in piece.token_ids] == tokens(llama, **GREEDY)
    assert is_idle(llama)


def test_a_request_that_can_never_fit_the_pool(llama_folder):
    with compile_engine.load(llama_folder, kv_cache_tokens=32) as engine:
        assert len(tokens(engine, max_tokens=23, ignore_eos=True)) == 23
        with pytest.raises(RequestError, match="kv_cache_tokens"):
            engine.generate(PROMPT, max_tokens=24)


def test_a_bias_over_the_whole_vocabulary_is_uploaded_once(llama, monkeypatch):
    bias, uploads, upload = {token: token % 7 - 3.0 for token in range(VOCAB)}, [], logit_edits.upload
    monkeypatch.setattr(logit_edits, "upload", lambda *given: uploads.append(1) or upload(*given))
    output = tokens(llama, logit_bias=bias, **GREEDY)
    rows = logprobs_of(tiny("llama"), PROMPT + output[:-1])[len(PROMPT) - 1 :]
    assert output == (rows + torch.tensor([*bias.values()])).argmax(-1).tolist() and len(uploads) == 1
