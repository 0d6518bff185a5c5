"""The edge: validates, applies the chat template and tokenizes, in the caller's thread."""

import dataclasses
import numbers
import reprlib
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from compile_engine.engine.client import Continuation, GenerationRequest
from compile_engine.engine.output_processor import RequestState
from compile_engine.errors import ContextLengthError, ErrorInfo, RequestError, blaming
from compile_engine.frontend.deferred_text import DeferredTextState
from compile_engine.frontend.encoder_loader import EncoderLoader
from compile_engine.frontend.generation import GenerationState
from compile_engine.frontend.hooks import HookPoints, Recording
from compile_engine.frontend.logit_rules import request_rules
from compile_engine.frontend.logits_processors import LogitsProcessors
from compile_engine.frontend.logprob_log import LogprobLog
from compile_engine.hf.generation_config import GenerationDefaults
from compile_engine.hf.sentence_transformers import PoolerConfig
from compile_engine.lora.classes import Classifier
from compile_engine.metadata.graph_inputs import Task
from compile_engine.metadata.lora_weights import NO_TOWER_CHANGES
from compile_engine.metadata.plan import Steering
from compile_engine.ops.torch_private import without_callers_modes
from compile_engine.sampling_params import MAX_CHOICES, SamplingParams
from compile_engine.scheduler.images import PromptImages
from compile_engine.scheduler.sequence import ModelVariant, SequenceState
from compile_engine.text.chat.conversation import Conversation, has_images
from compile_engine.text.chat.template import Placeholders, RenderedChat, text_placeholders
from compile_engine.text.output_format import OutputFormat, OutputFormats
from compile_engine.text.tokenizer import Tokenizer, require_tokenizer

_NO_SAMPLING_PARAMS = ("response_format", "logits_processors", "capture", "steer")
_NO_HOOKS = HookPoints()


def as_prompts(prompts: Any) -> list[Any]:
    """One prompt or many, as a list of prompts."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | bytes | set):
        raise RequestError(f"A prompt is text or a list of token ids, not {reprlib.repr(prompts)}.")
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], numbers.Number) else prompts


class _Prompt(NamedTuple):
    """One prompt, checked."""

    number: int
    processor: "InputProcessor"
    token_ids: list[int]
    params: SamplingParams
    output_format: OutputFormat
    steering: Steering | None
    num_scored: int  # see SequenceState
    shared_len: int
    images: PromptImages | None

    @property
    def most_fed(self) -> int:
        """The tokens that the model may get: all but the last that is generated."""
        return len(self.token_ids) + max((self.params.max_tokens or 0) - 1, 0)


def prepare_generation(request: GenerationRequest, processors: Sequence["InputProcessor"]) -> list[RequestState]:
    """`n` states for each prompt, or a RequestError."""
    if not (prompts := list(_checked_prompts(request, processors))):
        return []
    captures = processors[0].hooks.captures(request.sampling.get("capture"))
    rows = sum(prompt.most_fed * prompt.params.n for prompt in prompts)
    processors[0].hooks.check_size(captures, round(rows / request.share))
    return [state for prompt in prompts for state in _choices(prompt, captures, request)]


def _checked_prompts(request: GenerationRequest, processors: Sequence["InputProcessor"]) -> Iterator[_Prompt]:
    indices = request.indices or range(len(processors))
    parsed: dict[Any, tuple[SamplingParams, OutputFormats]] = {}
    for index, processor, prompt in zip(indices, processors, request.prompts, strict=True):
        label = f"Prompt {index}" if request.indices or len(indices) > 1 else "The prompt"
        own = {name: values[index] for name, values in request.per_prompt.items()}
        steering = processor.hooks.steering(own.pop("steer", request.sampling.get("steer")))
        if (key := (processor, repr(own))) not in parsed:
            parsed[key] = processor.parse({**request.sampling, **own})
        (params, formats) = parsed[key]
        output_format = OutputFormat()
        context_len = 0
        if isinstance(prompt, Conversation):
            with blaming("messages"):
                template = processor.template(prompt)
            prompt, output_format = formats.for_chat(prompt, *template)
        elif isinstance(prompt, Continuation):
            prompt, context_len = processor.joined(prompt, label := f"Continuation {index}")
        elif formats.response_format is not None:
            output_format = formats.for_text()
        with blaming("messages"):
            expanded, images = processor.with_images(prompt, label)
        with blaming("prompt"):
            token_ids = processor.token_ids(expanded, label)
        with blaming("max_tokens" if params.max_tokens and len(token_ids) < processor.max_model_len else "prompt"):
            max_tokens = processor.max_tokens(len(token_ids), params.max_tokens, request.default_max_tokens, label)
            if (params.min_tokens or 0) > max_tokens:  # a default gives way to it
                max_tokens = processor.max_tokens(len(token_ids), params.min_tokens, None, label)
        if output_format.is_strict and params.allowed_token_ids:
            with blaming("allowed_token_ids"):
                raise RequestError("allowed_token_ids cannot be combined with a response_format or a forced tool call.")
        if output_format.is_strict and request.sampling.get("stop") is None:
            params = dataclasses.replace(params, stop=())  # the generation config's must not cut a format short
        # The rules have what these two say, and the ranks are sent the parameters at every step.
        params = dataclasses.replace(params, max_tokens=max_tokens, allowed_token_ids=None, bad_words=())
        is_chat = processor.recurrent and isinstance(prompt, RenderedChat)
        shared = prompt.opening_len(token_ids) if is_chat and not images else max(context_len - 1, 0)
        shared = min(images.end, len(token_ids) - 1) if images else shared
        yield _Prompt(index, processor, token_ids, params, output_format, steering, context_len or 1, shared, images)


def _choices(prompt: _Prompt, captures: Sequence[int], request: GenerationRequest) -> Iterator[RequestState]:
    processor = prompt.processor
    token_ids = prompt.token_ids
    params = prompt.params
    users_copy = token_ids.copy()
    adapter_start = processor.adapter_start(token_ids)
    seed = secrets.randbits(64) if params.seed is None or request.is_unseeded else params.seed
    points = processor.hooks.points
    prompt_log = None if params.prompt_logprobs is None else LogprobLog()
    for choice in range(params.n):
        sequence = SequenceState(token_ids, len(token_ids), processor.variant, params, seed * MAX_CHOICES + choice)
        sequence.shared_len = prompt.shared_len
        sequence.adapter_start = adapter_start
        sequence.num_scored = prompt.num_scored
        sequence.steering = prompt.steering
        sequence.captures = captures
        sequence.images = prompt.images
        recording = Recording([points[number] for number in captures], prompt.most_fed) if captures else None
        number = prompt.number * params.n + choice
        tokenizer = processor.tokenizer
        text = GenerationState(
            sequence, number, users_copy, tokenizer, prompt.output_format, request, recording, prompt_log
        )
        sequence.token_mask = text.token_mask()
        sequence.draft_masks = text.draft_masks
        sequence.runs_ahead = text.can_be_deferred and params.is_plain and not request.stream
        state = DeferredTextState(text, request.stream) if text.can_be_deferred else text
        state.stats.skips_special_tokens = params.skip_special_tokens
        yield state


@dataclass(frozen=True, eq=False)
class InputProcessor:
    """For the base model, or for one of its adapters."""

    tokenizer: Tokenizer | None
    vocab_size: int
    variant: ModelVariant
    kv_tokens: int  # the longest sequence that fits the KV pool
    defaults: GenerationDefaults
    end_tokens: frozenset[int]
    padding_token_id: int | None = None  # see hf/positions.py; it ends a completion, whatever the options
    task: Task = Task.GENERATE
    has_own_length: bool = False  # an adapter's
    pooler: PoolerConfig | ErrorInfo | None = None  # an adapter's own, or why that cannot be followed
    recurrent: bool = False
    classifier: Classifier | None = None
    invocation: tuple[int, ...] = ()  # an activated LoRA's
    limit_note: str = ""  # why max_model_len is less than the model's config says
    hooks: HookPoints = _NO_HOOKS
    samples_here: bool = True  # False if the ranks are other processes
    images: EncoderLoader | None = None

    @property
    def max_model_len(self) -> int:
        return self.variant.ropes[-1].length

    def adapter_start(self, token_ids: list[int]) -> int:
        """An activated LoRA applies from its last invocation in the prompt on, and without one, nowhere."""
        size = len(wanted := list(self.invocation))
        starts = (at for at in range(len(token_ids) - size, -1, -1) if token_ids[at : at + size] == wanted)
        return next(starts, self.max_model_len) if wanted else 0

    def parse(self, options: Mapping[str, Any]) -> tuple[SamplingParams, OutputFormats]:
        """The result's `stop_token_ids` are all that end a completion."""
        if self.task != Task.GENERATE:
            raise RequestError("The model has no language-model head. It can embed or rerank, and not generate.")
        if self.classifier:
            raise RequestError(f"The adapter {self.variant.name!r} is a classifier. It can classify, and not generate.")
        defaults = self.defaults.sampling
        given = {name: value for name, value in options.items() if value is not None or name not in defaults}
        response_format, functions, *_ = [given.pop(name, None) for name in _NO_SAMPLING_PARAMS]
        if functions and not self.samples_here:
            raise RequestError("logits_processors is not supported with ranks in other processes, which sample there.")
        params = SamplingParams.parse({**defaults, **given}, self.vocab_size)
        ends = frozenset() if params.ignore_eos else self.end_tokens
        stops = params.stop_token_ids | ends | ({self.padding_token_id} if self.padding_token_id is not None else set())
        if params.stop:  # special tokens never reach the text, where stop strings are looked for
            tokenizer = require_tokenizer(self.tokenizer, "stop strings")
            stops |= {*tokenizer.special_ids(filter(str.isprintable, params.stop))}
        params = dataclasses.replace(
            params, stop_token_ids=stops, processors=LogitsProcessors(functions) if functions else None
        )
        rules = request_rules(params, self.defaults.rules, self.tokenizer, self.vocab_size)
        budget = None if params.thinking_token_budget == -1 else params.thinking_token_budget
        formats = OutputFormats(
            response_format, self.tokenizer, self.vocab_size, self.end_tokens, params.ignore_eos, budget
        )
        return dataclasses.replace(params, rules=rules), formats

    def joined(self, prompt: Continuation, label: str) -> tuple[list[int], int]:
        """Its tokens, and how many are the context's. Text is tokenized as a whole, unless a token would span both."""
        context = self.token_ids(prompt.context, "The context")
        own = prompt.continuation
        if isinstance(own, str) and own:
            whole = self.token_ids(prompt.context + own, label) if isinstance(prompt.context, str) else []
            alone = require_tokenizer(self.tokenizer, "text").encode_continuation
            own = whole[len(context) :] if whole[: len(context)] == context else alone(own)
        return context + self.token_ids(own, label), len(context)

    def template(self, chat: Conversation) -> tuple[Placeholders, Tokenizer | None]:
        """How it is rendered."""
        if has_images(chat.messages):
            assert self.images
            return self.images.intake().template(require_tokenizer(self.tokenizer, "chat"))
        return text_placeholders(self.tokenizer, self.images.placeholder_ids if self.images else ()), self.tokenizer

    def with_images(self, prompt: Any, label: str) -> tuple[Any, PromptImages | None]:
        """A chat with images becomes token ids. Any other prompt stays as it is."""
        if not isinstance(prompt, RenderedChat) or not prompt.images:
            return prompt, None
        assert self.images and self.tokenizer
        self._check_characters(prompt.text, label)
        tower = getattr(self.variant.adapter, "tower", NO_TOWER_CHANGES)
        with without_callers_modes():
            return self.images.intake().prepare(prompt, self.tokenizer, tower, self.max_model_len)

    def _check_characters(self, text: str, label: str) -> None:
        if require_tokenizer(self.tokenizer, "text prompts").surely_exceeds(text, limit := self.max_model_len):
            raise ContextLengthError(
                f"{label} has {len(text)} characters, far more than the limit of {limit} tokens (max_model_len)."
                + self.limit_note
            )

    def token_ids(self, prompt: Any, label: str) -> list[int]:
        limit = self.max_model_len
        if isinstance(prompt, str | RenderedChat):
            tokenizer = require_tokenizer(self.tokenizer, "text prompts")
            text = prompt.text if isinstance(prompt, RenderedChat) else prompt
            self._check_characters(text, label)
            prompt = prompt.tokenize() if isinstance(prompt, RenderedChat) else tokenizer.encode(text) if text else []
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(prompt, list | tuple | range):
            raise RequestError(f"{label} must be text or a list of token ids, not {reprlib.repr(prompt)}.")
        if not prompt:
            raise RequestError(f"{label} is empty.")
        if len(prompt) > limit:
            raise ContextLengthError(
                f"{label} has {len(prompt)} tokens, more than the limit of {limit} (max_model_len).{self.limit_note}"
            )
        for token in prompt:
            whole = type(token) is int or (isinstance(token, numbers.Integral) and not isinstance(token, bool))
            if not whole:
                raise RequestError(f"{label} has the token id {reprlib.repr(token)}, which is no integer.")
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"{label} has the token id {reprlib.repr(token)}, out of the range 0 to {self.vocab_size - 1}."
                )
        if self.padding_token_id is not None and self.padding_token_id in prompt:
            raise RequestError(f"{label} has the padding token, which this model does not count as a position.")
        return list(map(int, prompt))

    def max_tokens(self, length: int, asked: int | None, default: int | None, label: str) -> int:
        """A default gives way to the limits. A number that was asked for is met or refused."""
        limit = self.max_model_len
        needed = 1 if asked is None else asked
        if length + needed > limit:
            raise ContextLengthError(
                f"{label} has {length} tokens, which leaves room for {limit - length} within the limit of {limit} "
                f"(max_model_len), but max_tokens is {needed}.{self.limit_note}"
            )
        # The last token is never computed, and so needs no place in the pool.
        room = self.kv_tokens - length + 1
        if max(needed, 1) > room:
            raise RequestError(
                f"{label} has {length} tokens and max_tokens is {needed}, which can never fit the KV pool of "
                f"{self.kv_tokens} tokens. Raise kv_cache_tokens."
            )
        if asked is not None:
            return asked
        total = self.defaults.max_length or 0
        wishes = (default, self.defaults.max_new_tokens, total - length if total > length else None)
        return min(limit - length, room, *filter(None, wishes))
