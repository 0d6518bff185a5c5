"""This module runs a model's vision encoder and its projector.

The model's own `forward` runs them, and is stopped where it calls its decoder. The language model's
weights are not read. Its embeddings are NaN, so a finite row is one that an image alone decides.
"""

import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.private import allows_sdpa, generation_positions, set_attention
from compile_engine.hf.trace.generation_check import longest_span
from compile_engine.hf.trace.images import image_token_id, placeholder_ids
from compile_engine.ops.torch_private import leaves_of
from compile_engine.quant.weight import State, dense
from compile_engine.runner.encoder_ops import EncoderOps

_IMPLEMENTATION = "compile_engine_encoder"
# The decoder gets the images' features through these arguments.
_FEATURE_ARGUMENTS = ("inputs_embeds", "visual_pos_masks", "deepstack_visual_embeds")


class _DecoderReached(Exception):
    """This exception stops the model at its decoder, and carries the keyword arguments of that call."""


def tower_parameters(meta_model: Any) -> dict[str, nn.Parameter]:
    """Returns the parameters that are neither the language model's nor for audio."""
    text_ids = set[int]()
    text_modules = [
        meta_model.get_decoder(),
        meta_model.get_input_embeddings(),
        meta_model.get_output_embeddings(),
    ]
    for module in text_modules:
        if module is not None:
            text_ids.update(map(id, module.parameters()))
    parameters = meta_model.named_parameters(remove_duplicate=False)
    return {name: weight for name, weight in parameters if id(weight) not in text_ids and "audio" not in name}


def tower_names(meta_model: Any) -> set[str]:
    """Returns the names of the tower's parameters and of its saved buffers."""
    names = set(tower_parameters(meta_model))
    if not names:
        return names
    decoder_buffer_ids = set(map(id, meta_model.get_decoder().buffers()))
    for name, tensor in meta_model.state_dict(keep_vars=True).items():
        is_buffer = not isinstance(tensor, nn.Parameter)
        if is_buffer and id(tensor) not in decoder_buffer_ids and "audio" not in name:
            names.add(name)
    return names


class LayerList(NamedTuple):
    path: str
    layers: nn.ModuleList  # those that the tower runs
    meta_layers: nn.ModuleList  # the same without weights, and with transformers' own attention


class VisionTower:
    """A VisionTower turns images into features.

    Any thread may call `positions`. The rest is for one call at a time.
    """

    def __init__(self, meta_model: Any, state: State, ops: EncoderOps, has_spans: bool) -> None:
        self.ops = ops
        self.token_id = image_token_id(meta_model.config)
        self.placeholders = torch.tensor(sorted(placeholder_ids(meta_model.config)))
        self.longest_span = longest_span(meta_model, self.token_id or 0) if has_spans else None
        self.flops_per_token = _flops_per_token(meta_model.get_decoder())

        # A model remembers the positions of its last prompt, so `positions` has a copy and a lock
        # of its own.
        self._positions_model = copy.deepcopy(meta_model)
        self._positions_lock = threading.Lock()

        self._model = copy.deepcopy(meta_model)
        names = tower_names(self._model)
        _load_weights(self._model, {name: state[name] for name in names & state.keys()}, ops)
        _route_through_ops(self._model, names, ops)
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        AttentionMaskInterface.register(_IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
        _use_attention(self._model, _IMPLEMENTATION)
        self.layer_lists = _layer_lists(self._model, meta_model, names)
        for layer_list in self.layer_lists:
            for layer in layer_list.layers:
                layer.register_forward_pre_hook(_with_dense_rows)
        self._model.get_decoder().register_forward_pre_hook(_stop_at_decoder, with_kwargs=True)

    def is_placeholder(self, inputs: Mapping[str, Any]) -> Tensor:
        """Tells for each token whether an image may replace its embedding."""
        return torch.isin(inputs["input_ids"][0].cpu(), self.placeholders)

    def positions(self, inputs: dict[str, Any]) -> Tensor:
        """Returns the prompt's positions as `[axes, tokens]`.

        The first axis may be the tokens' plain positions.
        """
        with self._positions_lock:
            positions = generation_positions(self._positions_model, inputs)
        return positions.reshape(-1, inputs["input_ids"].shape[1])

    def features(self, inputs: Mapping[str, Any]) -> Tensor:
        """Returns `[tables, placeholder tokens, width]`, with NaN for the tokens that keep their embedding.

        The first table replaces embeddings, and the others are deepstack's.
        Raises UnsupportedModelError with the end of a sentence, in which "they" are the images.
        """
        is_placeholder = self.is_placeholder(inputs)
        is_image_token = inputs["input_ids"][0] == self.token_id
        inputs = {name: _on_device(value, self.ops) for name, value in inputs.items()}
        arguments = self._decoder_arguments(inputs)
        self._check_other_arguments(inputs, arguments)

        embeddings = arguments["inputs_embeds"][0].float().cpu()
        deepstack = [table.float().cpu() for table in arguments.get("deepstack_visual_embeds") or ()]
        is_replaced = embeddings.isfinite().all(-1)
        misses_an_image_token = (is_image_token & ~is_replaced).any()
        replaces_text = (is_replaced & ~is_placeholder).any()
        deepstack_differs = deepstack and not arguments["visual_pos_masks"][0].cpu().equal(is_replaced)
        if misses_an_image_token or replaces_text or deepstack_differs:
            raise UnsupportedModelError("its encoder gives no finite features that replace just the placeholder tokens")

        tables = torch.stack([embeddings[is_replaced], *deepstack])
        num_tables, _, width = tables.shape
        features = torch.full((num_tables, int(is_placeholder.sum()), width), torch.nan)
        features[:, is_replaced[is_placeholder]] = tables
        return features

    def _check_other_arguments(self, inputs: dict[str, Any], arguments: dict[str, Any]) -> None:
        """Refuses a model whose images change any argument of the decoder besides the features."""
        token_ids = inputs["input_ids"]
        per_token_inputs = {
            name: value
            for name, value in inputs.items()
            if isinstance(value, Tensor) and value.shape == token_ids.shape
        }
        with_token_types = self._decoder_arguments(per_token_inputs)
        with_ids_alone = self._decoder_arguments({"input_ids": token_ids})
        # The trace knows no token types, but for what they do to the mask.
        # So they must not change the other arguments that the decoder declares.
        # Those that it does not declare pass through it unread.
        declared = inspect.signature(self._model.get_decoder().forward).parameters.keys() - {"attention_mask"}
        for name, value in arguments.items():
            without_images = with_ids_alone if name in declared else with_token_types
            if name not in _FEATURE_ARGUMENTS and not _is_same(value, without_images.get(name)):
                raise UnsupportedModelError(
                    f"they also reach its language model through {name}, which is not supported"
                )

    def _decoder_arguments(self, inputs: dict[str, Any]) -> dict[str, Any]:
        token_ids = inputs["input_ids"]
        position_ids = torch.arange(token_ids.shape[1], device=token_ids.device)[None]
        try:
            self._model(**inputs | {"position_ids": position_ids}, use_cache=False)
        except _DecoderReached as reached:
            return reached.args[0]
        raise UnsupportedModelError("it never calls its language model")

    @contextmanager
    def changed(self, changes: Mapping[str, Callable[[Tensor | None], Tensor]]) -> Iterator[None]:
        """Replaces each named parameter with what its function makes of it, until the block ends."""
        originals = []
        try:
            for name, change in changes.items():
                path, _, leaf = name.rpartition(".")
                module = self._model.get_submodule(path)
                original = getattr(module, leaf)
                originals.append((module, leaf, original))
                replacement = change(original).to(self.ops.device, self.ops.dtype)
                setattr(module, leaf, nn.Parameter(replacement, requires_grad=False))
            yield
        finally:
            for module, leaf, original in originals:
                setattr(module, leaf, original)


def _flops_per_token(decoder: nn.Module) -> int:
    """Estimates a text token's cost as twice the size of the decoder's matrices, without its experts."""
    num_weights = 0
    for module in decoder.modules():
        if not isinstance(module, nn.Embedding):
            weights = module.parameters(recurse=False)
            num_weights += sum(weight.numel() for weight in weights if weight.dim() == 2)
    return 2 * num_weights


def _load_weights(model: nn.Module, tower_state: State, ops: EncoderOps) -> None:
    """Gives the tower copies of its weights.

    The other parameters get stand-ins that take no memory.
    """
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for leaf, parameter in list(module.named_parameters(recurse=False)):
            dtype = ops.dtype if parameter.is_floating_point() else parameter.dtype
            if prefix + leaf in tower_state:
                weight = dense(tower_state[prefix + leaf]).to(ops.device, dtype, copy=True)
            else:
                weight = torch.ones((), dtype=dtype, device=ops.device).expand(parameter.shape)
            setattr(module, leaf, nn.Parameter(weight, requires_grad=False))
        for leaf, buffer in list(module.named_buffers(recurse=False)):
            if prefix + leaf in tower_state:
                saved = dense(tower_state[prefix + leaf])
                setattr(module, leaf, saved.to(ops.device, buffer.dtype, copy=True))
            else:
                setattr(module, leaf, buffer.to(ops.device))


def _route_through_ops(model: Any, names: set[str], ops: EncoderOps) -> None:
    """Sends the tower's heavy work through `ops`, which can pause it.

    `names` are those of the tower's weights.
    """

    def count_convolution(convolution: Any, args: Any, output: Tensor) -> None:
        ops.count(2 * output.numel() * convolution.weight[0].numel())

    for path, module in model.named_modules():
        is_of_tower = f"{path}.weight" in names
        if isinstance(module, nn.Embedding) and not is_of_tower:
            module.forward = partial(_nan_embeddings, module.weight)  # type: ignore[method-assign]
        elif type(module) is nn.Linear and is_of_tower:
            module.forward = partial(_linear, ops, module)  # type: ignore[method-assign]
        elif isinstance(module, nn.Conv2d | nn.Conv3d):
            module.register_forward_hook(count_convolution)
        module.encoder_ops = ops  # `_attention` finds them here.

    for path, module in model.named_modules():
        if path.endswith(".mlp") and _has_weights_among(path, names) and _is_rowwise(module, ops):
            module.forward = partial(ops.by_rows, module.forward)


def _layer_lists(model: nn.Module, meta_model: nn.Module, names: set[str]) -> list[LayerList]:
    plain_model = copy.deepcopy(meta_model)
    _use_attention(plain_model, "sdpa")
    return [
        LayerList(path, module, cast(nn.ModuleList, plain_model.get_submodule(path)))
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and _has_weights_among(path, names)
    ]


def _has_weights_among(path: str, names: set[str]) -> bool:
    return any(name.startswith(f"{path}.") for name in names)


def _with_dense_rows(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Makes the hidden states contiguous as they enter a layer.

    Patch embeddings are usually a transposed view. Every residual sum would keep that layout, and every norm copy it.
    """
    if args and isinstance(args[0], Tensor) and args[0].dim() == 3:
        return args[0].contiguous(), *args[1:]
    return args


def _use_attention(model: Any, implementation: str) -> None:
    """Gives the tower this implementation of SDPA, where it can have one."""
    text_config = model.config.get_text_config(decoder=True)
    for part in model.modules():
        if not isinstance(part, PreTrainedModel):
            continue
        if part.config is not text_config and part.config is not model.config:
            set_attention(part.config, implementation if allows_sdpa(part) else "eager")


def _is_rowwise(mlp: nn.Module, ops: EncoderOps) -> bool:
    """Tells whether an MLP gives random rows the same results one by one as together."""
    layers: list[Any] = [module for module in mlp.modules() if list(module.parameters(recurse=False))]
    takes_one_input = len(inspect.signature(mlp.forward).parameters) == 1
    if not takes_one_input or any(type(layer) is not nn.Linear for layer in layers):
        return False
    probe = torch.randn(2, 4, layers[0].in_features, generator=torch.Generator().manual_seed(0))
    probe = probe.to(ops.device, ops.dtype)
    try:
        together = mlp(probe)
        apart = torch.cat([mlp(row[None]) for row in probe.flatten(0, 1)])
        return together.shape[:2] == (2, 4) and torch.allclose(together.flatten(0, 1), apart, rtol=1e-4, atol=1e-4)
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError):
        # It takes or returns something else.
        return False


def _on_device(value: Any, ops: EncoderOps) -> Any:
    if isinstance(value, list):
        return [_on_device(item, ops) for item in value]
    if not isinstance(value, Tensor):
        return value
    if value.is_floating_point():
        return value.to(ops.device, ops.dtype)
    return value.to(ops.device)


def _is_same(first: Any, second: Any) -> bool:
    """Compares two nested structures of tensors and plain values. NaN equals NaN here."""
    first_leaves = leaves_of(first)
    second_leaves = leaves_of(second)
    return len(first_leaves) == len(second_leaves) and all(map(_is_same_leaf, first_leaves, second_leaves))


def _is_same_leaf(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) != isinstance(second, Tensor):
        return False
    if isinstance(first, Tensor):
        return torch.equal(first.nan_to_num(), second.nan_to_num())
    return first == second


def _stop_at_decoder(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    raise _DecoderReached(kwargs)


def _nan_embeddings(weight: Tensor, token_ids: Tensor) -> Tensor:
    return weight.new_full((*token_ids.shape, weight.shape[1]), torch.nan)


def _linear(ops: EncoderOps, module: nn.Linear, rows: Tensor) -> Tensor:
    return ops.linear(rows, module.weight, module.bias)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)[0]

    return module.encoder_ops.attention(attend, query, key, value, attention_mask), None
