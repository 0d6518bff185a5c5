"""A request's tools, and what it lets the model do with them."""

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
_NAME = re.compile(rf"[\w.:/-]{{1,{MAX_NAME_CHARS}}}")
ANY_ARGUMENTS = {"type": "object"}
_NO_PARAMETERS = {"type": "object", "properties": {}}


class ToolUse(NamedTuple):
    """`functions` are those that may be called, by name."""

    functions: Mapping[str, Mapping[str, Any]]
    required: bool = False
    parallel: bool = True


def check_tool_count(count: int) -> None:
    if count > MAX_TOOLS:
        raise RequestError(f"tools has {count} tools, and may have at most {MAX_TOOLS}.")


def extended_description(description: Any, addition: Any) -> str:
    """Joins two texts about a tool, of which either may be absent. Templates have a place for only one."""
    if not isinstance(description, str | None) or not isinstance(addition, str | None):
        raise RequestError("The description of a tool must be a string.")
    return "\n\n".join(filter(None, (description, addition)))


def function_tool(name: Any, description: Any, parameters: Any, strict: Any) -> dict[str, Any]:
    """Returns a tool in OpenAI's shape, without the fields that are None."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


def checked_tools(tools: Any) -> list[dict[str, Any]]:
    """In OpenAI's shape. From Python, a tool may also be a function with type hints and a docstring."""
    if not isinstance(tools or [], list | tuple):
        raise RequestError("tools must be a list of tools.")
    check_tool_count(len(tools or ()))
    checked = [_described(tool) if callable(tool) else tool for tool in tools or ()]
    for i, tool in enumerate(checked):
        if isinstance(tool, Mapping) and tool.get("type", "function") != "function":
            raise RequestError(f"tools[{i}] has the type {quoted_type(tool['type'])}. Only 'function' is supported.")
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping):
            raise RequestError(f"tools[{i}] must have the type 'function', and a function.")
        if not isinstance(function.get("name"), str) or not _NAME.fullmatch(function["name"]):
            rule = f"1 to {MAX_NAME_CHARS} letters, digits or any of _-.:/"
            raise RequestError(f"tools[{i}].function.name must be {rule}")
        if not isinstance(function.get("parameters") or {}, Mapping):
            raise RequestError(f"tools[{i}].function.parameters must be a JSON schema.")
    if len({tool["function"]["name"] for tool in checked}) < len(checked):
        raise RequestError("Two tools have the same name.")
    return [dict(tool) for tool in checked]


def _described(function: Any) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # transformers has its own kinds
        raise RequestError(f"A tool cannot be described: {error}") from None


def tool_use(tools: list[dict[str, Any]], choice: Any, parallel: bool | None) -> ToolUse:
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    kind = choice.get("type") if isinstance(choice, Mapping) else None
    mode = choice or "auto"
    named = None
    if kind == "function":
        mode = "required"
        named = [choice]
        parallel = False
    elif kind == "allowed_tools" and isinstance(choice.get(kind), Mapping):
        mode = choice[kind].get("mode")
        named = choice[kind].get("tools") or []
    if mode not in ("none", "auto", "required") or not isinstance(named or [], list | tuple):
        raise RequestError(f"tool_choice must be 'none', 'auto', 'required' or a function, not {reprlib.repr(choice)}.")
    if named is not None:
        functions = {name: functions[name] for name in (_chosen(entry, functions) for entry in named)}
    if mode == "required" and not functions:
        raise RequestError("tool_choice requires a call, and there are no tools.")
    return ToolUse({} if mode == "none" else functions, mode == "required", parallel is not False)


def _chosen(entry: Any, functions: Mapping[str, Any]) -> str:
    function = entry.get("function") if isinstance(entry, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or name not in functions:
        raise RequestError(f"tool_choice names {reprlib.repr(name)}, which is not in tools.")
    return name


def argument_schemas(use: ToolUse, strictly: bool) -> dict[str, Schema]:
    """Past the limits, a schema is refused if `strictly`, and otherwise it is taken to allow any object."""
    schemas: dict[str, Schema] = {}
    chars = 0
    for name, function in use.functions.items():
        schema = {"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}
        # A function takes no arguments but those that it lists.
        is_listed = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf"}
        schemas[name] = ({"additionalProperties": False} if is_listed else {}) | schema
        try:
            if (chars := chars + check_schema(schema, f"the tool {name}")) > MAX_SCHEMA_CHARS:
                raise RequestError(f"The tools' schemas have more than {MAX_SCHEMA_CHARS} characters, with references.")
            if strictly and function.get("strict"):
                check_grammar(f"start: {json_rule(schemas[name], f'the tool {name}')}", f"The strict tool {name}")
        except RequestError:
            if strictly:
                raise
            schemas[name] = ANY_ARGUMENTS
    return schemas
