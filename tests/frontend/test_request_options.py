"""vLLM's further sampling options, and users' own grammars."""

import re

import pytest
import torch
from transformers import AutoTokenizer

import compile_engine
from compile_engine import RequestError
from compile_engine.engine.client import GenerationRequest
from compile_engine.engine.output_processor import RequestGroup
from tests.inside import wait_until
from tests.models import SMOL, prompts, tiny
from tests.reference import pretrained

HELLO = [{"role": "user", "content": "Say hi."}]
FRANCE = "The capital of France is"


def test_min_tokens_and_bad_words_equal_transformers(smol):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    (free,) = smol.chat(HELLO, temperature=0, max_tokens=40)
    words, least = ["Hello", "can I"], len(free.token_ids) + 5
    (ours,) = smol.chat(HELLO, temperature=0, max_tokens=least + 2, min_tokens=least, bad_words=words)
    banned = [tokenizer.encode(space + word) for word in words for space in ("", " ")]
    options = {"min_new_tokens": least, "max_new_tokens": least + 2, "bad_words_ids": banned, "do_sample": False}
    theirs = pretrained(SMOL).generate(torch.tensor([ours.prompt_token_ids]), **options)
    assert ours.prompt_token_ids + ours.token_ids == theirs[0].tolist() and ours.token_ids[:3] != free.token_ids[:3]
    assert smol.generate("1, 2, 3,", temperature=0, stop=",", min_tokens=4)[0].text == " 4, 5"


def test_what_the_text_keeps(smol):
    (stopped,) = smol.generate(FRANCE, temperature=0, stop="ris", include_stop_str_in_output=True)
    assert (stopped.text, stopped.stop_reason) == (" Paris", "ris")
    start = AutoTokenizer.from_pretrained(SMOL).convert_tokens_to_ids("<|im_start|>")
    options = {"allowed_token_ids": [start], "max_tokens": 2}
    assert smol.generate("Hi", **options)[0].text == ""
    assert smol.generate("Hi", **options, skip_special_tokens=False)[0].text == "<|im_start|>" * 2


def test_allowed_token_ids_and_options_for_each_prompt(llama):
    options = {"allowed_token_ids": [5, 9], "seed": 0, "ignore_eos": True}
    hot, cold = llama.generate(prompts(4) * 2, max_tokens=[40, 3], temperature=[9, 0], **options)
    assert (len(hot.token_ids), set(hot.token_ids)) == (40, {5, 9})
    assert cold.token_ids == llama.generate(prompts(4), max_tokens=3, temperature=0, **options)[0].token_ids


def test_a_cache_salt_keeps_prefixes_apart(llama):
    prompt = prompts(40, seed=77)
    hits = [
        llama.generate(prompt, max_tokens=1, cache_salt=salt)[0].num_cached_tokens for salt in ("a", None, "b", "a")
    ]
    assert hits == [0, 0, 0, 32]


def test_priority_orders_the_queue_and_spares_from_preemption():
    def order(**options):
        with compile_engine.load(tiny("llama"), compile=False, enable_prefix_caching=False, **options) as engine:
            client, thread, ended = engine._client, engine._client.thread, []
            groups = []
            for priority in (0, 5, -1, 0):
                sampling = {"priority": priority, "max_tokens": 60, "ignore_eos": True}
                groups.append(client._prepare(GenerationRequest(prompts(20), [None], sampling)))
            # In one command, so that all arrive before the first step.
            thread.call(
                lambda *_: [
                    thread.loop.add(RequestGroup(group, lambda event, i=i: event is None and ended.append(i), False))
                    for i, group in enumerate(groups)
                ]
            )
            wait_until(lambda: len(ended) == 4)
            return ended, engine.stats().preemptions

    assert order(max_num_seqs=1) == ([2, 0, 3, 1], 0)
    ended, preemptions = order(kv_cache_tokens=128)
    assert ended == [2, 0, 3, 1] and preemptions


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= term ("+" term){1,3}\nterm ::= [0-9] | "(" [0-9] "*" [0-9] ")"',
        '\ufeff# A sum\r\nstart: term ("+" term){1,3}\r\nterm: /[0-9]/ | "(" /[0-9]/ "*" /[0-9]/ ")"\r\n',
    ],
    ids=["GBNF", "Lark, as Windows saves it"],
)
def test_a_grammar(smol, grammar):
    for each in smol.chat(HELLO, response_format={"type": "grammar", "grammar": grammar}, n=4, seed=0):
        assert re.fullmatch(r"(\d|\(\d\*\d\))(\+(\d|\(\d\*\d\))){1,3}", each.text) and each.finish_reason == "stop"


def chain(rules, name="r", groups=0):
    body = "".join(f'{name}{i}: {"(" * groups}"a" {name}{i + 1}{")?" * groups}\n' for i in range(rules))
    return {"type": "grammar", "grammar": f'start: {name}0\n{body}{name}{rules}: "b"'}


def test_deep_grammars_are_followed(smol):
    for grammar in (chain(5000), chain(1020, "T"), chain(100, "T", 20), chain(48, "r", 20)):
        (completion,) = smol.generate("a", response_format=grammar, max_tokens=1, ignore_eos=True)
        assert set(completion.text) == {"a"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"min_tokens": 5, "max_tokens": 4}, "more than max_tokens"),
        ({"allowed_token_ids": []}, "empty"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids"),
        ({"allowed_token_ids": [5], "response_format": {"type": "json_object"}}, "cannot be combined"),
        ({"bad_words": [5]}, "bad_words"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"max_tokens": [1, 2]}, "2 values for 1 prompts"),
        ({"response_format": {"type": "grammar", "grammar": "root ::= absent"}}, "absent"),
        ({"response_format": {"type": "grammar", "grammar": "start: absent"}}, "absent"),
        ({"response_format": chain(9000)}, "more than 131072 characters"),
        (
            {"response_format": {"type": "grammar", "grammar": "start: %json " + '{"not":' * 70 + "{}" + "}" * 70}},
            'Unimplemented keys: ."not"',
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(smol, options, cause):
    with pytest.raises(RequestError, match=cause):
        smol.generate("a", **options)
