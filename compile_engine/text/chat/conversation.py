"""This module checks a conversation in OpenAI's format, and gives each message a role and one string.

In that string, a mark stands for each image.
"""

import re
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from compile_engine.errors import RequestError
from compile_engine.text.json_limits import (
    MAX_JSON_CONTAINERS,
    MAX_JSON_VALUES,
    check_json_size,
    parse_json_string,
)

Message = dict[str, Any]
INSTRUCTION_ROLES = ("system", "developer")
# Under this key, a call keeps the string that its arguments came as.
WIRE_ARGUMENTS = "wire arguments"
MAX_IMAGE_BYTES = 64 << 20

_IMAGE_MARK_START = f"\ufdd0{secrets.token_hex(8)}"  # No user can know it.
IMAGE_MARK = re.compile(f"{_IMAGE_MARK_START}(\\d+)\ufdd0")
_IMAGE_KEYS = ("image", "image_url", "url", "path")
# Its group is empty if it is not closed.
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+("?)', re.DOTALL)
_JSON_STRING_OR_BRACKET = re.compile(_JSON_STRING.pattern + r"|[][{}]", re.DOTALL)
_CLOSING_BRACKETS = {"{": "}", "[": "]"}


class ImagePart(NamedTuple):
    source: Any  # This is the image as the user gave it.
    label: str


class Conversation(NamedTuple):
    """A Conversation is a prompt that goes through the chat template."""

    messages: Any
    tools: Any = None
    template_options: Mapping[str, Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    # This is an effort, "none" or "on". Unlike the template option reasoning_effort, it holds only
    # as far as the model can follow it.
    reasoning: str | None = None


class _ArgumentBudget:
    """An _ArgumentBudget holds the arguments of all calls to the limits of one body.

    They count together because they are all in memory together.
    """

    def __init__(self) -> None:
        self._num_containers = 0
        self._num_values = 0

    def spend(self, arguments: str) -> None:
        syntax = _JSON_STRING.sub("", arguments)
        self._num_containers += syntax.count("[") + syntax.count("{")
        self._num_values += syntax.count(",")
        if self._num_containers > MAX_JSON_CONTAINERS or self._num_values > MAX_JSON_VALUES:
            limit = f"{MAX_JSON_VALUES} values, or {MAX_JSON_CONTAINERS} lists and objects"
            raise RequestError(f"The arguments of the tool calls have more than {limit}.")


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def image_source(part: Mapping[str, Any]) -> Any:
    """Returns the image of a part, which may be in OpenAI's form or in transformers'."""
    for key in _IMAGE_KEYS:
        source = part.get(key)
        if source is not None:
            return source.get("url") if isinstance(source, Mapping) else source
    return None


def has_images(messages: Any) -> bool:
    """Returns whether any message has an image. The messages need not have been checked."""
    if not isinstance(messages, list | tuple):
        return False
    for message in messages:
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list | tuple) and any(map(is_image_part, content)):
            return True
    return False


def without_field(record: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key != name}


def with_reasoning_from(messages: Sequence[Message], start: int) -> list[Message]:
    """Returns the messages, of which those before the index `start` have lost their reasoning."""
    earlier = [without_field(message, "reasoning_content") for message in messages[:start]]
    return [*earlier, *messages[start:]]


def checked_messages(messages: Any) -> tuple[list[Message], list[ImagePart]]:
    """Returns the messages in one form, and their images.

    An image's mark has its index in that list.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.")
    images: list[ImagePart] = []
    budget = _ArgumentBudget()
    checked = []
    for index, message in enumerate(messages):
        checked.append(_checked_message(message, f"messages[{index}]", images, budget))
    return checked, images


def _checked_message(message: Any, path: str, images: list[ImagePart], budget: _ArgumentBudget) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{path} must be an object with a role and content, not {reprlib.repr(message)}.")
    checked = {key: value for key, value in message.items() if value is not None}
    if "audio" in checked:
        raise RequestError(f"{path} has audio, which is not supported.")

    reasonings = [checked.pop(name, None) for name in ("reasoning_content", "reasoning", "thinking")]
    reasonings = [text for text in reasonings if isinstance(text, str)]
    if reasonings:
        checked["reasoning_content"] = next(filter(None, reasonings), "")

    calls = checked.pop("tool_calls", [])
    if "function_call" in checked and isinstance(calls, list | tuple):
        calls = [*calls, {"type": "function", "function": checked.pop("function_call")}]
    if calls:
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{path}.tool_calls must be a list.")
        checked["tool_calls"] = [
            _checked_call(call, f"{path}.tool_calls[{index}]", budget) for index, call in enumerate(calls)
        ]
    _check_id(checked, "tool_call_id", path)

    contents = [checked.pop(name) for name in ("content", "refusal") if name in checked]
    if not contents and checked["role"] not in ("assistant", "function"):
        raise RequestError(f"{path} has no content.")
    texts = [_content_as_text(content, path, images) for content in contents]
    checked["content"] = "\n".join(filter(None, texts))
    return checked


def _check_id(record: Mapping[str, Any], name: str, path: str) -> None:
    if not isinstance(record.get(name), str | int | None):
        raise RequestError(f"{path}.{name} must be a string.")


def _content_as_text(content: Any, path: str, images: list[ImagePart]) -> str:
    """Joins the parts of a message's content.

    It appends each image to `images`, and writes a mark for it.
    """
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{path}.content must be a string or a list of parts, not {reprlib.repr(content)}.")
    pieces = []
    follows_text = False
    for index, part in enumerate(content):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if is_image_part(part):
            pieces.append(f"{_IMAGE_MARK_START}{len(images)}\ufdd0")
            images.append(ImagePart(image_source(part), f"The image in {path}.content[{index}]"))
            follows_text = False
        elif kind in ("text", "refusal") and isinstance(part.get(kind), str):
            if follows_text:
                pieces.append("\n")
            pieces.append(part[kind])
            follows_text = True
        else:
            raise RequestError(unsupported_part(path, kind or part))
    return "".join(pieces)


def quoted_type(kind: Any) -> str:
    """Quotes a type's name for an error.

    `reprlib` alone would leave out the middle of a long one.
    """
    return repr(kind[:100]) if isinstance(kind, str) else reprlib.repr(kind)


def unsupported_part(path: str, kind: Any) -> str:
    problem = f"{path} has a part that is not text or an image: {quoted_type(kind)}"
    return f"{problem}. Audio, video and files are not supported."


def _checked_call(call: Any, path: str, budget: _ArgumentBudget) -> dict[str, Any]:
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
    budget.spend(arguments)  # The limits of one call come first, and keep this quick.
    return {**call, "function": {**function, "arguments": parsed}, WIRE_ARGUMENTS: arguments}


def parse_arguments(text: str, label: str) -> Any:
    """Parses a call's arguments. If max_tokens cut them short, they are read as far as they go.

    The engine itself writes such calls, so it must take them back.
    """
    try:
        return parse_json_string(text, label)
    except RequestError:
        check_json_size(text.encode(errors="replace"), label)
        for completed in _completions_of(text):
            with suppress(RequestError):
                return parse_json_string(completed, label)
        raise


def _completions_of(text: str) -> list[str]:
    """Returns the ways to end a JSON object that was cut short.

    There are none for any other text.
    """
    if not text.startswith("{"):
        return []
    closers = []
    for match in _JSON_STRING_OR_BRACKET.finditer(text):
        if match[0] in _CLOSING_BRACKETS:
            closers.append(_CLOSING_BRACKETS[match[0]])
        elif match[0] in ("}", "]"):
            del closers[-1:]
        elif not match[1]:
            closers.append('"')
    if closers[-1:] == ['"']:
        text += closers.pop()
    else:
        text = text.rstrip(", ")
    if not closers:
        return []
    end = "".join(reversed(closers))
    return [text + missing_value + end for missing_value in ("", "null", ": null")]
