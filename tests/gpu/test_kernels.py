"""Each Triton kernel, through its op, against the plain formula, over seeded random shapes."""

import random

import pytest
import torch

from compile_engine import ops
from compile_engine.metadata.plan import BLOCK_SIZE, WHOLE
from compile_engine.metadata.step import Counts
from compile_engine.ops import attention, gpu
from compile_engine.ops.linear import pack
from compile_engine.ops.quantization.int8 import quantized, scales_of
from compile_engine.ops.quantization.kv_cache import codes_and_scales
from compile_engine.ops.sample import SamplerMode, sample_tokens_reference
from compile_engine.runner.memory import untouched
from compile_engine.scheduler.block_pool import blocks_for
from tests.gpu.device import DEVICE, DTYPES, INTERPRETED
from tests.ops.cases import (
    CLOSE,
    QUANTIZED,
    check_attention,
    expert_lora_case,
    experts_case,
    lora_case,
    quantized_case,
    used_caches,
)
from tests.ops.recurrent_cases import SCANS, Convolution, Scan, check_drafts, check_recurrent

OPS = (ops.write_kv, ops.prefill_attention, ops.decode_attention)
SEEDS = range(16 if INTERPRETED else 72)


def test_these_are_the_kernels_that_run():
    key = getattr(torch.DispatchKey, DEVICE.type.upper())
    assert all(op.has_kernel_for_dispatch_key(key) for op in gpu.KERNELS)
    assert not ops.packed_linear.has_kernel_for_dispatch_key(key), "the C++ kernels are not loaded"


@pytest.mark.parametrize("seed", SEEDS)
def test_attention(seed):
    chance, dtype = random.Random(seed), DTYPES[seed // 3 % len(DTYPES)]
    torch.manual_seed(seed)
    decodes = [(chance.choice([0, 15, 16, chance.randrange(130, 700)]), 1) for _ in range(chance.randint(1, 3))]
    prefills = [
        (chance.choice([0, 5, 150]), chance.randint(2, chance.choice([9, 150]))) for _ in range(chance.randint(1, 2))
    ]
    lengths = [decodes + prefills, decodes, prefills][seed % 3]
    kv_heads, group = chance.choice([(1, 18), (2, 1), (2, 3), (1, 4)])
    key_size, value_size = chance.choice([(64, 64), (8, 8), (24, 40), (80, 19), (192, 128)])
    limits = [(0, 0), (1, 0), (24, 0), (200, 0), (0, 20), (0, 256), (0, WHOLE), (9, WHOLE)][seed % 8]
    count = sum(blocks_for(sum(each)) for each in lengths) + 2
    stored = chance.choice([dtype, torch.float16]) if dtype == torch.float32 else dtype
    caches = used_caches(count, kv_heads, key_size, value_size, stored, DEVICE)
    sinks = torch.randn(kv_heads * group).to(dtype) if chance.random() < 0.5 else None
    options = (sinks, key_size**-0.5, *limits, chance.choice([0.0, 2.0]))
    check_attention(OPS, lengths, caches, chance.sample(range(count), count), group, options, dtype)


@pytest.mark.parametrize(("sizes", "window"), [((64, 64), 0), ((24, 19), 24)], ids=str)
@pytest.mark.parametrize("stored", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_an_8_bit_cache(sizes, window, stored):
    torch.manual_seed(0)
    caches, options = used_caches(16, 2, *sizes, stored, DEVICE), (None, 0.2, window, 0, 2.0)
    check_attention(OPS, [(140, 1), (5, 50)], caches, list(range(16)), 3, options)


def test_fp8_rounds_as_torch_does():
    torch.manual_seed(0)
    heads = torch.randn(16, 1, 64) * torch.logspace(-6, 0, 64)
    ours, theirs = (used_caches(1, 1, 64, 64, torch.float8_e4m3fn, device) for device in (DEVICE, "cpu"))
    ops.write_kv(heads.to(DEVICE), heads.to(DEVICE), *ours, torch.arange(16, device=DEVICE))
    attention.write_kv_reference(heads, heads, *theirs, torch.arange(16))
    assert torch.equal(*(codes_and_scales(caches[1].cpu(), 3)[0].float() for caches in (ours, theirs)))


def test_attention_needs_only_bounds_from_the_host():
    """As a mixed step's graph launches it. The long sequence gets most of the splits."""
    torch.manual_seed(0)
    caches, options = used_caches(90, 2, 16, 16, torch.float32, DEVICE), (torch.randn(8), 0.25, 0, 0, 0.0)
    lengths = [(3, 1), (700, 1), (0, 40), (300, 6), (0, 2)]
    check_attention(OPS, lengths, caches, list(range(90)), 4, options, counts=Counts(0, 64, 0))


@pytest.mark.parametrize("seed", range(4 if INTERPRETED else 24))
def test_the_sampler(seed):
    chance, mode = random.Random(seed), seed % 4
    torch.manual_seed(seed)
    logits = torch.randn(12, chance.choice([300, 5000])) * 3
    logits = logits.round() if seed // 2 % 3 == 1 else logits
    logits[:, 3::7], logits[0, 9], logits[1, 9] = -torch.inf, torch.nan, torch.inf
    filters = [
        [(0, 1)],
        [(0, 1)],
        [(0, 0.99), (2000, 0.9), (10**9, 0.3), (3, 1)],
        [(1, 1), (128, 0.9), (9, 0.5), (0, 1)],
    ]
    rows = [
        (
            chance.choice([0, 0.5, 3, 3]) if mode else 0,
            *filters[mode][row % len(filters[mode])],
            chance.choice([0, 0.05]),
        )
        for row in range(12)
    ]
    settings = torch.cat((torch.tensor(rows).double(), torch.rand(12, 2).double()), 1)
    assert SamplerMode.of(rows) == mode
    sampled = ops.sample_tokens(logits.to(DEVICE), settings.to(DEVICE), mode)
    assert sampled.tolist() == sample_tokens_reference(logits, settings).tolist()


@pytest.mark.parametrize(("sizes", "stored"), [((64, 512), torch.float32), ((8, 19), torch.int8)], ids=str)
def test_latent_attention(sizes, stored):
    torch.manual_seed(0)
    caches, options = used_caches(16, 1, *sizes, stored, DEVICE), (None, sum(sizes) ** -0.5, 0, 0, 0.0)
    check_attention(OPS, [(140, 1), (5, 12)], caches, list(range(16)), 5, options, latent=True)


@pytest.mark.parametrize("seed", range(2 if INTERPRETED else 24))
@pytest.mark.parametrize("kind", ["convolution", *SCANS])
def test_recurrent_layers(kind, seed):
    chance, dtype = random.Random(f"{kind} {seed}"), DTYPES[seed % len(DTYPES)]
    torch.manual_seed(seed)
    op, case = (
        (ops.state_scan, Scan(chance, kind, dtype)) if kind in SCANS else (ops.causal_conv, Convolution(chance, dtype))
    )
    check_recurrent(op, case, chance, CLOSE[dtype], DEVICE)
    if seed or not INTERPRETED:
        check_drafts(op, case, chance, CLOSE[dtype], DEVICE, lengths=(5, 24))


def test_a_cache_of_more_than_2_to_the_31_elements():
    count = 2**31 // (64 * BLOCK_SIZE) + 8
    shapes = [(count, *each(1, 64)) for each in (attention.key_block_shape, attention.value_block_shape)]
    caches = [
        untouched(each, torch.half) if INTERPRETED else torch.empty(each, dtype=torch.half, device=DEVICE)
        for each in shapes
    ]
    blocks = [0, 1, 2, 3, *range(count - 6, count)]
    check_attention(OPS, [(70, 1), (40, 40)], caches, blocks, 3, (None, 0.125, 0, 0, 0.0), torch.half)


def test_a_slot_of_minus_one_writes_nothing():
    memory = torch.zeros(2, 3, 1, 4 * BLOCK_SIZE, device=DEVICE)
    caches = memory[0, 1:].view(2, 1, 4, BLOCK_SIZE), memory[1, 1:].view(2, 1, BLOCK_SIZE, 4)
    ones = torch.ones(2, 1, 4, device=DEVICE)
    ops.write_kv(ones, ones, *caches, torch.tensor([-1, 17], device=DEVICE))
    assert memory.sum() == caches[0][1, 0, :, 1].sum() + caches[1][1, 0, 1].sum() == 8


@pytest.mark.parametrize("seed", SEEDS)
def test_adapters(seed):
    chance, dtype, embedding = random.Random(seed), DTYPES[seed % len(DTYPES)], seed % 5 == 4
    tokens, slots = (530, 4) if seed == 0 else chance.choice([(1, 2), (3, 4), (40, 4), (20, 20)])
    (out, *arguments, counts), expected = lora_case(chance, tokens, embedding, (1, 16, 70, 200), slots, dtype)
    out = out.to(DEVICE)
    *arguments, slots = (each.to(DEVICE) for each in arguments)
    if seed % 2 or embedding:
        (ops.add_embedding_lora if embedding else ops.add_lora)(out, *arguments, slots, counts)
    else:  # `counts` says one adapter, so each program takes several tiles
        ops.add_sorted_lora(out, *arguments, ops.sort_by_slot(slots, counts), counts)
    torch.testing.assert_close(out.float().cpu(), expected, **CLOSE[dtype])


@pytest.mark.parametrize("shares_input", [False, True])
def test_adapters_on_experts(shares_input):
    (*arguments, counts), expected = expert_lora_case(random.Random(0), 9, shares_input)
    out, *others = (each.to(DEVICE) for each in arguments)
    ops.add_expert_lora(out, *others, counts)
    torch.testing.assert_close(out.cpu(), expected, **CLOSE[torch.float32])


@pytest.mark.parametrize("seed", SEEDS)
def test_experts(seed):
    dtype = DTYPES[seed % len(DTYPES)]
    arguments, expected = experts_case(random.Random(seed), dtype)
    out = ops.expert_linear(*(each.to(DEVICE) for each in arguments))
    torch.testing.assert_close(out.float().cpu(), expected, **CLOSE[dtype])


def test_int8_experts_whose_unscaled_sums_exceed_float16():
    x, weight = torch.full((1, 1, 64), 1000.0).half(), torch.full((1, 16, 64), 127, dtype=torch.int8)
    out = ops.expert_linear(*(each.to(DEVICE) for each in (x, weight, torch.zeros(1, 1, dtype=torch.int64))))
    assert out.flatten().tolist() == [64 * 127 * 1000] * 16


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_8_bit_weights(seed):
    chance, dtype = random.Random(seed), DTYPES[seed % len(DTYPES)]
    torch.manual_seed(seed)
    rows, depth, columns = [1, 70, 300][seed % 3], chance.randint(1, 150) if seed % 3 else 700, chance.randint(1, 200)
    x, matrix = torch.randn(rows, depth).to(dtype), torch.randn(columns, depth) / depth**0.5
    values, scales = quantized(matrix), scales_of(matrix)
    out = ops.int8_linear(*(each.to(DEVICE) for each in (x, pack(values), scales)))
    torch.testing.assert_close(out.float().cpu(), x.float() @ (values.t() * scales), **CLOSE[dtype])


@pytest.mark.parametrize("seed", range(len(QUANTIZED) * (1 if INTERPRETED else 4)))
def test_quantized_weights(seed):
    dtype = DTYPES[seed % len(DTYPES)]
    packed, values, sizes = quantized_case(seed, parts=1 + seed % 2)
    x = (torch.randn([1, 20, 70][seed % 3], values.shape[1]) / sizes.max()).to(dtype)
    out = ops.quantized_linear(x.to(DEVICE), packed.to(DEVICE), len(values), 0)
    torch.testing.assert_close(out.float().cpu(), x.float() @ values.T, **CLOSE[dtype])
    if seed % 2 == 0:
        ids = torch.randint(len(values), (2,))
        rows = ops.quantized_embedding(ids.to(DEVICE), packed.to(DEVICE), values.shape[1])
        torch.testing.assert_close(rows.cpu() / sizes[0], values[ids] / sizes[0])


@pytest.mark.parametrize("seed", range(len(QUANTIZED)))
def test_quantized_experts(seed):
    packed, values, sizes = quantized_case(seed, experts=3)
    x, ids = torch.randn(21, 1 + seed % 2, values.shape[2]) / sizes.max(), torch.randint(3, (21, 2))
    out = ops.quantized_expert_linear(x.to(DEVICE), packed.to(DEVICE), ids.to(DEVICE), len(sizes), 0)
    torch.testing.assert_close(out.cpu(), (values[ids] @ x[..., None])[..., 0], **CLOSE[torch.float32])
