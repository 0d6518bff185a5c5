"""This module runs a call's `logits_processors` in the engine's thread.

A failure ends only that call.
"""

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
        """Edits one row of logits in place.

        After a failure the row is NaN, so that no token is sampled.
        """
        input_ids = upload(token_ids, torch.int64, logits.device)[None]
        scores = logits[None].clone()
        for number, function in enumerate(self._functions):
            try:
                scores = function(input_ids, scores)
                _check_scores(scores, vocab_size=len(logits))
                logits.copy_(scores[0])
            except Exception as error:
                self._failure = f"logits_processors[{number}] failed: {type(error).__name__}: {first_line(error)}"
                logits.fill_(torch.nan)
                return

    def raise_if_failed(self) -> None:
        if self._failure:
            raise RequestError(self._failure)


def _check_scores(scores: Any, vocab_size: int) -> None:
    expected = f"it must return scores of the shape [1, {vocab_size}]"
    if not isinstance(scores, Tensor):
        raise TypeError(f"{expected}, not {type(scores).__name__}")
    if scores.shape != (1, vocab_size):
        raise TypeError(f"{expected}, not {list(scores.shape)}")
