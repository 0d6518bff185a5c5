"""These ops are linear layers and embeddings on weights that are packed in panels.

A weight `[out, in]` is stored as `[ceil(out / PANEL), in, PANEL]`, in the checkpoint's dtype. A
kernel then reads it in one sequential stream and upcasts it in registers, so 16-bit weights halve
the traffic and lose nothing.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from compile_engine.ops.registry import define
from compile_engine.ops.twelve_bit import PANEL as PANEL
from compile_engine.ops.twelve_bit import decoded


def packed_shape(out_features: int, in_features: int) -> tuple[int, int, int]:
    return (-(-out_features // PANEL), in_features, PANEL)


def pack_into(packed: Tensor, weights: Iterable[Tensor]) -> Tensor:
    """Fills `packed` with the concatenation of `weights`, each `[out, in]`, without making that concatenation."""
    rows = packed.transpose(1, 2)  # [panels, PANEL, in]
    num_written = 0
    for weight in weights:
        while len(weight):
            panel, offset = divmod(num_written, PANEL)
            if offset == 0 and len(weight) >= PANEL:
                num_panels = len(weight) // PANEL
                num_rows = num_panels * PANEL
                rows[panel : panel + num_panels] = weight[:num_rows].unflatten(0, (num_panels, PANEL))
            else:
                num_rows = min(PANEL - offset, len(weight))
                rows[panel, offset : offset + num_rows] = weight[:num_rows]
            weight = weight[num_rows:]
            num_written += num_rows
    if num_written % PANEL:
        rows[-1, num_written % PANEL :] = 0
    return packed


def pack(weight: Tensor) -> Tensor:
    return pack_into(weight.new_empty(packed_shape(*weight.shape)), [weight])


def unpack(packed: Tensor, out_features: int) -> Tensor:
    return decoded(packed).mT.flatten(-3, -2)[..., :out_features, :]


def packed_linear_reference(x: Tensor, weight: Tensor, out_features: int) -> Tensor:
    """Returns `x [rows, in] @ unpack(weight).T`, in float32. A bias is a separate node, which Inductor fuses onwards.

    Where `x` too is in bfloat16, the kernel uses the CPU's bfloat16 instructions, if it has any.
    """
    by_panel = torch.matmul(x.float(), decoded(weight).float())  # [panels, rows, PANEL]
    padded = by_panel.transpose(0, 1).flatten(1)
    return padded[:, :out_features].contiguous()


def packed_embedding_reference(ids: Tensor, weight: Tensor, num_embeddings: int) -> Tensor:
    """Returns rows of the unpacked weight, in float32, so an embedding and a tied LM head can share one copy."""
    return decoded(weight)[ids // PANEL, :, ids % PANEL].float()


packed_linear = define(
    "packed_linear(Tensor x, Tensor weight, int out_features) -> Tensor",
    packed_linear_reference,
    lambda x, weight, out_features: x.new_empty(x.shape[0], out_features, dtype=torch.float32),
)
packed_embedding = define(
    "packed_embedding(Tensor ids, Tensor weight, int num_embeddings) -> Tensor",
    packed_embedding_reference,
    lambda ids, weight, num_embeddings: weight.new_empty(ids.shape[0], weight.shape[1], dtype=torch.float32),
)
