"""This module tokenizes the texts of pooling requests, with sentence-transformers' prompts and truncation."""

import reprlib
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from compile_engine.engine.client import TRUNCATE_TO_LIMIT
from compile_engine.errors import ContextLengthError, RequestError
from compile_engine.frontend.served_model import ServedModel
from compile_engine.hf.sentence_transformers import PoolerConfig, lowercase
from compile_engine.text.tokenizer import Tokenizer, check_unicode, require_tokenizer
from compile_engine.text.truncation import truncated
from compile_engine.validation import POSITIVE

# This is far more than any limit needs. Text beyond it is cut off before it is tokenized.
_MAX_CHARS_PER_TOKEN = 256


class PoolingTokens(NamedTuple):
    ids: Any  # not checked yet, if the user gave them
    types: Any = ()
    num_skipped: int = 0  # tokens at the start that are not pooled


class PoolingTokenizer:
    """This class tokenizes texts, or pairs of texts, each for its own model.

    It is safe to use from any thread.
    """

    def __init__(self) -> None:
        # Truncation and lowercasing are settings of a transformers tokenizer, so each tokenizer
        # gets copies, which one thread uses at a time. They are keyed by whether they lowercase.
        self._copies: weakref.WeakKeyDictionary[Tokenizer, dict[bool, Any]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def tokenize(
        self,
        models: Sequence[ServedModel],
        config: PoolerConfig,
        texts: Sequence[Any],
        prompt_name: str | None,
        truncate: int | None,
    ) -> list[PoolingTokens]:
        """Tokenizes each text after the named prompt.

        Token ids in place of a text are only truncated.
        """
        prompt = _prompt(config, prompt_name)
        tokens = {}
        text_indices = []
        for index, text in enumerate(texts):
            if isinstance(text, str):
                text_indices.append(index)
            elif truncate and isinstance(text, list):
                tokens[index] = PoolingTokens(text[: token_limit(models[index], config, truncate)])
            else:
                tokens[index] = PoolingTokens(text)
        for model, indices in _group_by_model(models, text_indices).items():
            encoded = self._encode(model, config, [prompt + texts[index] for index in indices], truncate)
            num_skipped = self._count_unpooled(model, config, prompt)
            for index, text_tokens in zip(indices, encoded, strict=True):
                tokens[index] = text_tokens._replace(num_skipped=num_skipped)
        return [tokens[index] for index in range(len(texts))]

    def tokenize_pairs(
        self,
        models: Sequence[ServedModel],
        config: PoolerConfig,
        pairs: Sequence[Sequence[str]],
        truncate: int | None,
    ) -> list[PoolingTokens]:
        """Tokenizes pairs of a query and a document.

        A query may be in every pair, so it is prepared only once.
        """
        prompt = _prompt(config, None)
        distinct_queries = {query for query, _ in pairs}
        prompted = {query: prompt + query for query in distinct_queries}
        tokens: dict[int, PoolingTokens] = {}
        for model, indices in _group_by_model(models, range(len(pairs))).items():
            queries = [prompted[pairs[index][0]] for index in indices]
            documents = [pairs[index][1] for index in indices]
            encoded = self._encode(model, config, queries, truncate, documents)
            tokens.update(zip(indices, encoded, strict=True))
        return [tokens[index] for index in range(len(pairs))]

    def _count_unpooled(self, model: ServedModel, config: PoolerConfig, prompt: str) -> int:
        """Returns how many tokens at the start of each text belong to a prompt that is not pooled."""
        if not prompt or config.pools_prompt:
            return 0
        prompt_ids = self._encode(model, config, [prompt], TRUNCATE_TO_LIMIT)[0].ids
        if prompt_ids[-1] in require_tokenizer(model.tokenizer, "text").all_special_ids:
            return len(prompt_ids) - 1  # that one closes the text, and so does not follow the prompt
        return len(prompt_ids)

    def _encode(
        self,
        model: ServedModel,
        config: PoolerConfig,
        texts: Sequence[str],
        truncate: int | None,
        second_texts: Sequence[str] = (),
    ) -> list[PoolingTokens]:
        tokenizer = require_tokenizer(model.tokenizer, "text")
        limit = token_limit(model, config, truncate)
        distinct_texts = {*texts, *second_texts}
        max_length = limit
        if truncate is None:
            max_length += 1  # one more than the limit shows that a text is too long
            for text in distinct_texts:
                if len(text) > limit * _MAX_CHARS_PER_TOKEN or tokenizer.enough_of(text, limit):
                    raise ContextLengthError(f"A text has far more than the limit of {limit} tokens (max_model_len).")
        with self._lock:
            hf_tokenizer = self._copy_of(tokenizer, config.lower_case)
            from_end = hf_tokenizer.truncation_side != "right"
            shortened = {text: _shorten(tokenizer, text, limit, from_end) for text in distinct_texts}
            firsts = [shortened[text] for text in texts]
            seconds = [shortened[text] for text in second_texts]
            return [PoolingTokens(*tokens) for tokens in truncated(hf_tokenizer, firsts, seconds, max_length)]

    def _copy_of(self, tokenizer: Tokenizer, lower_case: bool) -> Any:
        copies = self._copies.setdefault(tokenizer, {})
        if lower_case not in copies:
            copies[lower_case] = tokenizer.transformers_copy()
            if lower_case:
                lowercase(copies[lower_case])
        return copies[lower_case]


def token_limit(model: ServedModel, config: PoolerConfig, truncate: int | None) -> int:
    """Returns how many tokens a text may have."""
    limit = min(model.max_model_len, model.kv_tokens)
    if not model.adapter.sets_length:  # an adapter's own length is meant to be used
        if config.max_tokens:
            limit = min(limit, config.max_tokens)
        elif model.tokenizer:
            limit = min(limit, model.tokenizer.model_max_length)
    if truncate in (None, TRUNCATE_TO_LIMIT):
        return limit
    return min(limit, POSITIVE.check("truncate_prompt_tokens", truncate))


def _group_by_model(models: Sequence[ServedModel], indices: Iterable[int]) -> dict[ServedModel, list[int]]:
    groups: dict[ServedModel, list[int]] = {}
    for index in indices:
        groups.setdefault(models[index], []).append(index)
    return groups


def _shorten(tokenizer: Tokenizer, text: str, limit: int, from_end: bool) -> str:
    """Returns the part of a text that truncation could keep, so that the rest is never tokenized."""
    max_chars = limit * _MAX_CHARS_PER_TOKEN
    text = text[-max_chars:] if from_end else text[:max_chars]
    return tokenizer.enough_of(text, limit, from_end) or check_unicode(text)


def _prompt(config: PoolerConfig, name: str | None) -> str:
    """Returns the text of the named prompt, or of the model's default prompt for None."""
    if name is None:
        name = config.default_prompt
    if name is None:
        return ""
    if not isinstance(name, str) or name not in config.prompts:
        raise RequestError(f"prompt_name must be one of {list(config.prompts)}, not {reprlib.repr(name)}.")
    return config.prompts[name]
