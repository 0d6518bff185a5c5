"""Leaves out of a trace the layers that must compute what an earlier one does, with other weights.

Two layers do if their modules have the same classes, shapes and attributes, the model calls them with the same
arguments, and they never use their own number. The first and the last of each kind are traced, and the model's own loop
runs over all.
"""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from compile_engine.hf.meta_model import text_modules
from compile_engine.ops.torch_private import leaves_of

_PLAIN = (bool, int, float, str, type(None), torch.dtype)


class IrregularError(Exception):
    """The layers cannot be shown to repeat."""


class _Number:
    """Stands for a layer's number. Python refuses to compute with it, and these refuse the rest."""

    def __init__(self, uses: list[str]) -> None:
        self._uses = uses

    def _refuse(self, *_: Any) -> NoReturn:
        self._uses.append("layer_idx")  # in case the model catches the error
        raise IrregularError("a layer uses its own number")

    __bool__ = __eq__ = __hash__ = __index__ = __str__ = __format__ = _refuse


class LayerRepeats:
    def __init__(self) -> None:
        self.twins: dict[str, str] = {}  # for each layer in order: the first of its kind
        self._uses: list[str] = []
        self._arguments: dict[str, list[Any]] = {}  # of each kind, without the hidden states
        self._rest: dict[str, tuple[None, ...] | None] = {}  # what each kind returns besides them
        self._called: list[str] = []
        self._hidden: Any = None

    def skip_in(self, model: nn.Module) -> None:
        """Edits `model`, which must be our own copy."""
        lists = [module for module in text_modules(model) if isinstance(module, nn.ModuleList)]
        layers = max(lists, key=lambda found: len(list(found.parameters())))
        path = next(path for path, module in model.named_modules() if module is layers)
        kinds = [_described(layer, number) for number, layer in enumerate(layers)]
        for number, (layer, kind) in enumerate(zip(layers, kinds, strict=True)):
            name, first = f"{path}.{number}", kinds.index(kind)
            self.twins[name] = f"{path}.{first}"
            for module in layer.modules():
                if vars(module).get("layer_idx") == number:
                    vars(module)["layer_idx"] = _Number(self._uses)
            is_skipped = number > first and kind in kinds[number + 1 :]
            layer.forward = partial(self._call, name, None if is_skipped else layer.forward)
            for child, _ in list(layer.named_children()) if is_skipped else ():
                delattr(layer, child)

    def _call(self, name: str, forward: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
        named, kind = dict(kwargs), self.twins[name]
        hidden = args[0] if args else named.pop("hidden_states")
        others = leaves_of((args[1:], named))
        known = self._arguments.setdefault(kind, others)
        is_same = len(known) == len(others) and all(map(_is_same, known, others))
        if not is_same or (self._called and hidden is not self._hidden):
            self._uses.append(f"the arguments of {name}")
        self._called.append(name)
        if forward:
            output = forward(*args, **kwargs)
            hidden, self._rest[kind] = (output, None) if isinstance(output, Tensor) else (output[0], tuple(output[1:]))
        self._hidden, rest = hidden, self._rest[kind]
        if any(value is not None for value in rest or ()):
            self._uses.append(f"the results of {name}")
        return hidden if rest is None else (hidden, *rest)

    def check(self, graph: GraphModule) -> None:
        """After the trace."""
        in_layer = [
            node.meta["layer"] is not None for node in graph.graph.nodes if isinstance(node.meta["val"], Tensor)
        ]
        if self._called != list(self.twins) or sum(a != b for a, b in pairwise(in_layer)) > 2:
            self._uses.append("what runs between the layers")
        self._arguments, self._hidden = {}, None
        if self._uses:
            raise IrregularError(f"the layers differ by {self._uses[0]}")


def _is_same(a: Any, b: Any) -> bool:
    """Any other object could carry state from layer to layer."""
    return a is b if isinstance(a, Tensor | torch.SymInt) else isinstance(a, _PLAIN) and type(a) is type(b) and a == b


def _described(value: Any, number: int) -> Any:
    """Equal for what behaves alike, but for its weights and its number."""
    if isinstance(value, nn.Module):
        own = {
            name: ... if name == "layer_idx" and type(x) is int and x == number else x
            for name, x in vars(value).items()
        }
        return type(value), _described(own, number)
    if isinstance(value, dict):
        return [(key, _described(item, number)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_described(item, number) for item in value]
    if isinstance(value, Tensor):
        return value.shape, value.dtype, None if isinstance(value, nn.Parameter) else value.tolist()
    if inspect.ismethod(value):
        return value.__func__, type(value.__self__)
    return (type(value), value) if isinstance(value, (*_PLAIN, set)) else id(value)
