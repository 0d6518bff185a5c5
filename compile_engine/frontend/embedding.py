"""The input side of a pooling request: prompts, tokenizing and truncation, as sentence-transformers has them."""

import copy
import reprlib
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import dropwhile
from operator import eq
from typing import Any, NamedTuple

import torch

from compile_engine.engine.client import ClassifyRequest, EmbedRequest, PoolingRequest, ScoreRequest
from compile_engine.errors import ContextLengthError, RequestError, unwrap
from compile_engine.frontend.input_processor import InputProcessor
from compile_engine.frontend.pooler import (
    QUERY,
    Head,
    PoolingState,
    classifier_head,
    embedding_head,
    pooling_rows,
    score_head,
    similarity_head,
)
from compile_engine.hf.sentence_transformers import PoolerConfig, lowercase
from compile_engine.lora.classes import Classifier
from compile_engine.metadata.graph_inputs import Task
from compile_engine.scheduler.sequence import SequenceState
from compile_engine.text.tokenizer import Tokenizer, check_unicode, require_tokenizer
from compile_engine.text.truncation import truncated
from compile_engine.validation import POSITIVE

# Far more than any limit needs. Text beyond it is cut off before it is tokenized.
_CHARS_PER_TOKEN = 256
_LAST_TOKEN = PoolerConfig(["lasttoken"], [torch.sigmoid])  # for an adapter's head


class _Tokens(NamedTuple):
    ids: Any
    types: Any = ()
    skipped: int = 0  # tokens at the start that are not pooled


class Embedder:
    def __init__(
        self, task: Task, has_hidden_states: bool, read_config: Callable[[], PoolerConfig], read_now: bool
    ) -> None:
        self._task = task
        self._has_hidden_states = has_hidden_states
        self._base_config = cache(read_config)
        # Truncation and lowercasing are settings of a tokenizer, so each gets copies, used by one thread at a time.
        self._truncating: weakref.WeakKeyDictionary[Tokenizer, dict[bool, Any]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        if read_now or task != Task.GENERATE:
            self._base_config()  # so that files which cannot be followed are refused at load

    def prepare(self, request: PoolingRequest, processors: Sequence[InputProcessor]) -> list[PoolingState]:
        if not self._has_hidden_states:
            raise RequestError("The model gives no hidden states, and so cannot embed.")
        if isinstance(request, ClassifyRequest):
            return self._for_classifying(request, processors)
        own, *others = {id(processor.pooler): processor.pooler for processor in processors}.values() or [None]
        if others:
            raise RequestError(
                "An adapter has its own sentence-transformers files. Embed its texts in a separate call."
            )
        config = unwrap(own) or self._base_config()
        indices = [*(request.indices or range(len(processors)))]
        if isinstance(request, EmbedRequest):
            tokens, head = self._for_embedding(request, processors, config)
        else:
            assert isinstance(request, ScoreRequest)
            tokens, head = self._for_reranking(request, processors, config)
            if len(tokens) > len(indices):
                processors = [*processors, processors[0]]
                indices = [*indices, QUERY]
        states = [self._state(*text, config, head) for text in zip(processors, tokens, indices, strict=True)]
        if indices and indices[-1] == QUERY:
            states[-1].stats.is_query = True
        return sorted(states, key=lambda state: -state.sequence.prompt_len)  # which keeps padded batches even

    def _for_classifying(self, request: ClassifyRequest, processors: Sequence[InputProcessor]) -> list[PoolingState]:
        """Each text with the head of its own adapter, or else the model's."""
        config = self._base_config() if self._task == Task.SCORE else _LAST_TOKEN
        states = []
        indices = request.indices or range(len(processors))
        classifiers = [_classifier(processor, request.as_score) for processor in processors]
        if request.as_score:
            encoded = self._tokenize_pairs(processors, config, request.prompts, request.truncate)
        else:
            encoded = self._tokenize(processors, config, request.prompts, None, request.truncate)
        for index, processor, classifier, tokens in zip(indices, processors, classifiers, encoded, strict=True):
            if classifier.weight is not None and isinstance(tokens.ids, list):
                kept = [*dropwhile(partial(eq, classifier.pad_token_id), reversed(tokens.ids))]
                tokens = tokens._replace(ids=kept[::-1] or tokens.ids[:1])
            head = classifier_head(classifier, config if request.as_score else None)
            states.append(self._state(processor, tokens, index, config, head))
        return sorted(states, key=lambda state: -state.sequence.prompt_len)

    def _for_embedding(
        self, request: EmbedRequest, processors: Sequence[InputProcessor], config: PoolerConfig
    ) -> tuple[list[_Tokens], Head]:
        if self._task == Task.SCORE:
            raise RequestError("The model is a cross-encoder. It can rerank, and has no embeddings.")
        dimensions = None if request.dimensions is None else POSITIVE.check("dimensions", request.dimensions)
        if request.prompt_name is not None and not all(isinstance(text, str) for text in request.prompts):
            raise RequestError("prompt_name applies to texts, and not to token ids.")
        tokens = self._tokenize(processors, config, request.prompts, request.prompt_name, request.truncate)
        return tokens, embedding_head(config, dimensions)

    def _for_reranking(
        self, request: ScoreRequest, processors: Sequence[InputProcessor], config: PoolerConfig
    ) -> tuple[list[_Tokens], Head]:
        """A cross-encoder reads each pair. Any other model embeds the documents, and then the query."""
        query = request.query
        documents = request.prompts
        truncate = request.truncate
        if not all(isinstance(text, str) for text in (query, *documents)):
            raise RequestError("rerank takes a text and a list of texts.")
        if not documents:
            return [], score_head(config)
        if self._task == Task.SCORE:
            pairs = [(query, document) for document in documents]
            return self._tokenize_pairs(processors, config, pairs, truncate), score_head(config)
        if self._task == Task.GENERATE and not config.is_stated:
            raise RequestError(
                "rerank needs a cross-encoder or an embedding model, and this is a plain language model."
            )
        tokens = self._tokenize(processors, config, documents, "document", truncate)
        return tokens + self._tokenize(processors[:1], config, [query], "query", truncate), similarity_head(config)

    def _tokenize(
        self,
        processors: Sequence[InputProcessor],
        config: PoolerConfig,
        texts: Sequence[Any],
        prompt_name: str | None,
        truncate: int | None,
    ) -> list[_Tokens]:
        prompt = _prompt(config, prompt_name)
        found = {}
        for i, given in enumerate(texts):
            if not isinstance(given, str):
                cut = truncate and isinstance(given, list)
                found[i] = _Tokens(given[: _limit(processors[i], config, truncate)] if cut else given)
        for processor in set(processors):
            places = [i for i, other in enumerate(processors) if other is processor and i not in found]
            encoded = self._encode(processor, config, [prompt + texts[i] for i in places], truncate)
            skipped = 0
            if places and prompt and not config.pools_prompt:
                ((ids, _, _),) = self._encode(processor, config, [prompt], -1)
                skipped = len(ids) - (ids[-1] in require_tokenizer(processor.tokenizer, "text").inner.all_special_ids)
            found |= {i: tokens._replace(skipped=skipped) for i, tokens in zip(places, encoded, strict=True)}
        return [found[i] for i in range(len(texts))]

    def _tokenize_pairs(
        self,
        processors: Sequence[InputProcessor],
        config: PoolerConfig,
        pairs: Sequence[Sequence[str]],
        truncate: int | None,
    ) -> list[_Tokens]:
        """One query may be in every pair, so nothing is done to it for each."""
        prompt = _prompt(config, None)
        queries = {query: prompt + query for query in {query for query, _ in pairs}}
        found: dict[int, _Tokens] = {}
        for processor in set(processors):
            places = [i for i, other in enumerate(processors) if other is processor]
            firsts = [queries[pairs[i][0]] for i in places]
            seconds = [pairs[i][1] for i in places]
            found |= zip(places, self._encode(processor, config, firsts, truncate, seconds), strict=True)
        return [found[i] for i in range(len(pairs))]

    def _encode(
        self,
        processor: InputProcessor,
        config: PoolerConfig,
        texts: Sequence[str],
        truncate: int | None,
        pairs: Sequence[str] = (),
    ) -> list[_Tokens]:
        if not texts:
            return []
        tokenizer = require_tokenizer(processor.tokenizer, "text")
        limit = _limit(processor, config, truncate)
        most = limit * _CHARS_PER_TOKEN
        distinct = {*texts, *pairs}
        if truncate is None and any(len(text) > most or tokenizer.enough_of(text, limit) for text in distinct):
            raise ContextLengthError(f"A text has far more than the limit of {limit} tokens (max_model_len).")
        with self._lock:
            copies = self._truncating.setdefault(tokenizer, {})
            if config.lower_case not in copies:
                copies[config.lower_case] = copy.deepcopy(tokenizer.inner)
                if config.lower_case:
                    lowercase(copies[True])
            inner = copies[config.lower_case]
            from_end = inner.truncation_side != "right"
            cut = {text: _cut(tokenizer, text, limit, from_end) for text in distinct}
            # One more than the limit shows that a text is too long.
            max_length = limit + (truncate is None)
            encoded = truncated(inner, [cut[text] for text in texts], [cut[text] for text in pairs], max_length)
            return [_Tokens(*tokens) for tokens in encoded]

    def _state(
        self, processor: InputProcessor, tokens: _Tokens, index: int, config: PoolerConfig, head: Head
    ) -> PoolingState:
        label = "The query" if index == QUERY else f"Input {index}"
        scores = self._task == Task.SCORE
        if isinstance(tokens.ids, list) and len(tokens.ids) > (limit := _limit(processor, config, None)):
            raise ContextLengthError(
                f"{label} has more than the limit of {limit} tokens (max_model_len). Shorten it, or ask for "
                "truncation: with truncate=True in Python, or truncate_prompt_tokens over HTTP."
            )
        ids = processor.token_ids(tokens.ids, label)
        whole = self._task != Task.GENERATE
        if (all_prompt := tokens.skipped >= len(ids)) and "max" in config.modes:
            raise RequestError(f"{label} adds no token to its prompt, so max pooling has nothing to pool.")
        rows = range(len(ids)) if scores else pooling_rows(config.modes, tokens.skipped, len(ids))
        sequence = SequenceState(
            ids, len(ids), processor.variant, pooling_rows=rows, no_chunking=whole, token_types=tokens.types
        )
        sequence.adapter_start = processor.adapter_start(ids)
        return PoolingState(sequence, index, ["cls"] if scores else config.modes, head, all_prompt)


def _classifier(processor: InputProcessor, as_score: bool) -> Classifier:
    classifier = processor.classifier
    if classifier is None:
        raise RequestError("That needs a sequence classifier, or an adapter that was trained as one.")
    if as_score and len(classifier.labels) > 1:
        raise RequestError(f"The model has {len(classifier.labels)} labels, and scoring needs one.")
    return classifier


def _cut(tokenizer: Tokenizer, text: str, limit: int, from_end: bool) -> str:
    """The part that truncation could keep."""
    most = limit * _CHARS_PER_TOKEN
    text = text[-most:] if from_end else text[:most]
    return tokenizer.enough_of(text, limit, from_end) or check_unicode(text)


def _prompt(config: PoolerConfig, name: str | None) -> str:
    name = config.default_prompt if name is None else name
    if name is not None and (not isinstance(name, str) or name not in config.prompts):
        raise RequestError(f"prompt_name must be one of {list(config.prompts)}, not {reprlib.repr(name)}.")
    return "" if name is None else config.prompts[name]


def _limit(processor: InputProcessor, config: PoolerConfig, truncate: int | None) -> int:
    limit = min(processor.max_model_len, processor.kv_tokens)
    tokenizer = processor.tokenizer
    if not processor.has_own_length:  # an adapter's own length is meant to be used
        limit = min(limit, config.max_tokens or (tokenizer.inner.model_max_length if tokenizer else limit))
    return limit if truncate in (None, -1) else min(limit, POSITIVE.check("truncate_prompt_tokens", truncate))
