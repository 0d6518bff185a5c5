"""The output side of a pooling request: from a text's hidden states to its embedding or its score."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from compile_engine.engine.client import Output, PoolingOutput
from compile_engine.engine.output_processor import RequestState
from compile_engine.errors import NotFiniteError, RequestError
from compile_engine.hf.sentence_transformers import POOLINGS, SIMILARITIES, PoolerConfig
from compile_engine.lora.classes import Classifier
from compile_engine.metadata.plan import Chunk, ChunkResult
from compile_engine.outputs import Classification
from compile_engine.scheduler.sequence import SequenceState, SequenceUpdate

# From a text's index and its pooled vector to the outputs that are now ready.
Head = Callable[[int, Tensor], Sequence[PoolingOutput]]
QUERY = -1  # in place of an index


def pooling_rows(modes: Sequence[str], start: int, length: int) -> range:
    """The tokens whose hidden states the pooling modes need, if they begin at `start`."""
    if start >= length:
        return range(1)
    single = {"cls": range(start, start + 1), "lasttoken": range(length - 1, length)}
    return single.get(" ".join(modes), range(start, length))


class PoolingState(RequestState):
    def __init__(self, sequence: SequenceState, index: int, modes: Sequence[str], head: Head, all_prompt: bool) -> None:
        """`all_prompt`: the prompt, which is not pooled, has as many tokens as it has together with the text."""
        super().__init__(sequence)
        self._all_prompt = all_prompt
        self._index = index
        self._modes = modes
        self._head = head
        self._wanted = sequence.pooling_rows
        self._rows: list[Tensor] = []

    def process(self, chunk: Chunk, result: ChunkResult) -> SequenceUpdate:
        if result.hidden is not None:
            if not result.hidden.isfinite().all():
                raise NotFiniteError("The request failed: the model's output is not finite.")
            self._rows.append(result.hidden)
            if chunk.context_len + chunk.pooling_rows.stop == self._wanted.stop:
                self.stats.finish_reason = "stop"
        return SequenceUpdate(finished=self.stats.finish_reason is not None)

    def take_outputs(self) -> Sequence[Output]:
        if not self.stats.finish_reason:
            return ()
        rows = self._rows[0] if len(self._rows) == 1 else torch.cat(self._rows)
        self._rows = []
        # With no token to pool, sentence-transformers gives zeros, and the very first token for "cls".
        kept = {mode: torch.zeros_like(rows) if self._all_prompt and mode != "cls" else rows for mode in self._modes}
        pooled = [POOLINGS[mode](kept[mode], self._wanted.start) for mode in self._modes]
        return self._head(self._index, torch.cat(pooled))


def embedding_head(config: PoolerConfig, dimensions: int | None) -> Head:
    return lambda index, pooled: [PoolingOutput(index, _embedding(config, pooled, dimensions))]


def score_head(config: PoolerConfig) -> Head:
    """A cross-encoder's."""

    def head(index: int, logits: Tensor) -> Sequence[PoolingOutput]:
        if len(logits) > 1:
            raise RequestError(f"The model has {len(logits)} labels, and reranking needs one score.")
        return [PoolingOutput(index, _after_layers(config, logits)[0, 0])]

    return head


def classifier_head(classifier: Classifier, scoring: PoolerConfig | None) -> Head:
    """With `scoring`, its output is the one label's score, as reranking gives it."""

    def head(index: int, pooled: Tensor) -> Sequence[PoolingOutput]:
        logits = pooled if classifier.weight is None else classifier.weight @ pooled
        if scoring:
            return [PoolingOutput(index, _after_layers(scoring, logits)[0, 0])]
        probs = logits.sigmoid() if classifier.is_multi_label or len(logits) == 1 else logits.softmax(0)
        label = classifier.labels[int(logits.argmax())]
        return [PoolingOutput(index, Classification(label, probs.tolist(), logits.tolist()))]

    return head


def similarity_head(config: PoolerConfig) -> Head:
    """A bi-encoder's. Documents wait for the query."""
    vectors: dict[int, Tensor] = {}
    similarity = SIMILARITIES[config.similarity]

    def head(index: int, pooled: Tensor) -> Sequence[PoolingOutput]:
        vectors[index] = _embedding(config, pooled, None)
        ready = vectors.keys() - {QUERY} if QUERY in vectors else ()
        return [PoolingOutput(document, similarity(vectors[QUERY], vectors.pop(document))) for document in ready]

    return head


def _after_layers(config: PoolerConfig, pooled: Tensor) -> Tensor:
    """As a batch of one."""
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
    return functional.normalize(vector[:dimensions], dim=0) if config.normalizes else vector[:dimensions]
