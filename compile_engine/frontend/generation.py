"""One completion in the making: detokenizing, stop strings, reasoning, tool calls and grammars."""

import math
import time
from collections.abc import Sequence
from typing import Any

from compile_engine.engine.client import GenerationRequest, Output
from compile_engine.engine.output_processor import RequestState
from compile_engine.errors import NotFiniteError
from compile_engine.frontend.hooks import Recording
from compile_engine.frontend.logprob_log import LogprobColumn, LogprobLog
from compile_engine.metadata.plan import Chunk, ChunkResult, TokenLogprob
from compile_engine.outputs import Completion, CompletionDelta
from compile_engine.scheduler.sequence import SequenceState, SequenceUpdate
from compile_engine.text.grammar.constraint import Constraint
from compile_engine.text.grammar.matcher import GrammarMatcher
from compile_engine.text.output_format import OutputFormat
from compile_engine.text.parsing.reply_parser import Parsed, Phase, ReplyParser, StopScanner
from compile_engine.text.tokenizer import Detokenizer, Tokenizer


def check_finite(scored: Sequence[TokenLogprob] = (), token_id: int = 0, processors: Any = None) -> None:
    if token_id == -1 and processors:
        processors.check()
    if token_id == -1 or (scored and any(math.isnan(entry.logprob) for entry in scored)):
        raise NotFiniteError("The request failed: the model's logits are not finite.")


class GenerationState(RequestState):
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
        """`prompt` is the copy that the user gets. `prompt_log` is for its scores. A prompt's choices share both."""
        super().__init__(sequence)
        assert sequence.params
        self._params = sequence.params
        self._index = index
        self._prompt = prompt
        self._stream = request.stream
        self._stream_calls = request.stream_calls
        self._packs_logprobs = request.packs_logprobs
        self._detokenizer = None
        self._recording = recording
        if tokenizer:
            shown = output_format.shown if self._params.skip_special_tokens else tokenizer.special_tokens
            self._detokenizer = Detokenizer(tokenizer, () if output_format.is_fresh else prompt, shown)
        stops = self._params.stop
        inclusive = self._params.include_stop_str_in_output
        self._stops = StopScanner(stops, inclusive) if stops else None
        self._parser = ReplyParser(output_format.parsing) if output_format.parsing else None
        self._constraint = Constraint(output_format.grammars, self._parser) if output_format.grammars else None
        self.draft_masks = self._constraint.draft_masks if self._constraint else None
        self._reasoning_tokens = self._reasoning_taken = 0
        # What has not been taken yet.
        self._parsed = Parsed()
        self._token_ids: list[int] = []
        self._log = None if self._params.logprobs is None else LogprobLog()
        self._prompt_log = prompt_log
        self._num_scored = 0

    @property
    def can_be_deferred(self) -> bool:
        """Whether its token ids alone tell when it ends, and what may be sampled. Activations cannot wait."""
        return not self._stops and not self._constraint and self._params.max_tokens != 0 and not self._recording

    @property
    def matchers(self) -> Sequence[GrammarMatcher]:
        return self._constraint.matchers if self._constraint else ()

    def token_mask(self) -> bytes | None:
        return self._constraint.mask() if self._constraint else None

    def process(self, chunk: Chunk, result: ChunkResult) -> SequenceUpdate:
        if result.prompt_logprobs:
            self.record_prompt(result.prompt_logprobs)
        if self._recording:
            self._recording.write(chunk.context_len, result.activations)
        if self._params.max_tokens == 0 and chunk.context_len + len(chunk.token_ids) == len(self._prompt):
            self._finish("length")
        return self.accept(result.sampled)

    def record_prompt(self, scores: Sequence[TokenLogprob]) -> None:
        """Keeps the next of the prompt's log-probabilities, unless another choice has been there first."""
        check_finite(scores)
        assert self._prompt_log is not None
        self._prompt_log.write(self._num_scored, scores)
        self._num_scored += len(scores)

    def accept(self, sampled: Sequence[tuple[int, TokenLogprob | None]]) -> SequenceUpdate:
        accepted = []
        for token_id, logprob in sampled:
            accepted.append(token_id)
            if not self._accept(token_id, logprob):
                break
        return SequenceUpdate(accepted, self.stats.finish_reason is not None)

    def _accept(self, token_id: int, logprob: TokenLogprob | None) -> bool:
        """Says if the step's next token counts too. It does not if it was sampled under another grammar's mask."""
        check_finite((), token_id, self._params.processors)
        self._token_ids.append(token_id)
        self.stats.token_times.append(time.monotonic())
        if logprob and self._log is not None:
            self._log.append(logprob)
        constraint = self._constraint
        parser = self._parser
        is_end = constraint.is_end(token_id) if constraint else None
        if is_end or (is_end is None and token_id in self._params.stop_token_ids):
            if self._params.include_stop_str_in_output:
                self._push_token(token_id)
            self._finish("stop")
            return False
        was_reasoning = self._is_reasoning and not (constraint and constraint.is_closing)
        if constraint:
            constraint.accept(token_id)
        self._push_token(token_id)
        self._reasoning_tokens += was_reasoning and self._is_reasoning
        changed = constraint and constraint.follow(self._reasoning_tokens, self._stops.held if self._stops else "")
        if self._stream_calls and parser and constraint and constraint.holds_call:
            parser.flush_call(self._parsed)
        if self._hit_stop_string or (constraint and constraint.is_complete):
            self._finish("stop")
        elif len(self.stats.token_times) == self._params.max_tokens:
            self._finish("length")
        return not changed and not self.stats.finish_reason

    @property
    def _is_reasoning(self) -> bool:
        return self._parser is not None and self._parser.phase is Phase.REASONING

    @property
    def _hit_stop_string(self) -> bool:
        return self._stops is not None and self._stops.stopped

    def _push_token(self, token_id: int) -> None:
        if self._detokenizer:
            self._push_text(self._detokenizer.push(token_id), last=False)

    def _push_text(self, text: str, last: bool, is_cut_short: bool = False) -> None:
        if self._stops and len(self.stats.token_times) >= (self._params.min_tokens or 0):
            text = "" if self._stops.stopped else self._stops.push(text) + (self._stops.held if last else "")
        if self._parser:
            self._parser.push(text, self._parsed, last, is_cut_short or self._hit_stop_string)
        else:
            self._parsed.text += text

    def _finish(self, reason: str) -> None:
        self._push_text(self._detokenizer.rest() if self._detokenizer else "", last=True, is_cut_short=reason != "stop")
        reason = "stop" if self._hit_stop_string else reason
        has_calls = self._parser and self._parser.num_calls and not self._parser.is_broken
        self.stats.finish_reason = "tool_calls" if reason == "stop" and has_calls else reason
        if self._constraint:
            self._constraint.close()

    def take_outputs(self) -> Sequence[Output]:
        if not self.stats.finish_reason and not (self._stream and self._token_ids):
            return ()
        optional: dict[str, Any] = {}
        if self._log is not None:
            optional["logprobs"], optional["top_logprobs"] = self._columns(self._log, of_prompt=False)
            self._log = LogprobLog()
        if self._prompt_log is not None:
            columns = self._columns(self._prompt_log, of_prompt=True)
            optional["prompt_logprobs"], optional["prompt_top_logprobs"] = columns
            self._prompt_log = None
        if self._recording and self.stats.finish_reason:
            optional["activations"] = self._recording.take(len(self._prompt) + max(len(self.stats.token_times) - 1, 0))
        output = (CompletionDelta if self._stream else Completion)(
            self._parsed.text,
            self._token_ids,
            self._prompt,
            self.stats.finish_reason,
            num_cached_tokens=self.stats.cached_tokens or 0,
            index=self._index,
            reasoning=self._parsed.reasoning,
            tool_calls=self._parsed.calls,
            num_reasoning_tokens=self._reasoning_tokens - self._reasoning_taken,
            stop_reason=self._stops.found if self._stops else None,
            **optional,
        )
        self._reasoning_taken = self._reasoning_tokens
        self._parsed = Parsed()
        self._token_ids = []
        return (output,)

    def _columns(self, log: LogprobLog, of_prompt: bool) -> list[Sequence[Any]]:
        """Returns the tokens' own values, and their alternatives."""
        columns = [LogprobColumn(log, of_tops, of_prompt) for of_tops in (False, True)]
        return [column if self._packs_logprobs else column[:] for column in columns]
