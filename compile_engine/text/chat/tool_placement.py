"""This module puts a request's tools where its chat template shows them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from compile_engine.text.chat.conversation import INSTRUCTION_ROLES, Message
from compile_engine.text.parsing.tool_formats import ToolCallFormat

# "completed variable" is the variable `tools`, in which each tool has a description and parameters.
ToolPlacement = Literal["variable", "completed variable", "system key", "text"]


def place_tools(
    messages: list[Message], tools: Sequence[Any], placement: ToolPlacement, call_format: ToolCallFormat
) -> tuple[list[Message], Sequence[Any]]:
    """Returns the messages and the tools to give the template."""
    if placement == "variable":
        return messages, tools
    if placement == "completed variable":
        return messages, [_completed(tool) for tool in tools]
    if messages[0]["role"] in INSTRUCTION_ROLES:
        system, *others = messages
    else:
        system = {"role": "system", "content": ""}
        others = messages
    if placement == "system key":
        listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False, default=str)
        system = system | {"role": "system", "tools": listed}
    else:
        texts = [system["content"], _tools_as_text(tools, call_format)]
        system = system | {"content": "\n\n".join(filter(None, texts))}
    return [system, *others], ()


def _completed(tool: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    fields = {key: value for key, value in tool["function"].items() if value}
    return {"type": "function", "function": defaults | fields}


def _tools_as_text(tools: Sequence[Mapping[str, Any]], call_format: ToolCallFormat) -> str:
    """Describes the tools, and how to call them, for a template that has no place for tools."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools)
    example = call_format.write([{"name": "the function's name", "arguments": {"a parameter": "its value"}}])
    return (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n"
        f"To call one, answer in this form:\n{example}\n"
        "Its result comes in the next message. Once you have what you need, answer the user in plain text."
    )
