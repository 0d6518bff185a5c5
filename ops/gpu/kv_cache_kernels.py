# mypy: disable-error-code="no-untyped-def"
"""These Triton functions write the paged KV cache, and find and dequantize what it holds.

A page is one head of one block. In 8 bits, its scales follow its codes: see
ops/quantization/kv_cache.py. An FP8 cache arrives as uint8 and is converted by its bits, since
sm_80 has no instructions for E4M3.
"""

import triton
import triton.language as tl

from compile_engine.metadata.plan import BLOCK_SIZE

BLOCK = tl.constexpr(BLOCK_SIZE)


@triton.jit
def page_start(cache, page, SIZE: tl.constexpr):
    SCALE_FEATURES: tl.constexpr = 4 if cache.dtype.element_ty.primitive_bitwidth == 8 else 0
    return cache + page * ((SIZE + SCALE_FEATURES) * BLOCK)


@triton.jit
def _scales_start(page, SIZE: tl.constexpr):
    return (page + SIZE * BLOCK).to(tl.pointer_type(tl.float32))


@triton.jit
def _to_fp8(x):
    """Returns the bits of the nearest E4M3 number. Below 1/64 those are subnormal, in steps of 1/512."""
    bits = tl.abs(x).to(tl.int32, bitcast=True)
    # This changes the exponent's bias from 127 to 7, and rounds the mantissa to three bits, with
    # ties to even.
    normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
    is_subnormal = tl.abs(x) < 1 / 64
    subnormal = tl.floor(tl.abs(x) * 512 + 0.5).to(tl.int32)
    return tl.where(is_subnormal, subnormal, normal) | tl.where(x < 0, 128, 0)


@triton.jit
def levels_of(codes):
    """Returns what the cache holds as numbers, before any scale.

    Read as float16, the bits of an E4M3 number are 1/256 of it. `load_scales` makes up for that.
    """
    if codes.dtype == tl.uint8:
        bits = codes.to(tl.int32)
        half_bits = (bits & 127) << 7 | (bits & 128) << 8
        levels = half_bits.to(tl.int16).to(tl.float16, bitcast=True)
    else:
        levels = codes
    return levels


@triton.jit
def load_scales(page, positions, mask, SIZE: tl.constexpr):
    CORRECTION: tl.constexpr = 256 if page.dtype.element_ty == tl.uint8 else 1
    return tl.load(_scales_start(page, SIZE) + positions % BLOCK, mask, 0.0) * CORRECTION


@triton.jit
def _store_head(page, offset, places, head, mask, SIZE: tl.constexpr):
    """Stores the head of the token at `offset` in its block. `places` are those of its features in the page."""
    if page.dtype.element_ty.primitive_bitwidth == 8:
        MAX_LEVEL: tl.constexpr = 127 if page.dtype.element_ty == tl.int8 else 448
        head = head.to(tl.float32)
        largest = tl.max(tl.abs(head), 0)
        # The sum is NaN if any feature is not finite, so that such a head stays so.
        tl.store(_scales_start(page, SIZE) + offset, largest / MAX_LEVEL + tl.sum(head * 0, 0))
        head *= MAX_LEVEL / tl.maximum(largest, 1e-30)
        head = tl.floor(head + 0.5) if page.dtype.element_ty == tl.int8 else _to_fp8(head)
    tl.store(page + places, head.to(page.dtype.element_ty), mask)


@triton.jit
def write_kv_kernel(
    key,
    value,
    key_cache,
    value_cache,
    slots,
    key_token_stride,
    key_head_stride,
    value_token_stride,
    value_head_stride,
    KV_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr,
    VALUE_PAD: tl.constexpr,
):
    """Writes one head of one token. The grid is (tokens, KV heads)."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    slot = tl.load(slots + token)
    if slot >= 0:
        page = slot // BLOCK * KV_HEADS + head
        offset = slot % BLOCK

        key_dims = tl.arange(0, KEY_PAD)
        key_row = key + token * key_token_stride + head * key_head_stride
        new_key = tl.load(key_row + key_dims, key_dims < KEY, 0.0)
        key_page = page_start(key_cache, page, KEY)
        _store_head(key_page, offset, key_dims * BLOCK + offset, new_key, key_dims < KEY, KEY)

        value_dims = tl.arange(0, VALUE_PAD)
        value_row = value + token * value_token_stride + head * value_head_stride
        new_value = tl.load(value_row + value_dims, value_dims < VALUE, 0.0)
        value_page = page_start(value_cache, page, VALUE)
        _store_head(value_page, offset, offset * VALUE + value_dims, new_value, value_dims < VALUE, VALUE)
