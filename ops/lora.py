"""Multi-LoRA: each token's own adapter, applied to the result of a linear layer or an embedding.

A site's `index`, `[parts, slots, len(Entry._fields)]`, says where each slot's matrices are: a part is one of the
projections that were merged into the site. So an adapter of any rank and any choice of modules is only data, and takes
only the memory that it needs. On a GPU, all lie in one flat `arena`. A CPU reads them where they were loaded, in the
dtype they were saved in. From `counts`, on the host, a kernel learns whether the step has any adapter at all.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from compile_engine.metadata.step import Counts
from compile_engine.ops.registry import define, define_composite

STORED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def float_bits(number: float) -> int:
    return struct.unpack("i", struct.pack("f", number))[0]


def bits_float(bits: int) -> float:
    return struct.unpack("f", struct.pack("i", bits))[0]


class Entry(NamedTuple):
    """What one adapter does to the columns [start, start + width) of a site. The steps apply in the fields' order.

    From `whole` on, a field is 0 for none, an offset into the arena, or a `host_place`. `whole` and `down` are
    `[n, in]` for a linear layer, and `[vocabulary, n]` for an embedding.
    """

    start: int = 0
    width: int = 0
    rank: int = 0
    whole: int = 0  # a matrix that replaces the base model's
    down: int = 0  # LoRA's A, for the shrink
    up: int = 0  # [rank, width]: LoRA's B, transposed, for the expand
    scale: int = 0  # [width]: DoRA's magnitude over the norm. At a host place it is float32, as the bias is
    bias: int = 0  # [width]
    scaling: int = float_bits(1)  # of the shrink's result. Folded into a 16-bit B, it would round


PLACE_FIELDS = slice(Entry._fields.index("whole"), Entry._fields.index("scaling"))


def host_place(flat: Tensor, offsets: Tensor) -> Tensor:
    """Negated addresses, with the dtype in the lowest two bits. The caller keeps `flat` alive."""
    return -(flat.data_ptr() + offsets * flat.itemsize + STORED_DTYPES.index(flat.dtype))


def _stored(arena: Tensor, place: int, count: int) -> Tensor:
    if place > 0:
        return arena[place : place + count]
    dtype = STORED_DTYPES[-place & 3]
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(-place & ~3), dtype=dtype)


def _apply(
    out: Tensor, x: Tensor, arena: Tensor, index: Tensor, slots: Tensor, project: Callable[[Tensor, int, int], Tensor]
) -> None:
    for slot in set(slots.tolist()) - {0}:
        rows = (slots == slot).nonzero()[:, 0]
        for entry in (Entry(*fields) for fields in index[:, slot].tolist()):
            columns = slice(entry.start, entry.start + entry.width)
            width = entry.width
            result = project(x[rows], entry.whole, width) if entry.whole else out[rows, columns].float()
            if entry.rank:
                up = _stored(arena, entry.up, entry.rank * width).view(entry.rank, width)
                result += project(x[rows], entry.down, entry.rank) * bits_float(entry.scaling) @ up.float()
            if entry.scale:
                result *= _stored(arena, entry.scale, width)
            if entry.bias:
                result += _stored(arena, entry.bias, width)
            out[rows, columns] = result.to(out.dtype)


def add_lora_reference(out: Tensor, x: Tensor, arena: Tensor, index: Tensor, slots: Tensor, counts: Tensor) -> None:
    """`out [tokens, columns]` holds the base model's matmul of `x [tokens, in]`. Rows of slot 0 are left alone."""

    def project(rows: Tensor, place: int, count: int) -> Tensor:
        return rows.float() @ _stored(arena, place, count * x.shape[1]).view(count, -1).float().t()

    _apply(out, x, arena, index, slots, project)


def add_embedding_lora_reference(
    out: Tensor, ids: Tensor, arena: Tensor, index: Tensor, slots: Tensor, counts: Tensor
) -> None:
    """The same for `out` that was looked up by `ids [tokens]`."""

    def project(rows: Tensor, place: int, count: int) -> Tensor:
        return _stored(arena, place, (int(rows.max()) + 1) * count).view(-1, count)[rows].float()

    _apply(out, ids, arena, index, slots, project)


def add_expert_lora_reference(
    out: Tensor, x: Tensor, ids: Tensor, arena: Tensor, index: Tensor, slots: Tensor, counts: Tensor
) -> None:
    """The same for `out [tokens, k, columns]` from `expert_linear(x, _, ids)`. The site has a part for each expert."""
    add_lora_reference(*by_expert_and_slot(out, x, ids, arena, index, slots), counts)


def by_expert_and_slot(
    out: Tensor, x: Tensor, ids: Tensor, arena: Tensor, index: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """As one part with a row for each choice of each token, in which each expert's slots have numbers of their own."""
    own = (ids * index.shape[1] + slots[:, None]) * (slots[:, None] > 0)
    rows = x.expand(*ids.shape, -1).flatten(0, 1)
    return out.view(-1, out.shape[2]), rows, arena, index.view(1, -1, index.shape[2]), own.flatten()


def tile_rows(tokens: int) -> int:
    """A decode step has few tokens for each adapter. A prefill's tiles are large enough for Hopper's wgmma."""
    return 16 if tokens <= 256 else 64


def sort_by_slot_reference(slots: Tensor, counts: Tensor) -> Tensor:
    """`[tokens, 3]`: the tokens in the order of their slots, those slots, and where each tile begins in that order.

    A tile has up to `tile_rows` tokens of one slot, which is never 0. After the last one comes the number of tokens.
    """
    if not Counts(*counts.tolist()).adapter_rank:
        return slots.new_empty(len(slots), 3)
    (ordered, tokens) = slots.sort(stable=True)
    places = torch.arange(len(slots), device=slots.device)
    begins = ((places - torch.searchsorted(ordered, ordered)) % tile_rows(len(slots)) == 0) & (ordered > 0)
    return torch.stack((tokens, ordered, torch.searchsorted(begins.cumsum(0), places, right=True)), 1)


def add_sorted_lora_reference(
    out: Tensor, x: Tensor, arena: Tensor, index: Tensor, tiles: Tensor, counts: Tensor
) -> None:
    """`add_lora`, with what `sort_by_slot` has made of the slots."""
    if Counts(*counts.tolist()).adapter_rank:
        add_lora_reference(out, x, arena, index, tiles[tiles[:, 0].argsort(), 1], counts)


def select_by_slot_reference(stack: Tensor, slots: Tensor) -> Tensor:
    """Each token's version of a norm's weight or a bias. Until an adapter replaces one, `stack` has a single row."""
    return stack.index_select(0, slots.clamp(max=stack.shape[0] - 1))


def slots_by_head_reference(index: Tensor, slots: Tensor) -> Tensor:
    """For a site whose parts are the heads of one matmul: each head of each token's place in the flattened index."""
    starts = torch.arange(index.shape[0], device=slots.device) * index.shape[1]
    return ((starts + slots[:, None]) * (slots[:, None] > 0)).flatten()


_ARGUMENTS = "Tensor arena, Tensor index, Tensor adapter_slots, Tensor counts"
add_lora = define(f"add_lora(Tensor(a!) out, Tensor x, {_ARGUMENTS}) -> ()", add_lora_reference, lambda *args: None)
add_embedding_lora = define(
    f"add_embedding_lora(Tensor(a!) out, Tensor ids, {_ARGUMENTS}) -> ()",
    add_embedding_lora_reference,
    lambda *args: None,
)
add_expert_lora = define(
    f"add_expert_lora(Tensor(a!) out, Tensor x, Tensor ids, {_ARGUMENTS}) -> ()",
    add_expert_lora_reference,
    lambda *args: None,
)
sort_by_slot = define(
    "sort_by_slot(Tensor adapter_slots, Tensor counts) -> Tensor",
    sort_by_slot_reference,
    lambda slots, counts: slots.new_empty(slots.shape[0], 3),
    kernel=False,
)
add_sorted_lora = define(
    "add_sorted_lora(Tensor(a!) out, Tensor x, Tensor arena, Tensor index, Tensor tiles, Tensor counts) -> ()",
    add_sorted_lora_reference,
    lambda *args: None,
    kernel=False,
)
select_by_slot = define_composite(
    "select_by_slot(Tensor stack, Tensor adapter_slots) -> Tensor", select_by_slot_reference
)
slots_by_head = define_composite("slots_by_head(Tensor index, Tensor adapter_slots) -> Tensor", slots_by_head_reference)
