"""A GGUF file's token ids, text and end tokens. test_llama_cpp.py checks the same values against llama.cpp."""

import pickle
from pathlib import Path

import pytest

import compile_engine
from compile_engine import CompileEngineError, UnsupportedModelError
from compile_engine.hf.gguf.tokenizer import GGUFText
from compile_engine.hf.tokenizer import saved_form
from compile_engine.quant.gguf_file import GGUFFile
from compile_engine.text.chat.template import render_chat
from compile_engine.text.tokenizer import Detokenizer, Tokenizer
from tests.hf.gguf.vocabularies import (
    CONTROL,
    ENDINGS,
    HARMONY,
    NORMAL,
    TOKENIZED,
    UNUSED,
    USER_DEFINED,
    byte_level,
    ids_of,
    sentencepiece,
    write_model,
)
from tests.text.speaking import Speaker, calls_of
from tests.text.templates import CALLS, FAMILIES, REASONING, TEXT

TURNS = "{% for message in messages %}{{ message.content }}{% endfor %}"


def file_with(keys):
    return GGUFFile(Path("a.gguf"), keys, {})


def cold_and_warm(keys):
    cold = Tokenizer(GGUFText(file_with(keys)).tokenizer())
    warm = Tokenizer(pickle.loads(saved_form(cold))())
    assert warm.is_saved
    return cold, warm


@pytest.mark.parametrize("case", TOKENIZED)
def test_token_ids(case):
    keys, text, expected = TOKENIZED[case]
    for tokenizer in cold_and_warm(keys):
        assert tokenizer.encode(text) == ids_of(keys, expected)


@pytest.mark.parametrize("case", ENDINGS)
def test_end_tokens(case):
    keys, expected = ENDINGS[case]
    assert GGUFText(file_with(keys)).generation_fields()["eos_token_id"] == sorted(ids_of(keys, expected))


def test_ollamas_list_of_end_tokens():
    assert GGUFText(file_with(sentencepiece(eos_token_ids=[2, 7]))).generation_fields()["eos_token_id"] == [2, 7]


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
def test_text_is_composed_only_if_the_file_says_so(vocabulary):
    for nfc in (True, False):
        for tokenizer in cold_and_warm(vocabulary(**{"normalizer.nfc": nfc})):
            assert (tokenizer.encode("Vie\u0323\u0302t") == tokenizer.encode("Vi\u1ec7t")) == nfc


@pytest.mark.parametrize(
    ("keys", "spelled", "text"),
    [
        (byte_level(padding_token_id="!", bos_token_id="a"), "! a <E>", "!a"),
        (byte_level({"café": USER_DEFINED, "<eos>": NORMAL}), "café Ã © <eos>", "caféé"),
        (byte_level({"[1]": UNUSED, "<x>": USER_DEFINED, "[2]": UNUSED}), "a [1] <x> [2] b", "a<x>b"),
        (byte_level(HARMONY), "<|channel|> a <|end|> <|call|>", "<|channel|>a<|end|>"),
        (sentencepiece({"<x>": USER_DEFINED}), "_Hi <unk> <0xC3> <0xA9> <x> __", " Hié<x>  "),
    ],
)
def test_generated_text(keys, spelled, text):
    for tokenizer in cold_and_warm(keys):
        detokenizer = Detokenizer(tokenizer, tokenizer.encode("H"))
        assert "".join(map(detokenizer.push, ids_of(keys, spelled))) + detokenizer.rest() == text


@pytest.mark.parametrize(
    ("keys", "template", "expected"),
    [
        (byte_level(add_bos_token=True), TURNS, "<B> ab"),
        (byte_level(add_bos_token=True), "{{ bos_token }}" + TURNS, "<B> ab"),
        (byte_level({"<B>": NORMAL}, add_bos_token=True), "{{ bos_token + '' }}" + TURNS, "<B> ab"),
        (byte_level(pre="llama-bpe"), TURNS, "<B> ab"),
        (byte_level(), TURNS, "ab"),
        (byte_level(), "{{ bos_token }}" + TURNS, "<B> ab"),
        (byte_level(add_eos_token=True), TURNS, "ab <E>"),
        (byte_level(add_eos_token=True), TURNS + "{{ eos_token }}", "ab <E>"),
        (sentencepiece(pieces=["ab"]), TURNS, "<s> _ ab"),
        (sentencepiece(pieces=["ab"]), "{{ bos_token }}" + TURNS, "<s> _ ab"),
    ],
)
def test_a_chat_has_the_files_bos_and_eos_once(keys, template, expected):
    for tokenizer in cold_and_warm(keys | {"tokenizer.chat_template": template}):
        assert render_chat(tokenizer, [{"role": "user", "content": "ab"}]).tokenize() == ids_of(keys, expected)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (byte_level(**{"normalizer.lowercase": True}), "normalizer.lowercase"),
        (sentencepiece(remove_extra_whitespaces=True), "remove_extra_whitespaces"),
        (sentencepiece(precompiled_charsmap=[1]), "precompiled_charsmap"),
        (byte_level(**{"metaspace.prepend_scheme": "first"}), "prepend_scheme"),
        (byte_level(tomorrows=False), "tokenizer.ggml.tomorrows"),
        (byte_level() | {"tokenizer.rwkv.world": "a"}, "tokenizer.rwkv.world"),
        (byte_level(pre=None), "pre-tokenizer None"),
        (sentencepiece(pieces=["ab", "ba"], scores=None), "tokenizer.ggml.scores"),
        (byte_level(tokens=["a", "a"], token_type=None), "'a' more than once"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(keys, cause):
    with pytest.raises(UnsupportedModelError, match=f"{cause}.*tokenizer="):
        GGUFText(file_with(keys)).tokenizer()


@pytest.mark.parametrize("keys", [{"token_type": [1]}, {"eos_token_id": 1.5}, {"merges": ["no such"]}, {"model": None}])
def test_a_damaged_vocabulary(keys):
    damaged = byte_level() | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    with pytest.raises(CompileEngineError, match=r"a\.gguf"):
        GGUFText(file_with(damaged)).tokenizer()


def test_keys_that_change_no_ids():
    idle = {"normalizer.lowercase": False, "clean_spaces": True, "metaspace.prepend_scheme": "first"}
    keys = sentencepiece(**idle, add_sep_token=False, add_padding_token=False, mask_token_id=4, merges=["H i"])
    assert GGUFText(file_with(keys)).tokenizer().encode("Hi") == ids_of(keys, "<s> _Hi")


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
def test_an_engine_follows_the_files_keys(vocabulary, tmp_path):
    keys = vocabulary({"[1]": UNUSED, "café": USER_DEFINED, "<eos>": CONTROL, "[2]": UNUSED}, add_bos_token=True)
    favorite, suppressed, end = ids_of(keys, "H i <eos>")
    keys |= {"tokenizer.chat_template": TURNS, "tokenizer.ggml.suppress_tokens": [suppressed]}
    keys |= {"general.sampling.temp": 0.0, "general.sampling.penalty_repeat": 1.5}
    with compile_engine.load(write_model(tmp_path / "a.gguf", keys, says=favorite), compile=False) as engine:
        (reply,) = engine.chat([{"role": "user", "content": "b"}], max_tokens=2, logit_bias={suppressed: 50})
        assert reply.prompt_token_ids[0] == engine.tokenizer.bos_token_id
        assert reply.token_ids[0] == favorite
        assert reply.token_ids[1] not in (favorite, suppressed)
        assert engine.generate("b", max_tokens=2, logit_bias={end: 50})[0].finish_reason == "stop"
        choice = {"type": "choice", "choice": ["café [1] [2] é"]}
        assert engine.generate("b", response_format=choice, max_tokens=40)[0].text == "café [1] [2] é"


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_harmony_is_parsed_although_llama_cpp_prints_its_marks(tool_choice):
    family = FAMILIES["harmony"]
    marks = dict.fromkeys(f"{family.special} {family.ends}".split(), CONTROL)
    keys = byte_level(marks | HARMONY, eos_token_id="<|return|>") | {"tokenizer.chat_template": family.template}
    speaker = Speaker(GGUFText(file_with(keys)).tokenizer(), family.ends.split())
    reasoning = family.reasoning.format(reasoning=REASONING)
    called = speaker.say(reasoning + family.calls, tool_choice=tool_choice, options=family.options)
    assert (called.reasoning, called.text, calls_of(called)) == (REASONING, "", CALLS[:1])
    answered = speaker.say(reasoning + family.answer.format(text=TEXT))
    assert (answered.reasoning, answered.text, answered.calls) == (REASONING, TEXT, [])
