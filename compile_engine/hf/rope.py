"""A model's RoPE modules, the tables that transformers' own code gives for them, and the lengths that those allow."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.meta_model import text_modules
from compile_engine.runner.rope_cache import RopeTable

_PROBE_LENGTH = 8
# For a model whose config names no length.
_DEFAULT_LENGTH = 2048


@dataclass(frozen=True)
class RopeModule:
    """One table: a RoPE module, for one of its layer types. `paths` also lists the modules that are copies of it."""

    module: Any
    layer_type: str | None
    paths: tuple[str, ...]
    columns: str  # each pair's angle appears "once", in both "halves" of a head, or in "neighbours"

    @property
    def parameters(self) -> dict[str, Any]:
        parameters = getattr(getattr(self.module, "config", None), "rope_parameters", None) or {}
        return dict(parameters[self.layer_type] if self.layer_type else parameters)

    def rows(self, count: int, length: int) -> Tensor:
        """`[count, 2, pairs]`, the first rows for a sequence of `length`. Only some scalings depend on the length."""
        rows = _call(self.module, self.layer_type, torch.cat((torch.arange(count), torch.tensor([length - 1]))))[:count]
        return self._pairs(rows)

    def _pairs(self, rows: Tensor) -> Tensor:
        columns = {"once": slice(None), "halves": slice(rows.shape[-1] // 2), "neighbours": slice(0, None, 2)}
        return rows[..., columns[self.columns]]

    def axes(self) -> tuple[int, ...]:
        """Under M-RoPE, the axis that each pair takes its position from. Found by value, and else empty."""
        table = _call(self.module, self.layer_type, torch.arange(8 * _PROBE_LENGTH))
        for count in (3, 4):
            positions = torch.arange(count * 2 * _PROBE_LENGTH).view(count, -1)
            try:
                rows = _call(self.module, self.layer_type, positions)
                errors, axes = (table[positions] - rows).abs().amax((1, 2)).min(0)
            except (RuntimeError, IndexError, TypeError, ValueError):  # it takes another number of axes
                continue
            if errors.max() < 1e-5 and _columns(rows) == self.columns and axes.max() == count - 1:
                return tuple(self._pairs(axes).tolist())
        return ()


def cos_and_sin(output: Any) -> tuple[Tensor, Tensor]:
    """A RoPE module returns the two, or one complex tensor."""
    cos, sin = torch.view_as_real(output).unbind(-1) if isinstance(output, Tensor) else output
    return cos, sin


def _call(module: nn.Module, layer_type: str | None, positions: Tensor) -> Tensor:
    # On a copy, since `dynamic` and `longrope` modules remember their last length.
    extra = {"layer_type": layer_type} if layer_type else {}
    with torch.no_grad():
        output = copy.deepcopy(module)(torch.empty(0, dtype=torch.float32), positions[..., None, :], **extra)
    return torch.stack(cos_and_sin(output), -2).reshape(positions.shape[-1], 2, -1)


def find_rope_modules(meta_model: Any) -> list[RopeModule]:
    """Other ways to encode positions stay in the graph as they are."""
    rope_modules: dict[Any, RopeModule] = {}
    decoder = set(text_modules(meta_model))  # a vision tower has RoPE modules of its own
    for path, module in meta_model.named_modules():
        if module not in decoder:
            continue
        has_frequencies = any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))
        if not has_frequencies or list(inspect.signature(module.forward).parameters)[1:2] != ["position_ids"]:
            continue
        kinds = getattr(module, "rope_type", None)
        for layer_type in kinds if isinstance(kinds, dict) else [None]:
            try:
                rows = _call(module, layer_type, torch.arange(_PROBE_LENGTH))
            except (RuntimeError, IndexError, TypeError, ValueError):  # it wants positions on several axes
                continue
            rope = RopeModule(module, layer_type, (), _columns(rows))
            key = (type(module), layer_type, repr(rope.parameters), rows.numpy().tobytes())
            rope = rope_modules.get(key, rope)
            rope_modules[key] = replace(rope, paths=(*rope.paths, path))
    return list(rope_modules.values())


def _columns(rows: Tensor) -> str:
    if rows.shape[-1] % 2 == 0:
        if torch.equal(*rows.chunk(2, -1)):
            return "halves"
        if torch.equal(rows[..., ::2], rows[..., 1::2]):
            return "neighbours"
    return "once"


def build_rope_table(rope_modules: Sequence[RopeModule], length: int, max_rows: int) -> RopeTable:
    """No sequence that fits the KV pool needs more than `max_rows`."""
    rows = [rope.rows(min(length, max_rows), length).contiguous() for rope in rope_modules]
    return RopeTable.of(rows, length, "; ".join(map(_label, rope_modules)))


def _label(rope: RopeModule) -> str:
    given = rope.parameters
    numbers = [f"{name.removeprefix('rope_')} {given[name]:g}" for name in ("factor", "rope_theta") if given.get(name)]
    layer_type = f"{rope.layer_type}: " if rope.layer_type else ""
    return layer_type + ", ".join([given.get("rope_type", "default"), *numbers])


def check_rows_are_fixed(rope_modules: Sequence[RopeModule], table: RopeTable) -> None:
    for rope, rows in zip(rope_modules, table.rows, strict=True):
        if not torch.allclose(rows[:2], rope.rows(2, 2), rtol=0, atol=1e-6):
            raise UnsupportedModelError(f"The angles of {rope.paths[0]} depend on the length of the whole sequence.")


def named_length(config: Any) -> int | None:
    lengths = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "seq_length"))
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def trained_length(config: Any) -> int:
    return named_length(config) or _DEFAULT_LENGTH


def table_lengths(parameters: Mapping[str, Any], trained: int) -> tuple[int, ...]:
    """The longest sequence for each of the scaling's tables. The last is its limit.

    `dynamic` and `longrope` have two tables, and switch when a sequence outgrows the first.
    """
    kind = parameters.get("rope_type")
    factor = parameters.get("factor") or 1
    original = parameters.get("original_max_position_embeddings") or trained
    if kind == "dynamic":
        lengths = {trained, max(int(trained * factor), trained)}
    elif kind == "longrope":
        lengths = {original, max(int(original * factor), trained)}
    else:
        lengths = {max(int(original * factor), trained) if kind in ("linear", "yarn", "llama3") else trained}
    return tuple(sorted(lengths))


def own_table_lengths(config: Any, rope_modules: Sequence[RopeModule]) -> tuple[int, ...]:
    trained = trained_length(config)
    per_module = [table_lengths(rope.parameters, trained) for rope in rope_modules]
    # A layer type that is not scaled holds the others back, and llama3's factor is not a ratio of lengths.
    limit = min((lengths[-1] for lengths in per_module), default=trained)
    if any(rope.parameters.get("rope_type") == "llama3" for rope in rope_modules):
        limit = trained
    return (*sorted({lengths[0] for lengths in per_module if len(lengths) > 1 and lengths[0] < limit}), limit)


def capped_lengths(lengths: Sequence[int], max_model_len: int | None) -> tuple[int, ...]:
    limit = min(max_model_len or lengths[-1], lengths[-1])
    return (*(length for length in lengths if length < limit), limit)
