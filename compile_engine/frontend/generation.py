"""This module follows one completion in the engine's thread, and decides when it ends."""

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from compile_engine.engine.client import CompletionStats, GenerationRequest, Output
from compile_engine.engine.output_processor import RequestState
from compile_engine.engine.streams import Deferred
from compile_engine.errors import NotFiniteError
from compile_engine.frontend.hooks import Recording
from compile_engine.frontend.logprob_log import LogprobLog
from compile_engine.frontend.text_stream import TextStream
from compile_engine.metadata.plan import Chunk, ChunkResult, TokenLogprob
from compile_engine.scheduler.sequence import SequenceState, SequenceUpdate
from compile_engine.text.grammar.constraint import Constraint
from compile_engine.text.grammar.matcher import GrammarMatcher
from compile_engine.text.output_format import OutputFormat
from compile_engine.text.tokenizer import Tokenizer

# Without a stream, deferred tokens still go over in batches, so that no long output holds up the
# caller's event loop.
_BATCH_TOKENS = 64
_NO_TOKEN = -1  # the sampler gives this for logits that are not finite
_NOT_FINITE = "The request failed: the model's logits are not finite."

_Sample = tuple[int, TokenLogprob | None]  # a token id, and its log-probability if the request asks for it


class _Ending(NamedTuple):
    reason: str  # "stop" or "length"
    end_token: _Sample | None = None


class GenerationState(RequestState):
    """This state checks each sampled token of one completion for its end, and passes it on to a `TextStream`.

    With stop strings or a grammar, the text decides what comes next, so the stream gets each token
    at once, in the engine's thread. For any other completion the text is deferred: the stream gets
    its tokens in the caller's thread, which keeps detokenizing and parsing out of the step.
    """

    def __init__(
        self,
        sequence: SequenceState,
        index: int,
        prompt: list[int],
        tokenizer: Tokenizer | None,
        output_format: OutputFormat,
        request: GenerationRequest,
        recording: Recording | None = None,
        prompt_log: LogprobLog | None = None,
    ) -> None:
        """A prompt's choices share `prompt`, the copy that the user gets, and `prompt_log`, which holds its scores."""
        super().__init__(sequence)
        params = sequence.params
        assert params
        self.stats = CompletionStats(sequence.prompt_len, skips_special_tokens=params.skip_special_tokens)
        self._params = params
        self._streams_calls = request.stream_calls
        self._recording = recording
        self._prompt_log = prompt_log
        self._num_scored = 0
        self._text = TextStream(
            index=index,
            prompt=prompt,
            params=params,
            tokenizer=tokenizer,
            output_format=output_format,
            gives_deltas=request.stream,
            prompt_log=prompt_log,
        )
        self._constraint = None
        self.draft_masks = None
        if output_format.grammars:
            self._constraint = Constraint(output_format.grammars, self._text.parser)
            self.draft_masks = self._constraint.draft_masks

        self._defers_text = not params.stop and not self._constraint
        self._batch_tokens = 1 if request.stream else _BATCH_TOKENS
        self._deferred: list[_Sample] = []  # the tokens that have not been handed to the caller's thread yet
        self._ending: _Ending | None = None

    @property
    def matchers(self) -> Sequence[GrammarMatcher]:
        return self._constraint.matchers if self._constraint else ()

    def token_mask(self) -> bytes | None:
        return self._constraint.mask() if self._constraint else None

    def process(self, chunk: Chunk, result: ChunkResult) -> SequenceUpdate:
        if result.prompt_logprobs:
            self._record_prompt_logprobs(result.prompt_logprobs)
        if self._recording:
            self._recording.write(chunk.context_len, result.activations)
        if self._params.max_tokens == 0 and chunk.context_len + len(chunk.token_ids) == self.sequence.prompt_len:
            self._finish(_Ending("length"))
        accepted = []
        for sample in result.sampled:
            accepted.append(sample[0])
            if not self._accept(sample):
                break
        return SequenceUpdate(accepted, self._ending is not None)

    def take_outputs(self) -> Sequence[Output | Deferred]:
        if not self._defers_text:
            return self._take_text()
        if self._ending is None and len(self._deferred) < self._batch_tokens:
            return ()
        write = partial(self._write_deferred, self._deferred, self._ending)
        self._deferred = []
        return (Deferred(write),)

    def _accept(self, sample: _Sample) -> bool:
        """Takes one token, and checks every stop rule.

        Returns whether the step's next token counts too. A step has several tokens if drafts were
        accepted. The next does not count once the completion has ended, or if it was sampled under
        the mask of a grammar that no longer holds.
        """
        token_id = sample[0]
        params = self._params
        constraint = self._constraint
        if token_id == _NO_TOKEN:
            if params.processors:
                params.processors.raise_if_failed()
            raise NotFiniteError(_NOT_FINITE)
        token_times = self.stats.token_times
        token_times.append(time.monotonic())

        is_end_token = constraint.is_end(token_id) if constraint else None
        if is_end_token is None:  # no grammar has a say
            is_end_token = token_id in params.stop_token_ids
        if is_end_token:
            self._finish(_Ending("stop", end_token=sample))
            return False

        has_grammar_changed = False
        if self._defers_text:
            self._deferred.append(sample)
        else:
            has_grammar_changed = self._write_now(sample)
            if self._text.has_hit_stop_string or (constraint and constraint.is_complete):
                self._finish(_Ending("stop"))
                return False

        if len(token_times) == params.max_tokens:
            self._finish(_Ending("length"))
            return False
        return not has_grammar_changed

    def _write_now(self, sample: _Sample) -> bool:
        """Gives a token to the text and to any grammar.

        Returns whether another grammar holds from now on.
        """
        token_id, logprob = sample
        text = self._text
        constraint = self._constraint
        if not constraint:
            text.push(token_id, logprob)
            return False
        closes_reasoning = constraint.is_closing
        constraint.accept(token_id)
        text.push(token_id, logprob, closes_reasoning)
        has_changed = constraint.follow(text.num_reasoning_tokens, text.unparsed_text)
        if self._streams_calls and constraint.holds_call:
            text.flush_call()
        return has_changed

    def _finish(self, ending: _Ending) -> None:
        self._ending = ending
        if self._defers_text:
            self.stats.finish_reason = ending.reason
        else:
            self._finish_text(ending)
        if self._constraint:
            self._constraint.close()

    def _write_deferred(self, samples: Sequence[_Sample], ending: _Ending | None) -> Sequence[Output]:
        """Makes the outputs of some deferred tokens, in the caller's thread.

        The engine may be many tokens ahead.
        """
        for token_id, logprob in samples:
            self._text.push(token_id, logprob)
        if ending:
            self._finish_text(ending)
        return self._take_text()

    def _finish_text(self, ending: _Ending) -> None:
        if ending.end_token:
            self._text.push_end_token(*ending.end_token)
        self.stats.finish_reason = self._text.finish(ending.reason)  # only the text tells a tool call from a stop

    def _take_text(self) -> Sequence[Output]:
        activations: dict[str, Any] = {}
        if self._recording and self._text.finish_reason:
            num_computed = self.sequence.prompt_len + max(len(self.stats.token_times) - 1, 0)
            activations = self._recording.take(num_computed)
        return self._text.take_outputs(self.stats.cached_tokens or 0, activations)

    def _record_prompt_logprobs(self, scores: Sequence[TokenLogprob]) -> None:
        """Logs the prompt's next scores, unless another choice has.

        They are large until then, so they never wait.
        """
        if any(math.isnan(score.logprob) for score in scores):
            raise NotFiniteError(_NOT_FINITE)
        assert self._prompt_log is not None
        self._prompt_log.write(self._num_scored, scores)
        self._num_scored += len(scores)
