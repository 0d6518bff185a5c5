"""Compares completions with a live transformers model in float32."""

import functools

import torch
from transformers import AutoModelForCausalLM

TOLERANCE = 1e-3
SCORED = {"logprobs": 3, "prompt_logprobs": 3, "temperature": 0, "ignore_eos": True}


@functools.lru_cache(2)
def pretrained(location):
    return AutoModelForCausalLM.from_pretrained(location, dtype=torch.float32, attn_implementation="eager").eval()


def logprobs_of(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(-1)


def error_of(model, completion):
    """The largest difference in any log-probability that the completion reports."""
    prompt = completion.prompt_token_ids
    token_ids = prompt + completion.token_ids
    expected = logprobs_of(model, token_ids[: max(len(token_ids) - 1, 1)])
    rows = list(enumerate(zip(completion.logprobs, completion.top_logprobs, strict=True), len(prompt)))
    assert len(rows) == len(completion.token_ids)
    if completion.prompt_logprobs is not None:
        assert len(completion.prompt_logprobs) == len(prompt)
        rows += list(enumerate(zip(completion.prompt_logprobs, completion.prompt_top_logprobs, strict=True)))[1:]
    errors = []
    for place, (logprob, top) in rows:
        row = expected[place - 1]
        errors += [logprob - row[token_ids[place]], *(value - row[token] for token, value in top.items())]
        errors += list(torch.tensor([*top.values()]) - row.topk(len(top)).values)
    return float(torch.stack(errors).abs().max())


def assert_matches(model, *completions):
    assert completions
    for completion in completions:
        error = error_of(model, completion)
        assert error < TOLERANCE, f"{completion} is {error:.1e} from the reference"
