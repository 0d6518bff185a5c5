"""This module is the input side of a pooling request: it makes a sequence of each text, and picks its head."""

from collections.abc import Callable, Sequence
from functools import cache

import torch

from compile_engine.engine.client import ClassifyRequest, EmbedRequest, PoolingRequest, ScoreRequest
from compile_engine.errors import ContextLengthError, RequestError, unwrap
from compile_engine.frontend.input_processor import adapter_start, prompt_token_ids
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
from compile_engine.frontend.pooling_tokenizer import PoolingTokenizer, PoolingTokens, token_limit
from compile_engine.frontend.served_model import ServedModel
from compile_engine.hf.sentence_transformers import PoolerConfig
from compile_engine.lora.classes import Classifier
from compile_engine.metadata.graph_inputs import Task
from compile_engine.scheduler.sequence import SequenceState
from compile_engine.validation import POSITIVE

_LAST_TOKEN = PoolerConfig(["lasttoken"], [torch.sigmoid])  # the pooling under an adapter's classification head


class Embedder:
    """An embedder prepares the requests that embed, rerank or classify.

    It is safe to use from any thread.
    """

    def __init__(
        self, task: Task, has_hidden_states: bool, read_config: Callable[[], PoolerConfig], read_now: bool
    ) -> None:
        self._task = task
        self._has_hidden_states = has_hidden_states
        self._base_config = cache(read_config)
        self._tokenizer = PoolingTokenizer()
        if read_now or task != Task.GENERATE:
            self._base_config()  # so that files which cannot be followed are refused at load

    def prepare(self, request: PoolingRequest, models: Sequence[ServedModel]) -> list[PoolingState]:
        """Returns a state for each text, or raises a RequestError.

        `models` has the model of each text.
        """
        if not self._has_hidden_states:
            raise RequestError("The model gives no hidden states, and so cannot embed.")
        if isinstance(request, ClassifyRequest):
            states = self._classify(request, models)
        elif isinstance(request, EmbedRequest):
            states = self._embed(request, models)
        else:
            assert isinstance(request, ScoreRequest)
            states = self._rerank(request, models)
        return sorted(states, key=lambda state: -state.sequence.prompt_len)  # which keeps padded batches even

    def _embed(self, request: EmbedRequest, models: Sequence[ServedModel]) -> list[PoolingState]:
        config = self._shared_config(models)
        if self._task == Task.SCORE:
            raise RequestError("The model is a cross-encoder. It can rerank, and has no embeddings.")
        dimensions = request.dimensions
        if dimensions is not None:
            dimensions = POSITIVE.check("dimensions", dimensions)
        if request.prompt_name is not None and not all(isinstance(text, str) for text in request.prompts):
            raise RequestError("prompt_name applies to texts, and not to token ids.")
        texts = self._tokenizer.tokenize(models, config, request.prompts, request.prompt_name, request.truncate)
        return self._states(request, models, texts, config, embedding_head(config, dimensions))

    def _rerank(self, request: ScoreRequest, models: Sequence[ServedModel]) -> list[PoolingState]:
        """Returns the states of a rerank.

        A cross-encoder reads each pair. Any other model embeds the documents and the query, and
        compares them.
        """
        config = self._shared_config(models)
        if not all(isinstance(text, str) for text in (request.query, *request.prompts)):
            raise RequestError("rerank takes a text and a list of texts.")
        if not request.prompts:
            return []
        if self._task == Task.SCORE:
            pairs = [(request.query, document) for document in request.prompts]
            texts = self._tokenizer.tokenize_pairs(models, config, pairs, request.truncate)
            return self._states(request, models, texts, config, score_head(config))
        if self._task == Task.GENERATE and not config.is_stated:
            raise RequestError(
                "rerank needs a cross-encoder or an embedding model, and this is a plain language model."
            )
        documents = self._tokenizer.tokenize(models, config, request.prompts, "document", request.truncate)
        (query,) = self._tokenizer.tokenize(models[:1], config, [request.query], "query", request.truncate)
        head = similarity_head(config)
        states = self._states(request, models, documents, config, head)
        states.append(self._state(QUERY, models[0], query, config, head))
        return states

    def _classify(self, request: ClassifyRequest, models: Sequence[ServedModel]) -> list[PoolingState]:
        """Returns a state for each text, with its own adapter's head or else the model's."""
        config = self._base_config() if self._task == Task.SCORE else _LAST_TOKEN
        classifiers = [_classifier(model, request.as_score) for model in models]
        if request.as_score:
            texts = self._tokenizer.tokenize_pairs(models, config, request.prompts, request.truncate)
        else:
            texts = self._tokenizer.tokenize(models, config, request.prompts, None, request.truncate)
        states = []
        indices = request.indices or range(len(models))
        for index, model, classifier, tokens in zip(indices, models, classifiers, texts, strict=True):
            if classifier.weight is not None and isinstance(tokens.ids, list):
                tokens = tokens._replace(ids=_without_trailing_padding(tokens.ids, classifier.pad_token_id))
            head = classifier_head(classifier, scoring=config if request.as_score else None)
            states.append(self._state(index, model, tokens, config, head))
        return states

    def _shared_config(self, models: Sequence[ServedModel]) -> PoolerConfig:
        """Returns the pooling config of these models, which must all have the same."""
        pooler = models[0].adapter.pooler if models else None
        if any(model.adapter.pooler is not pooler for model in models):
            raise RequestError(
                "An adapter has its own sentence-transformers files. Embed its texts in a separate call."
            )
        return unwrap(pooler) or self._base_config()

    def _states(
        self,
        request: PoolingRequest,
        models: Sequence[ServedModel],
        texts: Sequence[PoolingTokens],
        config: PoolerConfig,
        head: Head,
    ) -> list[PoolingState]:
        indices = request.indices or range(len(models))
        return [
            self._state(index, model, tokens, config, head)
            for index, model, tokens in zip(indices, models, texts, strict=True)
        ]

    def _state(
        self, index: int, model: ServedModel, tokens: PoolingTokens, config: PoolerConfig, head: Head
    ) -> PoolingState:
        label = "The query" if index == QUERY else f"Input {index}"
        limit = token_limit(model, config, None)
        if isinstance(tokens.ids, list) and len(tokens.ids) > limit:
            raise ContextLengthError(
                f"{label} has more than the limit of {limit} tokens (max_model_len). Shorten it, or ask for "
                "truncation: with truncate=True in Python, or truncate_prompt_tokens over HTTP."
            )
        token_ids = prompt_token_ids(model, tokens.ids, label)
        is_all_prompt = tokens.num_skipped >= len(token_ids)
        if is_all_prompt and "max" in config.modes:
            raise RequestError(f"{label} adds no token to its prompt, so max pooling has nothing to pool.")
        modes: Sequence[str]
        if self._task == Task.SCORE:
            modes = ["cls"]
            rows = range(len(token_ids))
        else:
            modes = config.modes
            rows = pooling_rows(modes, tokens.num_skipped, len(token_ids))
        sequence = SequenceState(
            token_ids=token_ids,
            prompt_len=len(token_ids),
            variant=model.variant,
            adapter_start=adapter_start(model, token_ids),
            pooling_rows=rows,
            no_chunking=self._task != Task.GENERATE,
            token_types=tokens.types,
        )
        return PoolingState(sequence, index=index, modes=modes, head=head, is_all_prompt=is_all_prompt)


def _classifier(model: ServedModel, as_score: bool) -> Classifier:
    classifier = model.classifier
    if classifier is None:
        raise RequestError("That needs a sequence classifier, or an adapter that was trained as one.")
    if as_score and len(classifier.labels) > 1:
        raise RequestError(f"The model has {len(classifier.labels)} labels, and scoring needs one.")
    return classifier


def _without_trailing_padding(token_ids: list[int], pad_token_id: int | None) -> list[int]:
    """Drops the padding tokens at the end, since the head reads the last other token.

    One token always stays.
    """
    end = len(token_ids)
    while end > 1 and token_ids[end - 1] == pad_token_id:
        end -= 1
    return token_ids[:end]
