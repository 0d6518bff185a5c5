"""Fields and their errors, the tokenizer's routes, and the options that name things."""

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from transformers import AutoTokenizer

import compile_engine
from compile_engine.server.api.protocol import ChatRequest
from tests.models import SMOL
from tests.server.wire import fetch

HELLO = [{"role": "user", "content": "Hello"}]


def test_unknown_fields_are_ignored_and_unsupported_ones_named(server):
    body = {"messages": HELLO, "max_completion_tokens": 2, "user": "a", "tomorrows_field": 1, "modalities": ["text"]}
    assert fetch(server, "/v1/chat/completions", body)[1]["usage"]["completion_tokens"] == 2
    for name in ChatRequest.UNSUPPORTED:
        status, reply = fetch(server, "/v1/chat/completions", body | {name: [7]})
        assert (status, reply["error"]["message"]) == (400, f"{name} is not supported.")
        assert (reply["error"]["param"], reply["error"]["code"]) == (name, "unsupported_parameter")
    idle = {name: values[0] for name, values in ChatRequest.UNSUPPORTED.items() if values}
    assert fetch(server, "/v1/chat/completions", body | idle)[0] == 200


@pytest.mark.parametrize(
    ("route", "body", "param", "code"),
    [
        ("completions", {"prompt": "a", "grammar": 'root ::= "a'}, "grammar", "invalid_value"),
        ("completions", {"prompt": "a", "lora": [{"id": 0, "scale": 1}]}, "lora", "unsupported_parameter"),
        ("completions", {"prompt": "a", "repeat_penalty": 1.1}, "repeat_penalty", "unsupported_parameter"),
        (
            "completions",
            {"prompt": "a", "repeat_last_n": 9, "presence_penalty": 1},
            "repeat_last_n",
            "unsupported_parameter",
        ),
        ("embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "unsupported_parameter"),
        ("rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, "instruction", "unsupported_parameter"),
        ("completions", {}, "prompt", "missing_required_parameter"),
        ("completions", {"prompt": "a", "top_p": 7}, "top_p", "invalid_value"),
        ("completions", {"prompt": "a", "logit_bias": {"-1": 1}}, "logit_bias", "invalid_value"),
        ("completions", {"prompt": "a", "guided_regex": "("}, "guided_regex", "invalid_value"),
        ("completions", {"prompt": "a", "guided_json": "[" * 999}, "guided_json", "invalid_value"),
        ("completions", {"prompt": "a", "n_predict": 2, "max_tokens": 3}, "n_predict", "invalid_value"),
        ("completions", {"prompt": "a", "n_predict": -1, "max_tokens": 9000}, "max_tokens", "context_length_exceeded"),
        ("completions", {"prompt": "a", "n_cmpl": 2, "n": 3}, "n_cmpl", "invalid_value"),
        ("responses", {"input": "a", "n_predict": 9000}, "n_predict", "context_length_exceeded"),
        (
            "responses",
            {"input": "a", "n_predict": 2, "max_output_tokens": 9000},
            "max_output_tokens",
            "context_length_exceeded",
        ),
        ("completions", {"prompt": "a", "model": "absent"}, "model", "model_not_found"),
        ("embeddings", {"input": "a", "dimensions": 0}, "dimensions", "invalid_value"),
        ("embeddings", {"input": [-1]}, "input", "invalid_value"),
        ("chat/completions", {"messages": [{}]}, "messages", "invalid_value"),
        ("chat/completions", {"messages": HELLO, "tools": [{}]}, "tools", "invalid_value"),
        ("chat/completions", {"messages": HELLO * 3000}, "messages", "context_length_exceeded"),
        (
            "chat/completions",
            {"messages": HELLO, "max_completion_tokens": 9000},
            "max_completion_tokens",
            "context_length_exceeded",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_error_has_its_param_and_code(server, route, body, param, code):
    error = fetch(server, f"/v1/{route}", body)[1]["error"]
    assert (error["param"], error["code"]) == (param, code)


def test_llama_cpps_spellings(server):
    def texts(**body):
        return [each["text"] for each in fetch(server, "/v1/completions", {"prompt": "A"} | body)[1]["choices"]]

    assert texts(n_predict=3, n_cmpl=2, seed=1) == texts(max_tokens=3, n=2, seed=1)
    assert texts(n_predict=-1, guided_regex="(a ){30}") == ["a " * 30]
    assert (
        texts(json_schema={"const": 7})
        == texts(response_format={"type": "json_object", "schema": {"const": 7}})
        == ["7"]
    )
    assert texts(seed=-1, temperature=2) != texts(seed=-1, temperature=2)


def test_usage_in_every_chunk(client):
    options = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}, "logprobs": 0}
    chunks = client.completions.create(model=SMOL, prompt="A", max_tokens=3, temperature=0, stream=True, **options)
    assert [each.usage.completion_tokens for each in chunks] == [1, 2, 3, 3]


def test_responses_fit_the_clients_types_and_count_cached_tokens(client):
    messages = [{"role": "user", "content": "Tell me a story about a lighthouse."}]
    replies = [
        client.chat.completions.create(model=SMOL, messages=messages, max_tokens=2, n=2, logprobs=True, top_logprobs=2)
        for _ in range(2)
    ]
    usage = ChatCompletion.model_validate(replies[1].to_dict()).usage
    assert usage.prompt_tokens_details.cached_tokens == (usage.prompt_tokens - 1) // 16 * 16 > 0
    reply = client.completions.create(model=SMOL, prompt=[[5, 6], [7]], n=2, max_tokens=2, logprobs=1)
    assert [each.index for each in Completion.model_validate(reply.to_dict()).choices] == [0, 1, 2, 3]


def test_too_long_a_prompt_has_openais_code(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model=SMOL, prompt=[1] * 9000)
    assert caught.value.code == "context_length_exceeded"


def test_tokenize_and_detokenize(server):
    tokenizer, text = AutoTokenizer.from_pretrained(SMOL), "Grüße 🙂<|im_end|>"
    reply = fetch(server, "/tokenize", {"model": SMOL, "prompt": text, "return_token_strs": True})[1]
    expected = tokenizer.encode(text)
    assert reply == {
        "count": len(expected),
        "max_model_len": 8192,
        "tokens": expected,
        "token_strs": tokenizer.tokenize(text),
    }
    assert fetch(server, "/detokenize", {"tokens": expected})[1] == {"prompt": text}
    for options in (
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
    ):
        expected = tokenizer.apply_chat_template(HELLO, **options)["input_ids"]
        assert fetch(server, "/tokenize", {"messages": HELLO, **options})[1]["tokens"] == expected
    for path, body in (("/tokenize", {}), ("/tokenize", {"prompt": "a" * 2**21}), ("/detokenize", {"tokens": [-1]})):
        assert fetch(server, path, body)[0] == 400


def test_another_template_and_name(smol, tmp_path):
    file = tmp_path / "mine.jinja"
    file.write_text("{{ mood }}\n{{ messages[0].content }}\n", encoding="utf-8-sig", newline="\r\n")
    engine = compile_engine.load(SMOL, chat_template=file, served_model_name="gpt-4o")
    with engine, engine.serve(port=0, block=False) as server:
        assert [each["id"] for each in fetch(server, "/v1/models")[1]["data"]] == ["gpt-4o"]
        body = {"model": "gpt-4o", "messages": HELLO, "chat_template_kwargs": {"mood": "Glad"}, "max_tokens": 1}
        assert fetch(server, "/detokenize", fetch(server, "/tokenize", body)[1])[1] == {"prompt": "Glad\nHello"}
        assert fetch(server, "/v1/chat/completions", body)[1]["model"] == "gpt-4o"
        assert fetch(server, "/v1/chat/completions", body | {"model": SMOL})[0] == 404
    with pytest.raises(compile_engine.RequestError, match="chat_template"):
        compile_engine.load(SMOL, chat_template=tmp_path / "absent.jinja")
