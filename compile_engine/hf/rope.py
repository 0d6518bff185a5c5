"""This module finds a model's RoPE modules, fills their tables by transformers' own code, and derives length limits."""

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
_DEFAULT_LENGTH = 2048  # This is for a model whose config names no length.
# A RoPE module raises one of these for positions with another number of axes than it takes.
_WRONG_AXES_ERRORS = (RuntimeError, IndexError, TypeError, ValueError)


@dataclass(frozen=True)
class RopeModule:
    """A RopeModule stands for one table: a model's rotary embedding, for one of its layer types."""

    module: Any
    layer_type: str | None
    paths: tuple[str, ...]  # These are the module's path, and those of its copies.
    # Each pair's angle appears "once", in both "halves" of a head, or in "neighbours".
    columns: str

    @property
    def parameters(self) -> dict[str, Any]:
        config = getattr(self.module, "config", None)
        parameters = getattr(config, "rope_parameters", None) or {}
        if self.layer_type:
            parameters = parameters[self.layer_type]
        return dict(parameters)

    def rows(self, count: int, length: int) -> Tensor:
        """Returns the first rows of the table for a sequence of `length` tokens, as `[count, 2, pairs]`."""
        # Some scalings depend on the length, which they take from the largest position.
        positions = torch.cat((torch.arange(count), torch.tensor([length - 1])))
        return self._one_column_a_pair(_cos_sin_rows(self.module, self.layer_type, positions)[:count])

    def axes(self) -> tuple[int, ...]:
        """Returns the M-RoPE axis that each pair takes its position from.

        Without M-RoPE, the result is empty. It gives each axis other positions, and sees which
        axis's row of the plain table each column equals.
        """
        plain_table = _cos_sin_rows(self.module, self.layer_type, torch.arange(8 * _PROBE_LENGTH))
        for num_axes in (3, 4):
            positions = torch.arange(num_axes * 2 * _PROBE_LENGTH).view(num_axes, -1)
            try:
                rows = _cos_sin_rows(self.module, self.layer_type, positions)
                errors_by_axis = (plain_table[positions] - rows).abs().amax((1, 2))
                errors, axes = errors_by_axis.min(0)
            except _WRONG_AXES_ERRORS:
                continue
            if errors.max() < 1e-5 and _column_layout(rows) == self.columns and axes.max() == num_axes - 1:
                return tuple(self._one_column_a_pair(axes).tolist())
        return ()

    def _one_column_a_pair(self, rows: Tensor) -> Tensor:
        if self.columns == "halves":
            return rows[..., : rows.shape[-1] // 2]
        if self.columns == "neighbours":
            return rows[..., ::2]
        return rows


def cos_and_sin(output: Any) -> tuple[Tensor, Tensor]:
    """Splits the output of a RoPE module, which is a pair of tensors or one complex tensor."""
    if isinstance(output, Tensor):
        output = torch.view_as_real(output).unbind(-1)
    cos, sin = output
    return cos, sin


def _cos_sin_rows(module: nn.Module, layer_type: str | None, positions: Tensor) -> Tensor:
    """Calls a RoPE module, and returns `[positions, 2, columns]`."""
    options = {"layer_type": layer_type} if layer_type else {}
    # `dynamic` and `longrope` modules remember their last length.
    fresh_module = copy.deepcopy(module)
    with torch.no_grad():
        output = fresh_module(torch.empty(0, dtype=torch.float32), positions[..., None, :], **options)
    return torch.stack(cos_and_sin(output), -2).reshape(positions.shape[-1], 2, -1)


def _column_layout(rows: Tensor) -> str:
    if rows.shape[-1] % 2 == 0:
        if torch.equal(*rows.chunk(2, -1)):
            return "halves"
        if torch.equal(rows[..., ::2], rows[..., 1::2]):
            return "neighbours"
    return "once"


def find_rope_modules(meta_model: Any) -> list[RopeModule]:
    """Returns the language model's distinct RoPE tables.

    Other encodings of positions stay in the graph as they are.
    """
    distinct: dict[Any, RopeModule] = {}
    decoder_modules = set(text_modules(meta_model))  # A vision tower has RoPE modules of its own.
    for path, module in meta_model.named_modules():
        if module not in decoder_modules or not _is_rotary_embedding(module):
            continue
        for layer_type in _layer_types(module):
            try:
                rows = _cos_sin_rows(module, layer_type, torch.arange(_PROBE_LENGTH))
            except _WRONG_AXES_ERRORS:
                continue
            rope = RopeModule(module, layer_type, paths=(), columns=_column_layout(rows))
            identity = (type(module), layer_type, repr(rope.parameters), rows.numpy().tobytes())
            first = distinct.get(identity, rope)
            distinct[identity] = replace(first, paths=(*first.paths, path))
    return list(distinct.values())


def _is_rotary_embedding(module: nn.Module) -> bool:
    if not any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False)):
        return False
    argument_names = list(inspect.signature(module.forward).parameters)
    return argument_names[1:2] == ["position_ids"]


def _layer_types(module: nn.Module) -> list[str | None]:
    rope_type = getattr(module, "rope_type", None)
    return list(rope_type) if isinstance(rope_type, dict) else [None]


def build_rope_table(rope_modules: Sequence[RopeModule], length: int, max_rows: int) -> RopeTable:
    """Builds the table for sequences of up to `length`.

    None that fits the KV pool needs more than `max_rows`.
    """
    rows = [rope.rows(min(length, max_rows), length).contiguous() for rope in rope_modules]
    return RopeTable.of(rows, length, "; ".join(map(_label, rope_modules)))


def _label(rope: RopeModule) -> str:
    """Describes a scaling, as in "full_attention: yarn, factor 4, theta 10000"."""
    parameters = rope.parameters
    parts = [parameters.get("rope_type", "default")]
    for name in ("factor", "rope_theta"):
        if parameters.get(name):
            parts.append(f"{name.removeprefix('rope_')} {parameters[name]:g}")
    prefix = f"{rope.layer_type}: " if rope.layer_type else ""
    return prefix + ", ".join(parts)


def check_rows_are_fixed(rope_modules: Sequence[RopeModule], table: RopeTable) -> None:
    """Refuses a model whose angles in a short sequence are not those of its first table."""
    for rope, rows in zip(rope_modules, table.rows, strict=True):
        if not torch.allclose(rows[:2], rope.rows(count=2, length=2), rtol=0, atol=1e-6):
            raise UnsupportedModelError(f"The angles of {rope.paths[0]} depend on the length of the whole sequence.")


def named_length(config: Any) -> int | None:
    """Returns the context length that the config states, under any of its usual names."""
    for name in ("max_position_embeddings", "max_seq_len", "seq_length"):
        length = getattr(config, name, None)
        if isinstance(length, int) and length > 0:
            return length
    return None


def trained_length(config: Any) -> int:
    return named_length(config) or _DEFAULT_LENGTH


def table_lengths(parameters: Mapping[str, Any], trained: int) -> tuple[int, ...]:
    """Returns the longest sequence for each of a scaling's tables. The last is the scaling's limit.

    `dynamic` and `longrope` have two tables, and switch when a sequence outgrows the first.
    """
    rope_type = parameters.get("rope_type")
    factor = parameters.get("factor") or 1
    original = parameters.get("original_max_position_embeddings") or trained
    if rope_type == "dynamic":
        lengths = {trained, max(int(trained * factor), trained)}
    elif rope_type == "longrope":
        lengths = {original, max(int(original * factor), trained)}
    elif rope_type in ("linear", "yarn", "llama3"):
        lengths = {max(int(original * factor), trained)}
    else:
        lengths = {trained}
    return tuple(sorted(lengths))


def own_table_lengths(config: Any, rope_modules: Sequence[RopeModule]) -> tuple[int, ...]:
    """Returns the `table_lengths` of a model as it comes, over all its RoPE modules."""
    trained = trained_length(config)
    lengths_by_module = [table_lengths(rope.parameters, trained) for rope in rope_modules]
    # A layer type that is not scaled holds the others back.
    limit = min((lengths[-1] for lengths in lengths_by_module), default=trained)
    # llama3's factor is not a ratio of lengths.
    if any(rope.parameters.get("rope_type") == "llama3" for rope in rope_modules):
        limit = trained
    switch_points = {lengths[0] for lengths in lengths_by_module if len(lengths) > 1}
    return _ending_at(sorted(switch_points), limit)


def capped_lengths(lengths: Sequence[int], max_model_len: int | None) -> tuple[int, ...]:
    """Returns the lengths of the tables that sequences of up to `max_model_len` tokens need."""
    return _ending_at(lengths, min(max_model_len or lengths[-1], lengths[-1]))


def _ending_at(lengths: Sequence[int], limit: int) -> tuple[int, ...]:
    shorter = [length for length in lengths if length < limit]
    return (*shorter, limit)
