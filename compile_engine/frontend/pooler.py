"""This module is the output side of a pooling request: it turns hidden states into an embedding or a score."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from compile_engine.engine.client import Output, PoolingOutput, QueryStats
from compile_engine.engine.output_processor import RequestState
from compile_engine.errors import NotFiniteError, RequestError
from compile_engine.hf.sentence_transformers import POOLINGS, SIMILARITIES, PoolerConfig
from compile_engine.lora.classes import Classifier
from compile_engine.metadata.plan import Chunk, ChunkResult
from compile_engine.outputs import Classification
from compile_engine.scheduler.sequence import SequenceState, SequenceUpdate

# A head takes a text's index and its pooled vector, and returns the outputs that are now ready.
Head = Callable[[int, Tensor], Sequence[PoolingOutput]]
QUERY = -1  # the index of a rerank's query


def pooling_rows(modes: Sequence[str], start: int, length: int) -> range:
    """Returns the positions whose hidden states the pooling modes need, if pooling begins at `start`."""
    if start >= length:
        return range(1)
    if list(modes) == ["cls"]:
        return range(start, start + 1)
    if list(modes) == ["lasttoken"]:
        return range(length - 1, length)
    return range(start, length)


class PoolingState(RequestState):
    """This state collects the hidden states of one text, and pools them once it has all."""

    def __init__(
        self, sequence: SequenceState, *, index: int, modes: Sequence[str], head: Head, is_all_prompt: bool
    ) -> None:
        """`is_all_prompt` says that the text adds no token to its prompt, which is not pooled."""
        super().__init__(sequence)
        if index == QUERY:
            self.stats = QueryStats(sequence.prompt_len)
        self._is_all_prompt = is_all_prompt
        self._index = index
        self._modes = modes
        self._head = head
        self._positions = sequence.pooling_rows
        self._rows: list[Tensor] = []

    def process(self, chunk: Chunk, result: ChunkResult) -> SequenceUpdate:
        if result.hidden is not None:
            if not np.isfinite(result.hidden.numpy()).all():  # torch would take five ops, and wake its threads
                raise NotFiniteError("The request failed: the model's output is not finite.")
            self._rows.append(result.hidden)
            if chunk.context_len + chunk.pooling_rows.stop == self._positions.stop:
                self.stats.finish_reason = "stop"
        return SequenceUpdate(finished=self.stats.finish_reason is not None)

    def take_outputs(self) -> Sequence[Output]:
        if not self.stats.finish_reason:
            return ()
        rows = self._rows[0] if len(self._rows) == 1 else torch.cat(self._rows)
        self._rows = []
        pooled = [self._pool(mode, rows) for mode in self._modes]
        return self._head(self._index, torch.cat(pooled))

    def _pool(self, mode: str, rows: Tensor) -> Tensor:
        # With no token to pool, sentence-transformers gives zeros, and the very first token for
        # "cls".
        if self._is_all_prompt and mode != "cls":
            rows = torch.zeros_like(rows)
        return POOLINGS[mode](rows, self._positions.start)


def embedding_head(config: PoolerConfig, dimensions: int | None) -> Head:
    return lambda index, pooled: [PoolingOutput(index, _embedding(config, pooled, dimensions))]


def score_head(config: PoolerConfig) -> Head:
    """Returns the head of a cross-encoder, whose pooled vector is the logits of a query and a document."""

    def head(index: int, logits: Tensor) -> Sequence[PoolingOutput]:
        if len(logits) > 1:
            raise RequestError(f"The model has {len(logits)} labels, and reranking needs one score.")
        return [PoolingOutput(index, _after_layers(config, logits)[0, 0])]

    return head


def classifier_head(classifier: Classifier, scoring: PoolerConfig | None) -> Head:
    """Returns the head of a classifier.

    With `scoring`, it gives the only label's score, as reranking does.
    """

    def head(index: int, pooled: Tensor) -> Sequence[PoolingOutput]:
        logits = pooled
        if classifier.weight is not None:
            logits = classifier.weight @ pooled
        if scoring:
            return [PoolingOutput(index, _after_layers(scoring, logits)[0, 0])]
        are_independent = classifier.is_multi_label or len(logits) == 1
        probs = logits.sigmoid() if are_independent else logits.softmax(0)
        label = classifier.labels[int(logits.argmax())]
        return [PoolingOutput(index, Classification(label, probs.tolist(), logits.tolist()))]

    return head


def similarity_head(config: PoolerConfig) -> Head:
    """Returns the head of a bi-encoder, in which the documents' embeddings wait for the query's."""
    vectors: dict[int, Tensor] = {}
    similarity = SIMILARITIES[config.similarity]

    def head(index: int, pooled: Tensor) -> Sequence[PoolingOutput]:
        vectors[index] = _embedding(config, pooled, None)
        if QUERY not in vectors:
            return []
        query = vectors[QUERY]
        documents = vectors.keys() - {QUERY}
        return [PoolingOutput(document, similarity(query, vectors.pop(document))) for document in documents]

    return head


def _after_layers(config: PoolerConfig, pooled: Tensor) -> Tensor:
    """Runs the layers that follow the pooling, and returns their result as a batch of one."""
    batch = pooled[None]
    for layer in config.layers:
        batch = layer(batch)
    return batch


def _embedding(config: PoolerConfig, pooled: Tensor, dimensions: int | None) -> Tensor:
    vector = _after_layers(config, pooled)[0]
    if dimensions is None:
        return vector[: config.dimensions]  # as sentence-transformers, without normalizing again
    if dimensions > len(vector):
        raise RequestError(f"dimensions is {dimensions}, and the model has {len(vector)}.")
    vector = vector[:dimensions]
    if config.normalizes:
        return functional.normalize(vector, dim=0)
    return vector
