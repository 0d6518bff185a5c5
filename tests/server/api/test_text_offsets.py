"""`text_offset` says where each token begins in `text`."""

import copy
import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import compile_engine
from compile_engine.server.api.text_offsets import OffsetTracker, decoded_text, prompt_offsets
from compile_engine.text.tokenizer import Tokenizer
from tests.models import SMOL, tiny
from tests.peft_adapters import save_adapter
from tests.server.reciting import serving
from tests.server.wire import fetch, send
from tests.text.speaking import byte_tokenizer

SPECIAL = "<|im_start|>"
TEXTS = st.lists(st.sampled_from(["a", " tide", "  ", "\n", "é", "🦩", " 漢字", SPECIAL]), min_size=1).map("".join)


def byte_level():
    """It adds a BOS and an EOS, and leaves spaces out of its spans."""
    inner = AutoTokenizer.from_pretrained(SMOL)
    inner.backend_tokenizer.post_processor = tokenizers.processors.RobertaProcessing(("<|im_end|>", 2), (SPECIAL, 1))
    return inner


def byte_fallback():
    names = ["<unk>", "▁", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(names)}, [], byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()]
    backend.decoder = tokenizers.decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SPECIAL)


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def tokenizer(request):
    return Tokenizer(request.param())


def expected_offsets(spellings):
    """Counts the whole characters in the bytes before each token."""
    return [len(b"".join(spellings[:i]).decode(errors="ignore")) for i in range(len(spellings))]


@given(text=TEXTS)
def test_a_prompts_tokens_are_found_with_spans_and_without(tokenizer, text):
    token_ids = tokenizer.encode(text)
    spellings = [tokenizer.token_bytes(token_id) for token_id in tokenizer.encode(text, add_special_tokens=False)]
    if len(token_ids) > len(spellings):
        spellings = [b"", *spellings, b""]
    assert prompt_offsets(tokenizer, text, token_ids) == expected_offsets(spellings)
    without_spans = copy.copy(tokenizer)
    without_spans.backend = None
    assert prompt_offsets(without_spans, text, token_ids) == expected_offsets(spellings)


@given(text=TEXTS, shows_special=st.booleans(), kept=st.integers(0, 30), delay=st.integers(0, 4))
def test_decoded_tokens_are_found_in_a_text_that_is_late_and_cut(tokenizer, text, shows_special, kept, delay):
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    shown = tokenizer.special_tokens if shows_special else {}
    whole = decoded_text(tokenizer, token_ids, shown)
    assert whole == (text if shows_special else text.replace(SPECIAL, ""))
    hidden = tokenizer.skipped - shown.keys()
    expected = expected_offsets([b"" if token in hidden else tokenizer.token_bytes(token) for token in token_ids])
    tracker, offsets, sent = OffsetTracker(tokenizer, (), shown), [], 0
    for token_id, start in zip(token_ids, expected, strict=True):
        end = min(max(start - delay, sent), kept)
        offsets += tracker.push([token_id], whole[sent:end], is_last=False)
        sent = end
    offsets += tracker.push([], whole[sent:kept], is_last=True)
    assert offsets == [min(offset, kept) for offset in expected]


def test_a_token_after_an_invalid_byte(tokenizer):
    token_ids = [tokenizer.encode("🦩", False)[0], *tokenizer.encode(" a", False)]
    text = decoded_text(tokenizer, token_ids, {})
    assert text == "\ufffd a" and OffsetTracker(tokenizer, (), {}).push(token_ids, text, is_last=True)[:2] == [0, 1]


def test_a_prompt_that_its_tokenizer_changes():
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"))
    text = "Cafe\u0301   IN Cork"
    offsets = prompt_offsets(tokenizer, text, tokenizer.encode(text))
    assert [text[offset:].lstrip(" \u0301") for offset in offsets] == [text, text, "IN Cork", "Cork", ""]


def completed(server, body):
    """Returns the text and the offsets, which must be the same in a stream."""
    body = body | {"logprobs": 1, "temperature": 0}
    (choice,) = fetch(server, "/v1/completions", body)[1]["choices"]
    events = send(server, "/v1/completions", body | {"stream": True}).getresponse().read().split(b"\n\n")
    deltas = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events[:-2]]
    assert "".join(delta["text"] for delta in deltas) == choice["text"]
    for column in ("tokens", "text_offset"):
        assert [item for delta in deltas for item in delta["logprobs"][column]] == choice["logprobs"][column]
    return choice["text"], choice["logprobs"]["text_offset"]


def test_over_http():
    tokenizer = byte_tokenizer(None, special=["<|x|>"])
    prompt = "é<|x|>a"
    token_ids = tokenizer.encode(prompt)
    with serving(tokenizer, {len(token_ids): "ü<|x|>bcd"}) as server:
        for body, text, offsets in (
            ({}, "übcd", [0, 0, 1, 1, 2, 3, 4]),
            ({"max_tokens": 1}, "\ufffd", [0]),
            ({"skip_special_tokens": False}, "ü<|x|>bcd", [0, 0, 1, 6, 7, 8, 9]),
            ({"stop": "bcd"}, "ü", [0, 0, 1, 1, 1, 1]),
            ({"stop": "bcx"}, "übcd", [0, 0, 1, 1, 2, 3, 4]),
            ({"stop": "bc", "include_stop_str_in_output": True}, "übc", [0, 0, 1, 1, 2]),
            ({"echo": True, "max_tokens": 4}, f"{prompt}üb", [0, 0, 1, 6, 7, 7, 8, 8]),
            ({"echo": True, "max_tokens": 2, "prompt": token_ids}, "éaü", [0, 0, 1, 1, 2, 2]),
            ({"echo": True, "max_tokens": 0, "prompt": token_ids, "skip_special_tokens": False}, prompt, [0, 0, 1, 6]),
            ({"echo": True, "max_tokens": 0, "prompt": token_ids[:1]}, "\ufffd", [0]),
        ):
            assert completed(server, {"prompt": prompt} | body) == (text, offsets), body


def test_with_an_adapters_own_tokenizer(tmp_path):
    byte_tokenizer(None, special=["<|x|>"], plain=[]).save_pretrained(
        save_adapter(tiny("llama", vocab_size=300), tmp_path)
    )
    options = {"tokenizer": byte_tokenizer(None, plain=[]), "adapters": {"it": tmp_path}, "compile": False}
    with (
        compile_engine.load(tiny("llama", vocab_size=300), **options) as engine,
        engine.serve(port=0, block=False) as at,
    ):
        body = {"prompt": "a<|x|>b", "echo": True, "max_tokens": 0}
        assert completed(at, body)[1] == [*range(7)]
        assert completed(at, body | {"model": "it"})[1] == [0, 1, 6]
