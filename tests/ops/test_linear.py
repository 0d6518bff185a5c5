import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compile_engine.ops import int8_linear, packed_embedding, packed_linear
from compile_engine.ops.linear import (
    pack,
    pack_into,
    packed_embedding_reference,
    packed_linear_reference,
    packed_shape,
    unpack,
)
from compile_engine.ops.quantization.int8 import int8_linear_reference, quantized, scales_of

dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@given(st.integers(1, 70), st.integers(1, 150), st.integers(1, 200), dtypes, st.booleans(), st.booleans())
def test_kernel_and_reference_equal_a_float32_matmul(rows, depth, columns, dtype, transposed, bf16):
    torch.manual_seed(0)
    x = torch.randn((depth, rows) if transposed else (rows, depth + 3), dtype=torch.bfloat16 if bf16 else None)
    x, weight = x.t() if transposed else x[:, 3:], torch.randn(columns, depth).to(dtype)
    expected = x.float() @ weight.float().t()
    for function in (packed_linear, packed_linear_reference):
        torch.testing.assert_close(function(x, pack(weight), columns), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_row_does_not_depend_on_its_batch(dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(700, 1536).to(dtype), pack(torch.randn(200, 1536).bfloat16())
    whole = packed_linear(x, weight, 200)
    torch.testing.assert_close(whole, packed_linear_reference(x, weight, 200), atol=1e-3, rtol=1e-5)
    for count in range(1, 14):
        assert torch.equal(packed_linear(x[-count:], weight, 200), whole[-count:])


@pytest.mark.parametrize("depth", [1, 33, 300])
def test_bfloat16_weights_meet_every_bit_of_a_float32_activation(depth):
    torch.manual_seed(0)
    x = torch.randn(20, depth) * torch.logspace(-20, 20, 20)[:, None]
    assert torch.equal(packed_linear(x, pack(torch.eye(depth).bfloat16()), depth), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_is_not_finite_stays_in_its_row_and_in_its_call(dtype):
    weight = pack(torch.ones(40, 45).bfloat16())
    packed_linear(torch.full((40, 600), torch.nan, dtype=dtype), pack(torch.ones(40, 600).bfloat16()), 40)
    x = torch.ones(3, 45, dtype=dtype)
    x[0, 44] = torch.inf
    x[2, 0] = torch.nan
    expected = torch.tensor([torch.inf, 45, torch.nan])[:, None].expand(3, 40)
    torch.testing.assert_close(packed_linear(x, weight, 40), expected, atol=0, rtol=0, equal_nan=True)


@given(st.lists(st.integers(1, 80), min_size=1, max_size=4))
def test_packing_in_parts_is_packing_the_whole(heights):
    parts = [torch.randn(height, 5) for height in heights]
    packed = pack_into(torch.full(packed_shape(sum(heights), 5), torch.nan), parts)
    assert torch.equal(unpack(packed, sum(heights)), torch.cat(parts))
    assert packed.isfinite().all()


@given(st.lists(st.integers(0, 69), min_size=1, max_size=20), dtypes)
def test_embedding(ids, dtype):
    table = torch.randn(70, 9).to(dtype)
    for function in (packed_embedding, packed_embedding_reference):
        assert torch.equal(function(torch.tensor(ids), pack(table), 70), table[ids].float())


def test_the_kernels_refuse_what_would_read_out_of_bounds():
    weight = pack(torch.randn(70, 9))
    with pytest.raises(RuntimeError, match="out of range"):
        packed_embedding(torch.tensor([70]), weight, 70)
    with pytest.raises(RuntimeError, match="does not fit"):
        packed_linear(torch.randn(2, 10), weight, 70)


@given(st.integers(1, 70), st.integers(1, 150), st.integers(1, 200))
def test_int8_linear_equals_a_matmul_with_the_dequantized_weight(rows, depth, columns):
    torch.manual_seed(0)
    x, matrix = torch.randn(rows, depth), torch.randn(columns, depth)
    values, scales = quantized(matrix), scales_of(matrix)
    assert ((values * scales[:, None] - matrix).abs() <= scales[:, None] * 0.501).all()
    for function in (int8_linear, int8_linear_reference):
        torch.testing.assert_close(function(x, pack(values), scales), x @ (values.t() * scales), atol=1e-4, rtol=1e-5)
