"""The second reference: transformers' own `generate`, with its cache and the token types that a user would pass."""

import inspect

import torch

from compile_engine.hf import reference

# The `token_type_ids` of a text prompt. Other models get none, or zeros from a processor if they are multimodal.
PROMPT_TYPES = {"hrm_text": 1}


def token_types_of(model, ids):
    config, accepted = model.config, inspect.signature(model.forward).parameters
    if config.model_type in PROMPT_TYPES:
        return {"token_type_ids": torch.full_like(ids, PROMPT_TYPES[config.model_type])}
    names = ("token_type_ids", "mm_token_type_ids") if config.get_text_config() is not config else ()
    return {name: torch.zeros_like(ids) for name in names if name in accepted}


def positions_of(model, ids):
    """RoBERTa and its kin count from past the padding index. `generate` forgets that, unless it is given positions."""
    if not hasattr(getattr(model.base_model, "embeddings", None), "create_position_ids_from_input_ids"):
        return {}
    return {"position_ids": torch.arange(ids.shape[1])[None] + model.config.pad_token_id + 1}


def generated_logprobs(model, prompt, output):
    """A row for each step. `generate` is made to pick `output`, so that a near tie cannot part the two."""
    ids = torch.tensor([prompt])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return reference.generated_logprobs(model, inputs | token_types_of(model, ids) | positions_of(model, ids), output)


def generation_error_of(model, completion):
    """The largest difference in any log-probability of any step."""
    rows = generated_logprobs(model, completion.prompt_token_ids, completion.token_ids)
    steps = zip(rows, completion.token_ids, completion.logprobs, completion.top_logprobs, strict=True)
    errors = [value - row[token] for row, own, logprob, top in steps for token, value in [(own, logprob), *top.items()]]
    return float(torch.stack(errors).abs().max())
