"""This module compiles chat templates in the Jinja environment that transformers gives them."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


@lru_cache(maxsize=16)
def compile_template(source: str) -> Template:
    extensions: Any = [_GenerationTag, "jinja2.ext.loopcontrols"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        dict=_DictConstructor(),
        namespace=_PublicNamespace,
        raise_exception=_raise_exception,
        strftime_now=lambda format: datetime.now().strftime(format),
    )
    return environment.from_string(source)


def literals_only(source: str) -> str:
    """Returns a template that has the same literal text as this one, and computes nothing."""
    tree = compile_template(source).environment.parse(source)
    texts = [node.data for node in tree.find_all(nodes.TemplateData)]
    texts += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return "{{ " + repr("\0".join(texts)) + " }}"


class _GenerationTag(Extension):
    """The tag `{% generation %}` marks the assistant's text for training. It changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body, lineno=line)

    def _body(self, caller: Any) -> str:
        return caller()


class _PublicNamespace(Namespace):
    """A template's namespace refuses private names, which could make it pass for another kind of object."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"A template may not set the private name {name!r}.")
        super().__setitem__(name, value)


class _DictConstructor:
    """A template's `dict` lacks the class's other methods, which could change a message."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _raise_exception(message: str) -> None:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
