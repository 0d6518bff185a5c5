"""The sampler turns rows of logits into tokens and log-probabilities. Only `unpack` waits for the device."""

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
from compile_engine.ops import sample_tokens, token_logprobs
from compile_engine.ops.sample import SamplerMode
from compile_engine.runner.logit_edits import LogitEdits

# Below this, dividing by the temperature overflows, and the result is greedy anyway.
_LOWEST_TEMPERATURE = 1e-6
_GREEDY_SETTINGS = (0, 0, 1, 0, 0, 0)


class KnownToken(NamedTuple):
    """This row's next token is given, and only needs scoring."""

    token_id: int
    num_top: int


class Sampled(NamedTuple):
    token_ids: Tensor  # -1 where the logits are not finite
    num_tops: Sequence[int | None]  # None for a row that wants no log-probabilities
    # For each other row, in float64: the token's raw log-probability, the best ones, and the ids of those.
    logprobs: Tensor | None


def sample(logits: Tensor, rows: Sequence[SampleSpec | KnownToken]) -> Sampled:
    specs = {index: row for index, row in enumerate(rows) if isinstance(row, SampleSpec)}
    if len(specs) == len(rows):
        token_ids = _sample_rows(logits, list(specs.values()))
    else:
        known_ids = [row.token_id if isinstance(row, KnownToken) else 0 for row in rows]
        token_ids = upload(known_ids, torch.int64, logits.device)
        if specs:
            sampled_rows = upload(list(specs), torch.int64, logits.device)
            token_ids[sampled_rows] = _sample_rows(logits[sampled_rows], list(specs.values()))

    num_tops = [row.params.logprobs if isinstance(row, SampleSpec) else row.num_top for row in rows]
    scored = {index: num_top for index, num_top in enumerate(num_tops) if num_top is not None}
    if not scored:
        return Sampled(token_ids, num_tops, logprobs=None)
    scored_ids = token_ids
    if len(scored) < len(rows):
        scored_rows = upload(list(scored), torch.int64, logits.device)
        logits = logits[scored_rows]
        scored_ids = token_ids[scored_rows]
    num_top = min(max(scored.values()), logits.shape[1])
    return Sampled(token_ids, num_tops, logprobs=token_logprobs(logits, scored_ids, num_top))


def download(batches: Sequence[Sampled]) -> Download | None:
    """Starts one copy of all the batches' numbers to the host."""
    tensors = [tensor for batch in batches for tensor in (batch.token_ids, batch.logprobs) if tensor is not None]
    if not tensors:
        return None
    if len(tensors) == 1:
        return Download(tensors[0])
    return Download(torch.cat([tensor.view(-1) for tensor in tensors]))  # in float64, if any has log-probabilities


def unpack(batches: Sequence[Sampled], downloaded: Download) -> list[tuple[int, TokenLogprob | None]]:
    """Returns each row's token, with its log-probabilities if it wants them."""
    numbers = iter(downloaded.wait().tolist())
    results: list[tuple[int, TokenLogprob | None]] = []
    for batch in batches:
        max_top = 0 if batch.logprobs is None else batch.logprobs.shape[1] // 2
        token_ids = list(islice(numbers, len(batch.num_tops)))
        for token_id, num_top in zip(token_ids, batch.num_tops, strict=True):
            logprob = None
            if num_top is not None:
                chosen = next(numbers)
                best_values = list(islice(numbers, max_top))
                best_ids = list(map(int, islice(numbers, max_top)))
                logprob = TokenLogprob(chosen, dict(zip(best_ids[:num_top], best_values, strict=False)))
            results.append((int(token_id), logprob))
    return results


def _sample_rows(logits: Tensor, specs: Sequence[SampleSpec]) -> Tensor:
    settings = [sampler_settings(spec) for spec in specs]
    arrays = {"settings": np.array(settings, np.float64)}
    if all(spec.params.is_plain and not spec.token_mask for spec in specs):
        uploaded = upload_all(arrays, logits.device)
        logits = logits.float()
    else:
        edits = LogitEdits(specs, logits.shape[1])
        uploaded = upload_all(arrays | edits.arrays, logits.device)
        logits = edits.apply(logits, uploaded)
    return sample_tokens(logits, uploaded["settings"], SamplerMode.of(settings))


def sampler_settings(spec: SampleSpec) -> tuple[float, ...]:
    """Returns the spec's row of the settings that ops/sample.py takes."""
    params = spec.params
    if params.temperature < _LOWEST_TEMPERATURE or params.top_p == 0:
        return _GREEDY_SETTINGS
    # Sampling uses a counter-based RNG, keyed by seed and position: there is no state for load or preemption to upset.
    position = len(spec.token_ids) - spec.prompt_len
    digest = hashlib.blake2b(b"%d %d" % (spec.seed, position), digest_size=16).digest()
    uniforms = [(bits >> 11) / 2**53 for bits in struct.unpack("<QQ", digest)]
    return (params.temperature, params.top_k, params.top_p, params.min_p, *uniforms)
