# mypy: disable-error-code="no-untyped-def"
"""This kernel samples, after torch has ranked what needs ranking. See ops/sample.py for what the op means."""

import triton
import triton.language as tl
from torch import Tensor

from compile_engine.ops.sample import BUCKET, SMALL_TOP_K, SamplerMode

_BUCKET = tl.constexpr(BUCKET)
_BUCKETS_AT_ONCE = tl.constexpr(16)
_LOGITS_AT_ONCE = tl.constexpr(1024)


@triton.jit
def _weights(logits, indices, max_logit, temperature, min_logit, min_p, COUNT: tl.constexpr):
    """Returns the unnormalized probabilities of these tokens, which are zero for those that are filtered out."""
    values = tl.load(logits + indices, indices < COUNT, float("-inf"))
    weights = tl.exp((values - max_logit) / temperature)
    return tl.where((values >= min_logit) & (weights >= min_p), weights, 0.0)


@triton.jit
def _inverse_cdf(weights, uniform):
    """Returns a sampled index. It is never one without weight, however the parallel sums round."""
    cumulative = tl.where(weights > 0, tl.cumsum(weights.to(tl.float64), 0), 0.0)
    is_past = cumulative > uniform * tl.max(cumulative, 0)
    return tl.min(tl.where(is_past, tl.arange(0, weights.shape[0]), 2**20), 0)


@triton.jit
def _min_logit_of_top_p(
    logits, ranked, max_logit, temperature, min_logit, top_p, VOCAB: tl.constexpr, RANKED: tl.constexpr
):
    """Returns the lowest logit that top-p keeps. The total is over all logits, since top-k keeps its ties."""
    offsets = tl.arange(0, _LOGITS_AT_ONCE)
    totals = tl.zeros([_LOGITS_AT_ONCE], tl.float64)
    for base in range(0, VOCAB, _LOGITS_AT_ONCE):
        totals += _weights(logits, base + offsets, max_logit, temperature, min_logit, 0.0, VOCAB).to(tl.float64)
    target_mass = top_p * tl.sum(totals, 0)

    mass = target_mass * 0
    num_read = tl.zeros([], tl.int32)
    num_below_target = tl.zeros([], tl.int32)
    while (num_read < RANKED) & (mass < target_mass):
        weights = _weights(ranked, num_read + offsets, max_logit, temperature, min_logit, 0.0, RANKED).to(tl.float64)
        is_below_target = mass + tl.cumsum(weights, 0) < target_mass
        num_below_target += tl.sum(is_below_target.to(tl.int32), 0)
        mass += tl.sum(weights, 0)
        num_read += _LOGITS_AT_ONCE
    return tl.maximum(min_logit, tl.load(ranked + tl.minimum(num_below_target, RANKED - 1)))


@triton.jit
def sample_kernel(
    tokens,
    bucket_sums,
    logits,
    max_logits,
    ranked,
    settings,
    VOCAB: tl.constexpr,
    RANKED: tl.constexpr,
    BUCKETS: tl.constexpr,
):
    """Samples for one row. `tokens` arrives with the greedy ones, and `bucket_sums` is scratch memory."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    bucket_sums += row * BUCKETS
    settings += row * 6
    max_logit = tl.load(max_logits + row)
    temperature = tl.load(settings).to(tl.float32)
    is_nan = max_logit != max_logit
    if is_nan | (tl.abs(max_logit) == float("inf")):
        tl.store(tokens + row, -1)
    elif temperature > 0:
        min_logit = tl.full([], float("-inf"), tl.float32)
        min_p = tl.load(settings + 3).to(tl.float32)
        if ranked is not None:
            ranked_row = ranked + row * RANKED
            top_k = tl.load(settings + 1)
            top_p = tl.load(settings + 2)
            if (top_k > 0) & (top_k <= RANKED):
                min_logit = tl.load(ranked_row + top_k.to(tl.int32) - 1)
            if top_p < 1:
                min_logit = _min_logit_of_top_p(
                    logits, ranked_row, max_logit, temperature, min_logit, top_p, VOCAB, RANKED
                )

        for base in range(0, tl.cdiv(VOCAB, _BUCKET), _BUCKETS_AT_ONCE):
            buckets = base + tl.arange(0, _BUCKETS_AT_ONCE)
            token_ids = buckets[:, None] * _BUCKET + tl.arange(0, _BUCKET)[None, :]
            sum_ptrs = bucket_sums + buckets
            weights = _weights(logits, token_ids, max_logit, temperature, min_logit, min_p, VOCAB)
            tl.store(sum_ptrs, tl.sum(weights, 1), buckets < BUCKETS)
        tl.debug_barrier()

        all_buckets = tl.arange(0, BUCKETS)
        bucket_weights = tl.load(bucket_sums + all_buckets, all_buckets * _BUCKET < VOCAB, 0.0)
        bucket_start = _inverse_cdf(bucket_weights, tl.load(settings + 4)) * _BUCKET
        candidates = bucket_start + tl.arange(0, _BUCKET)
        candidate_weights = _weights(logits, candidates, max_logit, temperature, min_logit, min_p, VOCAB)
        tl.store(tokens + row, bucket_start + _inverse_cdf(candidate_weights, tl.load(settings + 5)))


def sample_tokens(logits: Tensor, settings: Tensor, effort: int = SamplerMode.SORT) -> Tensor:
    logits = logits.float().contiguous()
    num_rows, vocab_size = logits.shape
    max_logits, tokens = logits.max(1)
    ranked = None
    if effort == SamplerMode.SORT:
        ranked = logits.sort(1, descending=True).values
    elif effort == SamplerMode.TOP_K:
        ranked = logits.topk(min(SMALL_TOP_K, vocab_size)).values
    num_buckets = triton.next_power_of_2(triton.cdiv(vocab_size, BUCKET))
    sample_kernel[(num_rows,)](
        tokens=tokens,
        bucket_sums=logits.new_empty(num_rows, num_buckets),
        logits=logits,
        max_logits=max_logits,
        ranked=ranked,
        settings=settings.contiguous(),
        VOCAB=vocab_size,
        RANKED=0 if ranked is None else ranked.shape[1],
        BUCKETS=num_buckets,
        num_warps=8,
    )
    return tokens
