# mypy: disable-error-code="no-untyped-def"
"""The sampler in one Triton kernel, after torch has ranked what needs ranking. See ops/sample.py for its meaning."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compile_engine.ops.sample import BUCKET, SMALL_TOP_K, SamplerMode

_BUCKET, _AT_ONCE, _RANKED_AT_ONCE = map(tl.constexpr, (BUCKET, 16, 1024))


@triton.jit
def _weights(logits, i, top, temperature, lowest, min_p, COUNT: tl.constexpr):
    """Zero for the tokens that are filtered out."""
    values = tl.load(logits + i, i < COUNT, float("-inf"))
    weights = tl.exp((values - top) / temperature)
    return tl.where((values >= lowest) & (weights >= min_p), weights, 0.0)


@triton.jit
def _inverse_cdf(weights, uniform):
    """Never an index without weight, however the parallel sums round."""
    cumulative = tl.where(weights > 0, tl.cumsum(weights.to(tl.float64), 0), 0.0)
    return tl.min(tl.where(cumulative > uniform * tl.max(cumulative, 0), tl.arange(0, weights.shape[0]), 2**20), 0)


@triton.jit
def _nucleus(logits, ranked, top, temperature, lowest, top_p, VOCAB: tl.constexpr, RANKED: tl.constexpr):
    """The lowest logit that top-p keeps. The total is over all logits, since top-k keeps its ties."""
    i = tl.arange(0, _RANKED_AT_ONCE)
    totals = tl.zeros([_RANKED_AT_ONCE], tl.float64)
    for base in range(0, VOCAB, _RANKED_AT_ONCE):
        totals += _weights(logits, base + i, top, temperature, lowest, 0.0, VOCAB).to(tl.float64)
    wanted = top_p * tl.sum(totals, 0)
    mass = wanted * 0
    seen = tl.zeros([], tl.int32)
    below = tl.zeros([], tl.int32)
    while (seen < RANKED) & (mass < wanted):
        weights = _weights(ranked, seen + i, top, temperature, lowest, 0.0, RANKED).to(tl.float64)
        below += tl.sum((mass + tl.cumsum(weights, 0) < wanted).to(tl.int32), 0)
        mass = mass + tl.sum(weights, 0)
        seen = seen + _RANKED_AT_ONCE
    return tl.maximum(lowest, tl.load(ranked + tl.minimum(below, RANKED - 1)))


@triton.jit
def sample_kernel(
    tokens, sums, logits, tops, ranked, settings, VOCAB: tl.constexpr, RANKED: tl.constexpr, BUCKETS: tl.constexpr,
):  # fmt: skip
    """A program for each row. `tokens` arrives with the greedy ones, and `sums` is room for each bucket's weight."""
    row = tl.program_id(0).to(tl.int64)
    logits = logits + row * VOCAB
    sums = sums + row * BUCKETS
    settings = settings + row * 6
    top = tl.load(tops + row)
    temperature = tl.load(settings).to(tl.float32)
    if (top != top) | (tl.abs(top) == float("inf")):
        tl.store(tokens + row, -1)
    elif temperature > 0:
        lowest = tl.full([], float("-inf"), tl.float32)
        min_p = tl.load(settings + 3).to(tl.float32)
        if ranked is not None:
            best = ranked + row * RANKED
            top_k = tl.load(settings + 1)
            top_p = tl.load(settings + 2)
            if (top_k > 0) & (top_k <= RANKED):
                lowest = tl.load(best + top_k.to(tl.int32) - 1)
            if top_p < 1:
                lowest = _nucleus(logits, best, top, temperature, lowest, top_p, VOCAB, RANKED)
        for base in range(0, tl.cdiv(VOCAB, _BUCKET), _AT_ONCE):
            b = base + tl.arange(0, _AT_ONCE)
            i = b[:, None] * _BUCKET + tl.arange(0, _BUCKET)[None, :]
            tl.store(sums + b, tl.sum(_weights(logits, i, top, temperature, lowest, min_p, VOCAB), 1), b < BUCKETS)
        tl.debug_barrier()
        every = tl.arange(0, BUCKETS)
        first = _inverse_cdf(tl.load(sums + every, every * _BUCKET < VOCAB, 0.0), tl.load(settings + 4)) * _BUCKET
        inside = _weights(logits, first + tl.arange(0, _BUCKET), top, temperature, lowest, min_p, VOCAB)
        tl.store(tokens + row, first + _inverse_cdf(inside, tl.load(settings + 5)))


def sample_tokens(logits: Tensor, settings: Tensor, effort: int = SamplerMode.SORT) -> Tensor:
    logits, (rows, vocab), ranked = logits.float().contiguous(), logits.shape, None
    tops, tokens = logits.max(1)
    if effort == SamplerMode.SORT:
        ranked = logits.sort(1, descending=True).values
    elif effort == SamplerMode.TOP_K:
        ranked = logits.topk(min(SMALL_TOP_K, vocab)).values
    buckets = triton.next_power_of_2(triton.cdiv(vocab, BUCKET))
    sizes = (vocab, 0 if ranked is None else ranked.shape[1], buckets)
    sums = torch.empty(rows, buckets, dtype=torch.float32, device=logits.device)
    sample_kernel[(rows,)](tokens, sums, logits, tops, ranked, settings.contiguous(), *sizes, num_warps=8)
    return tokens
