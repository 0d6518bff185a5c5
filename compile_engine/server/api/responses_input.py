"""Turns the items and tools of OpenAI's Responses API into the messages and tools of chat completions."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from compile_engine.errors import RequestError, blaming
from compile_engine.server.api.builders import Json
from compile_engine.server.api.protocol import unsupported_field
from compile_engine.text.chat.conversation import quoted_type, unsupported_part
from compile_engine.text.chat.tools import MAX_NAME_CHARS, check_tool_count, extended_description, function_tool

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


class _Item(NamedTuple):
    fields: Json
    path: str  # for errors

    @property
    def type(self) -> Any:
        return self.fields.get("type") or "message"

    @property
    def is_assistants(self) -> bool:
        if self.type == "message":
            return self.fields.get("role") == "assistant"
        return self.type in ("reasoning", "function_call")


def chat_messages(items: Sequence[Json], num_earlier: int) -> list[Json]:
    """Returns a message for each item, but only one for the items of an assistant's turn.

    The first `num_earlier` items are those of stored responses.
    """
    located = (_Item(item, f"input[{i - num_earlier}]") for i, item in enumerate(items))
    messages: list[Json] = []
    for is_assistants, neighbors in groupby(located, key=lambda item: item.is_assistants):
        if is_assistants:
            messages.append(_assistant_message(list(neighbors)))
        else:
            messages += map(_other_message, neighbors)
    return messages


def _other_message(item: _Item) -> Json:
    fields = item.fields
    if item.type == "function_call_output":
        result = {"role": "tool", "tool_call_id": fields.get("call_id"), "content": _content(item, "output")}
        if fields.get("name"):
            result["name"] = full_name(fields)
        return result
    if item.type != "message":
        raise RequestError(f"{item.path} has the type {quoted_type(item.type)}, which is not supported.")
    if fields.get("role") not in ("user", "system", "developer"):
        raise RequestError(f"{item.path}.role must be user, assistant, system or developer.")
    return {"role": fields["role"], "content": _content(item, "content")}


def _assistant_message(items: Sequence[_Item]) -> Json:
    texts = [_text(item, "content") for item in items if item.type == "message"]
    message: Json = {"role": "assistant", "content": "\n\n".join(filter(None, texts))}
    if thoughts := [_reasoning(item) for item in items if item.type == "reasoning"]:
        message["reasoning_content"] = "\n\n".join(filter(None, thoughts))
    if calls := [_tool_call(item.fields) for item in items if item.type == "function_call"]:
        message["tool_calls"] = calls
    return message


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
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in _TEXT_PARTS:
        text = part.get("refusal" if kind == "refusal" else "text")
        if isinstance(text, str):
            return text
    raise RequestError(unsupported_part(path, kind or part))


def full_name(function: Json) -> Any:
    """Returns the name by which the model knows a function."""
    if function.get("namespace"):
        return f"{function['namespace']}.{function.get('name')}"
    return function.get("name")


def flat_functions(tools: Sequence[Json]) -> list[Json]:
    """Returns the tools with each namespace replaced by its members, which get its name as their `namespace`."""
    check_tool_count(sum(len(tool["tools"]) if _is_namespace(tool) else 1 for tool in tools))
    functions: list[Json] = []
    for tool in tools:
        functions += _members(tool) if _is_namespace(tool) else [tool]
    return functions


def _is_namespace(tool: Json) -> bool:
    members = tool.get("tools")
    is_list = tool.get("type") == "namespace" and isinstance(members, list)
    return is_list and all(isinstance(member, dict) for member in tool["tools"])


def _members(namespace: Json) -> Iterator[Json]:
    """Yields the functions of a namespace. Only the first gets its description, so the prompt has that once."""
    name = namespace.get("name")
    if not isinstance(name, str) or len(name) > MAX_NAME_CHARS:
        raise RequestError(f"The name of a namespace must be a string of at most {MAX_NAME_CHARS} characters.")
    introduction = namespace.get("description")
    for i, member in enumerate(namespace["tools"]):
        function = member | {"namespace": name}
        if i == 0 and introduction:
            function["description"] = extended_description(introduction, member.get("description"))
        yield function


def chat_tool(tool: Json, field: str = "tools") -> Json:
    """Returns a function in the shape of chat completions. An error names `field`."""
    if tool.get("type") != "function":
        raise unsupported_field(field, f" with a tool of the type {quoted_type(tool.get('type'))}: only functions are")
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
    tools = choice.get("tools")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        with blaming("tool_choice"):
            raise RequestError("tool_choice.tools must be a list of tools.")
    allowed = {"mode": choice.get("mode"), "tools": [chat_tool(tool, "tool_choice") for tool in tools]}
    return {"type": "allowed_tools", "allowed_tools": allowed}
