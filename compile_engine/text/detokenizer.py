"""Turns a sequence's new tokens into text, a token at a time."""

from collections.abc import Mapping, Sequence

from compile_engine.text.tokenizer import REPLACEMENT, Tokenizer

_CONTEXT_TOKENS = 6


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after the few before it."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], shown: Mapping[int, str] | None = None) -> None:
        """Special tokens are left out, but for those in `shown`."""
        self._tokenizer, self._shown = tokenizer, shown or {}
        self._pending: list[int] = []
        self._set_context(list(prompt_ids[-_CONTEXT_TOKENS:]))

    def _set_context(self, token_ids: list[int]) -> None:
        text = self._tokenizer.decode(token_ids)
        # Half a character would change once the other half follows.
        if REPLACEMENT in text:
            token_ids = self._tokenizer.encode("a", add_special_tokens=False)
            text = self._tokenizer.decode(token_ids)
        self._context, self._context_length = token_ids, len(text)

    def push(self, token_id: int) -> str:
        """The text that is now certain. The start of a character waits for its end."""
        if token_id in self._shown:
            text, self._pending = self.rest() + self._shown[token_id], []
            return text
        self._pending.append(token_id)
        text = self.rest()
        if not text or text.endswith(REPLACEMENT):
            return ""
        self._set_context(self._pending)
        self._pending = []
        return text

    def rest(self) -> str:
        """The text of the tokens that are still waiting."""
        return self._tokenizer.decode(self._context + self._pending)[self._context_length :]
