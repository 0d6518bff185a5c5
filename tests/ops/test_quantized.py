"""The kernels for quantized weights, in every layout, against the plain formula."""

import pytest
import torch

from compile_engine import ops
from compile_engine.ops.quantization import matmul as quantized
from compile_engine.ops.quantization.layout import dequantize
from compile_engine.ops.quantization.weight_format import Codes, Factor, WeightFormat
from compile_engine.quant.weight import Matrix, QuantizedWeight
from tests.ops.cases import QUANTIZED, quantized_case

SEEDS = range(4 * len(QUANTIZED))
CLOSE = {"rtol": 0, "atol": 3e-5}


@pytest.mark.parametrize("seed", SEEDS)
def test_linear(seed):
    packed, values, sizes = quantized_case(seed)
    x = torch.randn(157, values.shape[1] + 3)[:, 3:]
    torch.testing.assert_close(dequantize(packed) / sizes[:, None], values / sizes[:, None], rtol=0, atol=1e-6)
    exact, rounded = (ops.quantized_linear(x, packed, len(values), int8) for int8 in (0, 1))
    torch.testing.assert_close(exact / sizes, x @ values.T / sizes, **CLOSE)
    for int8, out in enumerate((exact, rounded)):
        reference = quantized.quantized_linear_reference(x, packed, len(values), int8)
        torch.testing.assert_close(out / sizes, reference / sizes, **CLOSE)
        for count in (0, 1, 2, 3, 4, 5, 13):
            assert torch.equal(ops.quantized_linear(x[9 : 9 + count], packed, len(values), int8), out[9 : 9 + count])
    assert ((rounded - exact) / sizes).square().mean().sqrt() < 0.015


@pytest.mark.parametrize("seed", SEEDS[::3])
@pytest.mark.parametrize("int8", [0, 1])
def test_experts(seed, int8):
    packed, values, sizes = quantized_case(seed, experts=3)
    tokens = [1, 7, 300][seed % 3]
    x, ids = torch.randn(tokens, 1 + seed % 2, values.shape[2]), torch.randint(3, (tokens, 2))
    out = ops.quantized_expert_linear(x, packed, ids, len(sizes), int8)
    reference = quantized.quantized_expert_linear_reference(x, packed, ids, len(sizes), int8)
    torch.testing.assert_close(out / sizes, reference / sizes, **CLOSE)
    if not int8:
        torch.testing.assert_close(out / sizes, (values[ids] @ x[..., None])[..., 0] / sizes, **CLOSE)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_embedding(seed):
    packed, values, sizes = quantized_case(seed, parts=1)
    ids = torch.randint(len(values), (9,))
    for function in (ops.quantized_embedding, quantized.quantized_embedding_reference):
        torch.testing.assert_close(function(ids, packed, values.shape[1]) / sizes[0], values[ids] / sizes[0], **CLOSE)
    with pytest.raises(RuntimeError, match="out of range"):
        ops.quantized_embedding(torch.tensor([len(values)]), packed, values.shape[1])


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_the_largest_products_do_not_overflow_and_what_is_not_finite_stays_so(bits):
    codes, scales = torch.full((32, 64), 2**bits - 1, dtype=torch.uint8), torch.ones(32, 2)
    matrix = Matrix("", 32, 64, lambda rows: Codes(WeightFormat(bits), codes[rows], Factor(scales[rows], 32)))
    weight, x = QuantizedWeight([[matrix]]), torch.tensor([127.0, -127, 0, 1, 1])[:, None].repeat(1, 64)
    x[3, 5], x[4, 40] = torch.nan, torch.inf
    out = ops.quantized_linear(x, weight.pack(), 32, 1)
    assert out[:3, 0].tolist() == [64 * (2**bits - 1) * each for each in (127, -127, 0)]
    assert not out[3:].isfinite().any()


@pytest.mark.parametrize("largest", [31, 63, 127])
def test_the_largest_level_of_a_table_does_not_overflow(largest):
    table = WeightFormat(4, levels=(*range(15), largest))
    codes = torch.full((32, 64), 15, dtype=torch.uint8)
    scales = torch.ones(32, 4)
    weight = QuantizedWeight([[Matrix("", 32, 64, lambda rows: Codes(table, codes[rows], Factor(scales[rows], 16)))]])
    packed = weight.pack()
    for count in (1, 2, 14):
        assert (ops.quantized_linear(torch.full((count, 64), -127.0), packed, 32, 1) == -127 * 64 * largest).all()
