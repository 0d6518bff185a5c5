"""These are the quantization schemes of safetensors checkpoints. Each makes a decoder from one module's tensors.

Widths and groups are read from the tensors' shapes where those tell, since a config may override
them by module. Activations are not quantized as a scheme prescribes: see
docs/guides/quantization.md.
"""

import json
import math
from collections.abc import Callable

import torch
from torch import Tensor

from compile_engine.errors import UnsupportedModelError
from compile_engine.ops.quantization.weight_format import FLOATS, INT8, Codes, Factor, WeightFormat
from compile_engine.quant.bits import bit_stream
from compile_engine.quant.scheme_config import Config, values_of
from compile_engine.quant.scheme_parts import (
    Decoder,
    checked_scales,
    checked_words,
    fp4_decoder,
    infer_bits,
    infer_span,
    take_rows,
    zero_point_decoder,
)
from compile_engine.quant.weight import Rows

# The keys are the tensors' names within the module. A scheme pops those that it understands.
Tensors = dict[str, Tensor]
# A scheme also takes the module's input features. It returns None for a module that is not
# quantized.
Scheme = Callable[[Tensors, int, Config], Decoder | None]
_MODELOPT_BLOCK = 128


def unstacked(tensors: Tensors) -> list[Tensors]:
    """Splits the tensors of a stack of experts into each expert's."""
    return [dict(zip(tensors, slices, strict=True)) for slices in zip(*tensors.values(), strict=True)]


def _unquantized(tensors: Tensors, in_features: int, config: Config) -> None:
    return None


def _gptq(tensors: Tensors, in_features: int, config: Config) -> Decoder | None:
    if "qweight" not in tensors:
        return None
    words = checked_words(tensors.pop("qweight"))
    zero_words = checked_words(tensors.pop("qzeros"))
    scales = checked_scales(tensors.pop("scales"))
    bits = infer_bits(len(words), in_features, values_of(config, "bits"))
    if bits in (5, 6):
        raise UnsupportedModelError(f"GPTQ with {bits} bits is not supported: its writers pack it in different ways.")
    out_features = scales.shape[1]
    if words.shape[1] != out_features:
        raise ValueError("its codes and its scales differ in their output features")
    zero_points = _gptq_zero_points(zero_words, bits, out_features, config)
    span = infer_span(len(scales), in_features, values_of(config, "group_size"))
    needs_g_idx = config.get("desc_act") and not config.get("static_groups")
    group_of_feature = tensors.pop("g_idx") if needs_g_idx else tensors.pop("g_idx", None)
    return zero_point_decoder(
        bits=bits,
        read_codes=lambda rows: bit_stream(words.T[rows], bits)[:, :in_features],
        scales=scales.T,
        zero_points=zero_points.T,
        span=span,
        group_of_feature=group_of_feature,
    )


def _gptq_zero_points(words: Tensor, bits: int, out_features: int, config: Config) -> Tensor:
    """Returns `[groups, out]`. Version 2 stores the zero points as they are, and version 1 stores one less."""
    stored = bit_stream(words, bits)[:, :out_features]
    middle = 2 ** (bits - 1)
    if config.get("sym", True) and ((stored == middle).all() or (stored == middle - 1).all()):
        return torch.full_like(stored, middle)  # some files name the wrong version
    if config["checkpoint_format"] != "gptq":
        return stored
    if 32 % bits:
        return (stored + 1) & (2**bits - 1)
    # Version 1 subtracted in whole words, so a zero borrowed from its neighbor.
    one_in_each_field = sum(1 << shift for shift in range(0, 32, bits))
    return bit_stream(words + one_in_each_field, bits)[:, :out_features]


def _awq(tensors: Tensors, in_features: int, config: Config) -> Decoder | None:
    if "qweight" not in tensors:
        return None
    words = checked_words(tensors.pop("qweight"))
    zero_words = checked_words(tensors.pop("qzeros"))
    scales = checked_scales(tensors.pop("scales"))
    if not words.shape[1] * 8 == zero_words.shape[1] * 8 == scales.shape[1]:
        raise ValueError("its codes are not 4 bits in AWQ's GEMM packing")
    outputs = torch.arange(scales.shape[1])
    # A word holds eight outputs, of which the even ones come first.
    shifts = (outputs % 2 * 16 + outputs % 8 // 2 * 4).int()

    def nibbles(packed: Tensor, rows: Rows) -> Tensor:
        row_words = packed.T[outputs[rows] // 8]
        return ((row_words >> shifts[rows, None]) & 15).to(torch.uint8)

    span = infer_span(len(scales), in_features, values_of(config, "group_size"))
    return zero_point_decoder(
        bits=4,
        read_codes=lambda rows: nibbles(words, rows),
        scales=scales.T,
        zero_points=nibbles(zero_words, slice(None)),
        span=span,
    )


def _scaled_bytes(tensors: Tensors, in_features: int, config: Config) -> Decoder | None:
    """Reads FP8 or int8, with a scale for the tensor, or for each channel, group or block."""
    scale_name = "weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"
    if scale_name not in tensors:
        return None
    weight = tensors.pop("weight")
    scales = checked_scales(tensors.pop(scale_name))
    stored_zero_points = tensors.pop("weight_zero_point", None)
    if weight.dtype not in (torch.int8, torch.float8_e4m3fn):
        raise UnsupportedModelError(f"Scaled weights in {weight.dtype} are not supported: only int8 and FP8 E4M3.")
    out_features = len(weight)
    if scales.dim() < 2:
        if scales.numel() not in (1, out_features):  # as for the parts of a fused matrix, whose sizes may differ
            raise ValueError(f"its {scales.numel()} scales are neither one for the matrix nor one for each row")
        scales = scales.reshape(-1, 1)

    block_shapes = [*values_of(config, "weight_block_size"), *values_of(config, "block_structure")]
    rows_per_scale = infer_span(len(scales), out_features, (shape[0] for shape in block_shapes))
    stated_spans = [shape[1] for shape in block_shapes] + list(values_of(config, "group_size"))
    span = infer_span(scales.shape[1], in_features, stated_spans)
    if scale_name == "weight_scale_inv" and block_shapes and scales.numel() > 1:
        block_shape = block_shapes[0]
        if scales.shape != (-(-out_features // block_shape[0]), -(-in_features // block_shape[1])):
            raise ValueError(f"its scales do not fit blocks of {block_shape}")
    scale_rows = torch.arange(out_features) // rows_per_scale

    zero_points = None
    if stored_zero_points is not None and stored_zero_points.float().any():
        zero_points = stored_zero_points.reshape(scales.shape)
    is_int8 = weight.dtype == torch.int8
    weight_format = (INT8 if is_int8 else FLOATS)._replace(zero_points=zero_points is not None)

    def decode(rows: Rows) -> Codes:
        codes = take_rows(weight, rows)
        if is_int8:
            codes = codes.view(torch.uint8) ^ 128
        offset = None
        if zero_points is not None:
            offset = Factor(take_rows(zero_points, scale_rows[rows]), span)
        scale = Factor(take_rows(scales, scale_rows[rows]), span)
        return Codes(weight_format, codes, scale=scale, offset=offset)

    return Decoder(out_features, decode)


def _check_compressed_is_complete(tensors: Tensors, config: Config) -> None:
    """Raises if a matrix lacks its zero points or its order of groups. It would pass for one that needs none."""
    weight_settings = list(values_of(config.get("config_groups"), "weights"))
    if not weight_settings or "weight_scale" not in tensors:
        return
    if "weight_zero_point" not in tensors and all(group.get("symmetric") is False for group in weight_settings):
        raise ValueError("it is asymmetric, and has no weight_zero_point")
    act_orders = ("group", "dynamic", True)
    if "weight_g_idx" not in tensors and all(group.get("actorder") in act_orders for group in weight_settings):
        raise ValueError("its groups are in the order of activations, and it has no weight_g_idx")


def _compressed_tensors(tensors: Tensors, in_features: int, config: Config) -> Decoder | None:
    _check_compressed_is_complete(tensors, config)
    if "weight_packed" not in tensors:
        return _scaled_bytes(tensors, in_features, config)
    packed = tensors.pop("weight_packed")
    scales = tensors.pop("weight_scale")
    if packed.dtype == torch.uint8:
        return fp4_decoder(packed, scales, tensors.pop("weight_global_scale", None))
    bits = infer_bits(checked_words(packed).shape[1], in_features, values_of(config, "num_bits"))
    out_features = len(packed)
    scales = checked_scales(scales)
    if scales.numel() == 1:
        scales = scales.reshape(1, 1).expand(out_features, 1)

    # Codes are stored with half their range added. Packed zero points are too, and others are
    # signed.
    zero_points = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
    if (stored := tensors.pop("weight_zero_point", None)) is not None:
        if stored.dtype == torch.int32:
            zero_points = bit_stream(stored.T, bits)[:, :out_features].T
        else:
            zero_points = zero_points + stored.view(torch.uint8)
    if len(scales) != out_features:
        raise ValueError("its codes and its scales differ in their output features")
    return zero_point_decoder(
        bits=bits,
        read_codes=lambda rows: bit_stream(packed[rows], bits)[:, :in_features],
        scales=scales,
        zero_points=zero_points,
        span=infer_span(scales.shape[1], in_features, values_of(config, "group_size")),
        group_of_feature=tensors.pop("weight_g_idx", None),
    )


def _modelopt(tensors: Tensors, in_features: int, config: Config) -> Decoder | None:
    if "weight_scale_2" in tensors:
        multiplier = tensors.pop("weight_scale_2")
        return fp4_decoder(tensors.pop("weight"), tensors.pop("weight_scale"), global_scale=1 / multiplier.double())
    if "weight_scale" in tensors and tensors["weight_scale"].dim() == 4:  # [blocks, 1, blocks, 1]
        tensors["weight_scale"] = tensors["weight_scale"].squeeze((1, 3))
        config = {"weight_block_size": [_MODELOPT_BLOCK, _MODELOPT_BLOCK]}
    return _scaled_bytes(tensors, in_features, config)


def _mxfp4(tensors: Tensors, in_features: int, config: Config) -> Decoder | None:
    if "blocks" not in tensors:
        return None
    return fp4_decoder(tensors.pop("blocks").flatten(1), tensors.pop("scales"))


def _bitsandbytes(tensors: Tensors, in_features: int, config: Config) -> Decoder | None:
    state_names = [name for name in tensors if name.startswith("weight.quant_state.bitsandbytes__")]
    if not state_names:
        return None
    state = json.loads(bytes(tensors.pop(state_names[0]).tolist()))
    block_scales = tensors.pop("weight.absmax")
    if "weight.nested_absmax" in tensors:  # the scales are themselves quantized
        nested_blocks = torch.arange(len(block_scales)) // state["nested_blocksize"]
        nested_scales = tensors.pop("weight.nested_absmax")[nested_blocks]
        nested_levels = tensors.pop("weight.nested_quant_map")[block_scales.long()]
        block_scales = nested_levels * nested_scales + state["nested_offset"]
    packed = tensors.pop("weight").flatten().view(torch.uint8).view(-1, in_features // 2)
    out_features = len(packed)
    weight_format = WeightFormat(bits=4, levels=tuple(tensors.pop("weight.quant_map").tolist()))
    block_size = state["blocksize"]
    if (
        state["shape"] != [out_features, in_features]
        or len(weight_format.levels) != 16
        or len(block_scales) != -(-out_features * in_features // block_size)
    ):
        raise ValueError("its quant_state does not fit its tensors")
    span = math.gcd(block_size, in_features)  # blocks run on from one row to the next

    def decode(rows: Rows) -> Codes:
        row_starts = torch.arange(out_features)[rows, None] * in_features
        group_starts = row_starts + torch.arange(0, in_features, span)
        codes = torch.stack([packed[rows] >> 4, packed[rows] & 15], -1).flatten(1)
        scales = checked_scales(block_scales)[group_starts // block_size]
        return Codes(weight_format, codes, scale=Factor(scales, span))

    return Decoder(out_features, decode)


def _mlx(tensors: Tensors, in_features: int, config: Config) -> Decoder | None:
    if "scales" not in tensors:
        return None
    words = checked_words(tensors.pop("weight"))
    scales = tensors.pop("scales")
    offsets = tensors.pop("biases", None)
    bits = infer_bits(words.shape[1], in_features)
    span = infer_span(scales.shape[1], in_features)
    if offsets is None:
        if bits != 4 or span != 32:
            raise UnsupportedModelError(f"MLX's mode {config.get('mode')!r} is not supported: only affine and mxfp4.")
        return fp4_decoder(words.view(torch.uint8), scales)

    def decode(rows: Rows) -> Codes:
        scale = Factor(checked_scales(scales)[rows], span)
        offset = Factor(checked_scales(offsets)[rows], span)
        return Codes(WeightFormat(bits), bit_stream(words[rows], bits), scale=scale, offset=offset)

    return Decoder(len(words), decode)


_SCHEMES: dict[str, Scheme] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _scaled_bytes,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
    "mlx": _mlx,
}


def scheme_for(config: Config) -> Scheme:
    """Returns the scheme of a config that `checked_config` has returned. An empty config quantizes nothing."""
    if not config:
        return _unquantized
    return _SCHEMES[config["quant_method"]]
