"""Text in and out: templates, incremental decoding and stop strings."""

import asyncio
import copy
import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import compile_engine
from compile_engine import RequestError
from compile_engine.text.chat.template import render_chat
from compile_engine.text.parsing.stop_scanner import StopScanner
from compile_engine.text.tokenizer import Detokenizer, Tokenizer
from tests.models import SMOL, tiny

HELLO = [{"role": "user", "content": "What is the capital of France?"}]
TOOL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}{% endfor %}{{ tools or '' }}"
)


def sentencepiece_like():
    """As Llama's: it adds BOS, marks the start of a word, and falls back to bytes."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{each:02X}>" for each in range(256))]
    backend = Backend(models.BPE({each: i for i, each in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TOOL_TEMPLATE
    )


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tokenizer(request):
    return Tokenizer(AutoTokenizer.from_pretrained(SMOL) if request.param == "bytes" else sentencepiece_like())


@given(text=st.text("ab ,\né中🙂👩‍🔬", min_size=2, max_size=30), cut=st.integers(1, 29))
def test_incremental_text_is_the_continuation(tokenizer, text, cut):
    token_ids = tokenizer.encode(text)
    whole = [i for i in range(1, len(token_ids) + 1) if "\ufffd" not in tokenizer.decode(token_ids[:i])]
    cut = whole[cut % len(whole)]
    detokenizer = Detokenizer(tokenizer, token_ids[:cut])
    pieces = [detokenizer.push(each) for each in token_ids[cut:]]
    assert tokenizer.decode(token_ids[:cut]) + "".join(pieces) + detokenizer.rest() == text
    assert not any("\ufffd" in each for each in pieces)


@given(st.lists(st.text("abc", max_size=4), max_size=8), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_no_part_of_a_stop_string_leaks(pieces, stops):
    scanner, seen, out = StopScanner(stops), "", ""
    for piece in pieces:
        seen, out = seen + piece, out + scanner.push(piece)
        if scanner.stopped:
            break
    found = [seen.index(stop) for stop in stops if stop in seen]
    assert (out + scanner.held, scanner.stopped) == (seen[: min(found, default=len(seen))], bool(found))


def test_chat_completes(smol):
    first, second = smol.chat([HELLO, [{"role": "user", "content": "Say hi."}]], temperature=0, max_tokens=40)
    assert "Paris" in first.text and first.finish_reason == "stop"
    assert "<|im_end|>" not in first.text + second.text
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(HELLO, add_generation_prompt=True)
    assert first.prompt_token_ids == expected["input_ids"]


@pytest.mark.parametrize(("prompt", "stop"), [("1, 2, 3, 4,", "6, 7"), ("🙂🎉 🙂🎉 🙂🎉 🙂🎉 🙂🎉", None)])
def test_the_stream_joins_to_the_unstreamed_text(smol, prompt, stop):
    options = {"temperature": 0, "max_tokens": 20}
    (free,), (whole,) = smol.generate(prompt, **options), smol.generate(prompt, stop=stop, **options)
    pieces = list(smol.stream(prompt, stop=stop, **options))
    assert "".join(each.text for each in pieces) == whole.text
    assert [each.finish_reason for each in pieces] == [None] * (len(pieces) - 1) + [whole.finish_reason]
    if stop:
        assert (whole.text, whole.finish_reason) == (free.text[: free.text.index(stop)], "stop")
    else:
        assert "🎉" in whole.text and not any("\ufffd" in each.text for each in pieces[:-1])


@pytest.mark.parametrize("ending", ["length", "stop"])
def test_deferred_text_equals_text_that_is_made_at_once(smol, ending):
    """A stop string that never comes moves the text to the engine's thread. 70 tokens are more than one batch."""
    options = {"temperature": 0, "logprobs": 1, "max_tokens": 70, "include_stop_str_in_output": True}
    if ending == "stop":
        options["stop_token_ids"] = smol.tokenizer.encode("9")
    deferred, at_once = (smol.generate("1, 2, 3, 4,", stop=stop, **options)[0] for stop in (None, "zzz"))
    assert deferred.finish_reason == ending and deferred.text.endswith("9" if ending == "stop" else "")
    assert dataclasses.replace(deferred, logprobs=None, top_logprobs=None) == dataclasses.replace(
        at_once, logprobs=None, top_logprobs=None
    )
    assert deferred.logprobs == pytest.approx(at_once.logprobs, abs=1e-4)


def test_logprobs_come_as_plain_lists(llama):
    options = {"max_tokens": 1, "logprobs": 1, "prompt_logprobs": 1}

    async def streamed():
        return [delta async for delta in llama.astream([5, 6], **options)]

    outputs = [*llama.generate([5, 6], **options), *llama.stream([5, 6], **options), *asyncio.run(streamed())]
    assert len(outputs) == 3
    for output in outputs:
        columns = [output.logprobs, output.top_logprobs, output.prompt_logprobs, output.prompt_top_logprobs]
        assert [(type(column), len(column)) for column in columns] == [(list, 1), (list, 1), (list, 2), (list, 2)]


def test_a_stop_string_that_is_a_special_token(smol):
    bias = {AutoTokenizer.from_pretrained(SMOL).convert_tokens_to_ids("<|im_start|>"): 100}
    (answer,) = smol.generate("Hi", stop=["\ud800", "<|im_start|>"], logit_bias=bias, max_tokens=5)
    assert (answer.token_ids, answer.text, answer.finish_reason) == ([*bias], "", "stop")


def test_bos_appears_once():
    inner = sentencepiece_like()
    with compile_engine.load(
        tiny("llama", vocab_size=263, num_hidden_layers=1), tokenizer=inner, compile=False
    ) as engine:
        expected = inner.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
        assert engine.chat(HELLO, max_tokens=1)[0].prompt_token_ids == expected and expected.count(1) == 1
        assert engine.generate("a b", max_tokens=1)[0].prompt_token_ids == inner("a b")["input_ids"]


def test_a_replayed_tool_call_has_its_arguments_as_an_object():
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    replay = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "rain"}]
    assert render_chat(Tokenizer(sentencepiece_like()), replay).text == "<s>[assistant]weather(Oslo)[tool]rain"
    as_text = render_chat(Tokenizer(AutoTokenizer.from_pretrained(SMOL)), replay).text
    assert '{"name": "weather", "arguments": {"city": "Oslo"}}' in as_text
    call["function"]["arguments"] = '{"city": "Oslo", "day": 17}'  # the template would show only the city
    assert '"day": 17' in render_chat(Tokenizer(sentencepiece_like()), replay).text


def test_text_beside_a_call_survives_a_template_that_shows_only_one():
    inner = sentencepiece_like()
    inner.chat_template = (
        "{% for m in messages %}[{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}]{% endfor %}"
    )
    message = {"role": "assistant", "content": "Wait.", "tool_calls": [], "function_call": {"name": "weather"}}
    assert render_chat(Tokenizer(inner), [message] * 2000).text == "[Wait.][weather]" * 2000


def test_a_message_that_the_template_would_drop_is_refused():
    inner = sentencepiece_like()
    inner.chat_template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(RequestError, match=r"drops the text of messages\[1\]"):
        render_chat(Tokenizer(inner), [*HELLO, {"role": "assistant", "content": "Paris."}, *HELLO])


@pytest.mark.parametrize(
    ("prompt", "cause"), [("", "empty"), ("a\ud800", "surrogate"), ("word " * 10**7, "far more")], ids=range(3)
)
def test_bad_text(smol, prompt, cause):
    with pytest.raises(RequestError, match=cause):
        smol.generate(prompt)


@given(st.data())
def test_any_tokens_give_the_same_text_with_and_without_decode_stream(tokenizer, data):
    """Invalid bytes and special tokens among them. A tokenizer without a Rust back end has no DecodeStream."""
    tokens = st.lists(st.integers(0, 262), max_size=20)
    prompt, new, slow = data.draw(tokens), data.draw(tokens), copy.copy(tokenizer)
    slow.backend = None
    texts = []
    for each in (Detokenizer(tokenizer, prompt), Detokenizer(slow, prompt)):
        texts.append(("".join(map(each.push, new)) + each.rest()).replace("\ufffd", ""))
    assert texts[0] == texts[1]
