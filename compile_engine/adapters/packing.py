"""An adapter's weights in the form in which a slot takes them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from compile_engine.adapters.base import BaseModel
from compile_engine.adapters.changes import read_changes
from compile_engine.adapters.saved import SavedAdapter
from compile_engine.adapters.settings import LoraSettings
from compile_engine.adapters.updates import Update, replacements, update_of
from compile_engine.errors import AdapterError
from compile_engine.ops.lora import Entry
from compile_engine.runner.memory import untouched

ALIGNMENT = 16  # numbers; also what keeps every offset above 0


@dataclass(frozen=True, eq=False)
class PackedAdapter:
    key: bytes  # a hash of all the rest
    matrices: Tensor  # flat
    entries: Tensor  # [parts of all sites, fields of Entry], with offsets into `matrices`
    vectors: Mapping[str, Tensor]
    rank: int  # the largest

    @property
    def nbytes(self) -> int:
        return self.matrices.nbytes + sum(each.nbytes for each in self.vectors.values())


@torch.no_grad()
def pack_adapter(saved: SavedAdapter, settings: LoraSettings, base: BaseModel) -> PackedAdapter:
    changes = read_changes(saved, settings, base.names)
    if not any(base.is_used(each) for name in changes for each in base.names.tied[name]):
        raise AdapterError(f"{saved.files[0].label} changes only weights that text never meets, like {min(changes)}.")
    new = replacements(changes, settings, base)
    updates = {}
    for name in sorted({*changes, *new}):
        scaling = saved.scalings.get(name.rpartition(".")[0])
        if update := update_of(name, changes.get(name), new.get(name), scaling, settings, base):
            updates[name] = update
    matrices, entries = _lay_out(updates, base)
    vectors = {name: new[name].clone() for name in sorted(new) if name in base.vectors}
    digest = hashlib.sha256(repr(list(vectors)).encode())
    for each in (matrices, entries, *vectors.values()):
        digest.update(each.numpy().data)
    rank = max((len(each.up) for each in updates.values() if each.up is not None), default=0)
    return PackedAdapter(digest.digest(), matrices, entries, vectors, rank)


def _lay_out(updates: Mapping[str, Update], base: BaseModel) -> tuple[Tensor, Tensor]:
    """In the order of use, with each `up` just after its `down`."""
    entries = [Entry()] * base.num_parts
    placed: dict[int, Tensor] = {}
    end = ALIGNMENT
    for name in sorted(updates, key=lambda each: base.parts[each][0].row):
        update, offsets = updates[name], {}
        for field, tensor in update._asdict().items():
            if tensor is None:
                continue
            # A head and the embedding that is tied to it.
            twins = (at for at, each in placed.items() if each.shape == tensor.shape and torch.equal(each, tensor))
            offsets[field] = next(twins, end) if field == "whole" else end
            if offsets[field] == end:
                placed[end] = tensor
                end += -(-tensor.numel() // ALIGNMENT) * ALIGNMENT
        rank = 0 if update.up is None else len(update.up)
        for part in base.parts[name]:
            width = base.names.shapes[name][0 if part.kind == "linear" else 1]
            entries[part.row] = Entry(part.start, width, rank, **offsets)
    matrices = untouched([end], torch.float32)
    for offset, tensor in placed.items():
        matrices[offset : offset + tensor.numel()].view(tensor.shape).copy_(tensor)
    return matrices, torch.tensor(entries, dtype=torch.int64).view(-1, len(Entry._fields))
