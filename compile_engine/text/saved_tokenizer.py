"""A SavedTokenizer stands in for transformers' tokenizer after a warm start, since that import takes seconds.

It holds the settings and the vocabulary that `Tokenizer` reads. `Tokenizer` then encodes through
the backend, and `ChatTemplate` renders by itself. A cold start compares both ways before it saves
one (`hf/tokenizer.py`).
"""

import pickle
import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tokenizers

_SETTINGS = (
    "chat_template",
    "special_tokens_map",
    "eos_token_id",
    "unk_token_id",
    "all_special_ids",
    "vocab_size",
    "model_max_length",
    "split_special_tokens",
)
_OPTIONAL_SETTINGS = ("sanitize_control_tokens", "response_template", "frames_chats")
_unpickling_lock = threading.Lock()


class SavedTokenizer:
    """Its members have the names that transformers gives them.

    It has no others, and forwards nothing.
    """

    unk_token_id: int | None
    split_special_tokens: bool

    def __init__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self._pickled = state["pickled"]
        self._unpickled: Any = None
        self.backend_tokenizer = tokenizers.Tokenizer.from_str(state["backend"])
        self.backend_tokenizer.no_padding()
        self.backend_tokenizer.no_truncation()
        self.backend_tokenizer.encode_special_tokens = self.split_special_tokens

    @staticmethod
    def state_of(original: Any) -> dict[str, Any]:
        """Returns a transformers tokenizer's state as plain data, which unpickles without transformers."""
        attributes = {name: getattr(original, name) for name in _SETTINGS}
        attributes |= {name: getattr(original, name, None) for name in _OPTIONAL_SETTINGS}
        return {
            "attributes": attributes,
            "backend": original.backend_tokenizer.to_str(),
            "pickled": pickle.dumps(original),
        }

    def unpickle(self) -> Any:
        """Returns the transformers tokenizer that was saved.

        The first call imports transformers.
        """
        with _unpickling_lock:
            if self._unpickled is None:
                self._unpickled = pickle.loads(self._pickled)
        return self._unpickled

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a SavedTokenizer is a transformers tokenizer."""
        return pickle.loads, (self._pickled,)

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    @cached_property
    def added_tokens_decoder(self) -> dict[int, Any]:
        return self.backend_tokenizer.get_added_tokens_decoder()

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()

    def convert_tokens_to_ids(self, token: str) -> int | None:
        token_id = self.backend_tokenizer.token_to_id(token)
        return self.unk_token_id if token_id is None else token_id

    def convert_ids_to_tokens(self, token_ids: list[int]) -> list[str | None]:
        return list(map(self.backend_tokenizer.id_to_token, token_ids))
