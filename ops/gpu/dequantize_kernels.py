# mypy: disable-error-code="no-untyped-def"
"""These Triton functions dequantize, in registers, one step of a matrix of ops/quantization/layout.py.

A step is 32 input features and a panel 32 output features. A lane is an output feature's place in
its panel.
"""

import triton
import triton.language as tl

from compile_engine.ops.quantization.layout import LEVELS_BYTES, Segment

# These are the places in `format_of`. A factor takes three: its dtype, its span and its offset in
# the panel.
_CODES_DTYPE = tl.constexpr(0)
_BITS = tl.constexpr(1)
_ZERO = tl.constexpr(2)
_HAS_ZERO_POINTS = tl.constexpr(3)
_HAS_LEVELS = tl.constexpr(4)
_CODES_OFFSET = tl.constexpr(5)
_SCALE = tl.constexpr(6)
_SUPER_SCALE = tl.constexpr(9)
_OFFSET = tl.constexpr(12)
_SUPER_OFFSET = tl.constexpr(15)
_LOW_BITS = tl.constexpr(18)
_HIGH_BITS = tl.constexpr(19)
_TOP_BIT = tl.constexpr(20)
_ENTRY_CODES = tl.constexpr(21)
_HIGH_WORD = tl.constexpr(22)  # the first of that section, as the next is of the top one
_TOP_WORD = tl.constexpr(23)
_CODEBOOK_OFFSET = tl.constexpr(LEVELS_BYTES)


def format_of(segment: Segment) -> tuple[int, ...]:
    """Returns what the kernels must know of a segment at compile time, which they take as FORMAT."""
    has_levels = int(segment.levels > 0)
    numbers = [segment.dtype, segment.bits, segment.zero, segment.zero_points, has_levels, segment.codes]
    for plane in segment.planes:
        numbers.extend(plane)
    numbers.extend(segment.narrowing)
    low_words, high_words, _ = segment.narrowing.section_words(segment.depth)
    numbers += [low_words, low_words + high_words] if segment.narrowing.is_used else [0, 0]
    return tuple(numbers)


@triton.jit
def _load_floats(address, index, DTYPE: tl.constexpr):
    """Loads values as float32. DTYPE is an index into layout.DTYPES.

    Float8 is widened by its bits, since sm_80 cannot convert it.
    """
    if DTYPE == 1:  # float32
        values = tl.load(address.to(tl.pointer_type(tl.float32)) + index)
    elif DTYPE == 2:  # float16
        values = tl.load(address.to(tl.pointer_type(tl.float16)) + index).to(tl.float32)
    elif DTYPE == 3:  # bfloat16
        bits = tl.load(address.to(tl.pointer_type(tl.int16)) + index).to(tl.int32)
        values = (bits << 16).to(tl.float32, bitcast=True)
    else:
        bits = tl.load(address + index).to(tl.int32)
        if DTYPE == 4:  # int8
            values = ((bits ^ 128) - 128).to(tl.float32)
        elif DTYPE == 5:  # uint8
            values = bits.to(tl.float32)
        elif DTYPE == 6:  # E4M3
            magnitude = bits & 127
            normal = ((magnitude << 20) + (120 << 23)).to(tl.float32, bitcast=True)
            is_subnormal = magnitude < 8
            subnormal = magnitude.to(tl.float32) / 512
            values = tl.where(is_subnormal, subnormal, tl.where(magnitude == 127, float("nan"), normal))
            values = tl.where(bits < 128, values, -values)
        else:  # E8M0
            values = (bits << 23).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _load_factor(panel, lanes, step_start, FORMAT: tl.constexpr, FACTOR: tl.constexpr):
    """Returns a factor for one step: one row if it holds for the whole step, or else a row for each input feature."""
    DTYPE: tl.constexpr = FORMAT[FACTOR]
    SPAN: tl.constexpr = FORMAT[FACTOR + 1]
    OFFSET: tl.constexpr = FORMAT[FACTOR + 2]
    ROWS: tl.constexpr = 32 if SPAN % 32 else 1
    depths = step_start + tl.arange(0, ROWS)[:, None]
    return _load_floats(panel + OFFSET, depths // SPAN * 32 + lanes, DTYPE)


@triton.jit
def _load_codes(codes_start, lanes, step_start, in_step, BITS: tl.constexpr):
    """Returns one step's integer codes. A quad takes 128 bytes, and below 8 bits several quads share them."""
    first_bytes = codes_start + step_start * (BITS * 4) + lanes * 4 + in_step % 4
    quads = in_step // 4
    if BITS == 8:
        codes = tl.load(first_bytes + quads * 128).to(tl.int32)
    else:
        nibble_pairs = tl.load(first_bytes + quads // 2 * 128).to(tl.int32)
        codes = (nibble_pairs >> (quads % 2 * 4)) & 15
        if BITS > 4:
            first_bits = quads * (BITS - 4)
            high_bits = tl.load(first_bytes + (4 + first_bits // 8) * 128).to(tl.int32) >> (first_bits % 8)
            codes |= (high_bits & ((1 << (BITS - 4)) - 1)) << 4
    return codes


@triton.jit
def _load_narrow_codes(codes_start, levels, lanes, step_start, in_step, FORMAT: tl.constexpr):
    """Returns one step's codes from the sections of ops/quantization/narrow.py."""
    stored = codes_start.to(tl.pointer_type(tl.int32)) + lanes
    depths = step_start + in_step
    words = depths // 8
    nibble_shifts = depths % 4 * 8 + depths // 4 % 2 * 4
    ENTRY_CODES: tl.constexpr = FORMAT[_ENTRY_CODES]
    HIGH_BITS: tl.constexpr = FORMAT[_HIGH_BITS]
    codes = tl.zeros_like(depths + lanes).to(tl.int32)
    if ENTRY_CODES:
        fields = depths // ENTRY_CODES
        indices = (tl.load(stored + fields // 4 * 32) >> (fields % 4 * 8)) & 255
        if HIGH_BITS:
            high_words = tl.load(stored + (FORMAT[_HIGH_WORD] + fields * HIGH_BITS // 32) * 32)
            indices |= ((high_words >> (fields * HIGH_BITS % 32)) & ((1 << HIGH_BITS) - 1)) << 8
        entries = tl.load((levels + _CODEBOOK_OFFSET).to(tl.pointer_type(tl.int32)) + indices)
        codes |= (entries >> (depths % 4 * 8 + depths % ENTRY_CODES // 4 * 4)) & 15
    elif FORMAT[_LOW_BITS]:
        codes |= (tl.load(stored + words // 2 * 32) >> (nibble_shifts + words % 2 * 2)) & 3
    if FORMAT[_TOP_BIT] >= 0:
        top_words = tl.load(stored + (FORMAT[_TOP_WORD] + words // 4) * 32)
        codes |= ((top_words >> (nibble_shifts + words % 4)) & 1) << FORMAT[_TOP_BIT]
    return codes


@triton.jit
def weights_of_step(levels, panel, lanes, step_start, FORMAT: tl.constexpr):
    """Returns the weights of one step, `[32, columns]`, in float32. `levels` points to the segment's table of them."""
    in_step = tl.arange(0, 32)[:, None]
    codes_start = panel + FORMAT[_CODES_OFFSET]
    if FORMAT[_BITS] == 0:
        weights = _load_floats(codes_start, (step_start + in_step) * 32 + lanes, FORMAT[_CODES_DTYPE])
    else:
        if FORMAT[_LOW_BITS] or FORMAT[_TOP_BIT] >= 0:
            codes = _load_narrow_codes(codes_start, levels, lanes, step_start, in_step, FORMAT)
        else:
            codes = _load_codes(codes_start, lanes, step_start, in_step, FORMAT[_BITS])
        if FORMAT[_HAS_LEVELS]:
            weights = tl.load(levels.to(tl.pointer_type(tl.float32)) + codes) - FORMAT[_ZERO]
        else:
            weights = codes.to(tl.float32) - FORMAT[_ZERO]

    # A factor that the matrix lacks has the dtype 0.
    if FORMAT[_HAS_ZERO_POINTS]:
        weights -= _load_factor(panel, lanes, step_start, FORMAT, _OFFSET)
    if FORMAT[_SCALE]:
        scale = _load_factor(panel, lanes, step_start, FORMAT, _SCALE)
        if FORMAT[_SUPER_SCALE]:
            scale *= _load_factor(panel, lanes, step_start, FORMAT, _SUPER_SCALE)
        weights *= scale
    if FORMAT[_OFFSET] and not FORMAT[_HAS_ZERO_POINTS]:
        offset = _load_factor(panel, lanes, step_start, FORMAT, _OFFSET)
        if FORMAT[_SUPER_OFFSET]:
            offset *= _load_factor(panel, lanes, step_start, FORMAT, _SUPER_OFFSET)
        weights += offset
    return weights


@triton.jit
def features_of_step(order, step_start, HAS_ORDER: tl.constexpr):
    """Returns the input feature that each code of one step multiplies. In an order, -1 is padding."""
    features = step_start + tl.arange(0, 32)
    if HAS_ORDER:
        features = tl.load(order.to(tl.pointer_type(tl.int32)) + features)
    return features
