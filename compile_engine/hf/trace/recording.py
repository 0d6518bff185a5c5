"""This module runs a model on a few tokens without its weights, and records the inputs of each attention call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from compile_engine.hf.meta_model import traceable_copy
from compile_engine.hf.private import kernel_functions, replace_kernel_function
from compile_engine.hf.trace.markers import use_implementation
from compile_engine.hf.trace.stand_in_weights import StandInWeights

_IMPLEMENTATION = "compile_engine_check"


class AttentionCall(NamedTuple):
    path: str  # This is the attention module's path in the model.
    class_name: str
    key: Tensor  # It is `[1, heads, tokens, head size]`, like `value`.
    value: Tensor
    mask: Tensor | None  # It is 0 where a token attends.
    # It also tells of positions that so short a run does not reach.
    mask_function: Callable[..., Tensor] | None
    window: int  # This is the size of a sliding window or a chunk, or 0.


class Recording(NamedTuple):
    calls: list[AttentionCall]
    output: Any


class RecordingModel:
    """A RecordingModel is a copy of a meta model whose attention records its inputs."""

    def __init__(self, meta_model: Any) -> None:
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
        ExpertsInterface.register(_IMPLEMENTATION, _experts)
        self._model = traceable_copy(meta_model, torch.float32)
        self.text_config = self._model.config.get_text_config(decoder=True)
        use_implementation(self._model, _IMPLEMENTATION)
        # A norm's zeros would make all keys alike.
        for weight in self._model.parameters():
            weight.data = torch.ones((), dtype=weight.dtype).expand(weight.shape)
        self._calls: list[AttentionCall] = []
        for path, module in self._model.named_modules():
            # `_attention` is given the module, and finds these there.
            module.recorded_calls = self._calls
            module.recorded_path = path
            # Without this, each function would log that it lacks a fast kernel.
            for name, function in kernel_functions(module).items():
                replace_kernel_function(module, name, function)

    def run(self, token_ids: list[int], num_cached_tokens: int = 0, **arguments: Any) -> Recording:
        """Calls the model on tokens that follow the cached ones, with further keyword `arguments`."""
        self._calls.clear()
        positions = torch.arange(num_cached_tokens + len(token_ids))[None]
        with torch.no_grad(), StandInWeights():
            output = self._model(
                input_ids=torch.tensor([token_ids]),
                attention_mask=torch.ones_like(positions),
                position_ids=positions[:, num_cached_tokens:],
                return_dict=True,
                **arguments,
            )
        return Recording(list(self._calls), output)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Records the call. In its result, each token attends to itself alone."""
    mask_function, window = getattr(attention_mask, "origin", (None, options.get("sliding_window")))
    call = AttentionCall(
        path=module.recorded_path,
        class_name=type(module).__name__,
        key=key.clone(),
        value=value.clone(),
        mask=attention_mask,
        mask_function=mask_function,
        window=window or 0,
    )
    module.recorded_calls.append(call)
    _, num_heads, num_tokens, _ = query.shape
    output = value[:, :, -num_tokens:].repeat_interleave(num_heads // value.shape[1], 1)
    return output.transpose(1, 2).contiguous(), None


def _mask(mask_function: Callable[..., Tensor], **arguments: Any) -> Any:
    """Builds eager attention's mask, which carries its function and its window to `_attention` as `origin`."""
    mask = AttentionMaskInterface()["eager"](mask_function=mask_function, **arguments)
    if mask is not None:
        mask.origin = (mask_function, arguments.get("local_size"))
    return mask


def _experts(module: Any, hidden: Tensor, *routing: Any) -> Tensor:
    return hidden.sin()
