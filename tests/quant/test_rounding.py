"""The rounding of `quantization`, on real weights and on awkward ones."""

import gguf
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from compile_engine.quant.rounding import round_rows, rounded
from compile_engine.quant.weight import QuantizedWeight
from tests.models import SMOL


def error_of(weights, approximation):
    return float((approximation - weights).double().norm() / weights.double().norm())


def dequantized(weights, bits):
    return round_rows(weights, bits).dequantize(weights.shape[1])


@pytest.mark.parametrize("name", ["0.self_attn.q_proj", "11.mlp.down_proj", "29.mlp.up_proj"])
def test_4_bits_have_a_fifth_less_error_than_q4_0(name):
    with safe_open(hf_hub_download(SMOL, "model.safetensors"), "pt") as file:
        weights = file.get_tensor(f"model.layers.{name}.weight").float()
    kind = gguf.GGMLQuantizationType.Q4_0
    as_q4_0 = torch.from_numpy(gguf.dequantize(gguf.quantize(weights.numpy(), kind), kind))
    assert error_of(weights, dequantized(weights, 4)) < 0.8 * error_of(weights, as_q4_0)


def test_each_weight_gets_its_nearest_level():
    weights = torch.randn(8, 1024, generator=torch.Generator().manual_seed(0))
    codes = round_rows(weights, 4)
    scales = codes.scale.spread(1024) * codes.super_scale.spread(1024)
    distances = (scales[..., None] * torch.tensor(codes.format.levels) - weights[..., None]).abs()
    torch.testing.assert_close((codes.dequantize(1024) - weights).abs(), distances.amin(-1))


@pytest.mark.parametrize(("bits", "bound"), [(4, 0.075), (8, 0.006)])
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
@pytest.mark.parametrize("in_features", [7, 80, 600])
def test_any_size_and_any_width(bits, bound, size, in_features):
    weights = size * torch.randn(64, in_features, generator=torch.Generator().manual_seed(0))
    assert error_of(weights, dequantized(weights, bits)) < bound


@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_stay_zero_and_what_is_not_finite_stays_so(bits):
    weights = torch.ones(4, 64)
    weights[0] = 0
    weights[1, :32] = 0
    weights[2, 3] = torch.nan
    weights[3, 40] = torch.inf
    result = dequantized(weights, bits)
    torch.testing.assert_close(result[:2], weights[:2], atol=0, rtol=0.005)
    assert not result[2, 3].isfinite() and not result[3, 40].isfinite()


def test_an_outlier_leaves_the_rest_of_a_long_row_alone():
    weights = torch.randn(4, 1024, generator=torch.Generator().manual_seed(0))
    with_outliers = weights.clone()
    with_outliers[:, 0] = 1e4
    assert torch.equal(dequantized(with_outliers, 4)[:, 512:], dequantized(weights, 4)[:, 512:])


def test_4_bits_and_their_scales_take_hardly_more_than_q4_0():
    weight = QuantizedWeight.of_floats("", torch.randn(256, 2048)).map(lambda matrix: rounded(matrix, 4))
    assert 8 * weight.nbytes / (256 * 2048) < 4.55
