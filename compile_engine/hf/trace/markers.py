"""This module makes transformers leave markers in the trace, through its own registries and hooks."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.moe import ExpertsInterface

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.private import apply_gate, apply_post_expert_norm, set_attention_and_experts
from compile_engine.hf.rope import RopeModule, cos_and_sin
from compile_engine.hf.trace.indexers import mark_indexers, selects_all
from compile_engine.ops import expert_linear
from compile_engine.ops.markers import attention_marker, mask_marker, rotary_marker

_IMPLEMENTATION = "compile_engine"

# These arguments reach an attention function, and do not bear on its result.
_HARMLESS_ARGUMENTS = {
    "position_ids",
    "use_cache",
    "cache_position",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "logits_to_keep",
    "deterministic",
    "layer_idx",
}


class _RotaryTable(NamedTuple):
    number: int  # This is its index among the model's RopeModules.
    columns: str


def install_markers(model: nn.Module, rope_modules: Sequence[RopeModule]) -> None:
    """Marks attention, its mask, the experts, the token indexers and RoPE.

    `model` must be our own copy.
    """
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    # Without this, transformers builds no mask, and a window that only the mask knows of is lost
    # without a word.
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    ExpertsInterface.register(_IMPLEMENTATION, _experts)
    use_implementation(model, _IMPLEMENTATION)
    mark_indexers(model)
    _mark_rope_modules(model, rope_modules)


def use_implementation(model: nn.Module, name: str) -> None:
    """Makes every part of the model take the attention and experts functions that are registered under `name`."""
    for module in model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig):
            set_attention_and_experts(config, name)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **other_arguments: Any,
) -> tuple[Tensor, None]:
    for name, argument in other_arguments.items():
        if argument is not None and name not in _HARMLESS_ARGUMENTS and not selects_all(argument):
            raise _unsupported_argument(module, name)
    if dropout:
        raise _unsupported_argument(module, "dropout")
    if scaling is None:
        scaling = query.shape[-1] ** -0.5
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    output = attention_marker(
        query,
        key,
        value,
        attention_mask,
        s_aux,  # These are the attention sinks.
        float(scaling),
        float(softcap or 0),
        bool(is_causal),
        sliding_window or 0,
    )
    return output, None


def _unsupported_argument(module: nn.Module, name: str) -> UnsupportedModelError:
    owner = type(module).__name__
    return UnsupportedModelError(f"The model's attention is not supported: {owner} passes {name!r} to it.")


def _mask(
    q_length: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    **_: Any,
) -> Tensor:
    window = local_size or 0
    probed = probe_mask(mask_function, window)
    return mask_marker(probed, attention_mask, _probe_positions(window), window, q_length)


def probe_mask(mask_function: Callable[..., Tensor], window: int) -> Tensor:
    """Asks the model's mask function about positions near the start, near the window's edges and far away."""
    positions = torch.tensor(_probe_positions(window))
    zero = torch.zeros(1, 1, dtype=torch.int64)  # It is the index of the sequence, and of the head.
    mask = mask_function(zero, zero, positions[:, None], positions[None, :])
    return mask.expand(len(positions), len(positions))


def _probe_positions(window: int) -> list[int]:
    positions = set[int]()
    for centre in (0, 4, window, 2 * window, 3 * window + 5, 1000, 2**24 + 1):
        positions.update(range(max(centre - 2, 0), centre + 3))
    return sorted(positions)


def _experts(module: Any, hidden: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
    """Runs each token's experts.

    `hidden` is `[tokens, width]`, and the other two are `[tokens, k]`.
    """

    def project(rows: Tensor, name: str) -> Tensor:
        matrices = getattr(module, name)
        if module.is_transposed:
            matrices = matrices.transpose(1, 2)
        projected = expert_linear(rows, matrices, expert_ids)
        if module.has_bias:
            projected = projected + getattr(module, f"{name}_bias")[expert_ids]
        return projected

    if module.has_gate:
        activations = apply_gate(module, project(hidden[:, None], "gate_up_proj"))
    else:
        activations = module.act_fn(project(hidden[:, None], "up_proj"))
    outputs = project(activations, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        normalized = apply_post_expert_norm(module, outputs.flatten(0, 1), expert_ids.flatten())
        outputs = normalized.view_as(outputs)
    return (outputs * routing_weights[..., None]).sum(1).to(hidden.dtype)


def _mark_rope_modules(model: nn.Module, rope_modules: Sequence[RopeModule]) -> None:
    tables_by_path: dict[str, dict[str | None, _RotaryTable]] = {}
    for number, rope in enumerate(rope_modules):
        for path in rope.paths:
            tables_by_path.setdefault(path, {})[rope.layer_type] = _RotaryTable(number, rope.columns)

    for path, tables in tables_by_path.items():
        module: Any = model.get_submodule(path)
        # `dynamic` and `longrope` read the largest position, which does not export.
        # The table replaces them anyway.
        if hasattr(module, "rope_type"):
            if None in tables:
                module.rope_type = "default"
            else:
                module.rope_type = dict.fromkeys(module.rope_type, "default")
        module.register_forward_hook(partial(_mark_angles, tables), with_kwargs=True)


def _mark_angles(tables: dict[str | None, _RotaryTable], module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    """Marks the output of a RoPE module, which has `tables` by layer type."""
    arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    layer_type = None if None in tables else arguments["layer_type"]
    table = tables[layer_type]
    cos, sin = cos_and_sin(output)
    cos, sin = rotary_marker(cos, sin, arguments["position_ids"], table.number, table.columns)
    if isinstance(output, Tensor):
        return torch.complex(cos, sin)
    return cos, sin
