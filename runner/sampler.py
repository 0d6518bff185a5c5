"""From rows of logits to tokens and log-probabilities."""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compile_engine.metadata.plan import Draw, TokenLogprob
from compile_engine.ops import sample_tokens

# Below this, dividing by the temperature overflows, and the result is greedy anyway.
_LOWEST_TEMPERATURE = 1e-6


class Known(NamedTuple):
    """A row whose next token is given, and only needs scoring."""

    token_id: int
    num_top: int


def sample(logits: Tensor, rows: Sequence[Draw | Known]) -> list[tuple[int, TokenLogprob | None]]:
    """A token for each row, -1 if its logits are not finite, and its raw log-probability if that was asked for."""
    draws = {i: row for i, row in enumerate(rows) if isinstance(row, Draw)}
    drawn = dict(zip(draws, _draw(_take(logits, [*draws]), [*draws.values()]) if draws else (), strict=True))
    token_ids = [drawn[i] if isinstance(row, Draw) else row.token_id for i, row in enumerate(rows)]
    tops = (row.params.logprobs if isinstance(row, Draw) else row.num_top for row in rows)
    wanted = {i: count for i, count in enumerate(tops) if count is not None}
    logprobs: dict[int, TokenLogprob] = {}
    if wanted:
        values = _logprobs(_take(logits, [*wanted]), [token_ids[i] for i in wanted], [*wanted.values()])
        logprobs = dict(zip(wanted, values, strict=True))
    return [(token_id, logprobs.get(i)) for i, token_id in enumerate(token_ids)]


def _take(logits: Tensor, rows: list[int]) -> Tensor:
    return logits if len(rows) == len(logits) else logits[rows]


def _draw(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    edited = [i for i, draw in enumerate(draws) if draw.params.edits_logits]
    logits = logits.to(torch.float32, copy=bool(edited))
    for i in edited:
        _edit(logits[i], draws[i])
    settings = torch.tensor([_settings(draw) for draw in draws], dtype=torch.float64, device=logits.device)
    return sample_tokens(logits, settings).tolist()


def _settings(draw: Draw) -> tuple[float, ...]:
    params = draw.params
    if params.temperature < _LOWEST_TEMPERATURE or params.top_p == 0:
        return (0, 0, 1, 0, 0, 0)
    # The random numbers depend on the seed and the place alone: no generator's state for load or preemption to upset.
    digest = hashlib.blake2b(b"%d %d" % (draw.seed, len(draw.token_ids) - draw.prompt_len), digest_size=16).digest()
    first, second = ((bits >> 11) / 2**53 for bits in struct.unpack("<QQ", digest))
    return (params.temperature, params.top_k, params.top_p, params.min_p, first, second)


def _edit(logits: Tensor, draw: Draw) -> None:
    """As in vLLM: the repetition penalty counts the prompt too, and OpenAI's two penalties count only the output."""
    params = draw.params

    def ids(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=logits.device)

    if params.logit_bias:
        logits[ids([*params.logit_bias])] += logits.new_tensor([*params.logit_bias.values()])
    if params.repetition_penalty != 1:
        seen = ids([*set(draw.token_ids)])
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / params.repetition_penalty, values * params.repetition_penalty)
    if params.presence_penalty or params.frequency_penalty:
        generated, counts = ids(draw.token_ids[draw.prompt_len :]).unique(return_counts=True)
        logits[generated] -= params.presence_penalty + params.frequency_penalty * counts.float()


def _logprobs(logits: Tensor, token_ids: list[int], num_tops: list[int]) -> list[TokenLogprob]:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    chosen = logprobs[range(len(token_ids)), token_ids].tolist()
    best = logprobs.topk(min(max(num_tops), logits.shape[1]))
    rows = zip(chosen, best.indices.tolist(), best.values.tolist(), num_tops, strict=True)
    return [TokenLogprob(own, dict(zip(ids[:count], values[:count], strict=True))) for own, ids, values, count in rows]
