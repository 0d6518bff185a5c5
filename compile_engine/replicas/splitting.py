"""This module splits a request into parts, each of which goes to one replica."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from compile_engine.engine.client import GenerationRequest, Request
from compile_engine.errors import RequestError

_MAX_PROMPTS_PER_PART = 256


class RequestPart(NamedTuple):
    """A part has some of a request's prompts, all with one adapter, and what the router needs to place them."""

    request: Request
    adapter: str | None  # the name, or the repr of a mix
    num_sequences: int


def split_request(request: Request, num_replicas: int) -> Iterator[RequestPart]:
    """Yields parts that are small enough for every replica to get some.

    The request has not been checked yet.
    """
    num_choices = 1
    if isinstance(request, GenerationRequest):
        if request.sampling.get("logits_processors"):
            raise RequestError("logits_processors is not supported with replicas, which would run copies of them.")
        n = request.sampling.get("n")
        if type(n) is int and n > 0:
            num_choices = n
    indices_by_adapter = defaultdict(list)
    for index, adapter in enumerate(request.adapters):
        key = adapter if isinstance(adapter, str | None) else repr(adapter)
        indices_by_adapter[key].append(index)
    prompts_per_replica = -(-len(request.prompts) // num_replicas)
    part_size = min(prompts_per_replica, _MAX_PROMPTS_PER_PART)
    for key, all_indices in indices_by_adapter.items():
        for start in range(0, len(all_indices), part_size):
            indices = all_indices[start : start + part_size]
            yield RequestPart(_select_prompts(request, indices), key, len(indices) * num_choices)


def _select_prompts(request: Request, indices: Sequence[int]) -> Request:
    """Returns a request with only these prompts, and without the other prompts' options and steering vectors."""
    num_prompts = len(request.prompts)
    part = dataclasses.replace(
        request,
        prompts=[request.prompts[index] for index in indices],
        adapters=[request.adapters[index] for index in indices],
        indices=indices if num_prompts > 1 else (),
    )
    if not isinstance(part, GenerationRequest):
        return part
    per_prompt = {}
    for name, values in part.per_prompt.items():
        per_prompt[name] = {index: values[index] for index in indices}
    sampling = part.sampling
    if "steer" in per_prompt:
        sampling = {**sampling, "steer": None}
    return dataclasses.replace(part, sampling=sampling, per_prompt=per_prompt, share=len(indices) / num_prompts)
