"""A call's `logits_processors`. They run in the engine's thread, and a failure ends only their own call."""

import reprlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compile_engine.errors import RequestError, first_line
from compile_engine.metadata.step import upload


class LogitsProcessors:
    def __init__(self, functions: Any) -> None:
        if not isinstance(functions, list | tuple) or not all(map(callable, functions)):
            raise RequestError(f"logits_processors must be a list of functions, not {reprlib.repr(functions)}.")
        self._functions = tuple(functions)
        self._failure = ""

    def apply(self, token_ids: Sequence[int], logits: Tensor) -> None:
        """To one row, in place. After a failure it is NaN, so that no token is sampled."""
        input_ids = upload(token_ids, torch.int64, logits.device)[None]
        scores = logits[None].clone()
        for number, function in enumerate(self._functions):
            try:
                scores = function(input_ids, scores)
                if not isinstance(scores, Tensor) or scores.shape != (1, len(logits)):
                    found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
                    raise TypeError(f"it must return scores of the shape [1, {len(logits)}], not {found}")
                logits.copy_(scores[0])
            except Exception as error:
                self._failure = f"logits_processors[{number}] failed: {type(error).__name__}: {first_line(error)}"
                logits.fill_(torch.nan)
                return

    def check(self) -> None:
        if self._failure:
            raise RequestError(self._failure)
