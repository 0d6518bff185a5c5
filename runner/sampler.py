"""From rows of logits to tokens and log-probabilities. Only `unpack` waits for the device."""

import hashlib
import struct
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compile_engine.metadata.plan import SampleSpec, TokenLogprob
from compile_engine.metadata.step import Download, upload, upload_all
from compile_engine.ops import sample_tokens
from compile_engine.ops.sample import SamplerMode
from compile_engine.runner.logit_edits import LogitEdits

# Below this, dividing by the temperature overflows, and the result is greedy anyway.
_LOWEST_TEMPERATURE = 1e-6


class KnownToken(NamedTuple):
    """A row whose next token is given, and only needs scoring."""

    token_id: int
    num_top: int


class Sampled(NamedTuple):
    token_ids: Tensor  # -1 where the logits are not finite
    num_tops: Sequence[int | None]  # None for a row that wants no log-probabilities
    # For each other row, in float64: the token's raw value, the best values, and their ids.
    logprobs: Tensor | None


def sample(logits: Tensor, rows: Sequence[SampleSpec | KnownToken]) -> Sampled:
    specs = {i: row for i, row in enumerate(rows) if isinstance(row, SampleSpec)}
    if len(specs) == len(rows):
        token_ids = _sample_rows(logits, [*specs.values()])
    else:
        token_ids = _indices([row.token_id if isinstance(row, KnownToken) else 0 for row in rows], logits)
        if specs:
            at = _indices([*specs], logits)
            token_ids[at] = _sample_rows(logits[at], [*specs.values()])
    num_tops = [row.params.logprobs if isinstance(row, SampleSpec) else row.num_top for row in rows]
    wanted = {i: count for i, count in enumerate(num_tops) if count is not None}
    if not wanted:
        return Sampled(token_ids, num_tops, None)
    which = slice(None) if len(wanted) == len(rows) else _indices([*wanted], logits)
    logprobs = logits[which].log_softmax(-1, dtype=torch.float32)
    chosen = logprobs.gather(1, token_ids[which, None].clamp(min=0))
    best = logprobs.topk(min(max(wanted.values()), logits.shape[1]))
    return Sampled(token_ids, num_tops, torch.cat([tensor.double() for tensor in (chosen, *best)], 1))


def download(batches: Sequence[Sampled]) -> Download | None:
    """All their numbers, in one copy."""
    tensors = [tensor for batch in batches for tensor in (batch.token_ids, batch.logprobs) if tensor is not None]
    if not tensors:
        return None
    return Download(torch.cat([tensor.flatten().double() for tensor in tensors]) if tensors[1:] else tensors[0])


def unpack(batches: Sequence[Sampled], downloaded: Download) -> list[tuple[int, TokenLogprob | None]]:
    """Each row's token, and its log-probabilities if it wants them."""
    numbers = iter(downloaded.wait().tolist())
    results: list[tuple[int, TokenLogprob | None]] = []
    for batch in batches:
        most = 0 if batch.logprobs is None else batch.logprobs.shape[1] // 2
        for token_id, count in zip(list(islice(numbers, len(batch.num_tops))), batch.num_tops, strict=True):
            logprob = None
            if count is not None:
                own, *best = islice(numbers, 1 + 2 * most)
                logprob = TokenLogprob(own, dict(islice(zip(map(int, best[most:]), best, strict=False), count)))
            results.append((int(token_id), logprob))
    return results


def _indices(values: Sequence[int], beside: Tensor) -> Tensor:
    return upload(values, torch.int64, beside.device)


def _sample_rows(logits: Tensor, specs: Sequence[SampleSpec]) -> Tensor:
    settings = [sampler_settings(spec) for spec in specs]
    edits = LogitEdits(specs, logits.shape[1])
    uploaded = upload_all(edits.arrays | {"settings": np.array(settings, np.float64)}, logits.device)
    return sample_tokens(edits.apply(logits, uploaded), uploaded["settings"].view(-1, 6), SamplerMode.of(settings))


def sampler_settings(spec: SampleSpec, ahead: int = 0) -> tuple[float, ...]:
    """For the token that comes so many after the spec's own."""
    params = spec.params
    if params.temperature < _LOWEST_TEMPERATURE or params.top_p == 0:
        return (0, 0, 1, 0, 0, 0)
    # A counter-based RNG, keyed by seed and position: there is no state for load or preemption to upset.
    position = len(spec.token_ids) - spec.prompt_len + ahead
    digest = hashlib.blake2b(b"%d %d" % (spec.seed, position), digest_size=16).digest()
    first, second = ((bits >> 11) / 2**53 for bits in struct.unpack("<QQ", digest))
    return (params.temperature, params.top_k, params.top_p, params.min_p, first, second)
