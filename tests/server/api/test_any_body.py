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
        {"type": "function_call_output", "call_id": "1", "name": "f", "output": [PART]},
    ],
    "tools": [
        {"type": "function", **FUNCTION, "output_schema": {"type": "integer"}, "allowed_callers": ["direct"]},
        {"type": "namespace", "name": "api", "description": "a", "tools": [{"type": "function", "name": "g"}]},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
    "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
    "reasoning": {"effort": "low", "context": "current_turn"},
    "bad_words": ["a"],
}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
REFERENCE = {"type": "tool_reference", "tool_name": "f"}
MESSAGES = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "reasoning:YQ=="}, USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "b", "is_error": True}]},
        {"role": "system", "content": "c", "clear_at": "never", "output_config": {"effort": "low"}},
        {"role": "user", "content": [{"type": "tool_result", "content": [REFERENCE], "status": "failed"}]},
    ],
    "tools": [{"name": "f", "input_schema": FUNCTION["parameters"], "defer_loading": True, "input_examples": [{}]}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 1, "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": {"value": 1}}]},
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
