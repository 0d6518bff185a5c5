"""This module finds how a model numbers its learned positions.

RoBERTa and its kin count from past the padding index, but only when they are given no positions.
The engine always gives positions, so it must add that offset itself.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.meta_model import traceable_copy


class PositionNumbering(NamedTuple):
    offset: int = 0  # This is the position of the first token.
    # The model would leave this token out of the count, so no request may have it.
    padding_token_id: int | None = None


def numbering_of(meta_model: Any) -> PositionNumbering:
    """Compares the rows that the model's embeddings look up when it is given positions, and when it is not."""
    model = traceable_copy(meta_model, torch.float32)
    padding_id = getattr(meta_model.config, "pad_token_id", None)
    token_ids = [token for token in range(5, 9) if token != padding_id][:3]

    default_lookups = _embedding_lookups(model, token_ids, first_position=None)
    lookups_from_zero = _embedding_lookups(model, token_ids, first_position=0)
    offset = 0
    for default_rows, rows_from_zero in zip(default_lookups, lookups_from_zero, strict=False):
        if default_rows != rows_from_zero:
            offset = default_rows[0] - rows_from_zero[0]
            break
    if offset == 0:
        return PositionNumbering()
    if offset < 0 or default_lookups != _embedding_lookups(model, token_ids, offset):
        name = type(meta_model).__name__
        raise UnsupportedModelError(f"{name} numbers its positions in a way that is not supported.")

    if isinstance(padding_id, int):
        with_padding = [token_ids[0], padding_id, token_ids[1]]
        if _embedding_lookups(model, with_padding, None) != _embedding_lookups(model, with_padding, offset):
            return PositionNumbering(offset, padding_id)
    return PositionNumbering(offset)


def _embedding_lookups(model: Any, token_ids: list[int], first_position: int | None) -> list[list[int]]:
    """Runs the model up to its first matmul, and returns the rows that each embedding looked up."""
    input_ids = torch.tensor([token_ids])
    inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    if first_position is not None:
        inputs["position_ids"] = torch.arange(first_position, first_position + len(token_ids))[None]
    # Whatever else goes wrong here goes wrong in the trace too, which can say more.
    with _LookupRecorder() as recorder, torch.no_grad(), contextlib.suppress(Exception):
        model(**inputs)
    return recorder.lookups


class _FirstMatmulError(Exception):
    pass


class _LookupRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.lookups: list[list[int]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (functional.linear, torch.addmm):
            raise _FirstMatmulError
        if function is functional.embedding:
            self.lookups.append(args[0].flatten().tolist())
        return function(*args, **(kwargs or {}))
