"""The quantization schemes of safetensors checkpoints. Each decodes one module's tensors, given its input features.

Widths and groups are read from the tensors' shapes where those tell, since a config may override them by module.
Activations are not quantized as a scheme prescribes: see docs/quantization.md.
"""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_engine.errors import UnsupportedModelError
from compile_engine.ops.quantization.weight_format import (
    FLOATS,
    FP4,
    INT8,
    WHOLE_ROW,
    Codes,
    Factor,
    WeightFormat,
    grouped_order,
    take_columns,
)
from compile_engine.quant.bits import bit_stream, fields
from compile_engine.quant.ggml import mxfp4
from compile_engine.quant.scheme_config import Config, checked_config, values_of
from compile_engine.quant.weight import Rows

Tensors = dict[str, Tensor]  # by their names within the module. A scheme pops those that it understands
_SCALE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu)


class Decoder(NamedTuple):
    out_features: int
    decode: Callable[[Rows], Codes]


Scheme = Callable[[Tensors, int, Config], Decoder | None]  # None for a module that is not quantized


def _bits(words: int, count: int, stated: Iterator[Any]) -> int:
    """Of `count` fields in so many 32-bit words."""
    fitting = [
        bits for bits in (*stated, 4, 8, 2, 3, 5, 6) if bits in (2, 3, 4, 5, 6, 8) and -(-count * bits // 32) == words
    ]
    if not fitting:
        raise ValueError(f"{words} words do not hold {count} codes of 2 to 6 or 8 bits")
    return int(fitting[0])


def _span(groups: int, size: int, stated: Iterator[Any]) -> int:
    if groups == 1:
        return WHOLE_ROW
    fitting = [
        span for span in (*stated, size // groups) if type(span) is int and span > 0 and -(-size // span) == groups
    ]
    if not fitting:
        raise ValueError(f"{groups} scales do not fit {size} weights")
    return fitting[0]


def _scales(tensor: Tensor) -> Tensor:
    if tensor.dtype not in _SCALE_DTYPES:
        raise ValueError(f"its scales are {tensor.dtype}")
    return tensor


def _words(tensor: Tensor) -> Tensor:
    if tensor.dim() != 2 or tensor.dtype not in (torch.int32, torch.uint32):
        raise ValueError("its packed codes are no matrix of 32-bit words")
    return tensor.view(torch.int32)


def _rows(matrix: Tensor, rows: Rows) -> Tensor:
    return take_columns(matrix.T, rows).T if isinstance(rows, Tensor) else matrix[rows]


def _with_zero_points(
    bits: int, codes: Callable[[Rows], Tensor], scales: Tensor, zeros: Tensor, span: int, groups: Tensor | None
) -> Decoder:
    """`scales` and `zeros` are [out, groups]. `groups` is act-order's group for each input feature."""
    if zeros.shape != scales.shape:
        raise ValueError("its zero points do not fit its scales")
    shared = int(zeros[0, 0]) if (zeros == zeros[0, 0]).all() else None
    form = WeightFormat(max(bits, 4), shared or 0, zero_points=shared is None)
    order = None
    kept = None
    if groups is not None:
        if groups.dim() != 1 or groups.min() < 0 or groups.max() >= scales.shape[1]:
            raise ValueError("its g_idx names groups that it does not have")
        order, kept, span = grouped_order(groups.long(), span)

    def factor(values: Tensor) -> Factor:
        return Factor(values if kept is None else values[:, kept], span)

    def decode(rows: Rows) -> Codes:
        own = codes(rows)
        offset = factor(zeros[rows]) if shared is None else None
        if groups is not None and own.shape[1] != len(groups):
            raise ValueError("its g_idx does not fit its codes")
        return Codes(form, own if order is None else own[:, order], factor(scales[rows]), offset=offset, order=order)

    return Decoder(len(scales), decode)


def _gptq(tensors: Tensors, depth: int, config: Config) -> Decoder | None:
    if "qweight" not in tensors:
        return None
    words = _words(tensors.pop("qweight"))
    zero_words = _words(tensors.pop("qzeros"))
    scales = _scales(tensors.pop("scales"))
    bits = _bits(len(words), depth, values_of(config, "bits"))
    if bits in (5, 6):
        raise UnsupportedModelError(f"GPTQ with {bits} bits is not supported: its writers pack it in different ways.")
    if words.shape[1] != scales.shape[1]:
        raise ValueError("its codes and its scales differ in their output features")
    zeros = bit_stream(zero_words, bits)[:, : scales.shape[1]]
    middle = 2 ** (bits - 1)
    if config.get("sym", True) and ((zeros == middle).all() or (zeros == middle - 1).all()):
        zeros = torch.full_like(zeros, middle)  # some files name the wrong version
    elif config["checkpoint_format"] == "gptq":
        # Version 1 took one from each zero point, in whole words, so a zero borrowed from its neighbor.
        ones = sum(1 << shift for shift in range(0, 32, bits))
        added = bit_stream(zero_words + ones, bits) if 32 % bits == 0 else zeros + 1 & 2**bits - 1
        zeros = added[:, : scales.shape[1]]
    span = _span(len(scales), depth, values_of(config, "group_size"))
    groups = (
        tensors.pop("g_idx")
        if config.get("desc_act") and not config.get("static_groups")
        else tensors.pop("g_idx", None)
    )
    return _with_zero_points(
        bits, lambda rows: bit_stream(words.T[rows], bits)[:, :depth], scales.T, zeros.T, span, groups
    )


def _awq(tensors: Tensors, depth: int, config: Config) -> Decoder | None:
    if "qweight" not in tensors:
        return None
    words = _words(tensors.pop("qweight"))
    zero_words = _words(tensors.pop("qzeros"))
    scales = _scales(tensors.pop("scales"))
    if not words.shape[1] * 8 == zero_words.shape[1] * 8 == scales.shape[1]:
        raise ValueError("its codes are not 4 bits in AWQ's GEMM packing")
    outputs = torch.arange(scales.shape[1])
    shifts = (outputs % 2 * 16 + outputs % 8 // 2 * 4).int()  # the even outputs of a word come first

    def nibbles(packed: Tensor, rows: Rows) -> Tensor:
        return (packed.T[outputs[rows] // 8] >> shifts[rows, None] & 15).to(torch.uint8)

    span = _span(len(scales), depth, values_of(config, "group_size"))
    return _with_zero_points(
        4, lambda rows: nibbles(words, rows), scales.T, nibbles(zero_words, slice(None)), span, None
    )


def _bytes(tensors: Tensors, depth: int, config: Config) -> Decoder | None:
    """FP8 or int8, with a scale for the tensor, or for each channel, group or block."""
    name = next((name for name in ("weight_scale_inv", "weight_scale") if name in tensors), None)
    if name is None:
        return None
    weight = tensors.pop("weight")
    scales = _scales(tensors.pop(name))
    zeros = tensors.pop("weight_zero_point", None)
    if weight.dtype not in (torch.int8, torch.float8_e4m3fn):
        raise UnsupportedModelError(f"Scaled weights in {weight.dtype} are not supported: only int8 and FP8 E4M3.")
    if scales.dim() < 2:
        if scales.numel() not in (1, len(weight)):  # as for the parts of a fused matrix, whose sizes may differ
            raise ValueError(f"its {scales.numel()} scales are neither one for the matrix nor one for each row")
        scales = scales.reshape(-1, 1)
    blocks = [*values_of(config, "weight_block_size"), *values_of(config, "block_structure")]
    height = _span(len(scales), len(weight), (block[0] for block in blocks))
    span = _span(scales.shape[1], depth, iter([*(block[1] for block in blocks), *values_of(config, "group_size")]))
    if (
        name == "weight_scale_inv"
        and blocks
        and scales.numel() > 1
        and scales.shape != (-(-len(weight) // blocks[0][0]), -(-depth // blocks[0][1]))
    ):
        raise ValueError(f"its scales do not fit blocks of {blocks[0]}")
    owners = torch.arange(len(weight)) // height
    is_int = weight.dtype == torch.int8
    zeros = zeros.reshape(scales.shape) if zeros is not None and zeros.float().any() else None

    def decode(rows: Rows) -> Codes:
        codes = _rows(weight, rows)
        offset = None if zeros is None else Factor(_rows(zeros, owners[rows]), span)
        form = (INT8 if is_int else FLOATS)._replace(zero_points=zeros is not None)
        scale = Factor(_rows(scales, owners[rows]), span)
        return Codes(form, codes.view(torch.uint8) ^ 128 if is_int else codes, scale, offset=offset)

    return Decoder(len(weight), decode)


def _fp4(packed: Tensor, scales: Tensor, divisor: Tensor | None) -> Decoder:
    """MXFP4, or with a global scale NVFP4."""
    is_exponent = scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
    if packed.dtype != torch.uint8 or len(scales) != len(packed) or (divisor is None and not is_exponent):
        raise ValueError("its 4-bit floats or their scales have the wrong dtype or shape")
    if divisor is None:
        return Decoder(len(packed), lambda rows: mxfp4(fields(packed[rows], 4), _rows(scales, rows)))
    factor = (0.5 / divisor.float()).reshape(1, 1).expand(len(packed), 1)

    def decode(rows: Rows) -> Codes:
        scale = Factor(_rows(_scales(scales), rows), 16)
        return Codes(FP4, fields(packed[rows], 4), scale, Factor(factor[rows], WHOLE_ROW))

    return Decoder(len(packed), decode)


def _check_compressed_is_whole(tensors: Tensors, config: Config) -> None:
    """Without its zero points or its order of groups, a matrix would pass for one that needs none."""
    stated = list(values_of(config.get("config_groups"), "weights"))
    if not stated or "weight_scale" not in tensors:
        return
    if "weight_zero_point" not in tensors and all(args.get("symmetric") is False for args in stated):
        raise ValueError("it is asymmetric, and has no weight_zero_point")
    if "weight_g_idx" not in tensors and all(args.get("actorder") in ("group", "dynamic", True) for args in stated):
        raise ValueError("its groups are in the order of activations, and it has no weight_g_idx")


def _compressed(tensors: Tensors, depth: int, config: Config) -> Decoder | None:
    _check_compressed_is_whole(tensors, config)
    if "weight_packed" not in tensors:
        return _bytes(tensors, depth, config)
    packed = tensors.pop("weight_packed")
    scales = tensors.pop("weight_scale")
    if packed.dtype == torch.uint8:
        return _fp4(packed, scales, tensors.pop("weight_global_scale", None))
    bits = _bits(_words(packed).shape[1], depth, values_of(config, "num_bits"))
    scales = _scales(scales).reshape(1, 1).expand(len(packed), 1) if scales.numel() == 1 else _scales(scales)
    zeros = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
    if (given := tensors.pop("weight_zero_point", None)) is not None:
        is_packed = given.dtype == torch.int32
        zeros = bit_stream(given.T, bits)[:, : len(packed)].T if is_packed else zeros + given.view(torch.uint8)
    if len(scales) != len(packed):
        raise ValueError("its codes and its scales differ in their output features")
    span = _span(scales.shape[1], depth, values_of(config, "group_size"))
    groups = tensors.pop("weight_g_idx", None)
    return _with_zero_points(bits, lambda rows: bit_stream(packed[rows], bits)[:, :depth], scales, zeros, span, groups)


def _mxfp4(tensors: Tensors, depth: int, config: Config) -> Decoder | None:
    return _fp4(tensors.pop("blocks").flatten(1), tensors.pop("scales"), None) if "blocks" in tensors else None


def _bitsandbytes(tensors: Tensors, depth: int, config: Config) -> Decoder | None:
    name = next((name for name in tensors if name.startswith("weight.quant_state.bitsandbytes__")), None)
    if name is None:
        return None
    state = json.loads(bytes(tensors.pop(name).tolist()))
    maxima = tensors.pop("weight.absmax")
    if "weight.nested_absmax" in tensors:  # double quantization
        outer = tensors.pop("weight.nested_absmax")[torch.arange(len(maxima)) // state["nested_blocksize"]]
        maxima = tensors.pop("weight.nested_quant_map")[maxima.long()] * outer + state["nested_offset"]
    packed = tensors.pop("weight").flatten().view(torch.uint8).view(-1, depth // 2)
    form = WeightFormat(4, levels=tuple(tensors.pop("weight.quant_map").tolist()))
    size = state["blocksize"]
    if (
        state["shape"] != [len(packed), depth]
        or len(form.levels) != 16
        or len(maxima) != -(-len(packed) * depth // size)
    ):
        raise ValueError("its quant_state does not fit its tensors")
    span = math.gcd(size, depth)  # blocks run on from one row to the next

    def decode(rows: Rows) -> Codes:
        starts = torch.arange(len(packed))[rows, None] * depth + torch.arange(0, depth, span)
        codes = torch.stack([packed[rows] >> 4, packed[rows] & 15], -1).flatten(1)
        return Codes(form, codes, Factor(_scales(maxima)[starts // size], span))

    return Decoder(len(packed), decode)


def _mlx(tensors: Tensors, depth: int, config: Config) -> Decoder | None:
    if "scales" not in tensors:
        return None
    words = _words(tensors.pop("weight"))
    scales = tensors.pop("scales")
    offsets = tensors.pop("biases", None)
    bits = _bits(words.shape[1], depth, iter(()))
    span = _span(scales.shape[1], depth, iter(()))
    if offsets is None:
        if (bits, span) != (4, 32):
            raise UnsupportedModelError(f"MLX's mode {config.get('mode')!r} is not supported: only affine and mxfp4.")
        return _fp4(words.view(torch.uint8), scales, None)

    def decode(rows: Rows) -> Codes:
        scale, offset = (Factor(_scales(values)[rows], span) for values in (scales, offsets))
        return Codes(WeightFormat(max(bits, 4)), bit_stream(words[rows], bits), scale, offset=offset)

    return Decoder(len(words), decode)


_SCHEMES: dict[str, Scheme] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed,
    "fp8": _bytes,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
    "mlx": _mlx,
}


def scheme_for(config: Config) -> Scheme:
    """Returns the config's scheme, which takes what `checked_config` makes of it. Refuses what is not supported."""
    return _SCHEMES[checked_config(config)["quant_method"]]
