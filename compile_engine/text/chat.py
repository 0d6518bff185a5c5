"""Renders a conversation in OpenAI's format through the model's chat template. Nothing in it is dropped silently."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from compile_engine.errors import RequestError, first_line
from compile_engine.text.tokenizer import Tokenizer

Message = dict[str, Any]


def render_chat(
    tokenizer: Tokenizer,
    messages: Any,
    tools: Sequence[Any] | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> str:
    """The prompt's text, special tokens included."""
    if not tokenizer.inner.chat_template:
        raise RequestError("The tokenizer has no chat template. Use a plain prompt, or an instruction-tuned model.")
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.")
    knows_developer = "developer" in str(tokenizer.inner.chat_template)
    conversation = [_normalised(each, f"messages[{i}]", knows_developer) for i, each in enumerate(messages)]

    def render(conversation: list[Message], tools: Any) -> str:
        options = {"add_generation_prompt": True, **(template_options or {})}
        try:
            return tokenizer.inner.apply_chat_template(conversation, tools=tools or None, tokenize=False, **options)
        except Exception as error:  # a template can raise anything
            raise RequestError(f"The chat template refused the messages: {first_line(error)}") from None

    text = render(conversation, tools)
    if tools and text == render(conversation, None):
        raise RequestError("The model's chat template has no place for tools.")
    # Templates trim, quote and cut text, so what they keep is tested with markers in its place.
    marked = render([_marked(each, i) for i, each in enumerate(conversation)], tools)
    for i, message in enumerate(conversation):
        if message.get("tool_calls") and _marker("call", i) not in marked:
            raise RequestError(f"The model's chat template has no place for the tool_calls of messages[{i}].")
        if message["content"] and _marker("text", i) not in marked:
            raise RequestError(
                f"The model's chat template drops the text of messages[{i}], a {message['role']!r} message."
            )
    return text


def _marker(kind: str, index: int) -> str:
    return f"marker{kind}{index}end"


def _marked(message: Message, index: int) -> Message:
    marked = message | {"content": message["content"] and _marker("text", index)}
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [
            each | {"function": each["function"] | {"name": _marker("call", index)}} for each in calls
        ]
    return marked


def _normalised(message: Any, place: str, knows_developer: bool) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{place} must be an object with a role and content, not {reprlib.repr(message)}.")
    result = {key: each for key, each in message.items() if each is not None}
    if "audio" in result:
        raise RequestError(f"{place} has audio; only text is supported.")
    if result["role"] == "developer" and not knows_developer:
        result["role"] = "system"
    if "function_call" in result:
        result.setdefault("tool_calls", [{"type": "function", "function": result.pop("function_call")}])
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{place}.tool_calls must be a list.")
        result["tool_calls"] = [_tool_call(each, f"{place}.tool_calls[{i}]") for i, each in enumerate(calls)]
    content = result.get("content", result.pop("refusal", None))
    if content is None and result["role"] != "assistant":
        raise RequestError(f"{place} has no content.")
    return result | {"content": _text("" if content is None else content, place)}


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{place}.content must be a string or a list of parts, not {reprlib.repr(content)}.")
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise RequestError(
                f"{place} has a part that is not text: {reprlib.repr(kind or part)}. Only text is supported."
            )
        texts.append(part[kind])
    return "\n".join(texts)


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    """Arguments are a string on the wire, and an object in a template."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{place} must be a call of a function with a name.")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The arguments of {place} are not valid JSON: {first_line(error)}") from None
    return {**call, "function": {**function, "arguments": arguments}}
