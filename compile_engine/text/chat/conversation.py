"""Checks a conversation in OpenAI's format, and puts it in one form: each message has a role and a string.

In that string, a mark stands for each image.
"""

import re
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from compile_engine.errors import RequestError
from compile_engine.text.json_limits import MAX_JSON_CONTAINERS, MAX_JSON_VALUES, check_json_size, parse_json_string

Message = dict[str, Any]
WIRE_ARGUMENTS = "wire arguments"  # a key of a call: the string that its arguments came as
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+("?)', re.DOTALL)  # closed or not
_JSON_TOKEN = re.compile(_JSON_STRING.pattern + r"|[][{}]", re.DOTALL)  # or a bracket
_MARK = f"\ufdd0{secrets.token_hex(8)}"  # which no user can know
IMAGE_MARK = re.compile(f"{_MARK}(\\d+)\ufdd0")
MAX_IMAGE_BYTES = 64 << 20
_IMAGE_KEYS = ("image", "image_url", "url", "path")


class ImagePart(NamedTuple):
    source: Any  # as it was given
    label: str


class Conversation(NamedTuple):
    """A prompt that goes through the chat template."""

    messages: Any
    tools: Any = None
    template_options: Mapping[str, Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    # An effort, "none" or "on". Unlike the template option reasoning_effort, it holds only as far as the model can.
    reasoning: str | None = None


class _ArgumentBudget:
    """Holds the calls' arguments to the limits of one body together, since they are all in memory together."""

    def __init__(self) -> None:
        self._containers = 0
        self._values = 0

    def spend(self, arguments: str) -> None:
        syntax = _JSON_STRING.sub("", arguments)
        self._containers += syntax.count("[") + syntax.count("{")
        self._values += syntax.count(",")
        if self._containers > MAX_JSON_CONTAINERS or self._values > MAX_JSON_VALUES:
            limit = f"{MAX_JSON_VALUES} values, or {MAX_JSON_CONTAINERS} lists and objects"
            raise RequestError(f"The arguments of the tool calls have more than {limit}.")


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def image_source(part: Mapping[str, Any]) -> Any:
    """Of a part in OpenAI's form or in transformers'."""
    given = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    return given.get("url") if isinstance(given, Mapping) else given


def has_images(messages: Any) -> bool:
    turns = messages if isinstance(messages, list | tuple) else ()
    contents = (message.get("content") for message in turns if isinstance(message, Mapping))
    return any(is_image_part(part) for content in contents if isinstance(content, list | tuple) for part in content)


def with_reasoning_from(messages: Sequence[Message], start: int) -> list[Message]:
    """Returns the messages, of which those before the index `start` have lost their reasoning."""
    earlier = [
        {key: value for key, value in message.items() if key != "reasoning_content"} for message in messages[:start]
    ]
    return [*earlier, *messages[start:]]


def checked_messages(messages: Any) -> tuple[list[Message], list[ImagePart]]:
    """A mark has its image's index."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.")
    images: list[ImagePart] = []
    budget = _ArgumentBudget()
    return [_message(message, f"messages[{i}]", images, budget) for i, message in enumerate(messages)], images


def _message(message: Any, path: str, images: list[ImagePart], budget: _ArgumentBudget) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{path} must be an object with a role and content, not {reprlib.repr(message)}.")
    result = {key: value for key, value in message.items() if value is not None}
    if "audio" in result:
        raise RequestError(f"{path} has audio, which is not supported.")
    given = [result.pop(name, None) for name in ("reasoning_content", "reasoning", "thinking")]
    if texts := [text for text in given if isinstance(text, str)]:
        result["reasoning_content"] = next(filter(None, texts), "")
    if "function_call" in result and isinstance(result.setdefault("tool_calls", []), list | tuple):
        result["tool_calls"] = [*result["tool_calls"], {"type": "function", "function": result.pop("function_call")}]
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{path}.tool_calls must be a list.")
        result["tool_calls"] = [_tool_call(call, f"{path}.tool_calls[{i}]", budget) for i, call in enumerate(calls)]
    _check_id(result, "tool_call_id", path)
    contents = [result.pop(name) for name in ("content", "refusal") if name in result]
    if not contents and result["role"] not in ("assistant", "function"):
        raise RequestError(f"{path} has no content.")
    return result | {"content": "\n".join(filter(None, (_text(content, path, images) for content in contents)))}


def _check_id(record: Mapping[str, Any], name: str, path: str) -> None:
    if not isinstance(record.get(name), str | int | None):
        raise RequestError(f"{path}.{name} must be a string.")


def _text(content: Any, path: str, images: list[ImagePart]) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{path}.content must be a string or a list of parts, not {reprlib.repr(content)}.")
    texts = []
    follows_text = False
    for number, part in enumerate(content):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if is_image_part(part):
            texts.append(f"{_MARK}{len(images)}\ufdd0")
            images.append(ImagePart(image_source(part), f"The image in {path}.content[{number}]"))
        elif kind in ("text", "refusal") and isinstance(part.get(kind), str):
            texts.append("\n" * follows_text + part[kind])
        else:
            raise RequestError(unsupported_part(path, kind or part))
        follows_text = not is_image_part(part)
    return "".join(texts)


def quoted_type(kind: Any) -> str:
    """Quotes a type's name for an error. `reprlib` alone would leave out the middle of a long one."""
    return repr(kind[:100]) if isinstance(kind, str) else reprlib.repr(kind)


def unsupported_part(path: str, kind: Any) -> str:
    found = f"{path} has a part that is not text or an image: {quoted_type(kind)}"
    return f"{found}. Audio, video and files are not supported."


def _tool_call(call: Any, path: str, budget: _ArgumentBudget) -> dict[str, Any]:
    if isinstance(call, Mapping) and call.get("type") == "custom":
        raise RequestError(f"{path} has the type 'custom'. Only 'function' is supported.")
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{path} must be a call of a function with a name.")
    _check_id(call, "id", path)
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, str):
        return {**call, "function": {**function, "arguments": arguments}}
    parsed = parse_arguments(arguments, f"{path}.function.arguments")
    budget.spend(arguments)  # after the limits of one call, which keep this quick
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
