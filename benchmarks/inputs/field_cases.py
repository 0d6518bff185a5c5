"""For each list or dict of the HTTP APIs, this module makes a request in which it has any size."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]
ASK = {"role": "user", "content": "Hi"}
TEXT = {"type": "text", "text": "Hi"}
INPUT_TEXT = {"type": "input_text", "text": "Hi"}
OBJECT = {"type": "object", "properties": {"a": {"type": "integer"}}}
RESULT = {"type": "tool_result", "tool_use_id": "0", "content": "Ok"}
# This stands for the id of an item that the server has stored.
STORED_ITEM = "the stored item"

# A request to each route needs these besides the field.
BASES: dict[str, Json] = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": {"messages": [ASK], "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1, "store": False},
    "/v1/messages": {"messages": [ASK], "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": [ASK]},
    "/tokenize": {},
    "/detokenize": {},
    "/v1/embeddings": {},
    "/v1/rerank": {"query": "Why?", "truncate_prompt_tokens": 64},
    "/v1/score": {"truncate_prompt_tokens": 64},
    "/classify": {},
}
CLASSIFIER_ROUTES = ("/v1/rerank", "/v1/score", "/classify")


class Case(NamedTuple):
    """A case makes one field grow.

    If it is named "a x b", both fields grow, so work on each pair of them would show as a square.
    """

    route: str
    field: str
    size: int  # the usual one
    body: Callable[[int], Json]


def _names(count: int) -> list[str]:
    return [f"name{i}" for i in range(count)]


def _ids(count: int) -> list[int]:
    return [100 + i % 40_000 for i in range(count)]


def _schema(count: int) -> Json:
    properties = {name: {"type": "integer"} for name in _names(count)}
    return {"type": "object", "properties": properties, "required": _names(count)}


def _functions(count: int, parameters: Json = OBJECT) -> list[Json]:
    return [{"name": name, "description": "It.", "parameters": parameters} for name in _names(count)]


def _tools(count: int, parameters: Json = OBJECT) -> list[Json]:
    return [{"type": "function", "function": function} for function in _functions(count, parameters)]


def _flat_tools(count: int) -> list[Json]:
    return [{"type": "function", **function} for function in _functions(count)]


def _anthropic_tools(count: int, **fields: Any) -> list[Json]:
    return [{"name": name, "input_schema": OBJECT, **fields} for name in _names(count)]


def _dialogue(count: int) -> list[Json]:
    exchange = [ASK, {"role": "assistant", "content": "Yes?"}]
    return exchange * (count // 2) + [ASK]


def _calls_and_results(count: int, arguments: str = "{}") -> list[Json]:
    """Returns one turn of calls, and their results in the opposite order."""
    function = {"name": "name0", "arguments": arguments}
    calls = [{"id": name, "type": "function", "function": function} for name in _names(count)]
    results = [{"role": "tool", "tool_call_id": name, "content": "Ok"} for name in reversed(_names(count))]
    return [ASK, {"role": "assistant", "tool_calls": calls}, *results]


def _call_items(count: int) -> list[Json]:
    calls = []
    outputs = []
    for name in _names(count):
        calls.append({"type": "function_call", "call_id": name, "name": "name0", "arguments": "{}"})
        outputs.append({"type": "function_call_output", "call_id": name, "output": "Ok"})
    return [ASK, *calls, *outputs]


def _use_blocks(count: int, result: Json = RESULT) -> list[Json]:
    uses = [{"type": "tool_use", "id": str(i), "name": "name0", "input": {}} for i in range(count)]
    results = [result | {"tool_use_id": str(i)} for i in range(count)]
    return [ASK, {"role": "assistant", "content": uses}, {"role": "user", "content": results}]


def _allowed(tools: list[Json]) -> Json:
    return {"mode": "auto", "tools": tools}


def _namespace(count: int) -> Json:
    return {"type": "namespace", "name": "api", "description": "It helps. " * count, "tools": _flat_tools(count)}


def _deferred(count: int) -> Json:
    references = [{"type": "tool_reference", "tool_name": name} for name in _names(count)]
    messages = _use_blocks(1, RESULT | {"content": references})
    return {"tools": _anthropic_tools(count, defer_loading=True), "messages": messages}


def _held_back(count: int) -> Json:
    """Returns a request whose output is all held back.

    The whole output begins its first stop string, and everywhere seems to begin the others.
    """
    stops = ["a" * 4000 + "!", *(f"a{i}" + "b" * 4000 for i in range(count))]
    return {"stop": stops, "guided_regex": "a{2000}", "max_tokens": 2 * count, "temperature": 0}


def _cases(route: str, *rows: tuple[str, int, Callable[[int], Json]]) -> list[Case]:
    return [Case(route, *row) for row in rows]


SCORED = {"echo": True, "logprobs": 20}
CASES = [
    *_cases(
        "/v1/completions",
        ("prompt (texts)", 20, lambda n: {"prompt": _names(n)}),
        ("prompt (token ids)", 1000, lambda n: {"prompt": _ids(n)}),
        ("prompt (lists of ids)", 20, lambda n: {"prompt": [[i] for i in _ids(n)]}),
        ("prompt, scored", 100, lambda n: {"prompt": _ids(n), **SCORED}),
        ("prompt, scored, streamed", 100, lambda n: {"prompt": "word " * n, "stream": True, **SCORED}),
        ("n, scored", 4, lambda n: {"prompt": _ids(20), "n": n, **SCORED}),
        ("n", 10, lambda n: {"prompt": _ids(2000), "n": n}),
        ("logprobs, streamed", 20, lambda n: {"max_tokens": n, "ignore_eos": True, "logprobs": 20, "stream": True}),
        ("stop x max_tokens", 25, _held_back),
        ("stop_token_ids", 4000, lambda n: {"stop_token_ids": _ids(n), "min_tokens": 1}),
        ("allowed_token_ids", 4000, lambda n: {"allowed_token_ids": _ids(n)}),
        ("bad_words", 25, lambda n: {"bad_words": _names(n)}),
        ("logit_bias", 4000, lambda n: {"logit_bias": dict.fromkeys(_ids(n), 1)}),
        ("prompt x logit_bias", 20, lambda n: {"prompt": _names(n), "logit_bias": dict.fromkeys(_ids(200 * n), 1)}),
        ("guided_choice", 500, lambda n: {"guided_choice": _names(n)}),
        ("prompt x guided_choice", 10, lambda n: {"prompt": _names(n), "guided_choice": _names(50 * n)}),
        ("guided_json", 50, lambda n: {"guided_json": _schema(n)}),
        ("adapters", 1, lambda n: {"adapters": {f"adapter{i}": 0.5 for i in range(n)}}),
        ("unknown fields", 5000, lambda n: dict.fromkeys(_names(n), 1)),
    ),
    *_cases(
        "/v1/chat/completions",
        ("messages", 200, lambda n: {"messages": _dialogue(n)}),
        ("messages (of one role)", 200, lambda n: {"messages": [{"role": "user", "content": "Hi there. " * 5}] * n}),
        ("messages (system)", 200, lambda n: {"messages": [{"role": "system", "content": "Be brief."}] * n + [ASK]}),
        ("messages.content", 500, lambda n: {"messages": [{"role": "user", "content": [TEXT] * n}]}),
        ("messages.tool_calls x results", 100, lambda n: {"messages": _calls_and_results(n), "tools": _tools(1)}),
        ("messages.tool_calls.arguments", 100, lambda n: {"messages": _calls_and_results(1, json.dumps(_schema(n)))}),
        ("tools", 20, lambda n: {"tools": _tools(n)}),
        ("tools, required", 20, lambda n: {"tools": _tools(n), "tool_choice": "required"}),
        ("tools.parameters.properties x required", 100, lambda n: {"tools": _tools(1, _schema(n))}),
        ("tools.parameters.enum", 200, lambda n: {"tools": _tools(1, {"properties": {"a": {"enum": _names(n)}}})}),
        ("tools x messages", 20, lambda n: {"tools": _tools(n), "messages": _dialogue(10 * n)}),
        (
            "tools x allowed_tools",
            20,
            lambda n: {
                "tools": _tools(n),
                "tool_choice": {"type": "allowed_tools", "allowed_tools": _allowed(_tools(n))},
            },
        ),
        ("n, with tools", 10, lambda n: {"tools": _tools(20), "n": n}),
        ("chat_template_kwargs", 500, lambda n: {"chat_template_kwargs": dict.fromkeys(_names(n), 1)}),
        ("top_logprobs", 20, lambda n: {"max_tokens": n, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}),
    ),
    *_cases(
        "/v1/responses",
        ("input", 200, lambda n: {"input": _dialogue(n), "store": True}),
        ("input (of one turn)", 500, lambda n: {"input": [ASK, *[{"role": "assistant", "content": "Yes?"}] * n, ASK]}),
        ("input.content", 500, lambda n: {"input": [{"role": "user", "content": [INPUT_TEXT] * n}]}),
        ("input.summary", 500, lambda n: {"input": [ASK, {"type": "reasoning", "summary": [INPUT_TEXT] * n}, ASK]}),
        ("input (calls x outputs)", 100, lambda n: {"input": _call_items(n)}),
        ("input (references)", 500, lambda n: {"input": [ASK, *[{"id": STORED_ITEM}] * n, ASK]}),
        ("tools", 20, lambda n: {"tools": _flat_tools(n), "stream": True}),
        ("namespace.tools x description", 20, lambda n: {"tools": [_namespace(n)]}),
        (
            "tools x allowed_tools",
            20,
            lambda n: {"tools": _flat_tools(n), "tool_choice": {"type": "allowed_tools", **_allowed(_flat_tools(n))}},
        ),
        ("text.format.schema", 50, lambda n: {"text": {"format": {"type": "json_schema", "schema": _schema(n)}}}),
        ("include", 5000, lambda n: {"include": ["reasoning.encrypted_content"] * n}),
        ("metadata", 16, lambda n: {"metadata": dict.fromkeys(_names(n), "a")}),
    ),
    *_cases(
        "/v1/messages",
        ("messages", 200, lambda n: {"messages": _dialogue(n)}),
        ("messages (of one role)", 500, lambda n: {"messages": [ASK] * n}),
        ("messages.content", 500, lambda n: {"messages": [{"role": "user", "content": [TEXT] * n}]}),
        ("tool_use x tool_result", 100, lambda n: {"messages": _use_blocks(n)}),
        ("tool_result.content", 500, lambda n: {"messages": _use_blocks(1, RESULT | {"content": [TEXT] * n})}),
        ("system", 500, lambda n: {"system": [TEXT] * n}),
        ("stop_sequences", 25, lambda n: {"stop_sequences": _names(n)}),
        ("tools", 20, lambda n: {"tools": _anthropic_tools(n)}),
        ("tools.input_examples", 100, lambda n: {"tools": _anthropic_tools(1, input_examples=[{"a": 1}] * n)}),
        ("tools x tool_reference", 20, _deferred),
        (
            "context_management.edits x messages",
            200,
            lambda n: {
                "context_management": {"edits": [{"type": "clear_thinking_20251015"}] * n},
                "messages": _dialogue(n),
            },
        ),
    ),
    *_cases("/v1/messages/count_tokens", ("messages", 500, lambda n: {"messages": _dialogue(n)})),
    *_cases(
        "/tokenize",
        ("messages", 500, lambda n: {"messages": _dialogue(n), "return_token_strs": True}),
        ("tools", 50, lambda n: {"messages": [ASK], "tools": _tools(n)}),
    ),
    *_cases("/detokenize", ("tokens", 10_000, lambda n: {"tokens": _ids(n)})),
    *_cases(
        "/v1/embeddings",
        ("input (texts)", 50, lambda n: {"input": _names(n)}),
        ("input (token ids)", 1000, lambda n: {"input": _ids(n)}),
        ("input (lists of ids)", 50, lambda n: {"input": [[i] for i in _ids(n)], "encoding_format": "base64"}),
    ),
    *_cases(
        "/v1/rerank",
        ("documents", 20, lambda n: {"documents": _names(n)}),
        ("documents x query", 10, lambda n: {"documents": _names(n), "query": "why " * 20 * n}),
        ("a document x query", 200, lambda n: {"documents": ["so " * n], "query": "why " * n}),
    ),
    *_cases(
        "/v1/score",
        ("text_1 and text_2", 20, lambda n: {"text_1": _names(n), "text_2": _names(n)}),
        ("text_2 x text_1", 10, lambda n: {"text_1": "why " * 20 * n, "text_2": _names(n)}),
    ),
    *_cases("/classify", ("input", 20, lambda n: {"input": _names(n)})),
]
