"""A model's rotary modules, and the rows that transformers' own code gives for a table."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_PROBE_LENGTH = 8


@dataclass(frozen=True)
class RotarySite:
    """One table: a rotary module, for one of its layer types. `paths` also lists the modules that are copies of it."""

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
        width = rows.shape[-1]
        return rows[
            ..., {"once": slice(None), "halves": slice(width // 2), "neighbours": slice(0, None, 2)}[self.columns]
        ]


def cos_and_sin(output: Any) -> tuple[Tensor, Tensor]:
    """A rotary module returns the two, or one complex tensor."""
    cos, sin = torch.view_as_real(output).unbind(-1) if isinstance(output, Tensor) else output
    return cos, sin


def _call(module: nn.Module, layer_type: str | None, positions: Tensor) -> Tensor:
    # On a copy, since `dynamic` and `longrope` modules remember their last length.
    extra = {"layer_type": layer_type} if layer_type else {}
    with torch.no_grad():
        output = copy.deepcopy(module)(torch.empty(0, dtype=torch.float32), positions[None], **extra)
    return torch.stack(cos_and_sin(output), -2).reshape(len(positions), 2, -1)


def find_rotary_sites(skeleton: nn.Module) -> list[RotarySite]:
    """Other ways to encode positions stay in the graph as they are."""
    sites: dict[Any, RotarySite] = {}
    for path, module in skeleton.named_modules():
        has_frequencies = any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))
        if not has_frequencies or list(inspect.signature(module.forward).parameters)[1:2] != ["position_ids"]:
            continue
        kinds = getattr(module, "rope_type", None)
        for layer_type in kinds if isinstance(kinds, dict) else [None]:
            try:
                rows = _call(module, layer_type, torch.arange(_PROBE_LENGTH))
            except (RuntimeError, IndexError, TypeError, ValueError):  # it wants positions on several axes
                continue
            site = RotarySite(module, layer_type, (), _columns(rows))
            key = (type(module), layer_type, repr(site.parameters), rows.numpy().tobytes())
            site = sites.get(key, site)
            sites[key] = RotarySite(site.module, layer_type, (*site.paths, path), site.columns)
    return list(sites.values())


def _columns(rows: Tensor) -> str:
    if rows.shape[-1] % 2 == 0:
        if torch.equal(*rows.chunk(2, -1)):
            return "halves"
        if torch.equal(rows[..., ::2], rows[..., 1::2]):
            return "neighbours"
    return "once"
