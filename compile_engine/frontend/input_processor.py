"""This module turns a generation request into sequences: it checks the options, renders chats and tokenizes.

All of it runs in a thread of the caller's, and an invalid request ends here.
"""

import dataclasses
import numbers
import reprlib
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from compile_engine.engine.client import Continuation, GenerationRequest, TokenizeRequest
from compile_engine.errors import ContextLengthError, RequestError
from compile_engine.frontend.generation import GenerationState
from compile_engine.frontend.hooks import Recording
from compile_engine.frontend.logit_rules import request_rules
from compile_engine.frontend.logits_processors import LogitsProcessors
from compile_engine.frontend.logprob_log import LogprobLog
from compile_engine.frontend.served_model import ServedModel
from compile_engine.metadata.graph_inputs import Task
from compile_engine.metadata.lora_weights import NO_TOWER_CHANGES
from compile_engine.metadata.plan import Steering
from compile_engine.ops.torch_private import without_callers_modes
from compile_engine.sampling_params import MAX_CHOICES, OTHER_OPTIONS, SamplingParams
from compile_engine.scheduler.images import PromptImages
from compile_engine.scheduler.sequence import SequenceState
from compile_engine.text.chat.conversation import Conversation, has_images
from compile_engine.text.chat.template import Placeholders, RenderedChat, render_chat, text_placeholders
from compile_engine.text.chat.tools import checked_tools
from compile_engine.text.output_format import OutputFormat, OutputFormats
from compile_engine.text.tokenizer import Tokenizer, require_tokenizer
from compile_engine.validation import blaming


class _Options(NamedTuple):
    """The checked options of a request, which all its prompts with the same model and options share."""

    params: SamplingParams  # its `stop_token_ids` are all the tokens that end a completion
    formats: OutputFormats


class _Tokenized(NamedTuple):
    token_ids: list[int]
    output_format: OutputFormat
    label: str  # what error messages call the prompt
    images: PromptImages | None = None
    num_scored: int = 1  # these two are those of SequenceState
    shared_len: int = 0


class _Prompt(NamedTuple):
    """A checked prompt has all that its choices are made from."""

    number: int  # its index in the whole request
    model: ServedModel
    tokenized: _Tokenized
    params: SamplingParams
    steering: Steering | None

    @property
    def max_computed_tokens(self) -> int:
        """Returns how many tokens the model may compute, which is all but the last that is generated."""
        return len(self.tokenized.token_ids) + max((self.params.max_tokens or 0) - 1, 0)


def prepare_generation(request: GenerationRequest, models: Sequence[ServedModel]) -> list[GenerationState]:
    """Returns `n` states for each prompt, or raises a RequestError.

    `models` has the model of each prompt.
    """
    prompts = list(_checked_prompts(request, models))
    captures: Sequence[int] = ()
    if prompts and (paths := request.sampling.get("capture")) is not None:
        hooks = models[0].hooks
        captures = hooks.captures(paths)
        num_rows = sum(prompt.max_computed_tokens * prompt.params.n for prompt in prompts)
        hooks.check_size(captures, round(num_rows / request.share))
    states: list[GenerationState] = []
    for prompt in prompts:
        states += _choices(prompt, captures, request)
    return states


def _checked_prompts(request: GenerationRequest, models: Sequence[ServedModel]) -> Iterator[_Prompt]:
    indices = request.indices or range(len(models))
    is_one_of_many = bool(request.indices) or len(indices) > 1
    parsed: dict[tuple[ServedModel, str], _Options] = {}
    for index, model, prompt in zip(indices, models, request.prompts, strict=True):
        overrides = {name: values[index] for name, values in request.per_prompt.items()}
        vectors = overrides.pop("steer", request.sampling.get("steer"))
        steering = None if vectors is None else model.hooks.steering(vectors)
        key = (model, repr(overrides))
        if key not in parsed:
            parsed[key] = _parse_options(model, {**request.sampling, **overrides}, request.ignored_defaults)
        options = parsed[key]
        if isinstance(prompt, Continuation):
            tokenized = _tokenize_continuation(model, prompt, f"Continuation {index}")
        else:
            label = f"Prompt {index}" if is_one_of_many else "The prompt"
            tokenized = _tokenize_prompt(model, prompt, options.formats, label)
        params = _params_for_prompt(model, tokenized, options.params, request)
        yield _Prompt(number=index, model=model, tokenized=tokenized, params=params, steering=steering)


def _choices(prompt: _Prompt, captures: Sequence[int], request: GenerationRequest) -> Iterator[GenerationState]:
    model = prompt.model
    params = prompt.params
    tokenized = prompt.tokenized
    users_copy = tokenized.token_ids.copy()
    start = adapter_start(model, tokenized.token_ids)
    seed = secrets.randbits(64) if params.seed is None else params.seed
    prompt_log = None if params.prompt_logprobs is None else LogprobLog()
    captured_points = [model.hooks.points[number] for number in captures]
    for choice in range(params.n):
        sequence = SequenceState(
            token_ids=tokenized.token_ids,
            prompt_len=len(tokenized.token_ids),
            variant=model.variant,
            adapter_start=start,
            params=params,
            seed=seed * MAX_CHOICES + choice,
            num_scored=tokenized.num_scored,
            shared_len=tokenized.shared_len,
            steering=prompt.steering,
            captures=captures,
            images=tokenized.images,
        )
        state = GenerationState(
            sequence=sequence,
            index=prompt.number * params.n + choice,
            prompt=users_copy,
            tokenizer=model.tokenizer,
            output_format=tokenized.output_format,
            request=request,
            recording=Recording(captured_points, prompt.max_computed_tokens) if captures else None,
            prompt_log=prompt_log,
        )
        sequence.token_mask = state.token_mask()
        sequence.draft_masks = state.draft_masks
        yield state


# Options.


def _parse_options(model: ServedModel, sampling: Mapping[str, Any], ignored_defaults: Collection[str]) -> _Options:
    if model.task != Task.GENERATE:
        raise RequestError("The model has no language-model head. It can embed or rerank, and not generate.")
    if model.classifier:
        raise RequestError(f"The adapter {model.variant.name!r} is a classifier. It can classify, and not generate.")
    functions = sampling.get("logits_processors")
    if functions and not model.samples_in_process:
        raise RequestError("logits_processors is not supported with ranks in other processes, which sample there.")

    merged = {name: value for name, value in model.defaults.sampling.items() if name not in ignored_defaults}
    for name, value in sampling.items():
        keeps_default = value is None and name in merged
        if name not in OTHER_OPTIONS and not keeps_default:
            merged[name] = value
    params = SamplingParams.parse(merged, model.vocab_size)
    params = dataclasses.replace(
        params,
        stop_token_ids=_stop_token_ids(model, params),
        processors=LogitsProcessors(functions) if functions else None,
    )
    rules = model.defaults.rules
    if params.min_tokens is not None or params.allowed_token_ids or params.bad_words:
        rules = request_rules(params, rules, model.tokenizer, model.vocab_size)
    formats = OutputFormats(
        response_format=sampling.get("response_format"),
        tokenizer=model.tokenizer,
        vocab_size=model.vocab_size,
        end_tokens=model.end_tokens,
        ignore_eos=params.ignore_eos,
        budget=None if params.thinking_token_budget == -1 else params.thinking_token_budget,
    )
    return _Options(dataclasses.replace(params, rules=rules), formats)


def _stop_token_ids(model: ServedModel, params: SamplingParams) -> frozenset[int]:
    """Returns all the tokens that end a completion."""
    token_ids = params.stop_token_ids
    if not params.ignore_eos:
        token_ids |= model.end_tokens
    if model.padding_token_id is not None:
        token_ids |= {model.padding_token_id}
    if params.stop:  # special tokens never reach the text, where stop strings are looked for
        tokenizer = require_tokenizer(model.tokenizer, "stop strings")
        token_ids |= set(tokenizer.special_ids(filter(str.isprintable, params.stop)))
    return token_ids


def _params_for_prompt(
    model: ServedModel, prompt: _Tokenized, params: SamplingParams, request: GenerationRequest
) -> SamplingParams:
    """Settles the parameters that depend on a prompt's length or on its output format."""
    prompt_len = len(prompt.token_ids)
    is_prompt_at_fault = not params.max_tokens or prompt_len >= model.max_model_len
    with blaming("prompt" if is_prompt_at_fault else "max_tokens"):
        max_tokens = _max_tokens(model, prompt, params.max_tokens, request.default_max_tokens)
        if (params.min_tokens or 0) > max_tokens:  # a default gives way to min_tokens
            max_tokens = _max_tokens(model, prompt, params.min_tokens, None)
    stop = params.stop
    if prompt.output_format.is_strict:
        if params.allowed_token_ids:
            with blaming("allowed_token_ids"):
                raise RequestError("allowed_token_ids cannot be combined with a response_format or a forced tool call.")
        if request.sampling.get("stop") is None:
            stop = ()  # the generation config's stop strings must not cut a format short
    # The ranks are sent the parameters at every step, and the rules already hold what these last
    # two say.
    return dataclasses.replace(params, max_tokens=max_tokens, stop=stop, allowed_token_ids=None, bad_words=())


def _max_tokens(model: ServedModel, prompt: _Tokenized, asked: int | None, default: int | None) -> int:
    """Returns how many tokens may be generated.

    A number that was asked for is met or refused; a default gives way.
    """
    prompt_len = len(prompt.token_ids)
    needed = 1 if asked is None else asked
    context_room = model.max_model_len - prompt_len
    if needed > context_room:
        raise ContextLengthError(
            f"{prompt.label} has {prompt_len} tokens, which leaves room for {context_room} within the limit of "
            f"{model.max_model_len} (max_model_len), but max_tokens is {needed}.{model.limit_note}"
        )
    # The last token is never computed, and so needs no place in the pool.
    pool_room = model.kv_tokens - prompt_len + 1
    if max(needed, 1) > pool_room:
        raise RequestError(
            f"{prompt.label} has {prompt_len} tokens and max_tokens is {needed}, which can never fit the KV pool of "
            f"{model.kv_tokens} tokens. Raise kv_cache_tokens."
        )
    if asked is not None:
        return asked
    left_by_max_length = max((model.defaults.max_length or 0) - prompt_len, 0)
    defaults = [limit for limit in (default, model.defaults.max_new_tokens, left_by_max_length) if limit]
    return min(context_room, pool_room, *defaults)


# Tokens.


def tokenize(model: ServedModel, request: TokenizeRequest) -> list[int]:
    """Returns a prompt's token ids, as `EngineClient.tokenize` describes."""
    tokenizer = require_tokenizer(model.tokenizer, "text prompts")
    prompt = request.prompt
    if isinstance(prompt, str):
        _check_max_chars(prompt, request.max_chars)
        return tokenizer.encode(prompt, request.add_special_tokens)
    placeholders, renderer = _chat_renderer(model, prompt)
    tools = checked_tools(prompt.tools)
    chat = render_chat(
        renderer or tokenizer,
        prompt.messages,
        tools,
        prompt.template_options,
        model.end_tokens,
        prompt.reasoning,
        placeholders,
    )
    if chat.images:
        token_ids, _ = _expand_images(model, chat, "The prompt")
    else:
        _check_max_chars(chat.text, request.max_chars)
        token_ids = chat.tokenize()
    if request.add_special_tokens:
        return tokenizer.with_special_tokens(token_ids)
    return token_ids


def _tokenize_prompt(model: ServedModel, prompt: Any, formats: OutputFormats, label: str) -> _Tokenized:
    if isinstance(prompt, Conversation):
        return _tokenize_chat(model, prompt, formats, label)
    output_format = OutputFormat() if formats.response_format is None else formats.for_text()
    with blaming("prompt"):
        return _Tokenized(prompt_token_ids(model, prompt, label), output_format, label)


def _tokenize_chat(model: ServedModel, conversation: Conversation, formats: OutputFormats, label: str) -> _Tokenized:
    with blaming("messages"):
        placeholders, renderer = _chat_renderer(model, conversation)
    chat, output_format = formats.for_chat(conversation, placeholders, renderer)
    prompt: RenderedChat | list[int] = chat
    images = None
    if chat.images:
        with blaming("messages"):
            prompt, images = _expand_images(model, chat, label)
    with blaming("prompt"):
        token_ids = prompt_token_ids(model, prompt, label)
    shared_len = 0
    if images:
        shared_len = min(images.end, len(token_ids) - 1)
    elif model.recurrent:
        shared_len = chat.opening_len(token_ids)
    return _Tokenized(token_ids, output_format, label, images=images, shared_len=shared_len)


def _tokenize_continuation(model: ServedModel, prompt: Continuation, label: str) -> _Tokenized:
    """Tokenizes a context and its continuation as one text, unless a token would then span both."""
    context_ids = prompt_token_ids(model, prompt.context, "The context")
    context_len = len(context_ids)
    continuation = prompt.continuation
    if isinstance(continuation, str) and continuation:
        joint_ids = []
        if isinstance(prompt.context, str):
            joint_ids = prompt_token_ids(model, prompt.context + continuation, label)
        tokenizer = require_tokenizer(model.tokenizer, "text")
        if joint_ids[:context_len] == context_ids:
            continuation = joint_ids[context_len:]
        else:
            continuation = tokenizer.encode_continuation(continuation)
    token_ids = context_ids + prompt_token_ids(model, continuation, label)
    with blaming("prompt"):
        _check_num_tokens(model, len(token_ids), label)
    return _Tokenized(token_ids, OutputFormat(), label, num_scored=context_len, shared_len=context_len - 1)


def _chat_renderer(model: ServedModel, chat: Conversation) -> tuple[Placeholders, Tokenizer | None]:
    """Returns the placeholders for media, and the tokenizer whose template renders this chat."""
    if has_images(chat.messages):
        return model.images.processor().template(require_tokenizer(model.tokenizer, "chat"))
    return text_placeholders(model.tokenizer, model.images.placeholder_ids), model.tokenizer


def _expand_images(model: ServedModel, chat: RenderedChat, label: str) -> tuple[list[int], PromptImages | None]:
    """Runs the model's processor, which tokenizes the chat and gives each image its placeholder tokens."""
    assert model.tokenizer
    _check_text_length(model, chat.text, label)
    tower = getattr(model.variant.adapter, "tower", NO_TOWER_CHANGES)
    with without_callers_modes():
        return model.images.processor().prepare(chat, model.tokenizer, tower, model.max_model_len)


def prompt_token_ids(model: ServedModel, prompt: Any, label: str) -> list[int]:
    """Returns the checked token ids of a text, a rendered chat, or a list or an array of ids."""
    if isinstance(prompt, RenderedChat):
        _check_text_length(model, prompt.text, label)
        prompt = prompt.tokenize()
    elif isinstance(prompt, str):
        tokenizer = require_tokenizer(model.tokenizer, "text prompts")
        _check_text_length(model, prompt, label)
        prompt = tokenizer.encode(prompt) if prompt else []
    elif hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if not isinstance(prompt, list | tuple | range):
        raise RequestError(f"{label} must be text or a list of token ids, not {reprlib.repr(prompt)}.")
    if not prompt:
        raise RequestError(f"{label} is empty.")
    _check_num_tokens(model, len(prompt), label)
    for token in prompt:
        is_integer = type(token) is int or (isinstance(token, numbers.Integral) and not isinstance(token, bool))
        if not is_integer:
            raise RequestError(f"{label} has the token id {reprlib.repr(token)}, which is no integer.")
        if not 0 <= token < model.vocab_size:
            raise RequestError(
                f"{label} has the token id {reprlib.repr(token)}, out of the range 0 to {model.vocab_size - 1}."
            )
    if model.padding_token_id is not None and model.padding_token_id in prompt:
        raise RequestError(f"{label} has the padding token, which this model does not count as a position.")
    return list(map(int, prompt))


def adapter_start(model: ServedModel, token_ids: list[int]) -> int:
    """Returns the position from which the model's adapter applies.

    An activated LoRA applies from its last invocation in the prompt on. Without an invocation it
    applies nowhere.
    """
    invocation = list(model.adapter.invocation)
    if not invocation:
        return 0
    for start in range(len(token_ids) - len(invocation), -1, -1):
        if token_ids[start : start + len(invocation)] == invocation:
            return start
    return model.max_model_len


def _check_num_tokens(model: ServedModel, num_tokens: int, label: str) -> None:
    if num_tokens > model.max_model_len:
        raise ContextLengthError(
            f"{label} has {num_tokens} tokens, more than the limit of {model.max_model_len} (max_model_len)."
            + model.limit_note
        )


def _check_text_length(model: ServedModel, text: str, label: str) -> None:
    """Refuses a text that is far too long for the model, without the cost of tokenizing all of it."""
    limit = model.max_model_len
    if require_tokenizer(model.tokenizer, "text prompts").surely_exceeds(text, limit):
        raise ContextLengthError(
            f"{label} has {len(text)} characters, far more than the limit of {limit} tokens (max_model_len)."
            + model.limit_note
        )


def _check_max_chars(text: str, max_chars: int) -> None:
    if len(text) > max_chars:
        raise RequestError(f"The text has {len(text)} characters, and the limit is {max_chars}.")
