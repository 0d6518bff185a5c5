"""Over HTTP, the defaults of a model's generation config apply throughout, and a request can turn them off."""

import httpx2
import pytest
from transformers import PreTrainedTokenizerFast

import compile_engine
from tests.models import tiny
from tests.text.gbnf.grammars import byte_tokenizer

CHAT = {"messages": [{"role": "user", "content": "b"}]}


@pytest.fixture(scope="module")
def post():
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="</s>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    model = tiny("llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    model.generation_config.seed = 7
    model.generation_config.stop_strings = ["aa"]
    model.generation_config.skip_special_tokens = False
    with (
        compile_engine.load(model, tokenizer=tokenizer, compile=False) as engine,
        engine.serve(port=0, block=False) as server,
    ):

        def send(route, body, letters):
            options = {"max_tokens": 24, "allowed_token_ids": tokenizer.convert_tokens_to_ids(list(letters))}
            return httpx2.post(f"{server.url}/v1/{route}", json=body | options).raise_for_status().json()

        yield send


def test_an_empty_list_has_no_stop_strings(post):
    for given, text in (({}, ""), ({"stop": None}, ""), ({"stop": ""}, ""), ({"stop": []}, "a" * 24)):
        assert post("completions", {"prompt": "b"} | given, "a")["choices"][0]["text"] == text
    for given, text in (({}, ""), ({"stop_sequences": []}, "a" * 24)):
        assert post("messages", CHAT | given, "a")["content"][0]["text"] == text


def test_minus_one_is_no_seed(post):
    def texts(**given):
        options = {"temperature": 100} | given
        choices = post("completions", {"prompt": ["b", "b"]} | options, "cdefgh")["choices"]
        chats = [post("chat/completions", CHAT | options, "cdefgh")["choices"][0]["message"] for _ in range(2)]
        return {choice["text"] for choice in choices} | {message["content"] for message in chats}

    assert texts() == texts(seed=7)
    assert len(texts()) == 1
    assert len(texts(seed=-1)) == 4


def test_text_offsets_count_the_special_tokens_that_the_default_shows(post):
    for given, width in (({}, len("<unused>")), ({"skip_special_tokens": True}, 0)):
        (choice,) = post("completions", {"prompt": "b", "logprobs": 0} | given, ["<unused>"])["choices"]
        assert len(choice["text"]) == 24 * width
        assert choice["logprobs"]["text_offset"] == [i * width for i in range(24)]
