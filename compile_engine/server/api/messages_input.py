"""Turns the messages and tools of Anthropic's Messages API into those of chat completions."""

import base64
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from compile_engine.errors import RequestError
from compile_engine.server.api.builders import Json
from compile_engine.server.api.protocol import unsupported_field
from compile_engine.text.chat.conversation import quoted_type
from compile_engine.text.chat.tools import check_tool_count, extended_description, function_tool

_SIGNATURE_PREFIX = "reasoning:"
# For each role, the types of blocks that are no part of a message's content.
_BESIDE_CONTENT = {
    "user": ("tool_result",),
    "assistant": ("thinking", "redacted_thinking", "tool_use"),
    "system": (),
}


class _Block(NamedTuple):
    fields: Json
    path: str  # of its message, for errors

    @property
    def type(self) -> Any:
        return self.fields.get("type")


def signature_of(reasoning: str) -> str:
    """Returns the signature of a thinking block without text, which carries the reasoning to the next request."""
    return _SIGNATURE_PREFIX + base64.b64encode(reasoning.encode()).decode()


def system_text(system: str | list[Json]) -> str:
    return "\n".join(_text(block) for block in _blocks(system, "system"))


def chat_messages(messages: Sequence[Json]) -> list[Json]:
    """Returns the messages in the shape of chat completions. Neighbors of one role become one turn."""
    turns: list[Json] = []
    for role, neighbors in groupby(_shown_messages(messages), key=lambda message: message[0]):
        turns += _turns(role, [block for _, blocks in neighbors for block in blocks])
    if turns[1:] and turns[-1] == {"role": "assistant", "content": ""}:  # an empty prefill
        turns.pop()
    if not turns:
        raise RequestError("messages must be a list of at least one message.")
    return turns


def _shown_messages(messages: Sequence[Json]) -> Iterator[tuple[str, list[_Block]]]:
    """Yields the role and the blocks of each message that the model is to see."""
    last_user = max((i for i, message in enumerate(messages) if message.get("role") == "user"), default=-1)
    for i, message in enumerate(messages):
        role = message.get("role")
        if not isinstance(role, str) or role not in _BESIDE_CONTENT:
            raise RequestError(f"messages[{i}].role must be user, assistant or system.")
        if role == "system":
            is_cleared = message.get("clear_at") == "next_user_message" and i < last_user
            only_sets_effort = message.get("output_config") and not message.get("content")
            if is_cleared or only_sets_effort:
                continue
        yield role, _blocks(message.get("content"), f"messages[{i}]")


def _blocks(content: Any, path: str) -> list[_Block]:
    if isinstance(content, str):
        content = [{"type": "text", "text": content}] if content else []
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise RequestError(f"The content of {path} must be a string or a list of blocks.")
    return [_Block(block, path) for block in content]


def _turns(role: str, blocks: list[_Block]) -> Iterator[Json]:
    """Yields a message for each tool result, and then one for the rest of the turn."""
    content = _content([block for block in blocks if block.type not in _BESIDE_CONTENT[role]])
    turn: Json = {"role": role, "content": content}
    if thoughts := [_reasoning(block) for block in blocks if block.type == "thinking"]:
        turn["reasoning_content"] = "\n".join(thoughts)
    if calls := [_tool_call(block) for block in blocks if block.type == "tool_use"]:
        turn["tool_calls"] = calls
    results = [_tool_result(block) for block in blocks if block.type == "tool_result"]
    yield from results
    if content or not results:
        yield turn


def _content(blocks: list[_Block]) -> str | list[Json]:
    """Returns text, or parts if there are images."""
    if not any(block.type == "image" for block in blocks):
        return "\n".join(map(_text, blocks))
    return [_image(block) if block.type == "image" else _text_part(_text(block)) for block in blocks]


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _text(block: _Block) -> str:
    if block.type != "text":
        found = quoted_type(block.type)
        raise RequestError(f"{block.path} has a block of the type {found} that is not supported there.")
    return _string(block, "text")


def _string(block: _Block, name: str) -> str:
    value = block.fields.get(name)
    if not isinstance(value, str):
        raise RequestError(f"{block.path} has a {block.type} block whose {name} is not a string.")
    return value


def _reasoning(block: _Block) -> str:
    text = _string(block, "thinking")
    signature = block.fields.get("signature")
    if not text and isinstance(signature, str) and signature.startswith(_SIGNATURE_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(signature.removeprefix(_SIGNATURE_PREFIX), validate=True).decode()
        raise RequestError(f"{block.path} has a thinking block whose signature was changed.")
    return text


def _image(block: _Block) -> Json:
    source = block.fields.get("source")
    if not isinstance(source, dict) or source.get("type") != "base64" or not isinstance(source.get("data"), str):
        raise RequestError(
            f"{block.path} has an image without a base64 source. Images must be inline: no url or file is fetched."
        )
    return {"type": "image", "image": f"data:;base64,{source['data']}"}


def _tool_call(block: _Block) -> Json:
    function = {"name": block.fields.get("name"), "arguments": block.fields.get("input")}
    return {"id": block.fields.get("id"), "type": "function", "function": function}


def _tool_result(block: _Block) -> Json:
    result = block.fields
    blocks = _blocks(result.get("content") or "", f"A tool_result in {block.path}")
    content = _content([_reference_as_text(inner) if inner.type == "tool_reference" else inner for inner in blocks])
    if result.get("is_error") or result.get("status") == "failed":
        content = f"Error: {content}" if isinstance(content, str) else [_text_part("Error:"), *content]
    return {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": content}


def _reference_as_text(block: _Block) -> _Block:
    return _Block(_text_part(f"The tool {_string(block, 'tool_name')} is now available."), block.path)


def chat_tools(tools: Sequence[Json], referenced: Sequence[Any]) -> list[Json]:
    """Returns the tools in the shape of chat completions, without the deferred ones that are not `referenced`."""
    loaded = {name for name in referenced if isinstance(name, str)}
    shown = [tool for tool in tools if not tool.get("defer_loading") or str(tool.get("name")) in loaded]
    for tool in tools:
        if tool.get("type") not in (None, "custom"):
            found = quoted_type(tool["type"])
            raise unsupported_field("tools", f" with a tool of the type {found}: only custom ones are")
    check_tool_count(len(shown))
    return [_tool(tool) for tool in shown]


def _tool(tool: Json) -> Json:
    description = tool.get("description")
    if examples := tool.get("input_examples"):
        description = extended_description(description, f"Example inputs: {json.dumps(examples, ensure_ascii=False)}")
    return function_tool(tool.get("name"), description, tool.get("input_schema"), tool.get("strict"))
