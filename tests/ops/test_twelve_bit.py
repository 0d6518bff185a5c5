"""bfloat16 weights in 12 bits: every bit comes back, and the kernels give what they give at 16."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compile_engine.ops import packed_embedding, packed_linear
from compile_engine.ops.linear import pack, packed_linear_reference, unpack
from compile_engine.ops.twelve_bit import encode_into


def encoded(*parts):
    room = torch.empty(pack(torch.cat(parts)).nbytes, dtype=torch.uint8)
    return room[: encode_into(room, parts)]


def awkward(seed, rows, depth):
    """Channels of very different sizes, with outliers, zeros of both signs and subnormals."""
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(rows, depth, generator=generator) * torch.logspace(-6, 3, rows)[:, None]
    weight[1], weight[2] = 0, weight[2] * 1e-31
    weight[3, 5], weight[-1, -1] = weight[3, 5] * 1e3, 0
    weight[1, 0], weight[4, :4] = -0.0, torch.tensor([0, -0.0, 1e-39, -1e-20])
    return weight.bfloat16(), generator


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.sampled_from([(700, 100), (1024, 64), (531, 512)]))
def test_values(seed, shape):
    weight, generator = awkward(seed, *shape)
    packed = encoded(weight[:45], weight[45:50], weight[50:].t().contiguous().t())
    assert 0 < packed.nbytes < 0.82 * pack(weight).nbytes
    assert torch.equal(unpack(packed, len(weight)).view(torch.int16), weight.view(torch.int16))
    assert torch.equal(packed_embedding(torch.arange(len(weight)), packed, len(weight)), weight.float())
    x, plain = torch.randn(200, shape[1], generator=generator), pack(weight)
    for op, counts in ((packed_linear, [*range(1, 26), 96, 200]), (packed_linear_reference, [3])):
        for count in counts:
            assert torch.equal(op(x[:count], packed, len(weight)), op(x[:count], plain, len(weight)))


def test_a_pruned_matrix_keeps_its_16_bits():
    weight, _ = awkward(0, 1024, 256)
    weight[9, 9], weight[10, 10] = torch.inf, torch.nan
    assert torch.equal(unpack(encoded(weight), 1024).view(torch.int16), weight.view(torch.int16))
    weight[:, ::2] = 0
    assert not len(encoded(weight))
