"""Random arguments for the ops, with the result that the plain formula gives."""

import random

import torch

from compile_engine.metadata.builder import MetadataBuilder
from compile_engine.metadata.plan import BLOCK_SIZE, Chunk, StepPlan
from compile_engine.metadata.step import Counts
from compile_engine.ops.attention import key_block_shape, value_block_shape
from compile_engine.ops.lora import Entry, float_bits
from compile_engine.ops.quantization.kv_cache import hadamard, quantized_heads, scale_features
from compile_engine.ops.quantization.weight_format import (
    FLOATS,
    FP4,
    INT8,
    WHOLE_ROW,
    Codebook,
    Codes,
    Factor,
    WeightFormat,
    as_integers,
)
from compile_engine.quant.weight import Matrix, QuantizedWeight
from compile_engine.scheduler.block_pool import blocks_for

# A 16-bit result is rounded, and so are the weights of its sums: four units in the last place.
CLOSE = {half: dict.fromkeys(("atol", "rtol"), 4 * torch.finfo(half).eps) for half in (torch.float16, torch.bfloat16)}
CLOSE[torch.float32] = {"atol": 2e-5, "rtol": 1e-4}


def lora_case(rng, tokens, embedding, widths=(1, 16, 70, 200, 4200), slots=4, dtype=torch.float32):
    """Each slot has its own rank and its own steps for each of a few merged parts."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    depth, parts = rng.choice([5, 32, 83, 600]), rng.choices(widths, k=1 if embedding else rng.randint(1, 3))
    pieces = [torch.zeros(16)]

    def stored(*shape):
        offset = sum(map(len, pieces))
        values = (torch.randn(shape, generator=generator) / max(3, shape[-1] ** 0.5 * (len(shape) - 1))).to(dtype)
        pieces.extend((values.flatten(), torch.zeros(-values.numel() % 16)))
        return offset, values.double()

    def project(count):
        offset, matrix = stored(depth, count) if embedding else stored(count, depth)
        return offset, matrix[x] if embedding else x.double() @ matrix.t()

    x = torch.randint(depth, (tokens,), generator=generator)
    x = x if embedding else torch.randn(tokens, depth + 3, generator=generator).to(dtype)[:, :depth]
    owners = torch.randint(slots, (tokens,), generator=generator)
    out = torch.randn(tokens, sum(parts), generator=generator).to(dtype)
    expected, index = out.double(), torch.zeros(len(parts), slots, len(Entry._fields), dtype=torch.int64)
    for part, slot in ((part, slot) for part in range(len(parts)) for slot in range(1, slots) if rng.random() < 0.8):
        start, width, rank = sum(parts[:part]), parts[part], rng.choice([0, 1, 7, 16, 33])
        fields, result = {}, out[:, start : start + width].double()
        if rng.random() < 0.3:
            fields["whole"], result = project(width)
        if rank:
            fields["down"], shrunk = project(rank)
            fields["up"], up = stored(rank, width)
            fields["scaling"] = float_bits(scaling := rng.choice([1, 0.3]))
            result = result + shrunk @ up * scaling
        for name, op in (("scale", torch.mul), ("bias", torch.add)):
            if rng.random() < 0.3:
                fields[name], vector = stored(width)
                result = op(result, vector)
        index[part, slot] = torch.tensor(Entry(start, width, rank, **fields))
        expected[owners == slot, start : start + width] = result[owners == slot]
    return (out, x, torch.cat(pieces).to(dtype), index, owners, torch.tensor(Counts(0, tokens, 33))), expected.float()


def dense_attention(query, keys, values, sinks, scale, window, chunk, softcap):
    group = query.shape[1] // keys.shape[1]
    keys, values = (kv.double().repeat_interleave(group, 1).transpose(0, 1) for kv in (keys, values))
    scores = query.double().transpose(0, 1) @ keys.mT * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    for row, at in enumerate(range(keys.shape[1] - len(query), keys.shape[1])):
        scores[:, row, at + (1 if chunk >= 0 else window or keys.shape[1]) :] = -torch.inf
        scores[:, row, : max(at + 1 - window if window else 0, at - at % chunk if chunk > 0 else 0, 0)] = -torch.inf
    extra = torch.full((query.shape[1],), -torch.inf) if sinks is None else sinks
    total = scores.logsumexp(-1).logaddexp(extra.double()[:, None])
    return ((scores - total[..., None]).exp() @ values).transpose(0, 1).float()


def used_caches(count, kv_heads, key_size, value_size, dtype, device="cpu"):
    """What an earlier request left in a block must not leak, even if it is not finite. Four bytes of -1 are a NaN."""
    shapes = key_block_shape(kv_heads, key_size, dtype), value_block_shape(kv_heads, value_size, dtype)
    left, stored = (-1, torch.int8) if dtype.itemsize == 1 else (torch.nan, dtype)
    return [torch.full((count, *shape), left, dtype=stored, device=device).view(dtype) for shape in shapes]


def representable(keys, values, dtype):
    if dtype.itemsize > 1:
        return keys.to(dtype), values.to(dtype)
    keys, values = (
        codes.float() * scales[..., None] for x in (keys, values) for codes, scales in [quantized_heads(x, dtype)]
    )
    return hadamard(keys) if dtype == torch.int8 else keys, values


def check_attention(
    functions, lengths, caches, free_blocks, group, options, dtype=torch.float32, latent=False, counts=None
):
    """`lengths` has a (context, query) for each sequence."""
    (write, prefill, decode), device = functions, caches[0].device
    lengths = sorted(lengths, key=lambda pair: pair[1] > 1)
    kv_heads, extra = caches[0].shape[1], scale_features(caches[0].dtype)
    key_size, value_size = caches[0].shape[2] - extra, caches[1].shape[3] - extra
    chunks, parts, expected = [], [], []
    for context, count in lengths:
        blocks = [free_blocks.pop() for _ in range(blocks_for(context + count))]
        query = torch.randn(count, kv_heads * group, key_size + latent * value_size).to(dtype)
        drawn = [torch.randn(context + count, kv_heads, size) for size in (key_size, value_size)]
        keys, values = (heads.to(dtype) for heads in representable(*drawn, caches[0].dtype))
        slots = [blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(context)]
        if context:
            write(keys[:context].to(device), values[:context].to(device), *caches, torch.tensor(slots, device=device))
        chunks.append(Chunk([0] * count, context, [blocks]))
        parts.append((query, keys[context:], values[context:]))
        expected.append(dense_attention(query, torch.cat((keys, values), -1) if latent else keys, values, *options))
    step = MetadataBuilder(device).build(StepPlan(tuple(chunks)))
    query, keys, values = (torch.cat(column).to(device) for column in zip(*parts, strict=True))
    written = write(keys, values, *caches, step.slot_mapping)
    options = [option.to(device) if isinstance(option, torch.Tensor) else option for option in options]
    counts = step.counts if counts is None else torch.tensor(counts)
    arguments = (query, *caches, written, step.block_tables, step.query_starts, step.seq_lens, counts, *options)
    out = prefill(*arguments)
    decode(out, *arguments)
    torch.testing.assert_close(out.float().cpu(), torch.cat(expected), **CLOSE[dtype])


def experts_case(rng, dtype):
    """An expert that nobody chose is NaN, which shows if it is read."""
    torch.manual_seed(rng.getrandbits(32))
    tokens, experts, choices = rng.choice([1, 3, 130]), rng.choice([3, 8]), rng.choice([1, 2])
    depth, width = rng.choice([7, 64, 100]), rng.choice([5, 64, 70])
    x, ids = (
        torch.randn(tokens, rng.choice([1, choices]), depth).to(dtype),
        torch.randint(1, experts, (tokens, choices)),
    )
    weight = (torch.randn(experts, width, depth) / depth**0.5).to(dtype)
    weight[0] = torch.nan
    return (x, weight, ids), (weight[ids].double() @ x.double()[..., None])[..., 0].float()


def _with_codebook(num_entries, entry_codes, has_signs):
    generator = torch.Generator().manual_seed(0)
    entries = torch.randint(8 if has_signs else 16, (num_entries, entry_codes), dtype=torch.uint8, generator=generator)
    return WeightFormat(4, levels=(*range(1, 60, 8), *range(-1, -60, -8)), codebook=Codebook(entries, has_signs))


# A format, the dtype of its codes, and the dtype and span of its scale, super-scale, offset and super-offset.
_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
QUANTIZED = [
    (WeightFormat(4, 8), torch.uint8, [(torch.half, 32)]),
    (WeightFormat(4), torch.uint8, [(torch.uint8, 32), (torch.half, 256), (torch.uint8, 32), (torch.half, 256)]),
    (WeightFormat(5), torch.uint8, [(torch.bfloat16, 64), None, (torch.bfloat16, 64)]),
    (WeightFormat(6, 32), torch.uint8, [(torch.int8, 16), (torch.half, 256)]),
    (INT8, torch.uint8, [(torch.float, WHOLE_ROW)]),
    (WeightFormat(8, zero_points=True), torch.uint8, [(torch.half, 16), None, (torch.uint8, 16)]),
    (WeightFormat(4, zero_points=True), torch.uint8, [(torch.half, 128), None, (torch.uint8, 128)]),
    (WeightFormat(4, levels=tuple(range(-127, 128, 16))), torch.uint8, [(torch.half, 32)]),
    (WeightFormat(4, levels=tuple(range(-33, 28, 4))), torch.uint8, [(torch.int8, 16), (torch.bfloat16, 512)]),
    (WeightFormat(4, 8), torch.uint8, [(torch.half, 32), (torch.float, WHOLE_ROW), (torch.int8, 32)]),
    (FP4, torch.uint8, [(_E8M0, 32), (torch.half, WHOLE_ROW)]),
    (FP4, torch.uint8, [(_E4M3, 16), (torch.float, WHOLE_ROW)]),
    (WeightFormat(4, levels=tuple(n / 8 - 1.0625 for n in range(16))), torch.uint8, [(torch.float, 64)]),
    (FLOATS, _E4M3, [(torch.float, 128)]),
    *((FLOATS, dtype, []) for dtype in (torch.half, torch.bfloat16, torch.float)),
    (WeightFormat(1, levels=(-1, 1, *[0] * 14)), torch.uint8, [(torch.half, 128)]),
    (WeightFormat(2), torch.uint8, [(torch.uint8, 16), (torch.half, 256), (torch.uint8, 16), (torch.half, 256)]),
    (WeightFormat(3, 4), torch.uint8, [(torch.int8, 16), (torch.half, 256)]),
    *(
        (_with_codebook(*sizes), torch.uint8, [(torch.uint8, 32), (torch.float, 256)])
        for sizes in [(256, 8, True), (1024, 8, True), (512, 4, True), (4096, 8, False)]
    ),
]


def random_matrix(number, rows, depth):
    """In the format of that number, with weights of about 1 / sqrt(depth)."""
    form, dtype, factors = QUANTIZED[number % len(QUANTIZED)]
    codes = torch.randint(2**form.bits, (rows, depth), dtype=dtype) if form.bits else torch.randn(rows, depth).to(dtype)
    indices = None
    if form.codebook:
        indices = torch.randint(len(form.codebook.entries), (rows, depth // form.codebook.entries.shape[1]))
        codes = form.codebook.entries[indices].flatten(1) | codes & 8 * form.codebook.has_signs

    def factor(kind, span):
        shape = (rows, -(-depth // span))
        return Factor(
            (torch.rand(shape) + 0.1 if kind.is_floating_point else torch.randint(1, 16, shape)).to(kind), span
        )

    made = [each and factor(*each) for each in [*factors, *[None] * 4][:4]]
    size = Codes(form, codes, *made).dequantize(depth).abs().mean() * depth**0.5

    def decode(rows):
        own = [each and Factor(as_integers(each.values)[rows].view(each.values.dtype), each.span) for each in made]
        return Codes(
            form, as_integers(codes)[rows].view(dtype), *own, indices=None if indices is None else indices[rows]
        )

    return Matrix("a matrix", rows, depth, decode), float(size)


def quantized_case(seed, experts=None, parts=2):
    """Packed bytes, their values, and the weights' size. Every fourth has some input features, out of order."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    depth, widths = chance.choice([32, 80, 256, 600]), [chance.choice([1, 32, 75]) for _ in range(parts)]
    made = [[random_matrix(seed + 5 * i, width, depth) for i, width in enumerate(widths)] for _ in range(experts or 1)]
    weight = QuantizedWeight([[matrix for matrix, _ in each] for each in made], experts is not None)
    values = weight.dequantize()
    if seed % 4 == 2:
        features = torch.randperm(depth)[: depth // 2 + 1]
        weight, values = weight.shard(values.dim() - 1, features), values[..., features]
    sizes = torch.tensor([size for matrix, size in made[0] for _ in range(matrix.out_features)])
    return weight.pack(), values, sizes


def expert_lora_case(chance, tokens, shares_input):
    """The arguments of `add_expert_lora`, and its result, worked out one choice at a time."""
    generator, experts, slots, depth, width = torch.Generator().manual_seed(chance.getrandbits(32)), 4, 3, 24, 40
    arena, index = torch.randn(20_000, generator=generator) / 4, torch.tensor([[Entry()] * slots] * experts)
    for place, (expert, slot) in enumerate((expert, slot) for expert in range(experts) for slot in (1, 2)):
        rank, start = chance.choice([0, 3, 16]), 16 + 2048 * place
        index[expert, slot] = torch.tensor(Entry(0, width, rank, 0, start, start + 512)) * bool(rank)
    out, x = (
        torch.randn(tokens, *size, generator=generator) for size in ((2, width), (1 if shares_input else 2, depth))
    )
    ids, own = (
        torch.randint(experts, (tokens, 2), generator=generator),
        torch.randint(slots, (tokens,), generator=generator),
    )
    expected = out.clone()
    for token, choice in ((token, choice) for token in range(tokens) for choice in range(2)):
        entry = Entry(*index[ids[token, choice], own[token]].tolist())
        down, up = arena[entry.down :][: entry.rank * depth], arena[entry.up :][: entry.rank * width]
        expected[token, choice] += down.view(-1, depth) @ x[token, choice % x.shape[1]] @ up.view(-1, width)
    return (out, x, ids, arena, index, own, torch.tensor([tokens, 0, 16])), expected
