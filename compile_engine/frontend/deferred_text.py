"""A completion whose sampling never depends on its text. Detokenizing and parsing wait for the caller's thread."""

import time
from collections.abc import Sequence
from functools import partial

from compile_engine.engine.client import Output
from compile_engine.engine.output_processor import RequestState
from compile_engine.engine.streams import Deferred
from compile_engine.frontend.generation import GenerationState, check_finite
from compile_engine.metadata.plan import Chunk, ChunkResult, TokenLogprob
from compile_engine.scheduler.sequence import SequenceUpdate

# Without a stream, tokens still go over in batches, so that no long output holds up the caller's event loop.
_BATCH_TOKENS = 64


class DeferredTextState(RequestState):
    """The engine's thread only looks for the end. `text` sees the same tokens later."""

    def __init__(self, text: GenerationState, stream: bool) -> None:
        super().__init__(text.sequence)
        assert text.sequence.params
        self._text = text
        self._params = text.sequence.params
        self._batch = 1 if stream else _BATCH_TOKENS
        self._pending: list[tuple[int, TokenLogprob | None]] = []
        self._handed_over = 0  # tokens

    def process(self, chunk: Chunk, result: ChunkResult) -> SequenceUpdate:
        if result.prompt_logprobs:  # at once, since they are large until they are in the log
            self._text.record_prompt(result.prompt_logprobs)
        accepted = []
        stats = self.stats
        times = self.stats.token_times
        now = time.monotonic()
        # The steps of one call took about equally long.
        gap = (now - times[-1]) / len(result.sampled) if times and result.sampled and not chunk.drafts else 0
        for count, (token_id, _) in enumerate(result.sampled, 1):
            check_finite((), token_id, self._params.processors)
            accepted.append(token_id)
            times.append(now - gap * (len(result.sampled) - count))
            if token_id in self._params.stop_token_ids or len(times) == self._params.max_tokens:
                stats.finish_reason = "stop" if token_id in self._params.stop_token_ids else "length"
                break
        self._pending += result.sampled[: len(accepted)]
        return SequenceUpdate(accepted, stats.finish_reason is not None)

    def take_outputs(self) -> Sequence[Deferred]:
        count = len(self.stats.token_times)
        if not self.stats.finish_reason and count < self._handed_over + self._batch:
            return ()
        pending = self._pending
        self._pending = []
        self._handed_over = count
        return (Deferred(partial(self._write, pending)),)

    def _write(self, sampled: list[tuple[int, TokenLogprob | None]]) -> Sequence[Output]:
        self._text.stats.cached_tokens = self.stats.cached_tokens
        self._text.accept(sampled)
        if reason := self._text.stats.finish_reason:  # only the text tells a tool call from a stop
            self.stats.finish_reason = reason
        return self._text.take_outputs()
