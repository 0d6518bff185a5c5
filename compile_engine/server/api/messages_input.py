"""This module turns the Messages API's messages and tools into those of chat completions."""

import base64
import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from compile_engine.errors import RequestError
from compile_engine.server.api.json_writer import Json
from compile_engine.server.api.protocol import unsupported_field
from compile_engine.text.chat.conversation import quoted_type
from compile_engine.text.chat.tools import check_tool_count, extended_description, function_tool
from compile_engine.validation import blaming

_SIGNATURE_PREFIX = "reasoning:"
# For each role, these types of blocks are not part of a message's content.
_NON_CONTENT_BLOCKS = {
    "user": ("tool_result",),
    "assistant": ("thinking", "redacted_thinking", "tool_use"),
    "system": (),
}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _Block(NamedTuple):
    fields: Json
    path: str  # of its message, for errors

    @property
    def type(self) -> Any:
        return self.fields.get("type")


class _Message(NamedTuple):
    role: str
    blocks: list[_Block]


def signature_of(reasoning: str) -> str:
    """Returns the signature in which a thinking block without text carries its reasoning back."""
    return _SIGNATURE_PREFIX + base64.b64encode(reasoning.encode()).decode()


def system_text(system: str | list[Json]) -> str:
    return "\n".join(_text(block) for block in _blocks(system, "system"))


def chat_messages(messages: Sequence[Json]) -> list[Json]:
    """Returns the messages in the shape of chat completions. Neighbors of one role become one turn."""
    turns: list[Json] = []
    for role, neighbors in groupby(_shown_messages(messages), key=lambda message: message.role):
        blocks = [block for message in neighbors for block in message.blocks]
        turns += _turns(role, blocks)
    if len(turns) > 1 and turns[-1] == {"role": "assistant", "content": ""}:  # an empty prefill
        turns.pop()
    if not turns:
        raise RequestError("messages must be a list of at least one message.")
    return turns


def _shown_messages(messages: Sequence[Json]) -> Iterator[_Message]:
    """Yields the messages that the model is to see."""
    last_user_index = -1
    for index, message in enumerate(messages):
        if message.get("role") == "user":
            last_user_index = index

    for index, message in enumerate(messages):
        role = message.get("role")
        if not isinstance(role, str) or role not in _NON_CONTENT_BLOCKS:
            raise RequestError(f"messages[{index}].role must be user, assistant or system.")
        if role == "system":
            is_cleared = message.get("clear_at") == "next_user_message" and index < last_user_index
            only_sets_effort = message.get("output_config") and not message.get("content")
            if is_cleared or only_sets_effort:
                continue
        yield _Message(role, _blocks(message.get("content"), f"messages[{index}]"))


def _blocks(content: Any, path: str) -> list[_Block]:
    if content == "":
        return []
    if isinstance(content, str):
        return [_Block(_text_part(content), path)]
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise RequestError(f"The content of {path} must be a string or a list of blocks.")
    return [_Block(block, path) for block in content]


def _turns(role: str, blocks: list[_Block]) -> Iterator[Json]:
    """Yields a message for each tool result, and then one for the rest of the turn."""
    content = _content([block for block in blocks if block.type not in _NON_CONTENT_BLOCKS[role]])
    thoughts = [_reasoning(block) for block in blocks if block.type == "thinking"]
    calls = [_tool_call(block) for block in blocks if block.type == "tool_use"]
    results = [_tool_result(block) for block in blocks if block.type == "tool_result"]

    turn: Json = {"role": role, "content": content}
    if thoughts:
        turn["reasoning_content"] = "\n".join(thoughts)
    if calls:
        turn["tool_calls"] = calls
    yield from results
    if content or not results:
        yield turn


def _content(blocks: list[_Block]) -> str | list[Json]:
    """Returns text, or parts if there are images."""
    if any(block.type == "image" for block in blocks):
        return [_part(block) for block in blocks]
    return "\n".join(_text(block) for block in blocks)


def _part(block: _Block) -> Json:
    if block.type == "image":
        return _image_part(block)
    return _text_part(_text(block))


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _image_part(block: _Block) -> Json:
    source = block.fields.get("source")
    if isinstance(source, dict) and source.get("type") == "base64" and isinstance(source.get("data"), str):
        return {"type": "image", "image": f"data:;base64,{source['data']}"}
    raise RequestError(
        f"{block.path} has an image without a base64 source. Images must be inline: no url or file is fetched."
    )


def _text(block: _Block) -> str:
    if block.type != "text":
        block_type = quoted_type(block.type)
        raise RequestError(f"{block.path} has a block of the type {block_type} that is not supported there.")
    return _string_field(block, "text")


def _string_field(block: _Block, name: str) -> str:
    value = block.fields.get(name)
    if not isinstance(value, str):
        raise RequestError(f"{block.path} has a {block.type} block whose {name} is not a string.")
    return value


def _reasoning(block: _Block) -> str:
    text = _string_field(block, "thinking")
    signature = block.fields.get("signature")
    if text or not isinstance(signature, str) or not signature.startswith(_SIGNATURE_PREFIX):
        return text
    try:
        return base64.b64decode(signature.removeprefix(_SIGNATURE_PREFIX), validate=True).decode()
    except ValueError:
        message = f"{block.path} has a thinking block whose signature was changed."
        raise RequestError(message) from None


def _tool_call(block: _Block) -> Json:
    function = {"name": block.fields.get("name"), "arguments": block.fields.get("input")}
    return {"id": block.fields.get("id"), "type": "function", "function": function}


def _tool_result(block: _Block) -> Json:
    result = block.fields
    inner_blocks = _blocks(result.get("content") or "", f"A tool_result in {block.path}")
    content = _content([_with_reference_as_text(inner) for inner in inner_blocks])
    if result.get("is_error") or result.get("status") == "failed":
        content = _marked_as_error(content)
    return {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": content}


def _marked_as_error(content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return f"Error: {content}"
    return [_text_part("Error:"), *content]


def _with_reference_as_text(block: _Block) -> _Block:
    if block.type != "tool_reference":
        return block
    name = _string_field(block, "tool_name")
    return _Block(_text_part(f"The tool {name} is now available."), block.path)


def chat_tools(tools: Sequence[Json], referenced_names: Sequence[Any]) -> list[Json]:
    """Returns the tools in the shape of chat completions. A deferred one needs a reference."""
    loaded_names = {name for name in referenced_names if isinstance(name, str)}
    shown = []
    for tool in tools:
        if tool.get("type") not in (None, "custom"):
            reason = f" with a tool of the type {quoted_type(tool['type'])}: only custom ones are"
            raise unsupported_field("tools", reason)
        if not tool.get("defer_loading") or str(tool.get("name")) in loaded_names:
            shown.append(tool)
    check_tool_count(len(shown))
    return [_chat_tool(tool) for tool in shown]


def _chat_tool(tool: Json) -> Json:
    description = tool.get("description")
    if examples := tool.get("input_examples"):
        note = f"Example inputs: {json.dumps(examples, ensure_ascii=False)}"
        description = extended_description(description, note)
    return function_tool(tool.get("name"), description, tool.get("input_schema"), tool.get("strict"))


def chat_tool_choice(choice: Any) -> Any:
    if choice is None:
        return None
    choice_type = choice.get("type") if isinstance(choice, dict) else None
    if choice_type == "tool":
        return {"type": "function", "function": {"name": choice.get("name")}}
    if isinstance(choice_type, str) and choice_type in _TOOL_CHOICES:
        return _TOOL_CHOICES[choice_type]
    with blaming("tool_choice"):
        raise RequestError("tool_choice must be an object with the type auto, any, tool or none.")
