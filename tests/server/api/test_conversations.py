"""What the fields of the Messages and Responses APIs make of the conversation that the model sees."""

import json

import pytest

from compile_engine import RequestError
from compile_engine.server import limits
from compile_engine.server.api.messages_api import MessagesRequest
from compile_engine.server.api.responses_api import ResponsesRequest
from compile_engine.text.chat.conversation import checked_messages
from tests.server.wire import fetch

USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": "Done."}
TOOL = {"name": "f", "description": "It.", "input_schema": {"type": "object"}}
FUNCTION = {"type": "function", "name": "f", "description": "It."}


def user(*content):
    return turn("user", content)


def assistant(*content):
    return turn("assistant", content)


def turn(role, content):
    return {"role": role, "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in content]}


def thought(text):
    return {"type": "thinking", "thinking": text, "signature": ""}


def of_messages(*messages, **fields):
    return MessagesRequest(messages=messages, max_tokens=1, **fields).to_request(None).prompts[0]


def of_responses(**fields):
    return ResponsesRequest(**{"input": "Hi"} | fields).to_request(None).prompts[0]


def contents(conversation, key="content"):
    return [message.get(key) for message in conversation.messages]


def descriptions(conversation):
    return {tool["function"]["name"]: tool["function"].get("description") for tool in conversation.tools}


def test_neighbors_of_one_role_are_one_turn():
    turns = [
        user("a", "b"),
        assistant(thought("Hm."), "c", USE, USE | {"id": "2"}),
        user(RESULT, "d", RESULT | {"tool_use_id": "2"}),
        turn("system", ["e", "f"]),
        assistant("The answer", "is"),
    ]
    apart = [turn(message["role"], [block]) for message in turns for block in message["content"]]
    conversation = of_messages(*apart)
    assert conversation == of_messages(*turns)
    assert contents(conversation) == ["a\nb", "c", "Done.", "Done.", "d", "e\nf", "The answer\nis"]
    assert len(conversation.messages[1]["tool_calls"]) == 2 and conversation.template_options["continue_final_message"]


def test_an_empty_prefill_is_none():
    assert of_messages(user("a"), {"role": "assistant", "content": ""}) == of_messages(user("a"))


@pytest.mark.parametrize(
    ("mark", "expected"),
    [
        ({"is_error": True}, "Error: Done."),
        ({"status": "failed"}, "Error: Done."),
        ({"status": "completed"}, "Done."),
        ({"is_error": False}, "Done."),
    ],
)
def test_a_failed_result_reads_as_failed(mark, expected):
    assert contents(of_messages(user("a"), assistant(USE), user(RESULT | mark)))[-1] == expected


def test_a_system_message_can_be_cleared_and_can_set_the_effort():
    reminder = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    assert contents(of_messages(user("a"), reminder)) == ["a", "Hurry."]
    assert contents(of_messages(user("a"), reminder, assistant("b"), user("c"))) == ["a", "b", "c"]
    effort = {"role": "system", "output_config": {"effort": "low"}}
    conversation = of_messages(user("a"), effort, output_config={"effort": "high"})
    assert (contents(conversation), conversation.reasoning) == (["a"], "low")


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"keep": "all"}, "xyz"),
        ({"keep": {"type": "all"}}, "xyz"),
        ({"keep": {"type": "thinking_turns", "value": 2}}, "yz"),
        ({"keep": {"type": "thinking_turns", "value": 9}}, "xyz"),
        ({}, "z"),
    ],
)
@pytest.mark.parametrize("last", [user(RESULT), user(RESULT, "Go on."), user("d")], ids=["result", "both", "question"])
def test_earlier_thinking_is_cleared(edit, expected, last):
    earlier = [user("a"), assistant(thought("x"), "A"), user("b"), assistant(thought("y"), "B"), user("c")]
    management = {"edits": [{"type": "clear_thinking_20251015", **edit}]}
    conversation = of_messages(*earlier, assistant(thought("z"), USE), last, context_management=management)
    assert "".join(filter(None, contents(conversation, "reasoning_content"))) == expected


def test_reasoning_of_the_current_turn_only():
    def reasoning(text):
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}

    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1", "output": "Done."}
    items = [user("a"), reasoning("x"), assistant("A"), user("b"), reasoning("y"), call, output]
    for context, given, expected in (
        ("auto", items, "xy"),
        ("current_turn", items, "y"),
        ("current_turn", items[:4], ""),
    ):
        conversation = of_responses(input=given, reasoning={"context": context})
        assert "".join(filter(None, contents(conversation, "reasoning_content"))) == expected


def test_thinking_between_tools_and_without_a_budget():
    between = {"thinking": {"type": "between_tools"}}
    assert of_messages(user("a"), **between).reasoning == "none"
    assert of_messages(user("a"), assistant(USE), user(RESULT), **between).reasoning == "on"
    request = MessagesRequest(messages=[user("a")], max_tokens=1, thinking={"type": "adaptive", "budget_tokens": 0})
    assert request.sampling()["thinking_token_budget"] is None


def test_a_deferred_tool_is_shown_once_a_result_names_it():
    tools = [TOOL, TOOL | {"name": "g", "defer_loading": True}]
    assert [*descriptions(of_messages(user("a"), tools=tools))] == ["f"]
    found = RESULT | {"content": [{"type": "tool_reference", "tool_name": "g"}]}
    conversation = of_messages(user("a"), assistant(USE), user(found), tools=tools)
    assert ([*descriptions(conversation)], contents(conversation)[-1]) == (["f", "g"], "The tool g is now available.")


def test_all_that_describes_a_tool_reaches_the_model_once():
    examples = descriptions(of_messages(user("a"), tools=[TOOL | {"input_examples": [{"city": "Köln"}]}]))
    assert examples == {"f": 'It.\n\nExample inputs: [{"city": "Köln"}]'}
    members = [FUNCTION, FUNCTION | {"name": "g", "output_schema": {"type": "integer"}}]
    namespace = {"type": "namespace", "name": "api", "description": "Ours.", "tools": members}
    assert descriptions(of_responses(tools=[namespace])) == {
        "api.f": "Ours.\n\nIt.",
        "api.g": 'It.\n\nThe JSON schema of its output: {"type": "integer"}',
    }


def test_truncation_is_named_when_it_would_be_needed(tiny_server):
    body = {"input": "a", "truncation": "auto", "max_output_tokens": 1}
    assert fetch(tiny_server, "/v1/responses", body)[0] == 200
    error = fetch(tiny_server, "/v1/responses", body | {"input": "a" * 3000})[1]["error"]
    assert (error["param"], error["code"]) == ("truncation", "context_length_exceeded")


def test_what_a_request_recalls_is_limited_before_it_is_parsed(tiny_server, monkeypatch):
    def respond(**fields):
        return fetch(tiny_server, "/v1/responses", {"max_output_tokens": 1, "store": True, **fields})[1]

    padded = [{"role": "user", "content": "a", "unread": [[]] * 70_000}]
    second = respond(input=padded, previous_response_id=respond(input=padded)["id"])
    assert "lists and objects" in respond(input="a", previous_response_id=second["id"])["error"]["message"]
    monkeypatch.setattr(limits, "MAX_RECALLED_BYTES", 2000)
    reference = {"id": second["output"][0]["id"]}
    assert respond(input=[user("a"), reference, user("b")])["error"] is None
    assert "larger than 2000" in respond(input=[user("a"), *[reference] * 20])["error"]["message"]


def test_the_calls_arguments_have_one_limit_together():
    def calls(arguments):
        return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": json.dumps(arguments)}}]}]

    assert checked_messages(calls({"a": "[]" * 70_000}) * 2)
    with pytest.raises(RequestError, match="arguments of the tool calls"):
        checked_messages(calls({"a": [[]] * 70_000}) * 2)
