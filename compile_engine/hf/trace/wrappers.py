"""How the model is called for its trace. An argument's name is that of the step's tensor which it stands for."""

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
    offset: int = 0  # see hf/positions.py
    padded: bool = False

    def wrap(self, model: Any) -> tuple[nn.Module, tuple[Tensor, ...]]:
        """The module to export, and an example of its arguments."""
        shape = (_EXAMPLE_SEQUENCES, _EXAMPLE_TOKENS) if self.padded else (_EXAMPLE_TOKENS,)
        example = (torch.full(shape, 5), torch.ones(shape, dtype=torch.int64), torch.zeros(shape, dtype=torch.int64))
        return (_PaddedBatch if self.padded else _FlattenedBatch)(model, self), example


class _NoConvolution(TorchFunctionMode):
    """One that left no marker. The final check would refuse it too, after minutes of tracing the scan behind it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv1d:
            raise NotImplementedError("aten.conv1d mixes tokens, which is wrong when requests share a batch.")
        return function(*args, **(kwargs or {}))


class _Wrapper(nn.Module):
    def __init__(self, model: Any, signature: ExportSignature) -> None:
        super().__init__()
        self.root = model
        self._signature = signature
        # GPT-2 takes token types too, and looks them up among its words.
        takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        num_types = getattr(model.config, "type_vocab_size", None)
        self._has_types = signature.task != Task.GENERATE and takes_types and bool(num_types)

    def _call(self, types: Tensor, **arguments: Any) -> Any:
        arguments |= {"token_type_ids": types} if self._has_types else {}
        if self._signature.task == Task.GENERATE or hasattr(self.root.config, "use_cache"):
            arguments["use_cache"] = False
        with contextlib.nullcontext() if self._signature.padded else _NoConvolution():
            return self.root(**arguments, return_dict=True)


class _FlattenedBatch(_Wrapper):
    def forward(self, token_ids: Tensor, positions: Tensor, token_types: Tensor) -> tuple[Tensor, ...]:
        assume(token_ids.shape[0] == positions.shape[0])
        assume(token_ids.shape[0] == token_types.shape[0])
        offset = self._signature.offset
        task = self._signature.task
        bodies = []
        # Some LM heads skip their base model, and call its decoder.
        inner = {self.root.base_model, self.root.get_decoder()} - {self.root} if task == Task.GENERATE else set()
        types = token_types[None]
        ids = token_ids[None]
        position_ids = (positions + offset if offset else positions)[None]
        mask = torch.ones_like(positions)[None]  # without one, transformers looks for packed sequences in the positions
        with contextlib.ExitStack() as hooks:
            for body in inner:
                hooks.enter_context(body.register_forward_hook(lambda module, args, output: bodies.append(output)))
            output = self._call(types, input_ids=ids, position_ids=position_ids, attention_mask=mask)
        if task == Task.SCORE:
            return (output.logits,)
        states = [getattr(result, "last_hidden_state", None) for result in (*bodies, output)]
        # Times one, so that there is a node after the last layer even if that gives the result itself.
        hidden = [state[0] * 1 for state in [state for state in states if state is not None][-1:]]
        return (output.logits[0], *hidden) if task == Task.GENERATE else tuple(hidden)


class _PaddedBatch(_Wrapper):
    def forward(self, padded_ids: Tensor, padded_mask: Tensor, padded_types: Tensor) -> tuple[Tensor, ...]:
        for other in (padded_mask, padded_types):
            assume(padded_ids.shape[0] == other.shape[0])
            assume(padded_ids.shape[1] == other.shape[1])
        ids = padded_ids.masked_fill(padded_mask == 0, self.root.config.pad_token_id or 0)
        output = self._call(padded_types, input_ids=ids, attention_mask=padded_mask)
        return (output.logits if self._signature.task == Task.SCORE else output.last_hidden_state * 1,)
