"""Tool calls, reasoning and structured output, through the openai client."""

import contextlib
import copy
import functools
import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
import tokenizers
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.models import SMOL
from tests.server.reciting import serving
from tests.text import templates


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


class Weather(pydantic.BaseModel):
    place: Place
    days: int = pydantic.Field(ge=1, le=7)


TOOLS = [openai.pydantic_function_tool(Weather, name="weather"), {"type": "function", "function": {"name": "time"}}]
ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]
ARGUMENTS = '{"place": {"city": "Oslo"}, "days": 2}'


def both_ways(client, **request):
    """The one choice, which must be the same when streamed. Both are checked against the client's own types."""
    request = {"model": SMOL, "messages": ASK, "temperature": 0, "max_tokens": 400, **request}
    whole = ChatCompletion.model_validate(client.chat.completions.create(**request).to_dict()).choices[0]
    text, reasoning, calls = "", "", []
    for chunk in client.chat.completions.create(**request, stream=True):
        (choice,) = ChatCompletionChunk.model_validate(chunk.to_dict()).choices
        text, reasoning = text + (choice.delta.content or ""), reasoning + getattr(choice.delta, "reasoning", "")
        for each in choice.delta.tool_calls or ():
            calls += [[each.function.name, ""]] if each.id else []
            calls[each.index][1] += each.function.arguments
    assert (text, reasoning) == (whole.message.content or "", getattr(whole.message, "reasoning_content", ""))
    assert calls == [[each.function.name, each.function.arguments] for each in whole.message.tool_calls or ()]
    assert choice.finish_reason == whole.finish_reason
    return whole


def test_a_named_function_and_the_turn_after_it(client, smol):
    choice = both_ways(client, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}})
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    Weather.model_validate_json(call.function.arguments)
    messages = [*ASK, choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Sleet"}]
    reply = client.chat.completions.create(model=SMOL, messages=messages, tools=TOOLS, max_tokens=1)
    (direct,) = smol.chat(messages, TOOLS, max_tokens=1)
    prompt = AutoTokenizer.from_pretrained(SMOL).decode(direct.prompt_token_ids)
    assert f'"arguments": {call.function.arguments}' in prompt and "Sleet" in prompt and '"name": "time"' in prompt
    assert reply.usage.prompt_tokens == len(direct.prompt_token_ids)


def test_required(client):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    reply = client.chat.completions.create(model=SMOL, messages=ASK, n=6, seed=0, temperature=2, **options)
    for choice in reply.choices:
        (call,) = choice.message.tool_calls
        assert (
            call.function.arguments == "{}"
            if call.function.name == "time"
            else Weather.model_validate_json(call.function.arguments)
        )
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    # The model would go on calling it for as long as it may.
    calls = both_ways(client, tools=TOOLS, tool_choice=only, max_tokens=60).message.tool_calls
    assert {call.function.name for call in calls} == {"time"}
    assert both_ways(client, **options, max_tokens=12).finish_reason == "length"


def test_the_clients_own_parsing(client):
    reply = client.chat.completions.parse(model=SMOL, messages=ASK, response_format=Weather, temperature=0)
    assert isinstance(reply.choices[0].message.parsed, Weather)
    for extra in ({"guided_choice": ["yes", "no"]}, {"structured_outputs": {"regex": "yes|no"}}):
        assert client.completions.create(model=SMOL, prompt="Is it?", extra_body=extra).choices[0].text in ("yes", "no")


def test_a_format_beside_tools_that_may_be_called(client):
    answer = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"enum": ["rain", "sun"]}}}
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    for start, reason in (('"', "stop"), ("<", "tool_calls")):
        bias = {tokenizer.convert_tokens_to_ids(start): 100}
        request = {"tools": TOOLS[1:], "response_format": answer, "logit_bias": bias, "parallel_tool_calls": False}
        assert both_ways(client, **request).finish_reason == reason


@functools.cache
def tokenizer_with_marks():
    """Returns a real tokenizer cut to its commonest tokens, since loading an engine reads the whole vocabulary."""
    saved = json.loads(AutoTokenizer.from_pretrained(SMOL).backend_tokenizer.to_str())
    bpe = saved["model"]
    bpe["vocab"] = {token: token_id for token, token_id in bpe["vocab"].items() if token_id < 6000}
    bpe["merges"] = [pair for pair in bpe["merges"] if {*pair, "".join(pair)} <= bpe["vocab"].keys()]
    backend = tokenizers.Tokenizer.from_str(json.dumps(saved))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|im_start|>", eos_token="<|im_end|>")
    tokenizer.add_tokens(["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<think>", "</think>"], special_tokens=True)
    return tokenizer


@contextlib.contextmanager
def reciting(template, script, tools=TOOLS):
    tokenizer = copy.copy(tokenizer_with_marks())
    tokenizer.chat_template = template
    length = len(tokenizer.apply_chat_template(ASK, tools=tools, add_generation_prompt=True)["input_ids"])
    with serving(tokenizer, {length: script}) as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.mark.parametrize(
    ("template", "script", "text", "reasoning"),
    [
        (
            templates.HERMES,
            f'<think>Hm.</think>\nWait.\n<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>',
            "Wait.",
            "Hm.",
        ),
        (templates.LLAMA, f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}', None, None),
        (templates.MISTRAL, f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}", None, None),
    ],
    ids=["Hermes", "Llama 3", "Mistral"],
)
def test_auto(template, script, text, reasoning):
    with reciting(template, script) as client:
        choice = both_ways(client, tools=TOOLS)
        unparsed = both_ways(client, tools=TOOLS, tool_choice="none")
    (call,) = choice.message.tool_calls
    assert (call.function.name, call.function.arguments, choice.finish_reason) == ("weather", ARGUMENTS, "tool_calls")
    assert (choice.message.content, getattr(choice.message, "reasoning", None)) == (text, reasoning)
    assert call.id.isalnum() and len(call.id) == 9 if template == templates.MISTRAL else call.id.startswith("call_")
    assert unparsed.message.tool_calls is None and ARGUMENTS in unparsed.message.content


def test_a_format_begins_after_the_reasoning():
    with reciting(templates.THINKS_FIRST, 'No JSON here.</think>{"a": 1} and more', tools=None) as client:
        message = both_ways(client, response_format={"type": "json_object"}).message
    assert (message.reasoning, json.loads(message.content)) == ("No JSON here.", {"a": 1})


def test_a_format_is_not_evaded_while_reasoning():
    choice = {"type": "choice", "choice": ["yes"]}
    with reciting(templates.THINKS_FIRST, "Hm.<|im_end|></think>", tools=None) as client:
        assert both_ways(client, response_format=choice).message.content == "yes"
    # The tag is spelled out, and its last token has more in it.
    assert tokenizer_with_marks().tokenize("[/THINK].")[-1] == "]."
    with reciting(templates.THINKS_FIRST.replace("<think>", "[THINK]"), "Hm.[/THINK].", tools=None) as client:
        assert both_ways(client, response_format=choice).message.content == "yes"


def test_auto_in_an_unknown_tool_call_format_is_refused():
    with (
        reciting(templates.UNREADABLE, "") as client,
        pytest.raises(openai.BadRequestError, match="format of its chat template cannot be parsed"),
    ):
        both_ways(client, tools=TOOLS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "absent"}}}, "absent"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, r"tools\[0\]"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "name"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}}, "may not set chat_template"),
        ({"response_format": {"type": "json_object"}, "extra_body": {"guided_regex": "a"}}, "only one"),
    ],
    ids=lambda each: str(each)[-25:],
)
def test_refusals(client, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(model=SMOL, messages=ASK, max_tokens=1, **options)


CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'


@pytest.mark.parametrize(
    ("template", "script", "text", "reasoning"),
    [
        (templates.HERMES, f"Wait.\n{CALL}\n</tool_call>", "Wait.", ""),
        (templates.THINKS_FIRST, f"Hm.\n<tool_call>\n{CALL}\n</tool_call>", "", "Hm."),
    ],
    ids=["no opening tag", "open reasoning"],
)
def test_a_stray_call_in_each_api(template, script, text, reasoning):
    function = {"name": "weather", "description": "It.", "parameters": {"type": "object"}}
    tools = [{"type": "function", "function": function}]
    with reciting(template, script, tools) as client:
        message = both_ways(client, tools=tools).message
        assert (message.content or "", getattr(message, "reasoning", "")) == (text, reasoning)
        assert [call.function.arguments for call in message.tool_calls] == [ARGUMENTS]
        history = [*ASK, message.to_dict(), {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "4"}]
        client.chat.completions.create(model=SMOL, messages=history, tools=tools, max_tokens=1)

        request = {"model": SMOL, "tools": [{"type": "function", **function}], "temperature": 0}
        with client.responses.stream(input=ASK, **request) as stream:
            responses = [stream.get_final_response(), client.responses.create(input=ASK, **request)]
        for response in responses:
            assert (response.output_text, response.output[-1].arguments) == (text, ARGUMENTS)
        result = {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "4"}
        client.responses.create(input=[*ASK, *response.output, result], max_output_tokens=16, **request)

        messages = anthropic.Anthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key="none").messages
        described = {"name": "weather", "description": "It.", "input_schema": function["parameters"]}
        request = {"model": SMOL, "tools": [described], "max_tokens": 400, "extra_body": {"temperature": 0}}
        with messages.stream(messages=ASK, **request) as stream:
            replies = [stream.get_final_message(), messages.create(messages=ASK, **request)]
        for reply in replies:
            assert (reply.stop_reason, reply.content[-1].input) == ("tool_use", json.loads(ARGUMENTS))
        result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "4"}
        history = [*ASK, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
        messages.create(messages=history, **request | {"max_tokens": 1})
