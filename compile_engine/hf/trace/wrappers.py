"""This module has the wrappers that call a model for its trace.

Each argument of a wrapper's `forward` is named after the step's tensor that it stands for.
"""

import contextlib
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from compile_engine.metadata.graph_inputs import Task
from compile_engine.ops.torch_private import assume

_EXAMPLE_TOKENS = 7
_EXAMPLE_SEQUENCES = 3


class ExportSignature(NamedTuple):
    task: Task = Task.GENERATE
    offset: int = 0  # This is the position of the first token. See hf/positions.py.
    padded: bool = False  # The model runs on a padded batch, and not on a flattened one.

    def wrap(self, model: Any) -> tuple[nn.Module, tuple[Tensor, ...]]:
        """Returns the module to export, and an example of its arguments."""
        if self.padded:
            return _PaddedBatch(model, self), _example_inputs(_EXAMPLE_SEQUENCES, _EXAMPLE_TOKENS)
        return _FlattenedBatch(model, self), _example_inputs(_EXAMPLE_TOKENS)


def _example_inputs(*shape: int) -> tuple[Tensor, ...]:
    token_ids = torch.full(shape, 5)
    positions_or_mask = torch.ones(shape, dtype=torch.int64)
    token_types = torch.zeros(shape, dtype=torch.int64)
    return token_ids, positions_or_mask, token_types


class _RefuseConvolutions(TorchFunctionMode):
    """This mode refuses a convolution that left no marker.

    The final check would refuse it too, but only after minutes of tracing the scan behind it.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv1d:
            raise NotImplementedError("aten.conv1d mixes tokens, which is wrong when requests share a batch.")
        return function(*args, **(kwargs or {}))


class _Wrapper(nn.Module):
    def __init__(self, model: Any, signature: ExportSignature) -> None:
        super().__init__()
        self.root = model
        self._signature = signature
        # GPT-2 takes token types too, but has no table for them, and looks them up among its words.
        takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        has_type_table = bool(getattr(model.config, "type_vocab_size", None))
        self._passes_types = signature.task != Task.GENERATE and takes_types and has_type_table

    def _call_model(self, token_types: Tensor, **arguments: Any) -> Any:
        if self._passes_types:
            arguments["token_type_ids"] = token_types
        if self._signature.task == Task.GENERATE or hasattr(self.root.config, "use_cache"):
            arguments["use_cache"] = False
        return self.root(**arguments, return_dict=True)


class _FlattenedBatch(_Wrapper):
    def forward(self, token_ids: Tensor, positions: Tensor, token_types: Tensor) -> tuple[Tensor, ...]:
        """Returns the scores, or the hidden states, or the logits and the hidden states, depending on the task."""
        assume(token_ids.shape[0] == positions.shape[0])
        assume(token_ids.shape[0] == token_types.shape[0])
        task = self._signature.task
        type_ids = token_types[None]
        input_ids = token_ids[None]
        position_ids = positions
        if self._signature.offset:
            position_ids = positions + self._signature.offset
        position_ids = position_ids[None]
        # Without a mask, transformers looks for packed sequences in the positions.
        mask = torch.ones_like(positions)[None]

        outputs: list[Any] = []  # These are the outputs of the model's bodies, and then its own.

        def keep_output(body: nn.Module, args: Any, output: Any) -> None:
            outputs.append(output)

        with contextlib.ExitStack() as stack:
            for body in self._bodies():
                stack.enter_context(body.register_forward_hook(keep_output))
            stack.enter_context(_RefuseConvolutions())
            output = self._call_model(
                type_ids,
                input_ids=input_ids,
                position_ids=position_ids,
                attention_mask=mask,
            )
            outputs.append(output)

        if task == Task.SCORE:
            return (output.logits,)
        hidden_states = _last_hidden_states(outputs)
        if task == Task.EMBED:
            return hidden_states
        return (output.logits[0], *hidden_states)

    def _bodies(self) -> set[nn.Module]:
        """Returns the modules that may give the hidden states behind an LM head."""
        if self._signature.task != Task.GENERATE:
            return set()
        # Some LM heads skip their base model, and call its decoder.
        return {self.root.base_model, self.root.get_decoder()} - {self.root}


def _last_hidden_states(outputs: list[Any]) -> tuple[Tensor, ...]:
    """Returns a tuple with the hidden states of the last output that has any, or else an empty one."""
    for output in reversed(outputs):
        states = getattr(output, "last_hidden_state", None)
        if states is not None:
            # The product puts a node after the last layer, even if that layer gives
            # the result itself.
            return (states[0] * 1,)
    return ()


class _PaddedBatch(_Wrapper):
    def forward(self, padded_ids: Tensor, padded_mask: Tensor, padded_types: Tensor) -> tuple[Tensor, ...]:
        for tensor in (padded_mask, padded_types):
            assume(padded_ids.shape[0] == tensor.shape[0])
            assume(padded_ids.shape[1] == tensor.shape[1])
        input_ids = padded_ids.masked_fill(padded_mask == 0, self.root.config.pad_token_id or 0)
        output = self._call_model(padded_types, input_ids=input_ids, attention_mask=padded_mask)
        if self._signature.task == Task.SCORE:
            return (output.logits,)
        return (output.last_hidden_state * 1,)
