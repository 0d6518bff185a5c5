"""The vision encoder and its projector. The model's own `forward` runs them, and is stopped where it calls its decoder.

The language model's weights are not read. Its embeddings are NaN, so a finite row is one that an image alone decides.
"""

import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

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
_DEEPSTACK = ("visual_pos_masks", "deepstack_visual_embeds")


class _AtDecoder(Exception):
    """Has the decoder's keyword arguments."""


def tower_parameters(meta_model: Any) -> dict[str, nn.Parameter]:
    """All that are not the language model's, or for audio."""
    text = (meta_model.get_decoder(), meta_model.get_input_embeddings(), meta_model.get_output_embeddings())
    others = {id(weight) for module in text if module is not None for weight in module.parameters()}
    named = meta_model.named_parameters(remove_duplicate=False)
    return {name: weight for name, weight in named if id(weight) not in others and "audio" not in name}


def tower_names(meta_model: Any) -> set[str]:
    """With the saved buffers of its modules."""
    names = set(tower_parameters(meta_model))
    decoder = set(map(id, meta_model.get_decoder().buffers()))
    saved = meta_model.state_dict(keep_vars=True)
    buffers = (name for name, own in saved.items() if not isinstance(own, nn.Parameter) and id(own) not in decoder)
    return names | {name for name in buffers if names and "audio" not in name}


class VisionTower:
    """`positions` is for any thread, and the rest for one call at a time."""

    def __init__(self, meta_model: Any, state: State, ops: EncoderOps, has_spans: bool) -> None:
        self._model = (model := copy.deepcopy(meta_model))
        self.ops = ops
        self._meta_model = copy.deepcopy(meta_model)
        self._lock = threading.Lock()
        self.token_id = image_token_id(model.config)
        decoder = model.get_decoder()
        self.placeholders = torch.tensor(sorted(placeholder_ids(model.config)))
        self.longest_span = longest_span(meta_model, self.token_id or 0) if has_spans else None
        # Twice the decoder's matrices, without its experts.
        matrices = (
            weight
            for module in decoder.modules()
            if not isinstance(module, nn.Embedding)
            for weight in module.parameters(recurse=False)
        )
        self.flops_per_token = 2 * sum(weight.numel() for weight in matrices if weight.dim() == 2)
        own = tower_names(model)
        for path, module in model.named_modules():
            for leaf, old in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                name = f"{path}.{leaf}".lstrip(".")
                is_parameter = isinstance(old, nn.Parameter)
                dtype = ops.dtype if is_parameter and old.is_floating_point() else old.dtype
                if name in own and name in state:
                    new = dense(state[name]).to(ops.device, dtype, copy=True)
                elif is_parameter:
                    new = torch.ones((), dtype=dtype, device=ops.device).expand(old.shape)
                else:
                    new = old.to(ops.device)
                setattr(module, leaf, nn.Parameter(new, requires_grad=False) if is_parameter else new)
            if isinstance(module, nn.Embedding) and f"{path}.weight" not in own:
                module.forward = partial(_unknown_rows, module.weight)  # type: ignore[method-assign]
            elif type(module) is nn.Linear and f"{path}.weight" in own:
                module.forward = partial(_linear, ops, module)  # type: ignore[method-assign]
            elif isinstance(module, nn.Conv2d | nn.Conv3d):
                module.register_forward_hook(lambda conv, _, out: ops.count(2 * out.numel() * conv.weight[0].numel()))
            module.encoder_ops = ops
        for path, module in model.named_modules():
            if path.endswith(".mlp") and any(name.startswith(f"{path}.") for name in own) and _is_rowwise(module, ops):
                module.forward = partial(ops.by_rows, module.forward)
        self._use_our_attention()
        decoder.register_forward_pre_hook(_stop, with_kwargs=True)

    def _use_our_attention(self) -> None:
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        AttentionMaskInterface.register(_IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
        text = self._model.config.get_text_config(decoder=True)
        for part in self._model.modules():
            if isinstance(part, PreTrainedModel) and part.config is not text and part.config is not self._model.config:
                set_attention(part.config, _IMPLEMENTATION if allows_sdpa(part) else "eager")

    def is_placeholder(self, inputs: Mapping[str, Any]) -> Tensor:
        """For each token, whether an image may replace its embedding."""
        return torch.isin(inputs["input_ids"][0].cpu(), self.placeholders)

    def positions(self, inputs: dict[str, Any]) -> Tensor:
        """`[axes, tokens]`, where the first may be the tokens' plain positions."""
        with self._lock:  # the model remembers the last prompt's
            return generation_positions(self._meta_model, inputs).reshape(-1, inputs["input_ids"].shape[1])

    def features(self, inputs: Mapping[str, Any]) -> Tensor:
        """`[tables, placeholder tokens, width]`, with NaN for those that keep their embedding.

        Raises UnsupportedModelError with the end of a sentence.
        """
        may_be = self.is_placeholder(inputs)
        is_image = inputs["input_ids"][0] == self.token_id
        inputs = {name: _moved(given, self.ops) for name, given in inputs.items()}
        token_ids = inputs["input_ids"]
        by_token = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.shape == token_ids.shape}
        positions = {"position_ids": torch.arange(token_ids.shape[1], device=token_ids.device)[None]}
        given, typed, plain = (
            self._decoder_inputs(own | positions) for own in (inputs, by_token, {"input_ids": token_ids})
        )
        embeddings, deep_rows, deepstack = (given.pop(name, None) for name in ("inputs_embeds", *_DEEPSTACK))
        # The trace knows no token types, but for what they do to the mask. Others pass through the decoder unread.
        named = inspect.signature(self._model.get_decoder().forward).parameters.keys() - {"attention_mask"}
        if other := next((x for x in given if not _is_same(given[x], (plain if x in named else typed).get(x))), None):
            raise UnsupportedModelError(f"they also reach its language model through {other}, which is not supported")
        rows = embeddings[0].float().cpu()
        replaced = rows.isfinite().all(-1)
        if (
            (is_image & ~replaced).any()
            or (replaced & ~may_be).any()
            or (deepstack and not deep_rows[0].cpu().equal(replaced))
        ):
            raise UnsupportedModelError("its encoder gives no finite features that replace just the placeholder tokens")
        features = torch.full((1 + len(deepstack or ()), int(may_be.sum()), rows.shape[1]), torch.nan)
        features[:, replaced[may_be]] = torch.stack([rows[replaced], *(x.float().cpu() for x in deepstack or ())])
        return features

    def _decoder_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        try:
            self._model(**inputs, use_cache=False)
        except _AtDecoder as stop:
            return stop.args[0]
        raise UnsupportedModelError("it never calls its language model")

    @contextmanager
    def changed(self, changes: Mapping[str, Callable[[Tensor | None], Tensor]]) -> Iterator[None]:
        """Meanwhile, each of these parameters is what its function makes of it."""
        before = []
        try:
            for name, change in changes.items():
                path, _, leaf = name.rpartition(".")
                module = self._model.get_submodule(path)
                before.append((module, leaf, old := getattr(module, leaf)))
                new = change(old).to(self.ops.device, self.ops.dtype)
                setattr(module, leaf, nn.Parameter(new, requires_grad=False))
            yield
        finally:
            for module, leaf, old in before:
                setattr(module, leaf, old)


def _is_rowwise(mlp: nn.Module, ops: EncoderOps) -> bool:
    """By value."""
    layers: list[Any] = [module for module in mlp.modules() if list(module.parameters(recurse=False))]
    if len(inspect.signature(mlp.forward).parameters) != 1 or any(type(layer) is not nn.Linear for layer in layers):
        return False
    x = torch.randn(2, 4, layers[0].in_features, generator=torch.Generator().manual_seed(0)).to(ops.device, ops.dtype)
    try:
        whole = mlp(x)
        apart = torch.cat([mlp(row[None]) for row in x.flatten(0, 1)])
        return whole.shape[:2] == (2, 4) and torch.allclose(whole.flatten(0, 1), apart, rtol=1e-4, atol=1e-4)
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError):  # it takes or returns something else
        return False


def _moved(given: Any, ops: EncoderOps) -> Any:
    if isinstance(given, list):
        return [_moved(item, ops) for item in given]
    return (
        given.to(ops.device, ops.dtype if given.is_floating_point() else None) if isinstance(given, Tensor) else given
    )


def _is_same(a: Any, b: Any) -> bool:
    ours = leaves_of(a)
    theirs = leaves_of(b)
    if len(ours) != len(theirs) or any(
        isinstance(x, Tensor) != isinstance(y, Tensor) for x, y in zip(ours, theirs, strict=True)
    ):
        return False
    pairs = zip(ours, theirs, strict=True)
    return all(torch.equal(x.nan_to_num(), y.nan_to_num()) if isinstance(x, Tensor) else x == y for x, y in pairs)


def _stop(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    raise _AtDecoder(kwargs)


def _unknown_rows(weight: Tensor, token_ids: Tensor) -> Tensor:
    return weight.new_full((*token_ids.shape, weight.shape[1]), torch.nan)


def _linear(ops: EncoderOps, module: nn.Linear, x: Tensor) -> Tensor:
    return ops.linear(x, module.weight, module.bias)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **rest: Any) -> Any:
    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **rest)[0]

    return module.encoder_ops.attention(attend, query, key, value, attention_mask), None
