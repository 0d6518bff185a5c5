"""The Responses and Messages APIs, through OpenAI's and Anthropic's own clients."""

import json

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

import compile_engine
from compile_engine.server import limits
from tests.inside import is_idle, wait_until
from tests.models import SMOL, tiny
from tests.peft_adapters import save_adapter
from tests.server.reciting import serving
from tests.server.wire import fetch
from tests.text.speaking import ASK, TOOLS, Speaker, tokenizer_of
from tests.text.templates import CALLS, FAMILIES, REASONING, TEXT

FAMILY, KEY = FAMILIES["Qwen XML"], "secret"
THOUGHT = FAMILY.reasoning.format(reasoning=REASONING)
FUNCTIONS = [tool["function"] for tool in TOOLS]
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
THEIR_TOOLS = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in FUNCTIONS]
STREAM_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
SECOND_TURN = [
    *ASK,
    {
        "role": "assistant",
        "content": "Wait.",
        "reasoning": REASONING,
        "tool_calls": [{"id": name, "function": {"name": name, "arguments": given}} for name, given in CALLS],
    },
    *({"role": "tool", "tool_call_id": name, "content": f"The {name}."} for name, _ in CALLS),
]


class Sum(pydantic.BaseModel):
    sum: int


@pytest.fixture(scope="module")
def agent():
    """It calls both tools, and then answers. Without tools it writes JSON. Another prompt's length makes it babble."""
    tokenizer = tokenizer_of(FAMILY)
    turns = ((ASK, None, '{"sum": 4}'), (ASK, TOOLS, f"Wait.\n\n{FAMILY.calls}"), (SECOND_TURN, TOOLS, TEXT))
    speaker = Speaker(tokenizer)
    scripts = {len(tokenizer.encode(speaker.prompt(*prompt))): THOUGHT + script for *prompt, script in turns}
    with serving(tokenizer, scripts, KEY) as server:
        yield server


@pytest.fixture
def responses(agent):
    with openai.OpenAI(base_url=f"{agent.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client.responses


@pytest.fixture
def messages(agent):
    with anthropic.Anthropic(base_url=agent.url, api_key=KEY, max_retries=0) as client:
        yield client.messages


def respond(responses, stream, **request):
    request = {"model": SMOL, "temperature": 0, **request}
    if not stream:
        return Response.model_validate(responses.create(**request).to_dict())
    events = [event.to_dict() for event in responses.create(**request, stream=True)]
    for event in events:
        STREAM_EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    final = Response.model_validate(events[-1]["response"])
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{final.status}")
    for item in final.output:
        deltas = [event["delta"] for event in events if event.get("item_id") == item.id and "delta" in event]
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
    return final


def message(messages, stream, /, **request):
    request = {"model": SMOL, "max_tokens": 500, "extra_body": {"temperature": 0}, **request}
    if not stream:
        return anthropic.types.Message.model_validate(messages.create(**request).to_dict())
    with messages.stream(**request) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_responses(responses, stream):
    first = respond(responses, stream, input=ASK[0]["content"], tools=FLAT_TOOLS)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == (REASONING, "Wait.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert first.usage.output_tokens_details.reasoning_tokens == len(REASONING) + 1
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": f"The {c.name}."} for c in calls]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for request in (
        {"input": results, "previous_response_id": first.id},
        {"input": [*ASK, *(item.to_dict() for item in first.output), *results]},
        {"input": [*ASK, *references, *results]},
    ):
        second = respond(responses, stream, tools=FLAT_TOOLS, **request)
        assert (second.output_text, second.status) == (TEXT, "completed")
        assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_messages(messages, stream):
    first = message(messages, stream, messages=ASK, tools=THEIR_TOOLS, thinking={"type": "adaptive"})
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == (REASONING, "Wait.", "tool_use")
    assert [(call.name, call.input) for call in calls] == CALLS
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": f"The {c.name}."} for c in calls]
    history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = message(messages, stream, messages=history, tools=THEIR_TOOLS)
    assert (second.content[-1].text, second.stop_reason) == (TEXT, "end_turn")
    counted = messages.count_tokens(model=SMOL, messages=history, tools=THEIR_TOOLS).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens > second.usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_limits_and_stops(responses, messages, stream):
    cut = respond(responses, stream, input=ASK, tools=FLAT_TOOLS, tool_choice="auto", max_output_tokens=5)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        5,
    )
    one = respond(responses, stream, input=ASK, tools=FLAT_TOOLS, parallel_tool_calls=False)
    assert [item.type for item in one.output] == ["reasoning", "message", "function_call"]
    stopped = message(messages, stream, messages=ASK, stop_sequences=[": 4"])
    assert (stopped.content[-1].text, stopped.stop_reason, stopped.stop_sequence) == ('{"sum"', "stop_sequence", ": 4")
    short = message(messages, stream, messages=ASK, max_tokens=9, thinking={"type": "enabled", "budget_tokens": 3})
    assert (short.content[0].thinking, short.stop_reason) == (REASONING[:3], "max_tokens")
    assert short.usage.output_tokens_details.thinking_tokens == 3


def test_the_clients_own_parsing(responses, messages):
    assert responses.parse(model=SMOL, input=ASK, text_format=Sum, temperature=0).output_parsed == Sum(sum=4)
    with responses.stream(model=SMOL, input=ASK, text_format=Sum, temperature=0) as events:
        assert events.get_final_response().output_parsed == Sum(sum=4)
    parsed = messages.parse(model=SMOL, messages=ASK, max_tokens=99, output_format=Sum, extra_body={"temperature": 0})
    assert parsed.parsed_output == Sum(sum=4)


def test_a_function_in_a_namespace(client):
    tools = [{"type": "namespace", "name": "clock", "description": "It.", "tools": FLAT_TOOLS[1:]}]
    named = {"type": "function", "namespace": "clock", "name": "time"}
    first = respond(client.responses, True, input=ASK, tools=tools, tool_choice=named)
    assert [(call.namespace, call.name, call.arguments) for call in first.output] == [("clock", "time", "{}")]


def test_the_store_is_bounded(responses, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_RESPONSES", 2)
    request = {"model": SMOL, "input": "Hi", "max_output_tokens": 1}
    old, kept, deleted = (responses.create(**request) for _ in range(3))
    unstored = responses.create(**request, store=False)
    responses.delete(deleted.id)
    assert responses.retrieve(kept.id) == kept
    for gone in (old, deleted, unstored):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match="not stored") as caught:
            responses.create(**request, previous_response_id=gone.id)
        assert (caught.value.code, caught.value.param) == ("previous_response_not_found", "previous_response_id")
    monkeypatch.setattr(limits, "MAX_STORED_BYTES", 10)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(responses.create(**request).id)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "take images"),
        ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"input": []}, "no input"),
        ({"background": True}, "background"),
        ({"max_output_tokens": 10**5}, "leaves room for"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals_of_responses(responses, request_, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        responses.create(**{"model": SMOL, "input": "Hi", **request_})


def test_errors_of_messages_have_anthropics_shape(agent, messages):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    for request, kind, cause in (
        ({"model": "absent"}, "not_found_error", "absent"),
        ({"max_tokens": 3000}, "invalid_request_error", "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "invalid_request_error", "web_search"),
        ({"messages": [{"role": "user", "content": [image]}]}, "invalid_request_error", "image"),
        ({"extra_headers": {"X-Api-Key": "wrong", "Authorization": "Bearer wrong"}}, "authentication_error", "API key"),
        ({"max_tokens": "many"}, "invalid_request_error", "max_tokens"),
    ):
        with pytest.raises(anthropic.APIStatusError, match=cause) as caught:
            messages.create(**{"model": SMOL, "messages": ASK, "max_tokens": 1, "timeout": 9, **request})
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)
        assert caught.value.request_id


def test_all_three_render_one_prompt_and_share_metrics_and_cancellation(smol, server, client):
    theirs = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]
    expected = smol.chat(chat, temperature=0, max_tokens=12)[0].text
    request = {"model": SMOL, "instructions": "Be brief.", "input": chat[1:]}
    assert client.responses.create(**request, temperature=0, max_output_tokens=12).output_text == expected
    assert message(theirs, False, system="Be brief.", messages=chat[1:], max_tokens=12).content[0].text == expected
    prefill = [*chat[1:], {"role": "assistant", "content": "The capital is"}]
    assert message(theirs, True, messages=prefill, max_tokens=1).content[0].text == " Paris"
    endless = {"stream": True, "extra_body": {"ignore_eos": True}}
    for stream in (
        client.responses.create(**request, **endless),
        theirs.create(model=SMOL, messages=ASK, max_tokens=7000, **endless),
    ):
        next(event for event in stream if "delta" in event.type)
        stream.close()
    wait_until(lambda: is_idle(smol))
    metrics = client.get("/../metrics", cast_to=str)
    assert 'route="/v1/messages",status="200"' in metrics and 'route="/v1/responses",status="200"' in metrics


def test_an_adapter_is_a_model_in_each(tmp_path):
    model, tokenizer = tiny("llama", vocab_size=300), tokenizer_of(FAMILIES["GLM"])
    adapters = {"it": save_adapter(tiny("llama", vocab_size=300), tmp_path)}
    with (
        compile_engine.load(model, tokenizer=tokenizer, adapters=adapters, compile=False) as engine,
        engine.serve(port=0, block=False) as server,
    ):
        base, tuned = (each.text for each in engine.chat([ASK] * 2, adapter=[None, "it"], temperature=0, max_tokens=9))
        body = {"model": "it", "temperature": 0, "max_tokens": 9}
        assert fetch(server, "/v1/messages", body | {"messages": ASK})[1]["content"][0]["text"] == tuned != base
        assert fetch(server, "/v1/responses", body | {"input": ASK})[1]["output"][0]["content"][0]["text"] == tuned


@pytest.mark.parametrize("stream", [False, True])
def test_omitted_thinking_is_not_shown_and_comes_back_in_its_signature(messages, stream):
    request = {"tools": THEIR_TOOLS, "thinking": {"type": "adaptive", "display": "omitted"}}
    first = message(messages, stream, messages=ASK, **request)
    thought, _, *calls = first.content
    assert (thought.type, thought.thinking) == ("thinking", "")
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": f"The {c.name}."} for c in calls]
    history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    # The model says this only after a prompt that has the reasoning.
    assert message(messages, stream, messages=history, **request).content[-1].text == TEXT


def test_a_message_without_output(messages):
    reply = message(messages, False, messages=ASK, max_tokens=0)
    assert (reply.usage.output_tokens, reply.stop_reason) == (0, "max_tokens")


def test_the_sdks_tool_runner_goes_on_without_a_thread(server):
    request = {"model": "", "max_tokens": 2, "messages": [{"role": "user", "content": "Hello"}]}
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as sdk:
        with pytest.raises(anthropic.BadRequestError, match="thread"):
            sdk.beta.messages.create(**request, thread={"type": "continue", "previous_message_id": "msg_1"})
        assert sdk.beta.messages.tool_runner(**request, tools=[]).until_done().usage.output_tokens == 2
