"""Checks a conversation in OpenAI's format, and puts it in one form: each message has a role and a string."""

import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from compile_engine.errors import RequestError
from compile_engine.text.json_limits import check_json_size, parse_json_string

Message = dict[str, Any]
WIRE_ARGUMENTS = "wire arguments"  # a key of a call: the string that its arguments came as
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+("?)|[][{}]')  # a string, closed or not, or a bracket


class Conversation(NamedTuple):
    """A prompt that goes through the chat template."""

    messages: Any
    tools: Any = None
    template_options: Mapping[str, Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    # An effort, "none" or "on". Unlike the template option reasoning_effort, it holds only as far as the model can.
    reasoning: str | None = None


def checked_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.")
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def _message(message: Any, path: str) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{path} must be an object with a role and content, not {reprlib.repr(message)}.")
    result = {key: value for key, value in message.items() if value is not None}
    if "audio" in result:
        raise RequestError(f"{path} has audio; only text is supported.")
    given = [result.pop(name, None) for name in ("reasoning_content", "reasoning", "thinking")]
    if texts := [text for text in given if isinstance(text, str)]:
        result["reasoning_content"] = next(filter(None, texts), "")
    if "function_call" in result and isinstance(result.setdefault("tool_calls", []), list | tuple):
        result["tool_calls"] = [*result["tool_calls"], {"type": "function", "function": result.pop("function_call")}]
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{path}.tool_calls must be a list.")
        result["tool_calls"] = [_tool_call(call, f"{path}.tool_calls[{i}]") for i, call in enumerate(calls)]
    _check_id(result, "tool_call_id", path)
    contents = [result.pop(name) for name in ("content", "refusal") if name in result]
    if not contents and result["role"] != "assistant":
        raise RequestError(f"{path} has no content.")
    return result | {"content": "\n".join(filter(None, (_text(content, path) for content in contents)))}


def _check_id(record: Mapping[str, Any], name: str, path: str) -> None:
    if not isinstance(record.get(name), str | int | None):
        raise RequestError(f"{path}.{name} must be a string.")


def _text(content: Any, path: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{path}.content must be a string or a list of parts, not {reprlib.repr(content)}.")
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            found = reprlib.repr(kind or part)
            raise RequestError(f"{path} has a part that is not text: {found}. Only text is supported.")
        texts.append(part[kind])
    return "\n".join(texts)


def _tool_call(call: Any, path: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{path} must be a call of a function with a name.")
    _check_id(call, "id", path)
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, str):
        return {**call, "function": {**function, "arguments": arguments}}
    parsed = parse_arguments(arguments, f"{path}.function.arguments")
    return {**call, "function": {**function, "arguments": parsed}, WIRE_ARGUMENTS: arguments}


def parse_arguments(text: str, label: str) -> Any:
    """Those of a call that max_tokens cut short are read as far as they go, since the engine itself wrote them."""
    try:
        return parse_json_string(text, label)
    except RequestError:
        check_json_size(text.encode(errors="replace"), label)
        closers = []
        for token in _JSON_TOKEN.finditer(text if text.startswith("{") else ""):
            if token[0] in ("{", "[") or token[1] == "":
                closers.append({"{": "}", "[": "]"}.get(token[0], '"'))
            elif token[0] in ("}", "]"):
                del closers[-1:]
        start = text + closers.pop() if closers[-1:] == ['"'] else text.rstrip(", ")
        for missing in ("", "null", ": null") if closers else ():
            with suppress(RequestError):
                return parse_json_string(start + missing + "".join(reversed(closers)), label)
        raise
