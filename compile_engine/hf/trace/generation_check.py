"""This module refuses a model whose attention depends on a KV cache or on token types.

The trace has neither, and transformers' `generate` has both. So the model runs a few tokens with
and without them, and the inputs of each attention call are compared between the runs. Runs with the
token types of images also show how images change the mask.
"""

import inspect
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from compile_engine.errors import UnsupportedModelError, first_line, logger
from compile_engine.hf.private import cache_argument, cache_windows
from compile_engine.hf.token_indexers import indexer_budget
from compile_engine.hf.trace.markers import probe_mask
from compile_engine.hf.trace.recording import AttentionCall, RecordingModel
from compile_engine.metadata.graph_inputs import Task

_PROMPT = [5, 6, 7]
_NEXT_TOKEN = 8
_INDEXED_TOKENS = 19  # These fill several groups of a pooled indexer, and a part of one.

# In a probe with two images, this has the number of each token's image, or 0 for text.
_IMAGE_NUMBERS = torch.tensor([0, 1, 1, 1, 0, 2, 2, 0], device="cpu")
_IS_IMAGE = _IMAGE_NUMBERS > 0
_IN_SAME_IMAGE = _IMAGE_NUMBERS.eq(_IMAGE_NUMBERS[:, None]) & _IS_IMAGE
_CAUSAL = torch.ones_like(_IN_SAME_IMAGE).tril()
_CAUSAL_WITH_SPANS = _CAUSAL | _IN_SAME_IMAGE


def check_generation(meta_model: Any, task: Task) -> None:
    """Raises UnsupportedModelError if `generate` would attend otherwise than the trace does."""
    model_name = type(meta_model).__name__
    if budget := indexer_budget(meta_model):
        _check_indexers(meta_model, min(budget, _INDEXED_TOKENS))
    if task != Task.GENERATE and not _token_type_arguments(meta_model):
        return
    model = RecordingModel(meta_model)
    try:
        uncached_calls = model.run(_PROMPT, use_cache=False).calls
        _check_token_types(meta_model, model, uncached_calls)
        if task == Task.GENERATE and (problem := _cache_problem(model, uncached_calls)):
            raise UnsupportedModelError(f"{model_name} {problem}.")
    except UnsupportedModelError:
        raise
    except Exception as error:
        # An example is remote code for an older cache API, which `generate` cannot run either.
        logger.warning(
            "%s is served as it runs without a KV cache or token types. It could not be checked with them: %s",
            model_name,
            first_line(error),
        )


def _check_indexers(meta_model: Any, num_tokens: int) -> None:
    """Runs the model's own token indexers, which the trace takes to select every earlier token."""
    causal = torch.ones(num_tokens, num_tokens, dtype=torch.bool).tril()
    for call in RecordingModel(meta_model).run(list(range(5, 5 + num_tokens)), use_cache=False).calls:
        if call.mask is None or call.mask_function:
            continue  # No indexer has made this mask.
        if ((call.mask == 0) != causal).any():
            raise UnsupportedModelError(
                f"The model's sparse attention ({call.class_name}) is not supported: its indexer leaves "
                "tokens out even within its budget."
            )


def _token_type_arguments(meta_model: Any) -> list[str]:
    """Returns the names under which the model takes token types."""
    names = set[str]()
    for part in (meta_model, meta_model.base_model):
        if isinstance(part, PreTrainedModel):
            names.update(inspect.signature(part.forward).parameters)
    return sorted(name for name in names if name.endswith("token_type_ids"))


def _check_token_types(meta_model: Any, model: RecordingModel, untyped_calls: list[AttentionCall]) -> None:
    """Refuses a model whose mask depends on the token types that a text prompt may come with."""
    config = meta_model.config
    is_multimodal = config.get_text_config() is not config or hasattr(config, "vision_config")
    # In a multimodal model text is type 0, and the other types mark media.
    text_types = (0,) if is_multimodal else (0, 1)
    for argument in _token_type_arguments(meta_model):
        for token_type in text_types:
            types: dict[str, Any] = {argument: torch.full((1, len(_PROMPT)), token_type)}
            typed_calls = model.run(_PROMPT, use_cache=False, **types).calls
            if not _have_same_masks(untyped_calls, typed_calls):
                raise UnsupportedModelError(
                    f"{type(meta_model).__name__} is a prefix LM: it attends both ways over the prompt, which is not "
                    f"supported. Its attention mask depends on {argument}."
                )


def _have_same_masks(first_calls: list[AttentionCall], second_calls: list[AttentionCall]) -> bool:
    if len(first_calls) != len(second_calls):
        return False
    pairs = zip(first_calls, second_calls, strict=True)
    return all(_is_close(first.mask, second.mask) for first, second in pairs)


def _cache_problem(model: RecordingModel, uncached_calls: list[AttentionCall]) -> str | None:
    """Runs a prefill and a decode with a KV cache.

    Returns the end of a sentence if they differ from the trace.
    """
    prefill_run = model.run(_PROMPT, use_cache=True)
    cache = cache_argument(prefill_run.output)
    if not cache:
        return None
    decode_run = model.run([_NEXT_TOKEN], num_cached_tokens=len(_PROMPT), use_cache=True, **cache)
    if not len(uncached_calls) == len(prefill_run.calls) == len(decode_run.calls):
        return "runs other attention layers when it has a KV cache, which is not supported"

    for uncached, prefill, decode in zip(uncached_calls, prefill_run.calls, decode_run.calls, strict=True):
        place = f"which is not supported (in {uncached.path})"
        keeps_keys = _is_cached_unchanged(uncached.key, prefill.key, decode.key)
        if not keeps_keys or not _is_cached_unchanged(uncached.value, prefill.value, decode.value):
            return f"shares keys and values between layers or loops only when it has a KV cache, {place}"
        if not _is_close(uncached.mask, prefill.mask) or not _agree_at_far_positions(uncached, decode):
            return f"attends to other tokens when it has a KV cache, as with a window for the output alone, {place}"

    max_length = getattr(model.text_config, "max_position_embeddings", None)
    mask_windows = Counter(call.window for call in uncached_calls)
    for window in Counter(cache_windows(*cache.values())) - mask_windows:
        if not max_length or window < max_length:
            return (
                f"has a sliding window of {window} tokens in its KV cache and not in its attention mask, which is not "
                f"supported. In its config, remove the window or lower max_position_embeddings to {window}"
            )
    return None


def _is_cached_unchanged(uncached: Tensor, written: Tensor, read: Tensor) -> bool:
    """Tells whether the prefill wrote the prompt's keys or values as the trace has them, and the decode read them."""
    num_kept = read.shape[2] - 1  # Under a very short window, this is less than the prompt.
    kept = uncached[:, :, len(_PROMPT) - num_kept :]
    return _is_close(uncached, written) and _is_close(kept, read[:, :, :num_kept])


def _agree_at_far_positions(uncached: AttentionCall, decode: AttentionCall) -> bool:
    if not uncached.mask_function or not decode.mask_function:
        return True
    try:
        uncached_mask = probe_mask(uncached.mask_function, uncached.window)
        decode_mask = probe_mask(decode.mask_function, uncached.window)
    except IndexError:
        # The function looks up which image each token belongs to, and so knows only
        # this run's tokens.
        return True
    return _is_close(uncached_mask, decode_mask)


def _is_close(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    if first.shape != second.shape:
        return False
    return torch.allclose(first.float(), second.float(), rtol=1e-4, atol=1e-4, equal_nan=True)


def span_modules(meta_model: Any, image_token: int) -> frozenset[str] | None:
    """Returns the paths of the attention modules in which an image's tokens see each other both ways.

    Returns None if images change the mask in any other way.
    """
    if not _token_type_arguments(meta_model):
        return frozenset()
    paths = set()
    for call in _run_with_images(meta_model, RecordingModel(meta_model), image_token):
        if call.mask is None:
            continue
        visible = call.mask[0, 0] == 0
        if torch.equal(visible, _CAUSAL_WITH_SPANS):
            paths.add(call.path)
        elif not torch.equal(visible, _CAUSAL):
            return None
    return frozenset(paths)


def longest_span(meta_model: Any, image_token: int) -> int | None:
    """Returns the sliding window if the model lets an image's tokens see each other beyond it, and else None.

    Our attention applies the window to them too, so such a model's images must fit the window.
    """
    window = getattr(meta_model.config.get_text_config(decoder=True), "sliding_window", None)
    if not window:
        return None
    model = RecordingModel(meta_model)
    model.text_config.sliding_window = 2  # This is shorter than the probe's first image.
    in_window = _CAUSAL.tril(-2).logical_not()
    our_masks = [_CAUSAL, _CAUSAL & in_window, _CAUSAL_WITH_SPANS, _CAUSAL_WITH_SPANS & in_window]
    for call in _run_with_images(meta_model, model, image_token):
        if call.mask is not None and not any(torch.equal(call.mask[0, 0] == 0, mask) for mask in our_masks):
            return window
    return None


def _run_with_images(meta_model: Any, model: RecordingModel, image_token: int) -> list[AttentionCall]:
    token_ids = torch.where(_IS_IMAGE, image_token, _NEXT_TOKEN).tolist()
    types: dict[str, Any] = dict.fromkeys(_token_type_arguments(meta_model), _IS_IMAGE.long()[None])
    return model.run(token_ids, use_cache=False, **types).calls
