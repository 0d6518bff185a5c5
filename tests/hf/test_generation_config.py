"""Each field of a generation config is honored as transformers' `generate` does, harmless, or named in a warning."""

import copy
import json
import shutil
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig

import compile_engine
from compile_engine.hf.files.generation import sampling_defaults_in
from compile_engine.hf.generation_config import HARMLESS, HONORED, UNSUPPORTED
from compile_engine.sampling_params import SAMPLING_OPTIONS
from tests.models import SMOL, prompts, tiny
from tests.peft_adapters import edit_config, save_adapter

PROMPT = prompts(12)[0]


def generated(model, **options):
    with warnings.catch_warnings(action="ignore"):
        return model.generate(torch.tensor([PROMPT]), do_sample=False, **options)[0, len(PROMPT) :].tolist()


@pytest.fixture
def folder(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "model")


@pytest.fixture(scope="module")
def plain():
    return generated(tiny("llama"), max_new_tokens=60)


def test_every_field_of_the_library_is_classified_once():
    fields = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
    assert fields - HONORED - HARMLESS - UNSUPPORTED.keys() == set()
    assert len(HONORED | HARMLESS | UNSUPPORTED.keys()) == len(HONORED) + len(HARMLESS) + len(UNSUPPORTED)


CASES = {
    "suppress_tokens": lambda t: {"suppress_tokens": [t[0], t[5]]},
    "begin_suppress_tokens": lambda t: {"begin_suppress_tokens": [t[0]]},
    "bad_words_ids": lambda t: {"bad_words_ids": [t[3:5], [PROMPT[-1], t[0]], [t[9]]]},
    "sequence_bias": lambda t: {"sequence_bias": [[t[2:4], -30.0], [[7], 2.5]]},
    "min_new_tokens": lambda t: {"eos_token_id": t[2], "min_new_tokens": 61},
    "min_length": lambda t: {"eos_token_id": t[2], "min_length": len(PROMPT) + 61},
    "no_repeat_ngram_size": lambda t: {"no_repeat_ngram_size": 1},
    "repetition_penalty": lambda t: {"repetition_penalty": 1.7},
    "max_length": lambda t: {"max_length": len(PROMPT) + 9, "max_new_tokens": None},
    "max_new_tokens": lambda t: {"max_new_tokens": 7},
}


@pytest.mark.parametrize("case", CASES)
def test_it_generates_as_transformers_does(folder, plain, case):
    fields = {"max_new_tokens": 60} | CASES[case](plain)
    edit_config(folder, "generation_config.json", **fields)
    expected = generated(AutoModelForCausalLM.from_pretrained(folder))
    assert expected != (plain[:3] if case.startswith("min") else plain)
    for speculative in (None, "ngram"):
        with warnings.catch_warnings(action="error", category=UserWarning):
            engine = compile_engine.load(folder, compile=False, speculative=speculative)
        with engine:
            assert engine.generate(PROMPT, temperature=0)[0].token_ids == expected, speculative


def test_defaults_in_an_old_config_in_memory_and_beside_an_adapter(folder, plain, tmp_path):
    model = tiny("llama")
    model.generation_config.suppress_tokens = [plain[0]]
    expected = generated(model, max_new_tokens=5)
    (folder / "generation_config.json").unlink()
    edit_config(folder, "config.json", suppress_tokens=[plain[0]])
    for source in (folder, model):
        with compile_engine.load(source, compile=False) as engine:
            assert engine.generate(PROMPT, temperature=0, max_tokens=5)[0].token_ids == expected != plain[:5]
    adapter = save_adapter(tiny("llama"), tmp_path / "adapter")
    edit_config(adapter, "generation_config.json", suppress_tokens=[7])
    with compile_engine.load(tiny("llama"), compile=False, adapters={"it": adapter}) as engine:
        base, own = engine.generate([PROMPT] * 2, [None, "it"], logit_bias={7: 100, 8: 50}, max_tokens=2)
    assert (base.token_ids, own.token_ids) == ([7, 7], [8, 8])


def test_one_warning_names_what_is_not_honored_and_none_turns_it_all_off(folder, plain):
    fields = {"num_beams": 4, "typical_p": 1.0, "tomorrows": 1, "suppress_tokens": [plain[0]], "eos_token_id": plain[3]}
    (folder / "generation_config.json").write_text(json.dumps(fields))
    with pytest.warns(UserWarning, match="sets 'num_beams', 'tomorrows', which") as caught:
        compile_engine.load(folder, compile=False).close()
    assert len(caught) == 1
    with warnings.catch_warnings(action="error", category=UserWarning):
        engine = compile_engine.load(folder, compile=False, generation_config="none")
    with engine:
        assert engine.generate(PROMPT, temperature=0)[0].token_ids == plain[: plain.index(plain[3]) + 1]


def test_stop_strings_end_free_text_and_not_a_format():
    model = tiny("llama", vocab_size=49152, num_hidden_layers=1)
    model.generation_config.stop_strings = ["b"]
    with compile_engine.load(model, tokenizer=SMOL, compile=False) as engine:
        (token,) = engine._client.tokenizer(None).encode("ab")
        (free,) = engine.generate("Hi", logit_bias={token: 100})
        (held,) = engine.generate("Hi", response_format={"type": "choice", "choice": ["abc"]})
    assert [(each.text, each.finish_reason) for each in (free, held)] == [("a", "stop"), ("abc", "stop")]


def test_each_option_that_transformers_lacks_is_a_default_too(tmp_path):
    """An adapter's folder has the default, and the same adapter without it is asked for the option."""
    model = tiny("llama", vocab_size=49152, num_hidden_layers=1)
    adapter = save_adapter(copy.deepcopy(model), tmp_path)
    with compile_engine.load(model, tokenizer=SMOL, compile=False, adapters={"plain": adapter}) as engine:
        tokenizer = engine._client.tokenizer(None)
        (word,) = tokenizer.encode("ab")
        repeating = {"temperature": 0, "max_tokens": 8, "logit_bias": {word: 100}}
        ending = repeating | {"logit_bias": {2: 100}}
        close = {"temperature": 0, "max_tokens": 30, "allowed_token_ids": list(range(50, 70))}
        cases = {
            "presence_penalty": (2.0, close),
            "frequency_penalty": (2.0, close),
            "seed": (5, {"max_tokens": 8}),
            "logit_bias": ({str(word): 100}, {"temperature": 0, "max_tokens": 2}),
            "allowed_token_ids": ([5, 6], repeating),
            "bad_words": (["ab"], repeating),
            "stop": (["b"], repeating),
            "stop_token_ids": ([word], repeating),
            "include_stop_str_in_output": (True, repeating | {"stop": "b"}),
            "max_tokens": (3, {"temperature": 0, "logit_bias": {word: 100}}),
            "min_tokens": (4, ending),
            "ignore_eos": (True, ending),
            "skip_special_tokens": (False, repeating | {"logit_bias": {1: 100}}),
        }
        shape_the_response = {"n", "logprobs", "prompt_logprobs", "priority", "cache_salt"}
        assert set(SAMPLING_OPTIONS) - HONORED == shape_the_response

        def result(name, **options):
            (completion,) = engine.generate("Hi", name, **options)
            return completion.token_ids, completion.text

        for option, (value, others) in cases.items():
            (adapter / "generation_config.json").write_text(json.dumps({option: value}))
            engine.add_adapter("it", adapter)
            assert result("it", **others) == result("plain", **others, **{option: value}) != result("plain", **others)


@pytest.mark.parametrize("place", ["generation_config.json", "config.json", "memory", "adapter's config.json"])
def test_a_default_applies_wherever_it_stands(folder, plain, place, tmp_path):
    source = folder
    adapters = {"it": save_adapter(tiny("llama"), tmp_path / "adapter", spread=0)}
    defaults = {"stop_token_ids": [plain[3], 10**6], "do_sample": False}
    if place == "memory":
        source = tiny("llama")
        source.generation_config.stop_token_ids = defaults["stop_token_ids"]
    elif place.startswith("adapter"):
        edit_config(adapters["it"], "config.json", **defaults)
    else:
        edit_config(folder, place, **defaults)
    with compile_engine.load(source, compile=False, adapters=adapters) as engine:
        assert engine.generate(PROMPT, "it", temperature=0)[0].token_ids == plain[: plain.index(plain[3]) + 1]
        assert engine.generate(PROMPT, "it", temperature=0, max_tokens=9, stop_token_ids=[])[0].token_ids == plain[:9]


def test_what_describes_the_model_in_its_config_is_no_sampling_default():
    saved = {"seed": 1, "top_k": 50, "do_sample": False, "top_p": 0.5, "text_config": {"presence_penalty": 1}}
    assert sampling_defaults_in(saved, tiny("llama").config) == {"top_p": 0.5, "presence_penalty": 1}
    assert sampling_defaults_in({"top_k": 2}, RoutedConfig()) == {}


class RoutedConfig(PreTrainedConfig):
    def __init__(self, top_k=2, **settings):
        super().__init__(**settings)
