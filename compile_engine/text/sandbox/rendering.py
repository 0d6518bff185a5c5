"""Renders a chat template as transformers does, without importing that library, which takes seconds."""

import dataclasses
import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_END_OF_PREFILL = "CONTINUE_FINAL_MESSAGE_TAG "


def plain(value: Any) -> Any:
    """Returns a copy in JSON's own types, so that a template cannot reach the methods of other objects."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(plain(item) for item in value)
    if isinstance(value, str):  # an enum's member, for one
        return str.__str__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if getattr(value, "shape", None) == () and type(value).__module__ == "numpy":
        return plain(value.item())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if callable(getattr(value, "model_dump", None)):
        return plain(value.model_dump())
    return f"<{type(value).__name__}>"


def render(source: str, messages: list[dict[str, Any]], tools: Any, variables: Mapping[str, Any]) -> str:
    """Renders `plain` data. The variables have the special tokens, and may have `continue_final_message`."""
    variables = {"add_generation_prompt": False, **variables}
    continued = variables.pop("continue_final_message", False)
    messages = [_normalized(message) for message in messages]
    if not continued:
        return _compiled(source).render(messages=messages, tools=tools, documents=None, **variables)
    if variables["add_generation_prompt"]:
        raise ValueError("continue_final_message and add_generation_prompt cannot both be set.")
    prefill = _mark_end_of_prefill(messages[-1], continued if isinstance(continued, str) else "content", source)
    text = render(source, messages, tools, variables)
    before, found, after = text.rpartition(_END_OF_PREFILL.strip())
    if not found or prefill.strip() not in text:
        raise ValueError("continue_final_message is set, and the template leaves out some of the final message.")
    if after.startswith(" "):
        return before
    return before.rstrip()  # the template trims texts


def _mark_end_of_prefill(message: dict[str, Any], field: str, source: str) -> str:
    """Edits the message, and returns the text that is continued."""
    prefill = message.get(field)
    if prefill is None:
        raise ValueError(f"continue_final_message is set, and the final message has no {field}.")
    fields = [field]
    if field in _REASONING_KEYS:
        fields = [key for key in _REASONING_KEYS if message.get(key) == prefill]
    if not any(key in source for key in fields):
        raise ValueError(f"continue_final_message is set, and the template does not use a message's {field}.")
    if isinstance(prefill, str):
        message.update(dict.fromkeys(fields, prefill + _END_OF_PREFILL))
        return prefill
    parts = message[field] = list(prefill)
    for index, part in reversed(list(enumerate(parts))):
        if "text" in part:
            parts[index] = part | {"text": part["text"] + _END_OF_PREFILL}
            return part["text"]
    raise ValueError("continue_final_message is set, and the final message has no text.")


def literals_only(source: str) -> str:
    """Returns a template that has the same literal text as this one, and computes nothing."""
    tree = _compiled(source).environment.parse(source)
    texts = [node.data for node in tree.find_all(nodes.TemplateData)]
    texts += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return "{{ " + repr("\0".join(texts)) + " }}"


def _normalized(message: dict[str, Any]) -> dict[str, Any]:
    """Templates know the reasoning by several names."""
    message = {key: value for key, value in message.items() if value is not None}
    given = [message[key] for key in _REASONING_KEYS if key in message]
    return {"thinking": given[0]} | message | {"reasoning_content": given[0]} if given else message


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. It changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body, lineno=line)

    def _body(self, caller: Any) -> str:
        return caller()


class _PublicNamespace(Namespace):
    """Private names could make it pass for another kind of object."""

    def __init__(self, /, *given: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*given, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"A template may not set the private name {name!r}.")
        super().__setitem__(name, value)


class _Dict:
    """Without the class's own methods, which could change a message."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *given: Any, **named: Any) -> dict[Any, Any]:
        return dict(*given, **named)


def _refuse(message: str) -> None:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=16)
def _compiled(source: str) -> Template:
    """In the environment that chat templates are written for."""
    extensions: Any = [_GenerationTag, "jinja2.ext.loopcontrols"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals.update(dict=_Dict(), namespace=_PublicNamespace, raise_exception=_refuse)
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(source)
