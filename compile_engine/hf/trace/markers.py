"""Makes transformers leave markers in the trace, through its own registries and hooks."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.moe import ExpertsInterface

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.private import apply_gate, apply_post_expert_norm, set_implementation
from compile_engine.hf.rope import RopeModule, cos_and_sin
from compile_engine.hf.trace.indexers import mark_indexers, selects_all
from compile_engine.ops import expert_linear
from compile_engine.ops.markers import attention_marker, mask_marker, rotary_marker

_IMPLEMENTATION = "compile_engine"

# Arguments that reach an attention function and do not bear on its result.
_HARMLESS = {"position_ids", "use_cache", "cache_position", "output_attentions", "output_hidden_states"}
_HARMLESS |= {"output_router_logits", "return_dict", "logits_to_keep", "deterministic", "layer_idx"}


def install_markers(model: nn.Module, rope_modules: Sequence[RopeModule]) -> None:
    """Edits `model`, which must be our own copy."""
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    # Without this, transformers builds no mask, and a window that only the mask knows of is lost without a word.
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    ExpertsInterface.register(_IMPLEMENTATION, _experts)
    use_implementation(model, _IMPLEMENTATION)
    mark_indexers(model)
    for path in {path for rope in rope_modules for path in rope.paths}:
        tables = {rope.layer_type: (i, rope.columns) for i, rope in enumerate(rope_modules) if path in rope.paths}
        rotary: Any = model.get_submodule(path)
        # `dynamic` and `longrope` read the largest position, which does not export. The table replaces them anyway.
        if hasattr(rotary, "rope_type"):
            rotary.rope_type = dict.fromkeys(rotary.rope_type, "default") if None not in tables else "default"
        rotary.register_forward_hook(partial(_rotary, tables), with_kwargs=True)


def use_implementation(model: nn.Module, name: str) -> None:
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            set_implementation(config, name)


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
    **rest: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name, given in rest.items() if not (given is None or name in _HARMLESS or selects_all(given))]
    if unknown or dropout:
        owner = type(module).__name__
        argument = unknown[0] if unknown else "dropout"
        raise UnsupportedModelError(f"The model's attention is not supported: {owner} passes {argument!r} to it.")
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options = (scale, float(softcap or 0), bool(causal), sliding_window or 0)
    return attention_marker(query, key, value, attention_mask, s_aux, *options), None


def _mask(
    q_length: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    **_: Any,
) -> Tensor:
    size = local_size or 0
    return mask_marker(probe_mask(mask_function, size), attention_mask, _probes(size), size, q_length)


def _probes(size: int) -> list[int]:
    centres = (0, 4, size, 2 * size, 3 * size + 5, 1000, 2**24 + 1)
    return sorted({centre + step for centre in centres for step in range(-2, 3) if centre + step >= 0})


def probe_mask(mask_function: Callable[..., Tensor], size: int) -> Tensor:
    """Asks the model's mask function about positions near the start, near the window's edges and far away."""
    at = torch.tensor(_probes(size))
    first = torch.zeros(1, 1, dtype=torch.int64)
    return mask_function(first, first, at[:, None], at[None, :]).expand(len(at), len(at))


def _experts(module: Any, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """`hidden` is `[tokens, width]`. The others are `[tokens, k]`: each token's experts, and their routing weights."""

    def project(x: Tensor, name: str) -> Tensor:
        matrices = getattr(module, name)
        out = expert_linear(x, matrices.transpose(1, 2) if module.is_transposed else matrices, ids)
        return out + getattr(module, f"{name}_bias")[ids] if module.has_bias else out

    inner = project(hidden[:, None], "gate_up_proj" if module.has_gate else "up_proj")
    out = project(apply_gate(module, inner) if module.has_gate else module.act_fn(inner), "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        out = apply_post_expert_norm(module, out.flatten(0, 1), ids.flatten()).view_as(out)
    return (out * weights[..., None]).sum(1).to(hidden.dtype)


def _rotary(tables: dict[str | None, tuple[int, str]], module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    given = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    table = tables[None] if None in tables else tables[given["layer_type"]]
    marked = rotary_marker(*cos_and_sin(output), given["position_ids"], *table)
    return torch.complex(*marked) if isinstance(output, Tensor) else marked
