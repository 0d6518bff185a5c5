"""The real client against a real server."""

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

from tests.inside import is_idle
from tests.models import SMOL
from tests.reference import TOLERANCE, logprobs_of, pretrained
from tests.server.wire import fetch

HELLO = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def test_models_and_health(client, server):
    assert [(each.id, each.max_model_len) for each in client.models.list()] == [(SMOL, 8192)]
    assert client.models.retrieve(SMOL).id == SMOL
    assert fetch(server, "/health")[0] == 200
    with pytest.raises(openai.NotFoundError, match="nonesuch"):
        client.chat.completions.create(model="nonesuch", messages=HELLO)


def test_chat(client, smol):
    reply = client.chat.completions.create(model=SMOL, messages=HELLO, temperature=0, logprobs=True, top_logprobs=2)
    ChatCompletion.model_validate(reply.to_dict())
    (expected,), (choice,) = smol.chat(HELLO, temperature=0, logprobs=2), reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", expected.text, "stop")
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(expected.logprobs, abs=1e-4)
    assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(expected.prompt_token_ids), len(expected.token_ids))


def test_a_chat_stream_ends_with_its_usage(client):
    request = {"model": SMOL, "messages": HELLO, "n": 2, "seed": 1, "max_completion_tokens": 12}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert all(ChatCompletionChunk.model_validate(each.to_dict()).usage is None for each in chunks)
    for choice in whole.choices:
        own = [each.choices[0] for each in chunks if each.choices[0].index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)


@pytest.mark.parametrize(("prompt", "stop"), [("1, 2, 3, 4,", "6, 7"), ("🙂🎉 🙂🎉 🙂🎉 🙂🎉 🙂🎉", None)])
def test_a_text_stream_joins_to_the_unstreamed_text(client, smol, prompt, stop):
    request = {"model": SMOL, "prompt": prompt, "stop": stop, "temperature": 0}
    whole = Completion.model_validate(client.completions.create(**request).to_dict()).choices[0].text
    assert whole == smol.generate(prompt, stop=stop, temperature=0, max_tokens=16)[0].text
    assert "".join(each.choices[0].text for each in client.completions.create(**request, stream=True)) == whole


@pytest.mark.parametrize("as_ids", [False, True])
def test_scoring_prompts_with_echo(client, tokenizer, as_ids):
    texts = ["The cat sat on the mat 🙂.", "Hi"]
    ids = tokenizer(texts)["input_ids"]
    reply = client.completions.create(model=SMOL, prompt=ids if as_ids else texts, echo=True, logprobs=1, max_tokens=0)
    for choice, text, own in zip(reply.choices, texts, ids, strict=True):
        expected = logprobs_of(pretrained(SMOL), own)[range(len(own) - 1), own[1:]].tolist()
        scores = choice.logprobs
        assert (choice.text, scores.token_logprobs[0], scores.top_logprobs[0]) == (text, None, None)
        assert scores.token_logprobs[1:] == pytest.approx(expected, abs=TOLERANCE)
        assert len(scores.tokens) == len(scores.text_offset) == len(own)
    assert reply.choices[0].logprobs.text_offset[:3] == [0, 3, 7]


def test_logprobs_with_top_k_1_are_finite(server):
    status, reply = fetch(server, "/v1/completions", {"prompt": "Hi", "top_k": 1, "logprobs": 5, "max_tokens": 3})
    tops = reply["choices"][0]["logprobs"]["top_logprobs"]
    assert status == 200 and all(len(top) == 5 and min(top.values()) > -50 for top in tops)


def test_seeded_choices_repeat_under_load(client):
    def texts():
        reply = client.completions.create(model=SMOL, prompt="Once upon a time", n=4, seed=0)
        return [each.text for each in reply.choices]

    alone = texts()
    with client.completions.create(model=SMOL, prompt=["a", "b c"], max_tokens=500, stream=True) as load:
        next(load)
        assert texts() == alone and len(set(alone)) == 4


@pytest.mark.parametrize(
    "message",
    [
        {"role": "system", "content": [{"type": "text", "text": "zebra"}, {"type": "text", "text": "quartz"}]},
        {"role": "developer", "content": "zebra\nquartz"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "zebra\nquartz"}]},
        {"role": "assistant", "content": None, "refusal": "zebra\nquartz"},
        {"role": "assistant", "content": "zebra", "refusal": "quartz"},
        {"role": "tool", "content": "zebra\nquartz", "tool_call_id": "1"},
        {"role": "function", "content": "zebra\nquartz", "name": "f"},
    ],
    ids=lambda each: each["role"],
)
def test_every_text_shape_reaches_the_prompt(client, smol, tokenizer, message):
    (direct,) = smol.chat([message, *HELLO], max_tokens=1)
    assert "zebra\nquartz" in tokenizer.decode(direct.prompt_token_ids)
    reply = client.chat.completions.create(model=SMOL, messages=[message, *HELLO], max_tokens=1)
    assert reply.usage.prompt_tokens == len(direct.prompt_token_ids)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("completions", {"prompt": ""}, "empty"),
        ("completions", {"prompt": []}, "empty"),
        ("completions", {"prompt": [1] * 8193}, "limit of 8192"),
        ("completions", {"prompt": [49152]}, "token id 49152"),
        ("completions", {"prompt": [{}]}, "text or a list"),
        ("completions", {"prompt": "a\ud800"}, "surrogate"),
        ("completions", {"prompt": "a", "temperature": -1, "stream": True}, "temperature"),
        ("completions", {"prompt": "a", "max_tokens": "many"}, "max_tokens"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("completions", {}, "prompt"),
        ("completions", b"{", "JSON"),
        ("completions", b"[]", "JSON object"),
        ("chat/completions", {"messages": []}, "at least one"),
        ("chat/completions", {"messages": [{"role": "user"}]}, "no content"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "take images"),
        ("chat/completions", {"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_bad_input_is_a_400_that_names_the_cause(server, smol, path, body, cause):
    status, reply = fetch(server, f"/v1/{path}", body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert cause in reply["error"]["message"]
    assert is_idle(smol)
