"""This module turns one completion's tokens into its outputs: text, reasoning, tool calls and log-probabilities."""

from collections.abc import Sequence
from typing import Any

from compile_engine.frontend.logprob_log import LogprobColumn, LogprobLog
from compile_engine.metadata.plan import TokenLogprob
from compile_engine.outputs import Completion, CompletionDelta
from compile_engine.sampling_params import SamplingParams
from compile_engine.text.output_format import OutputFormat
from compile_engine.text.parsing.reply_parser import Parsed, Phase, ReplyParser
from compile_engine.text.parsing.stop_scanner import StopScanner
from compile_engine.text.tokenizer import Detokenizer, Tokenizer


class TextStream:
    """A text stream detokenizes a completion, looks for stop strings in the text, and parses it.

    `GenerationState` decides when the completion ends, and in which thread the stream gets its
    tokens.
    """

    def __init__(
        self,
        *,
        index: int,
        prompt: list[int],
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        output_format: OutputFormat,
        gives_deltas: bool,
        prompt_log: LogprobLog | None,
    ) -> None:
        self._index = index
        self._prompt = prompt
        self._params = params
        self._gives_deltas = gives_deltas
        self._detokenizer = None
        if tokenizer:
            context = () if output_format.is_fresh else prompt
            shown = output_format.shown if params.skip_special_tokens else tokenizer.special_tokens
            self._detokenizer = Detokenizer(tokenizer, context, shown)
        self._stops = StopScanner(params.stop, params.include_stop_str_in_output) if params.stop else None
        self.parser = ReplyParser(output_format.parsing) if output_format.parsing else None
        self.num_reasoning_tokens = 0
        self._num_tokens = 0
        self.finish_reason: str | None = None

        # These hold what `take_outputs` has not given out yet.
        self._parsed = Parsed()
        self._token_ids: list[int] = []
        self._log = None if params.logprobs is None else LogprobLog()
        self._prompt_log = prompt_log
        self._num_reasoning_tokens_taken = 0

    @property
    def has_hit_stop_string(self) -> bool:
        return self._stops is not None and self._stops.stopped

    @property
    def unparsed_text(self) -> str:
        """Returns the text that is held back from the parser, because it may be the start of a stop string."""
        return self._stops.held if self._stops else ""

    @property
    def _is_reasoning(self) -> bool:
        return self.parser is not None and self.parser.phase is Phase.REASONING

    def push(self, token_id: int, logprob: TokenLogprob | None, closes_reasoning: bool = False) -> None:
        """Adds a token and its text.

        One that was forced, to close the reasoning, does not count as reasoning.
        """
        self._record(token_id, logprob)
        was_reasoning = self._is_reasoning
        self._detokenize(token_id)
        if was_reasoning and self._is_reasoning and not closes_reasoning:
            self.num_reasoning_tokens += 1

    def push_end_token(self, token_id: int, logprob: TokenLogprob | None) -> None:
        """Adds the token that ends the completion.

        Its text is left out, unless the request asks for it.
        """
        self._record(token_id, logprob)
        if self._params.include_stop_str_in_output:
            self._detokenize(token_id)

    def flush_call(self) -> None:
        """Gives out the open tool call as far as it has come.

        The caller knows that it cannot fail to parse.
        """
        if self.parser:
            self.parser.flush_call(self._parsed)

    def finish(self, reason: str) -> str:
        """Flushes the text that was held back, and returns the finish reason, which that text may change."""
        rest = self._detokenizer.rest() if self._detokenizer else ""
        self._push_text(rest, is_last=True, is_cut_short=reason != "stop")
        if self.has_hit_stop_string:
            reason = "stop"
        if reason == "stop" and self.parser and self.parser.num_calls and not self.parser.is_broken:
            reason = "tool_calls"
        self.finish_reason = reason
        return reason

    def take_outputs(self, num_cached_tokens: int, activations: dict[str, Any]) -> Sequence[Completion]:
        """Returns a delta with all that is new since the last, or the whole completion once it has finished."""
        has_delta = self._gives_deltas and self._token_ids
        if not has_delta and not self.finish_reason:
            return ()
        output_class = CompletionDelta if self._gives_deltas else Completion
        output = output_class(
            text=self._parsed.text,
            token_ids=self._token_ids,
            prompt_token_ids=self._prompt,
            finish_reason=self.finish_reason,
            num_cached_tokens=num_cached_tokens,
            index=self._index,
            reasoning=self._parsed.reasoning,
            tool_calls=self._parsed.calls,
            num_reasoning_tokens=self.num_reasoning_tokens - self._num_reasoning_tokens_taken,
            stop_reason=self._stops.found if self._stops else None,
            activations=activations,
            **self._take_logprobs(),
        )
        self._num_reasoning_tokens_taken = self.num_reasoning_tokens
        self._parsed = Parsed()
        self._token_ids = []
        return (output,)

    def _take_logprobs(self) -> dict[str, Any]:
        """Returns the log-probability fields of the next output.

        Only the first output has the prompt's.
        """
        fields = {}
        if self._log is not None:
            fields["logprobs"] = LogprobColumn(self._log, of_tops=False)
            fields["top_logprobs"] = LogprobColumn(self._log, of_tops=True)
            self._log = LogprobLog()
        if self._prompt_log is not None:
            fields["prompt_logprobs"] = LogprobColumn(self._prompt_log, of_tops=False, of_prompt=True)
            fields["prompt_top_logprobs"] = LogprobColumn(self._prompt_log, of_tops=True, of_prompt=True)
            self._prompt_log = None
        return fields

    def _record(self, token_id: int, logprob: TokenLogprob | None) -> None:
        self._token_ids.append(token_id)
        self._num_tokens += 1
        if logprob and self._log is not None:
            self._log.append(logprob)

    def _detokenize(self, token_id: int) -> None:
        if self._detokenizer:
            self._push_text(self._detokenizer.push(token_id), is_last=False)

    def _push_text(self, text: str, is_last: bool, is_cut_short: bool = False) -> None:
        stops = self._stops
        if stops and self._num_tokens >= (self._params.min_tokens or 0):
            if stops.stopped:
                text = ""
            else:
                text = stops.push(text)
                if is_last:
                    text += stops.held
        if self.parser:
            self.parser.push(text, self._parsed, is_last, is_cut_short or self.has_hit_stop_string)
        else:
            self._parsed.text += text
