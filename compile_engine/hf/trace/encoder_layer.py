"""This module traces one layer of a vision encoder, for any number of tiles and of tokens in a tile."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.meta_model import traceable_copy
from compile_engine.hf.trace.export import detached_graph, export
from compile_engine.hf.trace.origins import note_origins
from compile_engine.metadata.graph_inputs import CompileTarget, LayerArgument, Task
from compile_engine.metadata.model_spec import TensorSpec
from compile_engine.ops.torch_private import assume
from compile_engine.passes.graph.nodes import aten

WEIGHT_PREFIX = "layers.0."
_EXAMPLE_SIZES = {"batch": 3, "width": 7}
_PLAIN_TYPES = (bool, int, float, str, type(None))


class LayerCall(NamedTuple):
    """A layer call is a layer's arguments, with a TensorSpec in the place of each tensor.

    The first is the hidden states, `["batch", "width", size]`.
    """

    args: Any
    kwargs: Any

    def filled_with(self, tensors: Sequence[Tensor]) -> "LayerCall":
        remaining = iter(tensors)
        return LayerCall(*map_aggregate(tuple(self), lambda leaf: next(remaining) if _is_spec(leaf) else leaf))

    @property
    def specs(self) -> list[TensorSpec]:
        return [leaf for leaf in _leaves(tuple(self)) if _is_spec(leaf)]


def describe_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[LayerCall, list[Tensor]] | None:
    """Returns a call's description and its tensors, or None if no trace can stand for it."""
    leaves = _leaves((args, kwargs))
    if not args or not isinstance(args[0], Tensor) or args[0].dim() != 3:
        return None
    if not all(isinstance(leaf, (Tensor, *_PLAIN_TYPES)) for leaf in leaves):
        return None
    hidden = args[0]
    batch, width, size = hidden.shape

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        dtype = str(leaf.dtype).removeprefix("torch.")
        if leaf is hidden:
            return TensorSpec(dtype, ("batch", "width", size))
        sizes: list[int | str] = ["width" if length == width else length for length in leaf.shape]
        if leaf.dim() > 2 and len(leaf) == batch:
            sizes[0] = "batch"
        return TensorSpec(dtype, tuple(sizes))

    call = LayerCall(*map_aggregate((args, kwargs), describe))
    return call, [leaf for leaf in leaves if isinstance(leaf, Tensor)]


class TracedLayer(NamedTuple):
    graph: GraphModule  # its weights are named as in the layer, after WEIGHT_PREFIX
    tuple_length: int | None  # if the layer returns its hidden states in a tuple, before any Nones


def trace_layer(meta_layer: nn.Module, call: LayerCall, target: CompileTarget) -> TracedLayer:
    """Raises whatever export does, or UnsupportedModelError if the layer's tiles cannot run apart."""
    example = tuple(_example(spec) for spec in call.specs)
    tuple_length = _probe(meta_layer, call, example)
    wrapper = _Wrapper(traceable_copy(meta_layer, target.compute_dtype), call)
    dynamic_dims = [[dim for dim, size in enumerate(spec.shape) if isinstance(size, str)] for spec in call.specs]
    exported = export(wrapper, example, dynamic_dims)
    arguments = [LayerArgument(index) for index in range(len(example))]
    graph = detached_graph(exported, target, Task.EMBED, arguments)
    note_origins(graph, mixer_ops=[aten.softmax, aten.scaled_dot_product_attention])
    return TracedLayer(graph, tuple_length)


class _Wrapper(nn.Module):
    def __init__(self, layer: nn.Module, call: LayerCall) -> None:
        super().__init__()
        self.root = nn.ModuleDict({"layers": nn.ModuleList([layer])})
        self._call = call

    def forward(self, *tensors: Tensor) -> tuple[Tensor]:
        sizes = dict(zip(("batch", "width"), tensors[0].shape, strict=False))
        for tensor, spec in zip(tensors, self._call.specs, strict=True):
            for length, name in zip(tensor.shape, spec.shape, strict=True):
                if isinstance(name, str):
                    assume(length == sizes[name])
        args, kwargs = self._call.filled_with(tensors)
        return (_hidden_states(self.root.get_submodule("layers.0")(*args, **kwargs)),)


def _probe(meta_layer: nn.Module, call: LayerCall, example: Sequence[Tensor]) -> int | None:
    """Runs the layer with random weights, on all tiles and on the last alone. Returns its tuple's length, if any."""
    layer = copy.deepcopy(meta_layer).to_empty(device="cpu").float()
    for tensor in (*layer.parameters(), *layer.buffers()):
        if tensor.is_floating_point():
            tensor.data.normal_(std=tensor.shape[-1] ** -0.5 if tensor.dim() > 1 else 1)
        else:
            tensor.zero_()
    last_tile = [
        tensor[-1:] if spec.shape[:1] == ("batch",) else tensor
        for tensor, spec in zip(example, call.specs, strict=True)
    ]
    with torch.no_grad():
        together, alone = (layer(*args, **kwargs) for args, kwargs in map(call.filled_with, (example, last_tile)))
    if not torch.allclose(_hidden_states(together)[-1:], _hidden_states(alone), rtol=1e-3, atol=1e-3):
        raise UnsupportedModelError("it mixes the tiles of an image")
    return len(together) if isinstance(together, tuple) else None


def _hidden_states(result: Any) -> Tensor:
    if isinstance(result, Tensor):
        return result
    if type(result) is not tuple or any(item is not None for item in result[1:]):
        raise UnsupportedModelError("it returns more than its hidden states")
    return result[0]


def _example(spec: TensorSpec) -> Tensor:
    shape = [_EXAMPLE_SIZES[size] if isinstance(size, str) else size for size in spec.shape]
    if spec.torch_dtype.is_floating_point:
        return torch.randn(shape, dtype=spec.torch_dtype)
    return torch.ones(shape, dtype=spec.torch_dtype)


def _is_spec(leaf: Any) -> bool:
    return isinstance(leaf, TensorSpec)


def _leaves(nested: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(nested, leaves.append)
    return leaves
