"""Samples a token for each row of logits, from random numbers that the caller supplies."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from compile_engine.ops.registry import define

# A token is sampled in two stages, a bucket and then an index in it. With one cumulative sum over the vocabulary,
# rounding error in the logits would move every later boundary and change seeded results a hundred times as often.
BUCKET = 256
SMALL_TOP_K = 128


class SamplerMode:
    """The most work that any row needs. The host knows it; reading it from the device would need a sync."""

    GREEDY, RANDOM, SORT, TOP_K = range(4)  # the last ranks only the best SMALL_TOP_K

    @classmethod
    def of(cls, settings: Iterable[Sequence[float]]) -> int:
        filters = [(top_k, top_p) for temperature, top_k, top_p, *_ in settings if temperature]
        ranked = [0 < top_k <= SMALL_TOP_K for top_k, top_p in filters if top_k > 0 or top_p < 1]
        return (cls.TOP_K if all(ranked) else cls.SORT) if ranked else cls.RANDOM if filters else cls.GREEDY


def sample_tokens_reference(logits: Tensor, settings: Tensor, effort: int = SamplerMode.SORT) -> Tensor:
    """`settings` is float64 `[rows, 6]`: temperature, top_k, top_p, min_p, and two uniforms in [0, 1).

    The filters apply in that order, as in transformers, and keep ties. A row with no finite maximum gives -1.
    """
    temperature, top_k, top_p, min_p, first_uniform, second_uniform = settings.split(1, dim=1)
    vocab = logits.shape[1]
    top, best = logits.float().max(1, keepdim=True)
    if effort == SamplerMode.GREEDY:
        return best.where(top.isfinite(), -1)[:, 0]
    weights = ((logits - top) / temperature.where(temperature > 0, 1).float()).exp().nan_to_num(0)
    floor = min_p.float()
    if effort != SamplerMode.RANDOM:
        ranked = weights.sort(1, descending=True).values
        kth = ranked.gather(1, top_k.where(top_k > 0, vocab).clamp(max=vocab).long() - 1)
        mass = (ranked * (ranked >= kth)).cumsum(1, dtype=torch.float64)
        nucleus = ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=vocab - 1))
        floor = nucleus.where(top_p < 1, kth).maximum(floor)
    buckets = torch.nn.functional.pad(weights * (weights >= floor), (0, -vocab % BUCKET)).unflatten(1, (-1, BUCKET))
    bucket = _inverse_cdf(buckets.sum(2), first_uniform)
    sampled = bucket * BUCKET + _inverse_cdf(buckets.take_along_dim(bucket[..., None], 1)[:, 0], second_uniform)
    return sampled.where(temperature > 0, best).where(top.isfinite(), -1)[:, 0]


def _inverse_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    cumulative = weights.cumsum(1, dtype=torch.float64)
    return (cumulative <= uniform * cumulative[:, -1:]).sum(1, keepdim=True).clamp(max=weights.shape[1] - 1)


sample_tokens = define(
    "sample_tokens(Tensor logits, Tensor settings, int effort=2) -> Tensor",
    sample_tokens_reference,
    lambda logits, *_: logits.new_empty(logits.shape[0], dtype=torch.int64),
)
