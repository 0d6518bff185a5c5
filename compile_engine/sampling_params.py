"""This module has a request's sampling options, which are checked once, in the caller's thread."""

import dataclasses
import math
import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from compile_engine.errors import RequestError
from compile_engine.validation import Range, blaming, check_bool

MAX_CHOICES = 1024
MAX_TOP_LOGPROBS = 256
MAX_STOP_STRINGS = 256
MAX_STOP_CHARS = 4096
MAX_SALT_CHARS = 1024
# This bias is finite, so that a grammar which allows only banned tokens still gets one of them.
BANNED = -1e30
_MAX_LOGIT_BIAS = 100
# Users pass these beside the sampling options, and SamplingParams does not hold them.
OTHER_OPTIONS = ("response_format", "logits_processors", "capture", "steer")


@dataclass(frozen=True, eq=False)
class LogitBias:
    """A bias is held in arrays, which a step adds and sends to the ranks whole.

    The sampler knows it by identity.
    """

    token_ids: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, bias: Mapping[int, float]) -> "LogitBias":
        token_ids = np.fromiter(bias, np.int64, len(bias))
        values = np.fromiter(bias.values(), np.float32, len(bias))
        return cls(token_ids, values)


class LogitRules(NamedTuple):
    """These rules come from a generation config, and from a request's min_tokens, bad_words and allowed_token_ids."""

    sequence_bias: Mapping[int, Mapping[tuple[int, ...], LogitBias]] = {}  # by the prefix's length, and the prefix
    banned_first: LogitBias | None = None
    banned_early: LogitBias | None = None  # the end tokens, until the two minimums are met
    min_new_tokens: int = 0
    min_length: int = 0
    no_repeat_ngram_size: int = 0


@dataclass(frozen=True)
class SamplingParams:
    """This record holds a request's sampling options, with OpenAI's defaults.

    `parse` builds and checks one.
    """

    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: LogitBias | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    min_tokens: int | None = None
    bad_words: tuple[str, ...] = ()
    allowed_token_ids: frozenset[int] | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    thinking_token_budget: int | None = None
    priority: int = 0  # the lowest goes first
    cache_salt: str | None = None
    # These two are not options. The frontend sets them.
    rules: LogitRules | None = None
    processors: Any = None  # see frontend/logits_processors.py

    @cached_property
    def needs_history(self) -> bool:
        """Returns whether sampling needs the sequence's tokens, and not only their number."""
        if self.processors:
            return True
        if self.rules and (self.rules.no_repeat_ngram_size or any(self.rules.sequence_bias)):
            return True
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @cached_property
    def is_plain(self) -> bool:
        """Returns whether the sampler's kernel does all the work: it edits no logits and gives no log-probabilities."""
        return not (self.logprobs is not None or self.logit_bias or self.rules or self.needs_history)

    @classmethod
    def parse(cls, options: Mapping[str, Any], vocab_size: int) -> "SamplingParams":
        """Checks a user's options. An option that is None keeps its default."""
        values: dict[str, Any] = {}
        for name, value in options.items():
            if name not in SAMPLING_OPTIONS:
                listed = ", ".join([*SAMPLING_OPTIONS, *OTHER_OPTIONS])
                raise RequestError(f"Unknown sampling option {name!r}. The options are: {listed}.")
            if value is not None:
                with blaming(name):
                    values[name] = _checked(name, value, vocab_size)
        if values.get("min_tokens", 0) > values.get("max_tokens", math.inf):
            with blaming("min_tokens"):
                raise RequestError(f"min_tokens is {values['min_tokens']}, more than max_tokens.")
        return cls(**values)


SAMPLING_OPTIONS = tuple(
    option.name for option in dataclasses.fields(SamplingParams) if option.name not in ("rules", "processors")
)
NUMERIC_OPTIONS = {
    "max_tokens": Range(int, 0),
    "temperature": Range(float, 0, 1e6),
    "top_p": Range(float, 0, 1),
    "top_k": Range(int, -1, words="of 1 or more, or 0 for no limit"),
    "min_p": Range(float, 0, 1),
    "seed": Range(int, -(2**63), 2**64 - 1, "that fits in 64 bits"),
    "n": Range(int, 1, MAX_CHOICES),
    "presence_penalty": Range(float, -2, 2),
    "frequency_penalty": Range(float, -2, 2),
    "repetition_penalty": Range(float, 1e-3, 1e3),
    "logprobs": Range(int, 0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": Range(int, 0, MAX_TOP_LOGPROBS),
    "min_tokens": Range(int, 0),
    "thinking_token_budget": Range(int, -1, words="of 0 or more, or -1 for no limit"),
    "priority": Range(int, -(2**63), 2**63 - 1, "that fits in 64 bits"),
}


def _checked(name: str, value: Any, vocab_size: int) -> Any:
    if name in NUMERIC_OPTIONS:
        return NUMERIC_OPTIONS[name].check(name, value)
    if name in ("stop", "bad_words"):
        return _strings(name, value)
    if name in ("stop_token_ids", "allowed_token_ids"):
        return _token_ids(name, value, vocab_size)
    if name == "cache_salt":
        if not isinstance(value, str) or not 0 < len(value) <= MAX_SALT_CHARS:
            raise RequestError(f"cache_salt must be a string of 1 to {MAX_SALT_CHARS} characters.")
        return value
    if name == "logit_bias":
        return _logit_bias(value, vocab_size)
    return check_bool(name, value)


def _token_ids(name: str, value: Any, vocab_size: int) -> frozenset[int]:
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise RequestError(f"{name} must be a list of token ids, not {reprlib.repr(value)}.")
    if name == "allowed_token_ids" and not value:
        raise RequestError("allowed_token_ids is empty, so no token could be sampled.")
    return frozenset(_all_within(Range(int, 0, vocab_size - 1), f"A token id in {name}", value, (int,)))


def _all_within(bounds: Range, label: str, values: Collection[Any], usual_types: tuple[type, ...]) -> Collection[Any]:
    """Checks numbers that may be as many as the vocabulary. Only where some are unusual does it look at each."""
    if values and set(map(type, values)) <= set(usual_types):
        with suppress(RequestError, OverflowError):
            numbers = np.fromiter(values, np.float64, len(values))
            for index in (numbers.argmin(), numbers.argmax()):  # either is that of a NaN, if there is one
                bounds.check(label, next(islice(values, int(index), None)))
            return values
    return [bounds.check(label, value) for value in values]


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = (value,) if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(text, str) and text for text in strings):
        raise RequestError(f"{name} must be a non-empty string or a list of them, not {reprlib.repr(value)}.")
    if len(strings) > MAX_STOP_STRINGS or any(len(text) > MAX_STOP_CHARS for text in strings):
        raise RequestError(f"{name} takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_CHARS} characters each.")
    return tuple(strings)


def _logit_bias(value: Any, vocab_size: int) -> LogitBias | None:
    if not isinstance(value, Mapping):
        raise RequestError(f"logit_bias must map token ids to numbers, not {reprlib.repr(value)}.")
    # JSON keys are strings.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in value]
    bias_bounds = Range(float, -_MAX_LOGIT_BIAS, _MAX_LOGIT_BIAS)
    biases = _all_within(bias_bounds, "A value in logit_bias", value.values(), (int, float))
    token_ids = _all_within(Range(int, 0, vocab_size - 1), "A token id in logit_bias", keys, (int,))
    return LogitBias.of(dict(zip(token_ids, biases, strict=True))) if value else None
