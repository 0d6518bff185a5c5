"""This module turns the Responses API's items and tools into those of chat completions."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from compile_engine.errors import RequestError
from compile_engine.server.api.json_writer import Json
from compile_engine.server.api.protocol import unsupported_field
from compile_engine.text.chat.conversation import quoted_type, unsupported_part
from compile_engine.text.chat.tools import MAX_NAME_CHARS, check_tool_count, extended_description, function_tool
from compile_engine.validation import blaming

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


class _Item(NamedTuple):
    fields: Json
    path: str  # for errors

    @property
    def type(self) -> Any:
        return self.fields.get("type") or "message"

    @property
    def is_from_assistant(self) -> bool:
        if self.type == "message":
            return self.fields.get("role") == "assistant"
        return self.type in ("reasoning", "function_call")


def chat_messages(items: Sequence[Json], num_stored: int) -> list[Json]:
    """Returns a message for each item, but only one for the items of an assistant's turn.

    The first `num_stored` items are those of stored responses.
    """
    located = (_Item(item, f"input[{index}]") for index, item in enumerate(items, -num_stored))
    messages: list[Json] = []
    for is_from_assistant, neighbors in groupby(located, key=lambda item: item.is_from_assistant):
        if is_from_assistant:
            messages.append(_assistant_message(list(neighbors)))
        else:
            messages += [_non_assistant_message(item) for item in neighbors]
    return messages


def _non_assistant_message(item: _Item) -> Json:
    fields = item.fields
    if item.type == "function_call_output":
        content = _content(item, "output")
        result = {"role": "tool", "tool_call_id": fields.get("call_id"), "content": content}
        if fields.get("name"):
            result["name"] = full_name(fields)
        return result
    if item.type != "message":
        item_type = quoted_type(item.type)
        raise RequestError(f"{item.path} has the type {item_type}, which is not supported.")
    if fields.get("role") not in ("user", "system", "developer"):
        raise RequestError(f"{item.path}.role must be user, assistant, system or developer.")
    return {"role": fields["role"], "content": _content(item, "content")}


def _assistant_message(items: Sequence[_Item]) -> Json:
    texts = [_text(item, "content") for item in items if item.type == "message"]
    thoughts = [_reasoning(item) for item in items if item.type == "reasoning"]
    calls = [_tool_call(item.fields) for item in items if item.type == "function_call"]

    message: Json = {"role": "assistant", "content": _as_paragraphs(texts)}
    if thoughts:
        message["reasoning_content"] = _as_paragraphs(thoughts)
    if calls:
        message["tool_calls"] = calls
    return message


def _as_paragraphs(texts: Sequence[str]) -> str:
    return "\n\n".join(text for text in texts if text)


def _reasoning(item: _Item) -> str:
    for field in ("content", "summary"):
        if item.fields.get(field):
            return _text(item, field)
    return ""


def _tool_call(call: Json) -> Json:
    function = {"name": full_name(call), "arguments": call.get("arguments")}
    return {"id": call.get("call_id"), "type": "function", "function": function}


def _content(item: _Item, field: str) -> str | list[Json]:
    """Returns text, or parts if there are images."""
    parts = item.fields.get(field)
    if not isinstance(parts, list) or not any(map(_is_image, parts)):
        return _text(item, field)
    return [_chat_part(part, item.path) for part in parts]


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "input_image"


def _chat_part(part: Any, path: str) -> Json:
    if not _is_image(part):
        return {"type": "text", "text": _part_text(part, path)}
    if not part.get("image_url"):
        raise RequestError(
            f"{path} has an image without an image_url. Images must be inline, as data URLs: no file_id is looked up."
        )
    return part | {"type": "image_url"}


def _text(item: _Item, field: str) -> str:
    parts = item.fields.get(field)
    if isinstance(parts, str):
        return parts
    if not isinstance(parts, list):
        raise RequestError(f"{item.path}.{field} must be a string or a list of parts.")
    return "\n".join(_part_text(part, item.path) for part in parts)


def _part_text(part: Any, path: str) -> str:
    part_type = part.get("type") if isinstance(part, dict) else None
    if part_type in _TEXT_PARTS:
        text = part.get("refusal" if part_type == "refusal" else "text")
        if isinstance(text, str):
            return text
    raise RequestError(unsupported_part(path, part_type or part))


def full_name(function: Json) -> Any:
    """Returns the name by which the model knows a function."""
    if function.get("namespace"):
        return f"{function['namespace']}.{function.get('name')}"
    return function.get("name")


def flat_functions(tools: Sequence[Json]) -> list[Json]:
    """Replaces each namespace with its members, which get its name as their `namespace`."""
    num_functions = sum(len(tool["tools"]) if _is_namespace(tool) else 1 for tool in tools)
    check_tool_count(num_functions)
    functions: list[Json] = []
    for tool in tools:
        if _is_namespace(tool):
            functions += _members(tool)
        else:
            functions.append(tool)
    return functions


def _is_namespace(tool: Json) -> bool:
    return tool.get("type") == "namespace" and _is_list_of_objects(tool.get("tools"))


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _members(namespace: Json) -> Iterator[Json]:
    """Yields a namespace's functions. Only the first gets its description, so a prompt has it once."""
    name = namespace.get("name")
    if not isinstance(name, str) or len(name) > MAX_NAME_CHARS:
        raise RequestError(f"The name of a namespace must be a string of at most {MAX_NAME_CHARS} characters.")
    introduction = namespace.get("description")
    for index, member in enumerate(namespace["tools"]):
        function = member | {"namespace": name}
        if index == 0 and introduction:
            function["description"] = extended_description(introduction, member.get("description"))
        yield function


def chat_tool(tool: Json, field: str = "tools") -> Json:
    """Returns a function in the shape of chat completions. An error names `field`."""
    if tool.get("type") != "function":
        tool_type = quoted_type(tool.get("type"))
        raise unsupported_field(field, f" with a tool of the type {tool_type}: only functions are")
    description = tool.get("description")
    if schema := tool.get("output_schema"):
        note = f"The JSON schema of its output: {json.dumps(schema, ensure_ascii=False)}"
        description = extended_description(description, note)
    return function_tool(full_name(tool), description, tool.get("parameters"), tool.get("strict"))


def chat_tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return chat_tool(choice, "tool_choice")
    if not _is_list_of_objects(choice.get("tools")):
        with blaming("tool_choice"):
            raise RequestError("tool_choice.tools must be a list of tools.")
    tools = [chat_tool(tool, "tool_choice") for tool in choice["tools"]]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}
