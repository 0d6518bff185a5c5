"""These ops sample a token for each row of logits, from random numbers that the caller supplies, and score it."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from compile_engine.ops.registry import define

# A token is sampled in two stages, a bucket and then an index in it. With one cumulative sum over
# the vocabulary, rounding error in the logits would move every later boundary and change seeded
# results a hundred times as often.
BUCKET = 256
SMALL_TOP_K = 128


class SamplerMode:
    """A mode is the most work that any row needs. The host knows it; reading it from the device would need a sync."""

    GREEDY = 0
    RANDOM = 1  # no row has top-k or top-p
    SORT = 2  # the whole vocabulary is ranked
    TOP_K = 3  # only the best SMALL_TOP_K tokens are ranked

    @classmethod
    def of(cls, settings: Iterable[Sequence[float]]) -> int:
        """Returns the mode for these rows of settings, each of which begins with temperature, top_k and top_p."""
        mode = cls.GREEDY
        for temperature, top_k, top_p, *_ in settings:
            if not temperature:
                continue
            if 0 < top_k <= SMALL_TOP_K:
                mode = cls.TOP_K
            elif top_k > 0 or top_p < 1:
                return cls.SORT
            elif mode == cls.GREEDY:
                mode = cls.RANDOM
        return mode


def sample_tokens_reference(logits: Tensor, settings: Tensor, effort: int = SamplerMode.SORT) -> Tensor:
    """Returns a token for each row, or -1 for a row with no finite maximum. `effort` is a SamplerMode.

    `settings` is float64 `[rows, 6]`: temperature, top_k, top_p, min_p, and two uniforms in [0, 1).
    The filters apply in that order, as in transformers, and keep ties.
    """
    temperature, top_k, top_p, min_p, first_uniform, second_uniform = settings.split(1, dim=1)
    max_logits, tokens = logits.float().max(1, keepdim=True)
    if effort != SamplerMode.GREEDY:
        is_random = temperature > 0
        weights = ((logits - max_logits) / temperature.where(is_random, 1).float()).exp().nan_to_num(0)
        # The largest weight is 1, so min_p is itself a bound on the weights.
        min_weight = min_p.float()
        if effort != SamplerMode.RANDOM:
            min_weight = _smallest_kept_weight(weights, top_k, top_p).maximum(min_weight)
        sampled = _draw(weights * (weights >= min_weight), first_uniform, second_uniform)
        tokens = sampled.where(is_random, tokens)
    return tokens.where(max_logits.isfinite(), -1)[:, 0]


def _smallest_kept_weight(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Returns the smallest weight of each row that passes top-k and then top-p."""
    vocab_size = weights.shape[1]
    ranked = weights.sort(1, descending=True).values
    num_kept = top_k.where(top_k > 0, vocab_size).clamp(max=vocab_size).long()
    kth_weight = ranked.gather(1, num_kept - 1)
    mass = (ranked * (ranked >= kth_weight)).cumsum(1, dtype=torch.float64)
    last_in_nucleus = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=vocab_size - 1)
    return ranked.gather(1, last_in_nucleus).where(top_p < 1, kth_weight)


def _draw(weights: Tensor, bucket_uniform: Tensor, index_uniform: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(weights, (0, -weights.shape[1] % BUCKET))
    buckets = padded.unflatten(1, (-1, BUCKET))
    bucket = _inverse_cdf(buckets.sum(2), bucket_uniform)
    bucket_weights = buckets.take_along_dim(bucket[..., None], 1)[:, 0]
    return bucket * BUCKET + _inverse_cdf(bucket_weights, index_uniform)


def _inverse_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    cumulative = weights.cumsum(1, dtype=torch.float64)
    index = (cumulative <= uniform * cumulative[:, -1:]).sum(1, keepdim=True)
    return index.clamp(max=weights.shape[1] - 1)


def token_logprobs_reference(logits: Tensor, token_ids: Tensor, num_top: int) -> Tensor:
    """Returns, for each row, its token's log-probability, the `num_top` best ones, and the ids of those.

    They are computed in float32, and returned as float64 `[rows, 1 + 2 * num_top]`, which holds any id.
    A token of -1, for which sampling failed, is scored as token 0.
    """
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    chosen = logprobs.gather(1, token_ids[:, None].clamp(min=0)).double()
    if not num_top:
        return chosen
    best = logprobs.topk(num_top)
    return torch.cat([chosen, best.values.double(), best.indices.double()], 1)


token_logprobs = define(
    "token_logprobs(Tensor logits, Tensor token_ids, int num_top) -> Tensor",
    token_logprobs_reference,
    lambda logits, _, num_top: logits.new_empty(logits.shape[0], 1 + 2 * num_top, dtype=torch.float64),
)
sample_tokens = define(
    "sample_tokens(Tensor logits, Tensor settings, int effort=2) -> Tensor",
    sample_tokens_reference,
    lambda logits, *_: logits.new_empty(logits.shape[0], dtype=torch.int64),
)
