"""PEFT's arithmetic: from the saved tensors of each parameter to what the ops apply."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from compile_engine.hf.meta_model import takes_lora
from compile_engine.lora.files.config import PeftConfig
from compile_engine.lora.key_mapping import Change, Saved
from compile_engine.lora.targets import LoRATargets
from compile_engine.metadata.graph_inputs import HeadRows
from compile_engine.ops.lora import STORED_DTYPES

_LORA = {"down", "up", "up_bias", "embedding_down", "embedding_up", "magnitude"}
_LARGEST = torch.finfo(torch.float32).max
_FIXED = "changes a weight that cannot differ from token to token: no adapter pass has rewritten its use"


class LoRADelta(NamedTuple):
    """By the names and in the layouts of `ops.lora.Entry`. Matrices keep the dtype that they were saved in."""

    whole: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: Tensor | None = None
    bias: Tensor | None = None
    scaling: float = 1

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in zip(self._fields, self, strict=True) if isinstance(value, Tensor)}


def replacements(changes: Mapping[str, Change], config: PeftConfig, base: LoRATargets) -> dict[str, Tensor]:
    """The parameters that get other values than the model's, in the checkpoint's shapes."""
    saved: dict[str, Saved] = {}
    for name, change in changes.items():
        if "in_place" in change.tensors:
            saved |= {tied: saved.get(tied, change.tensors["in_place"]) for tied in base.tied(name)}
            saved[name] = change.tensors["in_place"]
    saved |= {name: change.tensors["copy"] for name, change in changes.items() if "copy" in change.tensors}
    new: dict[str, Tensor] = {}
    for name, entry in saved.items():
        if base.is_used(name):
            tensor = _fitted(entry, name, base)
            # PEFT often saves the embeddings although they were never trained.
            if not base.has(name, tensor.float()):
                new[name] = _replaceable(entry, name, base, tensor)
    trained = {name: change for name, change in changes.items() if "tokens" in change.tensors}
    for name, change in trained.items():
        # PEFT lets the LM head follow the embedding's tokens, and not the reverse.
        embeds = any(part.kind == "embedding" for part in base.parts.get(name, ()))
        for tied in base.tied(name) if embeds else [name]:
            if base.is_used(tied) and (tied == name or tied not in trained):
                matrix = _with_tokens(new[tied] if tied in new else base.read(tied), change, config)
                new[tied] = _replaceable(change.tensors["tokens"], tied, base, matrix)
    return new


def _replaceable(saved: Saved, name: str, base: LoRATargets, tensor: Tensor) -> Tensor:
    if name not in base.vectors and name not in base.parts:
        raise saved.error(_FIXED)
    return tensor


def _fitted(saved: Saved, name: str, base: LoRATargets) -> Tensor:
    shape = base.names.shapes[name]
    tensor = saved.tensor
    is_longer = len(shape) == tensor.dim() == 2 and len(tensor) > shape[0]
    # Rows that the LM head lacks, such as LongLoRA's for padding, are never looked up: no prompt may have such ids.
    if is_longer and {part.kind for part in base.parts.get(name, ())} == {"embedding"}:
        return checked_values(saved._replace(tensor=tensor[: shape[0]]), shape)
    return checked_values(saved, shape)


def checked_values(saved: Saved, shape: tuple[int, ...], scaling: float = 1) -> Tensor:
    if (actual := tuple(saved.tensor.shape)) != shape:
        raise saved.error(f"has the shape {list(actual)}, where the model and the config give {list(shape)}")
    return _finite(saved, saved.tensor if saved.tensor.dtype in STORED_DTYPES else saved.tensor.float(), scaling)


def _finite(saved: Saved, tensor: Tensor, scaling: float = 1) -> Tensor:
    if not all(
        abs(float(end)) * max(abs(scaling), 1) <= _LARGEST for end in (tensor.aminmax() if tensor.numel() else ())
    ):
        raise saved.error("has or leads to values that are not finite")
    return tensor


def _with_tokens(matrix: Tensor, change: Change, config: PeftConfig) -> Tensor:
    rows = config.token_indices
    if isinstance(rows, Mapping):
        rows = next((indices for key, indices in rows.items() if change.names[0].endswith(key)), None)
    if not isinstance(rows, list | tuple) or not all(type(row) is int and 0 <= row < len(matrix) for row in rows):
        raise config.error(f"trainable_token_indices must list tokens of the model, from 0 to {len(matrix) - 1}")
    values = checked_values(change.tensors["tokens"], (len(rows), matrix.shape[1]))
    dtype = torch.promote_types(matrix.dtype, values.dtype)
    return matrix.to(dtype).index_copy(0, torch.tensor(rows, dtype=torch.int64), values.to(dtype))


def delta_of(
    name: str, change: Change | None, whole: Tensor | None, scaling: float | None, config: PeftConfig, base: LoRATargets
) -> LoRADelta | None:
    """For one matrix. `whole` is its replacement, and `scaling` overrides the config's. None if nothing changes."""
    tensors = {role: entry for role, entry in change.tensors.items() if role in _LORA} if change else {}
    if not base.is_used(name) or (not tensors and (whole is None or name not in base.parts)):
        return None
    kind = base.parts[name][0].kind if name in base.parts else None
    if whole is not None and kind == "transposed":
        whole = whole.t()
    if not tensors:
        return LoRADelta(whole)
    assert change
    on_weight = adapts_weight(name, kind, change, config, base)
    roles = _check_roles(name, kind, tensors, change, config, base, on_weight)
    names = [f"{module}.weight" for module in change.names] if on_weight else change.names  # for PEFT's patterns
    shape = base.names.shapes[name]
    width, depth = shape if kind == "linear" else shape[::-1]
    rank = config.rank(names)
    scaling = config.scaling(names) if scaling is None else scaling
    down = checked_values(tensors[roles[0]], (rank, depth))
    up = checked_values(tensors[roles[1]], (width, rank), scaling)
    bias = checked_values(tensors["up_bias"], (width,)).float() * scaling if "up_bias" in tensors else None
    head = base.parts[name][0].head
    scale = None
    if head and bias is not None and not head[0].takes_bias:
        raise tensors["up_bias"].error("needs expanded keys and values: load with disable_passes=['latent_attention']")
    if saved := tensors.get("magnitude"):
        own = (base.read(name) if whole is None else whole).float()
        as_linear = own if kind == "linear" or (kind == "transposed" and whole is not None) else own.t()
        norms = torch.addmm(as_linear, up.float(), down.float(), alpha=scaling).norm(dim=1)
        scale = _finite(saved, checked_values(saved, (width,)) / norms)
        whole = own if head else whole  # see `of_head`
    return LoRADelta(whole, down.t() if kind == "embedding" else down, up.t(), scale, bias, scaling)


def of_head(delta: LoRADelta, side: HeadRows, rows: slice) -> LoRADelta:
    """What a delta of MLA's expanding matrix does to one head, once that matrix is absorbed."""
    whole, scale, bias = (None if tensor is None else tensor[rows] for tensor in (delta.whole, delta.scale, delta.bias))
    up = None if delta.up is None else delta.up[:, rows]
    if not side.of_keys:
        return LoRADelta(whole, delta.down, up, scale, bias, delta.scaling)
    # Transposed, DoRA's scale comes first, and so is folded in. A bias shifts all scores alike, which changes nothing.
    factor = 1 if scale is None else scale
    whole = None if whole is None else whole.t() * factor
    down = None if up is None else up * factor
    return LoRADelta(whole, down, delta.down, scaling=delta.scaling)


def adapts_weight(name: str, kind: str | None, change: Change, config: PeftConfig, base: LoRATargets) -> bool:
    """Whether PEFT adds the delta to the weight itself. It does for MoE routers, which were once linear layers."""
    is_layer = isinstance(base.modules[name.rpartition(".")[0]], nn.Linear | nn.Embedding)
    return kind == "linear" and (config.targets_weight(change.names) or not is_layer)


def _check_roles(
    name: str,
    kind: str | None,
    tensors: Mapping[str, Saved],
    change: Change,
    config: PeftConfig,
    base: LoRATargets,
    on_weight: bool,
) -> list[str]:
    """The roles that the config calls for, A and B first. The file must have exactly these."""
    first = next(iter(tensors.values()))
    if config.targets_weight(change.names) and not on_weight:
        raise first.error("is for one of target_parameters that the model does not use as a linear layer's weight")
    if not on_weight and not takes_lora(base.modules[name.rpartition(".")[0]]):
        raise first.error(f"adapts {change.names[1]}, which is not a plain linear layer or embedding")
    if on_weight and (config.use_dora or config.lora_bias):
        raise first.error(f"adapts the bare weight of {change.names[1]}, where PEFT has no use_dora or lora_bias")
    if kind is None:
        raise first.error(_FIXED)
    targeted = config.targets(change.names) or config.targets_weight(change.names)
    if not targeted and not (config.ties_weights and len(base.names.tied[name]) > 1):
        raise first.error("is for a module that the config does not target, so PEFT would ignore it")
    roles = ["embedding_down", "embedding_up"] if kind == "embedding" else ["down", "up"]
    roles += ["magnitude"] * config.use_dora + ["up_bias"] * config.lora_bias
    if extra := [entry for role, entry in tensors.items() if role not in roles]:
        raise extra[0].error("does not fit the kind of module, or the config's use_dora and lora_bias")
    if missing := [role for role in roles if role not in tensors]:
        lacking = {"magnitude": "lora_magnitude_vector", "up_bias": "bias of lora_B"}.get(missing[0], "other matrix")
        raise first.error(f"lacks its {lacking}")
    return roles
