"""These ops apply each token's own LoRA adapter to the result of a linear layer or an embedding.

A site is one adapted matmul or lookup, and a part is one of the projections that were merged into
it. A site's `index`, `[parts, slots, len(Entry._fields)]`, says where each slot's matrices are. So
an adapter of any rank and any choice of modules is only data, and takes only the memory that it
needs. On a GPU, all matrices lie in one flat `arena`. A CPU reads them where they were loaded, in
the dtype they were saved in. From `counts`, which is on the host, a kernel learns whether the step
has any adapter at all.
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
    """An Entry says what one adapter does to the columns [start, start + width) of a site.

    The steps apply in the fields' order. The fields from `whole` to `bias` are places: 0 for none,
    an offset into the arena, or a `host_place`. `whole` and `down` are `[n, in]` for a linear
    layer, and `[vocabulary, n]` for an embedding.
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
    """Returns the negated addresses of these elements, with the dtype in the lowest two bits.

    The caller keeps `flat` alive.
    """
    addresses = flat.data_ptr() + offsets * flat.itemsize
    return -(addresses + STORED_DTYPES.index(flat.dtype))


def _values_at(arena: Tensor, place: int, count: int) -> Tensor:
    """Returns `count` values from a place, which is an offset into the arena or a `host_place`."""
    if place > 0:
        return arena[place : place + count]
    dtype = STORED_DTYPES[-place & 3]
    address = -place & ~3
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype)


def _apply_entries(
    out: Tensor,
    x: Tensor,
    arena: Tensor,
    index: Tensor,
    slots: Tensor,
    project: Callable[[Tensor, int, int], Tensor],
) -> None:
    """Applies each slot's entries to its rows. `project(inputs, place, width)` applies the matrix at a place."""
    for slot in set(slots.tolist()) - {0}:
        rows = (slots == slot).nonzero()[:, 0]
        for fields in index[:, slot].tolist():
            entry = Entry(*fields)
            width = entry.width
            columns = slice(entry.start, entry.start + width)
            result = out[rows, columns].float()
            if entry.whole:
                result = project(x[rows], entry.whole, width)
            if entry.rank:
                shrunk = project(x[rows], entry.down, entry.rank) * bits_float(entry.scaling)
                up = _values_at(arena, entry.up, entry.rank * width).view(entry.rank, width)
                result += shrunk @ up.float()
            if entry.scale:
                result *= _values_at(arena, entry.scale, width)
            if entry.bias:
                result += _values_at(arena, entry.bias, width)
            out[rows, columns] = result.to(out.dtype)


def add_lora_reference(out: Tensor, x: Tensor, arena: Tensor, index: Tensor, slots: Tensor, counts: Tensor) -> None:
    """Adapts `out [tokens, columns]`, the base model's matmul of `x [tokens, in]`. Rows of slot 0 are left alone."""

    def project(inputs: Tensor, place: int, width: int) -> Tensor:
        matrix = _values_at(arena, place, width * x.shape[1]).view(width, -1)
        return inputs.float() @ matrix.float().t()

    _apply_entries(out, x, arena, index, slots, project)


def add_embedding_lora_reference(
    out: Tensor, ids: Tensor, arena: Tensor, index: Tensor, slots: Tensor, counts: Tensor
) -> None:
    """Adapts `out [tokens, columns]`, the base model's embeddings of `ids [tokens]`."""

    def project(token_ids: Tensor, place: int, width: int) -> Tensor:
        num_rows = int(token_ids.max()) + 1
        table = _values_at(arena, place, num_rows * width).view(-1, width)
        return table[token_ids].float()

    _apply_entries(out, ids, arena, index, slots, project)


def add_expert_lora_reference(
    out: Tensor, x: Tensor, ids: Tensor, arena: Tensor, index: Tensor, slots: Tensor, counts: Tensor
) -> None:
    """Adapts `out [tokens, k, columns]`, the result of `expert_linear`. The site has a part for each expert."""
    add_lora_reference(*as_plain_site(out, x, ids, arena, index, slots), counts)


def as_plain_site(
    out: Tensor, x: Tensor, ids: Tensor, arena: Tensor, index: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Turns the arguments of `add_expert_lora` into those of `add_lora`, both without `counts`.

    The new site has one part, a row for each choice of each token, and a slot for each pair of an
    expert and a slot.
    """
    out_rows = out.view(-1, out.shape[2])
    x_rows = x.expand(*ids.shape, -1).flatten(0, 1)
    flat_index = index.view(1, -1, index.shape[2])
    flat_slots = _flat_slots(ids * index.shape[1], slots)
    return out_rows, x_rows, arena, flat_index, flat_slots


def _flat_slots(part_starts: Tensor, slots: Tensor) -> Tensor:
    """Returns each token's places in a flattened index, given where its parts begin. Slot 0 stays 0 in every part."""
    places = part_starts + slots[:, None]
    has_adapter = slots[:, None] > 0
    return (places * has_adapter).flatten()


def tile_rows(tokens: int) -> int:
    """Returns the tokens in a GPU tile.

    A decode step has few tokens for each adapter. A prefill's tiles are large enough for Hopper's
    wgmma.
    """
    return 16 if tokens <= 256 else 64


def sort_by_slot_reference(slots: Tensor, counts: Tensor) -> Tensor:
    """Returns `[tokens, 3]`: the tokens in the order of their slots, those slots, and where each tile begins.

    A tile has up to `tile_rows` tokens of one slot, which is never 0. The third column counts in
    the sorted order, and after the last tile it holds the number of tokens.
    """
    if not Counts(*counts.tolist()).adapter_rank:
        return slots.new_empty(len(slots), 3)
    sorted_slots, tokens = slots.sort(stable=True)
    places = torch.arange(len(slots), device=slots.device)
    places_in_slot = places - torch.searchsorted(sorted_slots, sorted_slots)
    begins_tile = (places_in_slot % tile_rows(len(slots)) == 0) & (sorted_slots > 0)
    tile_starts = torch.searchsorted(begins_tile.cumsum(0), places, right=True)
    return torch.stack((tokens, sorted_slots, tile_starts), 1)


def add_sorted_lora_reference(
    out: Tensor, x: Tensor, arena: Tensor, index: Tensor, tiles: Tensor, counts: Tensor
) -> None:
    """Computes `add_lora`, with the result of `sort_by_slot` in place of the slots."""
    if Counts(*counts.tolist()).adapter_rank:
        tokens, sorted_slots, _ = tiles.unbind(1)
        add_lora_reference(out, x, arena, index, sorted_slots[tokens.argsort()], counts)


def select_by_slot_reference(stack: Tensor, slots: Tensor) -> Tensor:
    """Returns each token's version of a norm's weight or a bias. `stack` has one row until an adapter replaces it."""
    return stack.index_select(0, slots.clamp(max=stack.shape[0] - 1))


def slots_by_head_reference(index: Tensor, slots: Tensor) -> Tensor:
    """Returns the place in the flattened index of each head of each token, for a site whose parts are heads."""
    head_starts = torch.arange(index.shape[0], device=slots.device) * index.shape[1]
    return _flat_slots(head_starts, slots)


_ARGUMENTS = "Tensor arena, Tensor index, Tensor adapter_slots, Tensor counts"
add_lora = define(
    f"add_lora(Tensor(a!) out, Tensor x, {_ARGUMENTS}) -> ()",
    add_lora_reference,
    lambda *args: None,
)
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
    "select_by_slot(Tensor stack, Tensor adapter_slots) -> Tensor",
    select_by_slot_reference,
)
slots_by_head = define_composite(
    "slots_by_head(Tensor index, Tensor adapter_slots) -> Tensor",
    slots_by_head_reference,
)
