"""These rows of the GPU benchmark time single ops."""

import functools
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

from benchmarks.gpu.setup import Figures, Row, Setup, kernel_seconds, seconds
from compile_engine import ops
from compile_engine.metadata.builder import MetadataBuilder
from compile_engine.metadata.plan import BLOCK_SIZE, Chunk, SampleSpec, StepPlan
from compile_engine.metadata.step import Counts
from compile_engine.ops.attention import key_block_shape, value_block_shape
from compile_engine.ops.linear import pack
from compile_engine.ops.lora import Entry
from compile_engine.ops.recurrent import scan_state_shape
from compile_engine.quant.rounding import rounded
from compile_engine.quant.weight import QuantizedWeight
from compile_engine.runner.sampler import sample
from compile_engine.sampling_params import SamplingParams


def attention(setup: Setup, sequences: int, queries: int, fp8: bool = False) -> Figures:
    heads = setup.shape["num_attention_heads"]
    kv_heads = setup.shape["num_key_value_heads"]
    size = setup.widths[0] // heads
    blocks = setup.context // BLOCK_SIZE
    stored = torch.float8_e4m3fn if fp8 else setup.dtype
    query = setup.random(sequences, heads, queries, size)
    kv = [setup.random(sequences, kv_heads, setup.context, size) for _ in range(2)]
    shapes = (shape(kv_heads, size, stored) for shape in (key_block_shape, value_block_shape))
    caches = [torch.empty(sequences * blocks, *shape, dtype=stored, device=setup.device) for shape in shapes]
    rows, keys, values = (tensor.transpose(1, 2).flatten(0, 1).contiguous() for tensor in (query, *kv))
    written = ops.write_kv(keys, values, *caches, torch.arange(len(keys), device=setup.device))
    tables = (range(i * blocks, (i + 1) * blocks) for i in range(sequences))
    plan = StepPlan(tuple(Chunk([0] * queries, setup.context - queries, [table]) for table in tables))
    step = MetadataBuilder(torch.device(setup.device)).build(plan)
    rest = (written, step.block_tables, step.query_starts, step.seq_lens, step.counts, None, size**-0.5, 0, 0, 0.0)

    def ours(key_cache: torch.Tensor, value_cache: torch.Tensor) -> torch.Tensor:
        out = ops.prefill_attention(rows, key_cache, value_cache, *rest)
        ops.decode_attention(out, rows, key_cache, value_cache, *rest)
        return out

    theirs = partial(functional.scaled_dot_product_attention, query, is_causal=queries > 1, enable_gqa=True)
    expected = theirs(*kv).transpose(1, 2).flatten(0, 1).float()
    assert (ours(*caches) - expected).norm() < (0.08 if fp8 else 0.02) * expected.norm()
    nbytes = sum(cache.nbytes for cache in caches) if queries == 1 else 0
    return Figures(kernel_seconds(setup, ours, caches), kernel_seconds(setup, theirs, kv), "SDPA", nbytes)


def adapters(setup: Setup, tokens: int) -> Figures:
    """Times rank 16 on gate_up_proj, beside the matmul that it follows."""
    depth, width = setup.widths
    count = min(tokens, setup.adapters)
    size = 16 * (depth + width)
    index = torch.zeros(2, count + 1, len(Entry._fields), dtype=torch.int64)
    for number in range(2 * count):
        down = 16 + number * size
        part = number % 2
        index[part, number // 2 + 1] = torch.tensor(Entry(part * width, width, 16, 0, down, down + 16 * depth))
    x = setup.random(tokens, depth)
    out = setup.random(tokens, 2 * width)
    arena = setup.random(16 + 2 * count * size)
    counts = torch.tensor(Counts(tokens, 0, 16, count))
    index = index.to(setup.device)
    tiles = ops.sort_by_slot(torch.arange(tokens, device=setup.device) % count + 1, counts)
    ours = kernel_seconds(setup, lambda copy: ops.add_sorted_lora(out, x, copy, index, tiles, counts), [arena])
    base = kernel_seconds(setup, partial(functional.linear, x), [setup.random(2 * width, depth)])
    return Figures(ours, base, "the base matmul", arena.nbytes)


@functools.cache
def _int4(width: int, depth: int) -> torch.Tensor:
    weight = QuantizedWeight.of_floats("a matrix", torch.randn(width, depth), False).map(lambda x: rounded(x, 4))
    return weight.pack()


def quantized(setup: Setup, tokens: int, bits: int) -> Figures:
    """Times down_proj."""
    width, depth = setup.widths
    device = setup.device
    x = setup.random(tokens, depth)
    scales = torch.ones(width, device=device)
    if bits == 4:
        weight = _int4(width, depth).to(device)
    else:
        weight = pack(torch.randint(127, (width, depth), dtype=torch.int8)).to(device)

    def ours(copy: torch.Tensor) -> torch.Tensor:
        if bits == 4:
            return ops.quantized_linear(x, copy, width, 0)
        return ops.int8_linear(x, copy, scales)

    dense = kernel_seconds(setup, partial(functional.linear, x), [setup.random(width, depth)])
    return Figures(kernel_seconds(setup, ours, [weight]), dense, "cuBLAS, 16 bits", weight.nbytes)


def experts(setup: Setup, tokens: int) -> Figures:
    """Times two of eight, as in Mixtral, beside a batched matmul of as many rows that are routed evenly."""
    depth, width = setup.widths
    used = min(2 * tokens, 8)
    x = setup.random(tokens, 1, depth)
    weight = setup.random(8, width, depth)
    ids = torch.arange(2 * tokens, device=setup.device).view(-1, 2) % 8
    even = setup.random(used, 2 * tokens // used, depth)
    ours = kernel_seconds(setup, lambda copy: ops.expert_linear(x, copy, ids), [weight], weight[:used].nbytes)
    batched = kernel_seconds(setup, lambda copy: even @ copy.mT, [weight[:used]])
    return Figures(ours, batched, "bmm", weight[:used].nbytes)


def scan(setup: Setup, sequences: int, tokens: int) -> Figures:
    """Times a gated delta rule, as in Qwen3.5."""
    heads = setup.shape["num_attention_heads"]
    size = setup.widths[0] // heads
    plan = StepPlan(tuple(Chunk([0] * tokens, 1, (), state_slot=slot) for slot in range(sequences)))
    step = MetadataBuilder(torch.device(setup.device)).build(plan)
    x = functional.normalize(setup.random(sequences * tokens, heads, size).float(), dim=-1)
    state = torch.zeros(sequences, *scan_state_shape(heads, size, size), device=setup.device)
    inputs = (x, x, x.to(setup.dtype), -x[..., :1].abs(), x[..., 0].abs(), None)
    rest = (step.state_slots, step.query_starts, step.seq_lens, step.counts)
    ours = kernel_seconds(setup, lambda copy: ops.state_scan(*inputs, copy, *rest), [state])
    return Figures(ours, nbytes=2 * state.nbytes if tokens == 1 else 0)


def sampling(setup: Setup, rows: int, **options: float) -> Figures:
    """Times sampling outside a graph, as in a step, and so with the host's time."""
    logits = setup.random(rows, setup.shape["vocab_size"]).float()
    params = SamplingParams.parse(options, 1)
    specs = [SampleSpec(params, row, [*range(setup.prompt_tokens)], 1) for row in range(rows)]
    plain = seconds(setup, lambda: logits.softmax(1).multinomial(1))
    return Figures(seconds(setup, lambda: sample(logits, specs), repeats=9), plain, "softmax and multinomial")


def kernel_rows(setup: Setup) -> Iterator[Row]:
    for batch in setup.batches:
        for kind, fp8 in (("", False), (" in FP8", True)):
            yield Row(f"Decode attention{kind}, {batch} x {setup.context}", partial(attention, setup, batch, 1, fp8))
    yield Row(f"Prefill attention, {setup.context} tokens", partial(attention, setup, 1, setup.context))
    for tokens in (*setup.batches, setup.context):
        yield Row(f"Adapters, {tokens} tokens", partial(adapters, setup, tokens))
        yield Row(f"Experts, {tokens} tokens", partial(experts, setup, tokens))
        for bits in (8, 4):
            yield Row(f"int{bits} matmul, {tokens} tokens", partial(quantized, setup, tokens, bits))
    for batch in setup.batches:
        yield Row(f"Recurrent decode, batch of {batch}", partial(scan, setup, batch, 1))
        yield Row(f"Top-p sampling, batch of {batch}", partial(sampling, setup, batch, top_p=0.9))
        penalized = partial(sampling, setup, batch, top_k=20, top_p=0.8, repetition_penalty=1.05)
        yield Row(f"Top-k sampling with a penalty, batch of {batch}", penalized)
    yield Row(f"Recurrent prefill, {setup.context} tokens", partial(scan, setup, 1, setup.context))
