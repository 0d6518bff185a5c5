"""This module checks a request's tools, and works out what the request lets the model do with them."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from compile_engine.errors import RequestError
from compile_engine.text.chat.conversation import quoted_type
from compile_engine.text.grammar.response_format import check_grammar, json_rule
from compile_engine.text.json_limits import MAX_SCHEMA_CHARS, check_schema
from compile_engine.text.parsing.schemas import Schema

MAX_TOOLS = 512
MAX_NAME_CHARS = 128
ANY_ARGUMENTS = {"type": "object"}
_NAME = re.compile(rf"[\w.:/-]{{1,{MAX_NAME_CHARS}}}")
_NO_PARAMETERS = {"type": "object", "properties": {}}


class ToolUse(NamedTuple):
    """A ToolUse says which functions the model may call, whether it must, and whether it may call several."""

    functions: Mapping[str, Mapping[str, Any]]  # The keys are their names.
    required: bool = False
    parallel: bool = True

    @property
    def strict_names(self) -> list[str]:
        return [name for name, function in self.functions.items() if function.get("strict")]


def check_tool_count(count: int) -> None:
    if count > MAX_TOOLS:
        raise RequestError(f"tools has {count} tools, and may have at most {MAX_TOOLS}.")


def extended_description(description: Any, addition: Any) -> str:
    """Joins two texts about a tool, of which either may be absent.

    Templates have a place for only one.
    """
    if not isinstance(description, str | None) or not isinstance(addition, str | None):
        raise RequestError("The description of a tool must be a string.")
    return "\n\n".join(filter(None, (description, addition)))


def function_tool(name: Any, description: Any, parameters: Any, strict: Any) -> dict[str, Any]:
    """Returns a tool in OpenAI's shape, without the fields that are None."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    function = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": function}


def checked_tools(tools: Any) -> list[dict[str, Any]]:
    """Returns the tools in OpenAI's shape.

    From Python, one may be a function with type hints and a docstring.
    """
    tools = tools or []
    if not isinstance(tools, list | tuple):
        raise RequestError("tools must be a list of tools.")
    check_tool_count(len(tools))
    tools = [_describe_function(tool) if callable(tool) else tool for tool in tools]
    for index, tool in enumerate(tools):
        _check_tool(tool, f"tools[{index}]")
    if len({tool["function"]["name"] for tool in tools}) < len(tools):
        raise RequestError("Two tools have the same name.")
    return [dict(tool) for tool in tools]


def _check_tool(tool: Any, path: str) -> None:
    if isinstance(tool, Mapping) and tool.get("type", "function") != "function":
        raise RequestError(f"{path} has the type {quoted_type(tool['type'])}. Only 'function' is supported.")
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping):
        raise RequestError(f"{path} must have the type 'function', and a function.")
    name = function.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        rule = f"1 to {MAX_NAME_CHARS} letters, digits or any of _-.:/"
        raise RequestError(f"{path}.function.name must be {rule}")
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise RequestError(f"{path}.function.parameters must be a JSON schema.")


def _describe_function(function: Any) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # transformers raises kinds of its own.
        raise RequestError(f"A tool cannot be described: {error}") from None


def tool_use(tools: list[dict[str, Any]], choice: Any, parallel: bool | None) -> ToolUse:
    """Reads a request's `tool_choice` and `parallel_tool_calls`."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    kind = choice.get("type") if isinstance(choice, Mapping) else None
    mode = choice or "auto"
    allowed_tools = None
    if kind == "function":
        mode = "required"
        allowed_tools = [choice]
        parallel = False
    elif kind == "allowed_tools" and isinstance(choice.get(kind), Mapping):
        mode = choice[kind].get("mode")
        allowed_tools = choice[kind].get("tools") or []
    if mode not in ("none", "auto", "required") or not isinstance(allowed_tools, list | tuple | None):
        raise RequestError(f"tool_choice must be 'none', 'auto', 'required' or a function, not {reprlib.repr(choice)}.")
    if allowed_tools is not None:
        names = [_chosen_name(tool, functions) for tool in allowed_tools]
        functions = {name: functions[name] for name in names}
    if mode == "required" and not functions:
        raise RequestError("tool_choice requires a call, and there are no tools.")
    if mode == "none":
        functions = {}
    return ToolUse(functions, required=mode == "required", parallel=parallel is not False)


def _chosen_name(tool: Any, functions: Mapping[str, Any]) -> str:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or name not in functions:
        raise RequestError(f"tool_choice names {reprlib.repr(name)}, which is not in tools.")
    return name


def argument_schemas(use: ToolUse, strictly: bool) -> dict[str, Schema]:
    """Returns the schema of each function's arguments.

    A schema past the limits is refused if `strictly`, and is otherwise taken to allow any object.
    """
    schemas: dict[str, Schema] = {}
    total_chars = 0
    for name, function in use.functions.items():
        schema = {"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}
        schemas[name] = schema
        # A function takes no arguments but those that it lists.
        if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf"}:
            schemas[name] = {"additionalProperties": False} | schema
        label = f"the tool {name}"
        try:
            total_chars += check_schema(schema, label)
            if total_chars > MAX_SCHEMA_CHARS:
                raise RequestError(f"The tools' schemas have more than {MAX_SCHEMA_CHARS} characters, with references.")
            if strictly and function.get("strict"):
                check_grammar(f"start: {json_rule(schemas[name], label)}", f"The strict tool {name}")
        except RequestError:
            if strictly:
                raise
            schemas[name] = ANY_ARGUMENTS
    return schemas
