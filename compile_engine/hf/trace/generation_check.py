"""The trace has no cache and no token types, and `generate` has both. Refuses a model whose attention depends on them.

The model runs a few tokens without its weights, and the inputs of each attention call are compared between the runs.
"""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from compile_engine.errors import UnsupportedModelError, first_line, logger
from compile_engine.hf.meta_model import traceable_copy
from compile_engine.hf.private import cache_argument, cache_windows, kernel_functions, replace_kernel_function
from compile_engine.hf.trace.indexers import indexer_budget
from compile_engine.hf.trace.markers import probe_mask, use_implementation
from compile_engine.hf.trace.stand_in_weights import StandInWeights
from compile_engine.metadata.graph_inputs import Task

_IMPLEMENTATION = "compile_engine_check"
_PROMPT = [5, 6, 7]
_NEXT = 8
_IMAGE_OF = torch.tensor([0, 1, 1, 1, 0, 2, 2, 0], device="cpu")  # each token's, in a prompt with two
_IN_ONE_IMAGE = _IMAGE_OF.eq(_IMAGE_OF[:, None]) & _IMAGE_OF.gt(0)
_CAUSAL = torch.ones_like(_IN_ONE_IMAGE).tril()
_INDEXED_TOKENS = 19  # several groups of a pooled indexer, and a part of one


class _AttentionCall(NamedTuple):
    module: nn.Module
    key: Tensor  # [1, heads, tokens, size]
    value: Tensor
    mask: Tensor | None
    mask_function: Callable[..., Tensor] | None  # also tells of positions that so short a run does not reach
    window: int  # or chunk size; 0 for none


def check_generation(meta_model: Any, task: Task) -> None:
    name = type(meta_model).__name__
    token_types = _text_token_types(meta_model)
    if budget := indexer_budget(meta_model):
        _check_indexers(meta_model, min(budget, _INDEXED_TOKENS))
    if task != Task.GENERATE and not token_types:
        return
    model = _recording_copy(meta_model)
    try:
        traced, _ = _run(model, _PROMPT, use_cache=False)
        for types in token_types:
            typed, _ = _run(model, _PROMPT, use_cache=False, **types)
            if len(typed) != len(traced) or not all(_close(a.mask, b.mask) for a, b in zip(traced, typed, strict=True)):
                raise UnsupportedModelError(
                    f"{name} is a prefix LM: it attends both ways over the prompt, which is not supported. "
                    f"Its attention mask depends on {next(iter(types))}."
                )
        if task == Task.GENERATE and (problem := _cache_problem(model, traced)):
            raise UnsupportedModelError(f"{name} {problem}.")
    except UnsupportedModelError:
        raise
    except Exception as error:  # such as remote code for an older cache API, which `generate` cannot run either
        logger.warning(
            "%s is served as it runs without a KV cache or token types. It could not be checked with them: %s",
            name,
            first_line(error),
        )


def span_modules(meta_model: Any, image_token: int) -> frozenset[str] | None:
    """The attentions in which an image's tokens see each other both ways. None if images change the mask otherwise."""
    if not _text_token_types(meta_model):
        return frozenset()
    model = _recording_copy(meta_model)
    found = set()
    paths = {module: path for path, module in model.named_modules()}
    for call in _run_with_images(model, image_token):
        seen = _CAUSAL if call.mask is None else call.mask[0, 0] == 0
        if torch.equal(seen, _CAUSAL | _IN_ONE_IMAGE):
            found.add(paths[call.module])
        elif not torch.equal(seen, _CAUSAL):
            return None
    return frozenset(found)


def longest_span(meta_model: Any, image_token: int) -> int | None:
    """The sliding window, if the model lets an image's tokens see each other beyond it. Our attention does not."""
    model = _recording_copy(meta_model)
    config = model.config.get_text_config(decoder=True)
    if not (window := getattr(config, "sliding_window", None)):
        return None
    config.sliding_window = 2
    near = _CAUSAL.tril(-2).logical_not()
    allowed = [mask & reach for mask in (_CAUSAL, _CAUSAL | _IN_ONE_IMAGE) for reach in (near, True)]
    masks = [call.mask[0, 0] == 0 for call in _run_with_images(model, image_token) if call.mask is not None]
    return None if all(any(torch.equal(mask, own) for own in allowed) for mask in masks) else window


def _run_with_images(model: Any, image_token: int) -> list[_AttentionCall]:
    types = {name: (_IMAGE_OF > 0).long()[None] for given in _text_token_types(model) for name in given}
    return _run(model, torch.where(_IMAGE_OF > 0, image_token, _NEXT).tolist(), 0, use_cache=False, **types)[0]


def _check_indexers(meta_model: Any, tokens: int) -> None:
    """The trace takes them to select every earlier token. Here the model's own run."""
    model = _recording_copy(meta_model)
    at = torch.arange(tokens)
    for call in _run(model, list(range(5, 5 + tokens)), use_cache=False)[0]:
        if call.mask is not None and not call.mask_function and ((call.mask == 0) != (at <= at[:, None])).any():
            raise UnsupportedModelError(
                f"The model's sparse attention ({type(call.module).__name__}) is not supported: its indexer leaves "
                "tokens out even within its budget."
            )


def _text_token_types(model: Any) -> list[dict[str, Any]]:
    """Those that a text prompt may come with. In a multimodal model text is type 0, and the others mark media."""
    parts = [part for part in (model, model.base_model) if isinstance(part, PreTrainedModel)]
    names = {name for part in parts for name in inspect.signature(part.forward).parameters}
    multimodal = model.config.get_text_config() is not model.config or hasattr(model.config, "vision_config")
    return [
        {name: torch.full((1, len(_PROMPT)), kind)}
        for name in sorted(names)
        if name.endswith("token_type_ids")
        for kind in ((0,) if multimodal else (0, 1))
    ]


def _cache_problem(model: Any, traced: list[_AttentionCall]) -> str | None:
    """A prefill with a cache, and then a decode, must give each attention the prompt's K and V as the trace does."""
    prefill, output = _run(model, _PROMPT, use_cache=True)
    if not (cache := cache_argument(output)):
        return None
    decode, _ = _run(model, [_NEXT], past=len(_PROMPT), use_cache=True, **cache)
    if not len(traced) == len(prefill) == len(decode):
        return "runs other attention layers when it has a KV cache, which is not supported"
    paths = {module: path for path, module in model.named_modules()}
    for free, first, second in zip(traced, prefill, decode, strict=True):
        place = f"which is not supported (in {paths[free.module]})"
        kept = second.key.shape[2] - 1  # less than the prompt, under a very short window
        for own, written, read in ((free.key, first.key, second.key), (free.value, first.value, second.value)):
            if not _close(own, written) or not _close(own[:, :, len(_PROMPT) - kept :], read[:, :, :kept]):
                return f"shares keys and values between layers or loops only when it has a KV cache, {place}"
        try:
            far = [probe_mask(call.mask_function, free.window) for call in (free, second) if call.mask_function]
        except IndexError:  # it looks up which image each token belongs to, and so knows only this run's
            far = []
        if not _close(free.mask, first.mask) or (far and not _close(far[0], far[-1])):
            return f"attends to other tokens when it has a KV cache, as with a window for the output alone, {place}"
    longest = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    for window in Counter(cache_windows(*cache.values())) - Counter(call.window for call in traced):
        if not longest or window < longest:
            return (
                f"has a sliding window of {window} tokens in its KV cache and not in its attention mask, which is not "
                f"supported. In its config, remove the window or lower max_position_embeddings to {window}"
            )
    return None


def _close(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.shape == b.shape and torch.allclose(a.float(), b.float(), rtol=1e-4, atol=1e-4, equal_nan=True)


def _run(model: Any, token_ids: list[int], past: int = 0, **arguments: Any) -> tuple[list[_AttentionCall], Any]:
    model.attention_calls.clear()
    positions = torch.arange(past + len(token_ids))[None]
    arguments |= {"attention_mask": torch.ones_like(positions), "position_ids": positions[:, past:]}
    with torch.no_grad(), StandInWeights():
        output = model(input_ids=torch.tensor([token_ids]), return_dict=True, **arguments)
    return list(model.attention_calls), output


def _recording_copy(meta_model: Any) -> Any:
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    ExpertsInterface.register(_IMPLEMENTATION, lambda module, hidden, *_: hidden.sin())
    model = traceable_copy(meta_model, torch.float32)
    use_implementation(model, _IMPLEMENTATION)
    for weight in model.parameters():  # a norm's zeros would make all keys alike
        weight.data = torch.ones((), dtype=weight.dtype).expand(weight.shape)
    calls: list[_AttentionCall] = []
    for module in model.modules():
        module.attention_calls = calls
        for name, function in kernel_functions(module).items():  # or each would log that it lacks a fast kernel
            replace_kernel_function(module, name, function)
    return model


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """Records the call. Each token attends to itself alone."""
    function, window = getattr(attention_mask, "origin", (None, options.get("sliding_window")))
    call = _AttentionCall(module, key.clone(), value.clone(), attention_mask, function, window or 0)
    module.attention_calls.append(call)
    own = value[:, :, -query.shape[2] :].repeat_interleave(query.shape[1] // value.shape[1], 1)
    return own.transpose(1, 2).contiguous(), None


def _mask(mask_function: Callable[..., Tensor], **arguments: Any) -> Any:
    """Eager attention's. It carries its `origin` to `_attention`."""
    mask = AttentionMaskInterface()["eager"](mask_function=mask_function, **arguments)
    if mask is not None:
        mask.origin = (mask_function, arguments.get("local_size"))
    return mask
