"""Stands in for transformers' tokenizer after a warm start, since importing that library takes seconds.

It encodes text and renders chats itself. Anything else goes to the real tokenizer, which is then unpickled. A
cold start compares the two before it saves one (`hf/tokenizer.py`).
"""

import pickle
import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tokenizers

from compile_engine.text.sandbox.rendering import plain, render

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
_unpickling = threading.Lock()


class SavedTokenizer:
    chat_template: Any
    special_tokens_map: dict[str, str]

    def __init__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self._pickled = state["pickled"]
        self.backend_tokenizer = tokenizers.Tokenizer.from_str(state["backend"])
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
        return getattr(self.unpickled, name)

    @property
    def unpickled(self) -> Any:
        """The real tokenizer."""
        with _unpickling:
            if "_real" not in vars(self):
                self._real = pickle.loads(self._pickled)
        return self._real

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
        return named[name] if name in named else given or self.unpickled.get_chat_template(given, tools)

    def apply_chat_template(self, messages: Any, tools: Any = None, **options: Any) -> Any:
        is_sanitized = self.sanitize_control_tokens and options["tokenize"]
        if is_sanitized or not messages:
            return self.unpickled.apply_chat_template(messages, tools, **options)
        variables = self.special_tokens_map | {name: options[name] for name in options.keys() - TEMPLATE_ARGUMENTS}
        source = self.get_chat_template(options.get("chat_template"), tools)
        text = render(source, plain(messages), plain(tools), plain(variables))
        return self(text, add_special_tokens=False)["input_ids"] if options["tokenize"] else text
