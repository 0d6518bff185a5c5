"""A fuzzer that knows only the schema rarely gets past the messages. This one starts from a request that works."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.wire import fetch

FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}, "strict": True}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BODY = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "b", "tool_call_id": "1"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "f"}}]}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
    "chat_template_kwargs": {"continue_final_message": False},
    "logit_bias": {"5": 1},
    "stop": ["a"],
}
PART = {"type": "input_text", "text": "a"}
RESPONSES = {
    "input": [
        {"role": "user", "content": [PART]},
        {"type": "reasoning", "summary": [PART], "content": []},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [PART]},
    ],
    "tools": [{"type": "function", **FUNCTION}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
    "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
    "reasoning": {"effort": "low"},
    "bad_words": ["a"],
}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
MESSAGES = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "b", "is_error": True}]},
    ],
    "tools": [{"name": "f", "input_schema": FUNCTION["parameters"]}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "output_config": {"format": {"type": "json_schema", "schema": {}}},
}
BODIES = {"/v1/chat/completions": BODY, "/tokenize": BODY, "/v1/responses": RESPONSES, "/v1/messages": MESSAGES}
ODD = [None, True, -1, 1e999, 10**30, "", "\ud800", "{", [], [[]], [None], {}, {"type": []}, {"name": {}}]


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, each in items:
        yield (*path, key)
        yield from places(each, (*path, key))


@pytest.mark.parametrize("route", BODIES)
@settings(max_examples=250)
@given(data=st.data(), value=st.sampled_from(ODD))
def test_one_odd_value_anywhere_is_never_a_server_error(server, route, data, value):
    body = parent = copy.deepcopy(BODIES[route])
    place = data.draw(st.sampled_from([*places(body)]))
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = value
    # With more than the limit, all is checked and nothing is computed.
    assert fetch(server, route, body | {"max_tokens": 10**6})[0] in (200, 400)
