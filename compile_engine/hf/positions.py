"""Some models number their learned positions from past the padding index, unless they are given positions."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.meta_model import traceable_copy


class PositionNumbering(NamedTuple):
    offset: int = 0  # of the first token
    padding_token_id: int | None = (
        None  # a token that the model would leave out of the count, so no request may have it
    )


class _FirstLayerError(Exception):
    pass


class _Lookups(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: list[list[int]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (functional.linear, torch.addmm):
            raise _FirstLayerError
        if function is functional.embedding:
            self.ids.append(args[0].flatten().tolist())
        return function(*args, **(kwargs or {}))


def numbering_of(meta_model: Any) -> PositionNumbering:
    """Watches which rows the embeddings look up, with positions given and without."""
    model = traceable_copy(meta_model, torch.float32)
    padding = getattr(meta_model.config, "pad_token_id", None)
    tokens = [token for token in range(5, 9) if token != padding][:3]

    def lookups(token_ids: list[int], offset: int | None) -> list[list[int]]:
        ids: Tensor = torch.tensor([token_ids])
        given = {} if offset is None else {"position_ids": torch.arange(offset, offset + len(token_ids))[None]}
        # Whatever else goes wrong here goes wrong in the trace too, which can say more.
        with _Lookups() as seen, torch.no_grad(), contextlib.suppress(Exception):
            model(input_ids=ids, attention_mask=torch.ones_like(ids), **given)
        return seen.ids

    own = lookups(tokens, None)
    told = lookups(tokens, 0)
    offset = next((a[0] - b[0] for a, b in zip(own, told, strict=False) if a != b), 0)
    if offset and (offset < 0 or own != lookups(tokens, offset)):
        name = type(meta_model).__name__
        raise UnsupportedModelError(f"{name} numbers its positions in a way that is not supported.")
    padded = [tokens[0], padding, tokens[1]] if isinstance(padding, int) else tokens
    return PositionNumbering(offset, padding if offset and lookups(padded, None) != lookups(padded, offset) else None)
