"""The tokenizer of a warm start gives what transformers gives, and loads that library only when it is asked to."""

import inspect

import pytest
from transformers import PreTrainedTokenizerBase

from compile_engine import RequestError
from compile_engine.text.chat.template import RESERVED_OPTIONS, render_chat
from compile_engine.text.sandbox.template import ChatTemplate
from compile_engine.text.saved_tokenizer import SavedTokenizer
from compile_engine.text.tokenizer import Tokenizer
from tests.text.speaking import ASK, TOOLS, byte_tokenizer, tokenizer_of
from tests.text.templates import FAMILIES


def saved(original):
    return SavedTokenizer(SavedTokenizer.state_of(original))


@pytest.fixture
def without_transformers(monkeypatch):
    monkeypatch.delattr(SavedTokenizer, "unpickle")
    monkeypatch.delattr(SavedTokenizer, "__reduce__")


@pytest.mark.parametrize("family", FAMILIES)
def test_it_renders_as_transformers_does(family, without_transformers):
    original = tokenizer_of(FAMILIES[family])
    warm = Tokenizer(saved(original))
    options = {"add_generation_prompt": True, "enable_thinking": False}
    for tools in (None, TOOLS):
        expected = original.apply_chat_template(ASK, tools, tokenize=False, **options)
        assert ChatTemplate(warm, with_tools=bool(tools)).text(ASK, tools, options) == expected


def test_its_members_are_those_of_the_original(without_transformers):
    original = byte_tokenizer({"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}{{ messages }}"})
    cold = Tokenizer(original)
    warm = Tokenizer(saved(original))
    kinds = ("property", "cached_property")
    properties = [name for name, member in vars(Tokenizer).items() if type(member).__name__ in kinds]
    for name in properties:
        if not name.startswith("_"):
            assert getattr(warm, name) == getattr(cold, name), name
    assert warm.spellings([2, 70]) == cold.spellings([2, 70])
    assert warm.special_ids(["</s>", "a", "no token"]) == cold.special_ids(["</s>", "a", "no token"]) == {2: "</s>"}
    for tools in ((), TOOLS):
        assert render_chat(warm, ASK, tools).tokenize() == render_chat(cold, ASK, tools).tokenize()


def test_it_becomes_the_original_only_when_it_is_asked_to():
    original = byte_tokenizer({"other": "{{ messages }}"})
    with pytest.raises(AttributeError):
        saved(original).tokenize("a b")
    warm = Tokenizer(saved(original))
    assert warm.as_transformers().tokenize("a b") == original.tokenize("a b")
    assert type(warm.transformers_copy()) is type(original)
    assert warm.transformers_copy() is not warm.as_transformers()
    with pytest.raises(RequestError, match="no default chat template"):
        render_chat(warm, ASK)


def test_all_of_transformers_own_arguments_are_reserved():
    names = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys()
    assert names - {"add_generation_prompt", "continue_final_message"} <= RESERVED_OPTIONS
