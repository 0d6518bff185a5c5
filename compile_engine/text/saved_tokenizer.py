"""Stands in for transformers' tokenizer after a warm start, since importing that library takes seconds.

It encodes text and renders plain chats itself. Anything else goes to the real tokenizer, which is then unpickled. A
cold start compares the two before it saves one (`hf/tokenizer.py`).
"""

import json
import pickle
import threading
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

import tokenizers
from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

# The parameters of transformers' apply_chat_template that are not passed on to the template.
TEMPLATE_ARGUMENTS = frozenset(
    ("self", "conversation", "tools", "documents", "chat_template", "tokenize", "sanitize_control_tokens", "padding")
) | {
    "truncation",
    "max_length",
    "return_tensors",
    "return_dict",
    "return_assistant_tokens_mask",
    "tokenizer_kwargs",
    "kwargs",
}
_COPIED = (
    *("chat_template", "special_tokens_map", "eos_token_id", "unk_token_id", "all_special_ids", "vocab_size"),
    *("model_max_length", "split_special_tokens"),
)
_OPTIONAL = ("sanitize_control_tokens", "response_template", "frames_chats")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_unpickling = threading.Lock()


class SavedTokenizer:
    chat_template: Any
    special_tokens_map: dict[str, str]

    def __init__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self._pickled, self.backend_tokenizer = state["pickled"], tokenizers.Tokenizer.from_str(state["backend"])
        self.backend_tokenizer.no_padding()
        self.backend_tokenizer.no_truncation()
        self.backend_tokenizer.encode_special_tokens = self.split_special_tokens

    @staticmethod
    def state_of(real: Any) -> dict[str, Any]:
        """Plain data, which needs no transformers to unpickle."""
        attributes = {name: getattr(real, name) for name in _COPIED} | {
            name: getattr(real, name, None) for name in _OPTIONAL
        }
        return {"attributes": attributes, "backend": real.backend_tokenizer.to_str(), "pickled": pickle.dumps(real)}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        with _unpickling:
            if "_real" not in vars(self):
                self._real = pickle.loads(self._pickled)
        return getattr(self._real, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the real tokenizer."""
        return pickle.loads, (self._pickled,)

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def __call__(self, text: str, add_special_tokens: bool, verbose: bool = False) -> dict[str, list[int]]:
        # Only the call for a batch lets other threads run.
        return {"input_ids": self.backend_tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids}

    @cached_property
    def added_tokens_decoder(self) -> dict[int, Any]:
        return self.backend_tokenizer.get_added_tokens_decoder()

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()

    def convert_tokens_to_ids(self, token: str) -> int | None:
        found = self.backend_tokenizer.token_to_id(token)
        return self.unk_token_id if found is None else found

    def convert_ids_to_tokens(self, ids: Any) -> Any:
        spell = self.backend_tokenizer.id_to_token
        return spell(ids) if isinstance(ids, int) else list(map(spell, ids))

    def get_chat_template(self, given: str | None = None, tools: Any = None) -> str:
        if not isinstance(named := self.chat_template, dict):
            return given or named
        name = given or ("tool_use" if tools is not None and "tool_use" in named else "default")
        return named[name] if name in named else given or self.__getattr__("get_chat_template")(given, tools)

    def apply_chat_template(self, messages: Any, tools: Any = None, **options: Any) -> Any:
        is_sanitized = self.sanitize_control_tokens and options["tokenize"]
        if (
            is_sanitized
            or options.get("continue_final_message")
            or not messages
            or not _is_plain([messages, tools, options])
        ):
            return self.__getattr__("apply_chat_template")(messages, tools, **options)
        own = {name: options[name] for name in options.keys() - TEMPLATE_ARGUMENTS - {"continue_final_message"}}
        variables = {**self.special_tokens_map, "add_generation_prompt": False, **own}
        template = _compiled(self.get_chat_template(options.get("chat_template"), tools))
        text = template.render(messages=list(map(_normalized, messages)), tools=tools, documents=None, **variables)
        return self(text, add_special_tokens=False)["input_ids"] if options["tokenize"] else text


def _is_plain(value: Any) -> bool:
    """A template must not reach the methods of other objects."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or type(value) in (str, int, float, bool)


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
