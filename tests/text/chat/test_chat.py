"""Where a template may stand, what is learned from it, and where a reply begins."""

import json

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

import compile_engine
from compile_engine import RequestError
from compile_engine.text.chat.template import render_chat
from compile_engine.text.tokenizer import Tokenizer
from tests.models import save_tiny, tiny
from tests.peft_adapters import save_adapter
from tests.text.speaking import ASK, TOOLS, Speaker, byte_tokenizer, calls_of, tokenizer_of, tool
from tests.text.templates import FAMILIES

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"


def speaker(name):
    return Speaker(tokenizer_of(FAMILIES[name]), FAMILIES[name].ends.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_template_in_a_processors_file(file, encoding, tmp_path):
    folder, tokenizer = save_tiny("llama", tmp_path / "model", vocab_size=300), byte_tokenizer(None)
    tokenizer.save_pretrained(folder)
    adapter = save_adapter(tiny("llama", vocab_size=300), tmp_path / "it")
    for place, template in ((tmp_path / "model", PLAIN), (tmp_path / "it", "Own." + PLAIN)):
        (place / file).write_text(json.dumps({"chat_template": template}), encoding)
    with compile_engine.load(folder, compile=False, adapters={"it": adapter}) as engine:
        found = [
            tokenizer.decode(each.prompt_token_ids)
            for each in engine.chat([ASK] * 2, adapter=[None, "it"], max_tokens=1)
        ]
    assert found == [start + "<user>How high is the tide?<assistant>" for start in ("", "Own.")]


def test_a_template_of_its_own_for_tools():
    family = FAMILIES["GLM"]
    own = Speaker(byte_tokenizer({"default": PLAIN, "tool_use": family.template}))
    assert own.prompt(ASK, None).startswith("<user>") and calls_of(own.say(family.calls))[1] == ("time", {})


@pytest.mark.parametrize("name", ["Hermes", "GLM", "Gemma 4", "DeepSeek"])
def test_a_conversation_that_the_template_takes_is_left_as_it_is(name):
    arguments = '{"port":"Cork"}' if name == "DeepSeek" else {"port": "Cork"}
    calls = [{"id": "a", "type": "function", "function": {"name": "tide", "arguments": arguments}}] * 2
    turns = [
        *ASK,
        *ASK,
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "content": "4"},
    ]
    turns, tools = [{"role": "system", "content": "Be brief."}, *turns, *ASK], None if name == "DeepSeek" else TOOLS
    theirs = tokenizer_of(FAMILIES[name]).apply_chat_template(turns, tools, tokenize=False, add_generation_prompt=True)
    assert speaker(name).prompt(turns, tools) == theirs


@pytest.mark.parametrize("name", ["Llama 3", "user and assistant only", "Hermes"])
def test_results_follow_the_order_of_their_calls_where_nothing_else_pairs_them(name):
    calls = [{"id": port, "function": {"name": "tide", "arguments": {"note": f"Ask{port}"}}} for port in "AB"]
    results = [{"role": "tool", "tool_call_id": port, "content": f"Got{port}"} for port in "BA"]
    text = speaker(name).prompt([*ASK, {"role": "assistant", "tool_calls": calls}, *results])
    assert text.index("AskA") < text.index("GotA") < text.index("GotB")
    assert (text.index("GotA") < text.index("AskB")) == (name == "Llama 3")


def test_arguments_that_are_not_the_start_of_an_object_are_refused():
    calls = [{"function": {"name": "tide", "arguments": "{port: 1}"}}]
    with pytest.raises(RequestError, match="not valid JSON"):
        speaker("Hermes").prompt([*ASK, {"role": "assistant", "tool_calls": calls}])


@pytest.mark.parametrize(
    ("prefill", "script", "reasoning", "text"),
    [
        ("<think>\nFirst,", " add.</think>Four.", " add.", "Four."),
        ("The <think>", " tag.", "", " tag."),
        ("<think>Hm.</think>It is", " four.</think>", "", " four.</think>"),
    ],
)
def test_a_prefill(prefill, script, reasoning, text):
    turns = [{"role": "user", "content": "What is <think>?"}, {"role": "assistant", "content": prefill}]
    out = speaker("Qwen XML").say(script, messages=turns, tools=None, options={"continue_final_message": True})
    assert (out.reasoning, out.text) == (reasoning, text)


def test_under_a_format_a_model_reasons_only_if_it_is_asked_to():
    request = {"tools": None, "response_format": {"type": "regex", "regex": " ?4"}}
    assert speaker("Hermes").say("<think>Hm.</think> 4", options={"reasoning_effort": "low"}, **request).text == " 4"
    with pytest.raises(AssertionError, match="The mask forbids '<think>'"):
        speaker("Hermes").say("<think>Hm.</think> 4", **request)
    with pytest.raises(AssertionError, match="The mask forbids '4'"):
        speaker("harmony").say("4", **request)


def test_marks_from_a_response_template():
    inner = byte_tokenizer("{{ tools | tojson }}" + PLAIN, ["<mull>", "<done>", "<act>", "</act>"])
    fields = {
        "thinking": {"open": "<mull>", "close": "<done>"},
        "tool_calls": {"open": "<act>", "close": "</act>", "content": "json"},
    }
    inner.response_template = {"start_anchor": "<assistant>", "fields": fields}
    out = Speaker(inner).say('<mull>Hm.<done><act>{"name": "time", "arguments": {}}</act>')
    assert (out.reasoning, calls_of(out)) == ("Hm.", [("time", {})])


def test_a_strict_tool_is_called_in_json_where_its_notation_cannot_hold_it():
    schema = {"properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]}
    script = '<tool_call>{"name": "on", "arguments": {"day": "2020-01-02"}}</tool_call>'
    out = speaker("GLM").say(script, tools=[tool("on", schema, strict=True)], tool_choice="required")
    assert calls_of(out) == [("on", {"day": "2020-01-02"})]


def test_a_stop_string_that_holds_text_back_does_not_hide_a_call():
    family = FAMILIES["Hermes"]
    out = speaker("Hermes").say(family.calls, stop=('<tool_call>\n{"name": "tix', "\nObservation"), stream=True)
    assert (len(out.calls), out.finish_reason) == (2, "tool_calls")


def test_an_answers_first_word_has_no_space_and_a_continuations_has():
    names = ["<unk>", "</s>", "▁Hello", "▁there"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>"))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    words = Speaker(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=PLAIN))
    assert words.say("Hello there", tools=None).text == "Hello there"
    prefill = {
        "messages": [*ASK, {"role": "assistant", "content": "a Hello"}],
        "options": {"continue_final_message": True},
    }
    assert words.say("there", tools=None, **prefill).text == " there"


XML_FILE = '<parameters>\n <parameter key="a">1</parameter>\n</parameters><arg_value>2</arg_value><b>'
TEXT, RATE = {"type": "string"}, {"type": "number", "minimum": 0, "maximum": 1}


@pytest.mark.parametrize(
    ("name", "schema", "source", "value"),
    [
        ("Qwen XML", TEXT, XML_FILE, XML_FILE),
        ("GLM", TEXT, XML_FILE, XML_FILE),
        ("Hermes", RATE, "1e-05", 1e-5),
        ("Qwen XML", RATE, "2.5E-3", 0.0025),
        ("Hermes", RATE, "2e0", AssertionError),
        ("Hermes", TEXT, r'"a\/b"', "a/b"),
        ("Hermes", TEXT | {"nullable": True}, "null", None),
        (
            "Gemma 4",
            {"type": "object"},
            "{src/a.py:1,First Name:2,città:3}",
            {"src/a.py": 1, "First Name": 2, "città": 3},
        ),
        ("Gemma 4", TEXT | {"minLength": 1, "maxLength": 255}, '<|"|>a < b<|"|>', "a < b"),
        ("Gemma 4", TEXT | {"minLength": 1, "maxLength": 255}, '<|"|><|"|>', AssertionError),
        ("Python list", TEXT, r"'\d+\U0001F600'", "\\d+😀"),
        ("Python list", TEXT, '"""a "b"\n"""', 'a "b"\n'),
        ("Python list", TEXT, '""', ""),
    ],
)
@pytest.mark.parametrize("is_last", [False, True])
def test_values_as_models_write_them(name, schema, source, value, is_last):
    scripts = {
        "Qwen XML": "</think><tool_call><function=f>\n<parameter=a>\n{}\n</parameter>\n"
        "<parameter=b>1</parameter></function></tool_call>",
        "GLM": "<tool_call>f<arg_key>a</arg_key><arg_value>{}</arg_value>"
        "<arg_key>b</arg_key><arg_value>1</arg_value></tool_call>",
        "Hermes": '<tool_call>{{"name": "f", "arguments": {{"a": {}, "b": 1}}}}</tool_call>',
        "Gemma 4": "<|tool_call>call:f{{a:{},b:1}}<tool_call|>",
        "Python list": "[f(a={}, b=1)]",
    }
    required = ["a"] if is_last or name == "GLM" else ["a", "b"]
    tools = [tool("f", {"properties": {"a": schema, "b": {"type": "integer"}}, "required": required})]
    if value is AssertionError:
        with pytest.raises(AssertionError, match="The mask forbids"):
            speaker(name).say(scripts[name].format(source), tools=tools)
    else:
        assert calls_of(speaker(name).say(scripts[name].format(source), tools=tools)) == [("f", {"a": value, "b": 1})]


@pytest.mark.parametrize("kind", ["json", "code"])
def test_a_content_type_does_not_run_into_the_functions_name(kind):
    def said(gap):
        script = f"<|channel|>commentary to=functions.time{gap}{kind}<|message|>{{}}"
        return calls_of(speaker("harmony").say(script, tool_choice="required"))

    assert said(" ") == said("<|constrain|>") == said(" <|constrain|> ") == [("time", {})]
    with pytest.raises(AssertionError, match="The mask forbids"):
        said("")


@pytest.mark.parametrize("text", ["Use **<tool_call>** tags.", "| a |<tool_call>|", "```xml\n<tool_call>\n...\n```"])
def test_a_tag_that_is_only_mentioned_opens_no_call(text):
    assert speaker("Hermes").say(text).text == text
    with pytest.raises(AssertionError, match="The mask forbids"):
        speaker("Hermes").say("Wait.\n<tool_call>\n...")


def test_text_that_a_template_would_cut_is_kept():
    cutting = PLAIN.replace("m.content", "m.content.split('</think>')[-1].replace('/think', '')") + "<think>"
    turns = [
        {"role": "user", "content": "Open src/thinking.py /think"},
        {"role": "assistant", "content": "A </think> b"},
    ]
    turns += [*ASK, {"role": "assistant", "content": "<think>Hm.</think>C"}, *ASK]
    inner = byte_tokenizer(cutting)
    chat = render_chat(Tokenizer(inner), turns)
    assert chat.text.startswith("<user>Open src/thinking.py <assistant>A </think> b<user>") and "Hm." not in chat.text
    assert inner.decode(chat.tokenize()) == chat.text


@pytest.mark.parametrize("prefill", [{"content": "<|channel>thought\nHm"}, {"reasoning_content": "Hm"}])
def test_a_prefill_of_reasoning_that_the_template_strips(prefill):
    family = FAMILIES["Gemma 4"]
    family = family._replace(
        template=family.template.replace("{{ m.content }}", "{{ m.content.split('<|channel>')[0] }}")
    )
    turns, field = [*ASK, {"role": "assistant", **prefill}], next(iter(prefill))
    own, options = Speaker(tokenizer_of(family)), {"continue_final_message": field}
    assert own.prompt(turns, None, **options).endswith("assistant\n<|channel>thought\nHm")
    out = own.say(", so.<channel|>Four.", messages=turns, tools=None, options=options)
    assert (out.reasoning, out.text) == (", so.", "Four.")
