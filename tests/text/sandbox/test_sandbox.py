"""A template that came with an adapter renders as transformers renders it, and within bounds whatever it does."""

import json
import tracemalloc

import pytest

from compile_engine import AdapterError, RequestError
from compile_engine.lora.files.tokenizer import LoRATokenizers
from compile_engine.text.chat.template import check_template_bounds, learn_template, render_chat
from compile_engine.text.sandbox import budget, processes
from compile_engine.text.sandbox.budget import TemplateLimitError
from compile_engine.text.sandbox.template import UntrustedSource
from compile_engine.text.tokenizer import Tokenizer
from tests.text.speaking import ASK, TOOLS, byte_tokenizer, tokenizer_of
from tests.text.templates import FAMILIES

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
MEMORY, TIME, TEXT = "takes too much memory", "takes too long", "writes too much text"
HOSTILE = {
    "a constant that is folded": ("{{ ' ' * 10**10 }}", MEMORY),
    "a width": ("{{ 'a' | center(messages | length * 10**9) }}", MEMORY),
    "a format": ("{{ '{:>999999999}'.format(messages[0].role) }}", MEMORY),
    "doubling": (
        "{% set n = namespace(s='a') %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        MEMORY,
    ),
    "a power": ("{{ 9 ** (9 ** 9) > 0 }}", TIME),
    "loops": (ENDLESS, TIME),
    "recursion": ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", TIME),
    "a little in each probe": ("{% for a in range(99999) %}{% set b = a | string %}{% endfor %}", TIME),
    "a long text": ("{{ 'a' * 1500000 if 'tide' in messages[0].content }}", TEXT),
    "a long source": ("a" * (1 << 20), "more than 1048576 characters"),
}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(budget, "_MAX_CPU_S", 0.4)


def untrusted(inner):
    inner.chat_template = UntrustedSource(inner.chat_template)
    return Tokenizer(inner)


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_template_is_refused_and_costs_this_process_nothing(name, impatient):
    source, excess = HOSTILE[name]
    tokenizer = untrusted(byte_tokenizer(PLAIN + source))
    tracemalloc.start()
    try:
        with pytest.raises(TemplateLimitError, match=excess):
            render_chat(tokenizer, ASK)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("chat_template.jinja", lambda source: source),
        ("additional_chat_templates/tool_use.jinja", lambda source: source),
        ("chat_template.json", lambda source: json.dumps({"chat_template": source})),
        (
            "tokenizer_config.json",
            lambda source: json.dumps({"chat_template": [{"name": "default", "template": source}]}),
        ),
    ],
)
@pytest.mark.parametrize("has_vocabulary", [False, True])
def test_a_template_is_bounded_in_whichever_file_it_stands(file, content, has_vocabulary, tmp_path):
    if has_vocabulary:
        byte_tokenizer(None).save_pretrained(tmp_path)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(content(PLAIN + "{{ ' ' * 10**10 }}"))
    tokenizer = LoRATokenizers(Tokenizer(byte_tokenizer(PLAIN))).open(str(tmp_path))
    with pytest.raises(AdapterError, match=MEMORY):
        check_template_bounds(tokenizer, [2])


def test_a_template_that_failed_its_probes_is_not_run_again(monkeypatch):
    tokenizer = untrusted(byte_tokenizer("{{ ' ' * 10**10 }}"))
    for _ in range(2):
        with pytest.raises(TemplateLimitError, match=MEMORY):
            render_chat(tokenizer, ASK)
        monkeypatch.delattr(processes, "run", raising=False)


def test_what_a_request_gives_the_models_own_template_is_bounded_too(impatient):
    quadratic = "{% for a in messages %}{% for b in messages %}{{ b.name }}{% endfor %}{% endfor %}"
    tokenizer = Tokenizer(byte_tokenizer(PLAIN + quadratic + "{{ '-' * (width or 1) }}"))
    assert render_chat(tokenizer, ASK, template_options={"width": 3}).text.endswith("tide?---")
    with pytest.raises(TemplateLimitError, match=MEMORY):
        render_chat(tokenizer, ASK, template_options={"width": 10**10})
    with pytest.raises(TemplateLimitError, match=TIME):
        render_chat(tokenizer, [{"role": "user", "content": ""}] * 5000)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_sandbox_learns_and_renders_as_transformers_does(name):
    call = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": {"port": "Cörk"}}}
    turns = [
        {"role": "system", "content": "Be brief."},
        *ASK,
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "4"},
        {"role": "assistant", "content": "It is "},
    ]

    def results(tokenizer):
        chats = [
            render_chat(tokenizer, turns[:-1], TOOLS),
            render_chat(tokenizer, turns, TOOLS, {"continue_final_message": True}),
        ]
        return learn_template(tokenizer, [2], True), [(chat.text, chat.prefill, chat.tokenize()) for chat in chats]

    assert results(untrusted(tokenizer_of(FAMILIES[name]))) == results(Tokenizer(tokenizer_of(FAMILIES[name])))


@pytest.mark.parametrize("content", ["m.content", "m.content | trim", "m.content[0].text"])
def test_a_prefill_ends_where_transformers_ends_it(content):
    source = "{% for m in messages %}{{ " + content + " }}</s>{% endfor %}"
    turns = [*ASK, {"role": "assistant", "content": "It is \n"}]
    texts = [
        render_chat(tokenizer, turns, template_options={"continue_final_message": True}).text
        for tokenizer in (untrusted(byte_tokenizer(source)), Tokenizer(byte_tokenizer(source)))
    ]
    assert texts[0] == texts[1] and texts[0].rstrip().endswith("It is")


def test_control_tokens_are_sanitized_as_transformers_does():
    inner = byte_tokenizer(PLAIN + "{{ '<think>' }}\n'\\</s>")
    inner.sanitize_control_tokens = True
    turns = [{"role": "user", "content": "a</s>b<think>c</think>"}]
    expected = inner.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    assert [expected.count(token) for token in inner.convert_tokens_to_ids(["</s>", "<think>"])] == [1, 1]
    assert render_chat(untrusted(inner), turns).tokenize() == expected


def test_a_templates_error_is_quoted_briefly():
    with pytest.raises(RequestError, match=r"refused the messages: x{500}$"):
        render_chat(untrusted(byte_tokenizer("{{ raise_exception('x' * 9999) }}")), ASK)
