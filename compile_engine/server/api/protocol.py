"""Request bodies, and the engine's request for each. Types are checked here, and ranges where Python's options are."""

import reprlib
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from compile_engine.engine.client import ClassifyRequest, EmbedRequest, GenerationRequest, Request, ScoreRequest
from compile_engine.errors import ContextLengthError, RequestError, UnsupportedParameterError, blaming
from compile_engine.frontend.input_processor import as_prompts
from compile_engine.frontend.lora_registry import MAX_MIXED
from compile_engine.sampling_params import SAMPLING_OPTIONS
from compile_engine.server.api import unsupported
from compile_engine.server.limits import MAX_CHOICES, MAX_SEQUENCES, MAX_TOP_LOGPROBS
from compile_engine.text.chat.conversation import Conversation
from compile_engine.text.json_limits import parse_json_string

_DEFAULT_MAX_TOKENS = 16  # OpenAI's, on /v1/completions
_TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Item = TypeVar("_Item")
# Otherwise pydantic describes every wrong item, on the event loop.
Items = Annotated[list[_Item], Field(fail_fast=True)]


def at_most(count: int) -> BeforeValidator:
    """Limits a dict's size before its values are checked. pydantic's own limit comes after, with every error."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > count:
            raise ValueError(f"it has {len(value)} entries, and may have at most {count}")
        return value

    return BeforeValidator(check)


class Options(BaseModel):
    """An object of a request. It keeps the fields that it does not know, so that they can be refused by name."""

    model_config = ConfigDict(extra="allow")


class Body(Options):
    UNSUPPORTED: ClassVar[unsupported.Fields] = {}
    UNSUPPORTED_NESTED: ClassVar[unsupported.NestedFields] = {}
    # For each of the engine's names, the fields that may stand for it.
    SPELLINGS: ClassVar[dict[str, tuple[str, ...]]] = {
        "prompt": ("prompt", "messages", "input", "documents"),
        "max_tokens": ("max_completion_tokens", "max_tokens", "n_predict"),
        "n": ("n", "n_cmpl"),
        "response_format": (
            "structured_outputs",
            "guided_json",
            "guided_regex",
            "guided_choice",
            "json_schema",
            "guided_grammar",
            "grammar",
        ),
        "thinking_token_budget": ("reasoning_budget_tokens", "thinking_budget_tokens"),
    }

    model: str | None = None
    adapters: Annotated[dict[str, float], Field(min_length=1), at_most(MAX_MIXED)] | None = None  # a weighted mix

    @property
    def adapter_names(self) -> list[str]:
        """That it may need. The base model's can be among them."""
        return [*(self.adapters or filter(None, [self.model]))]

    def refuse_unsupported(self) -> None:
        extra = self.model_extra or {}
        for name, idle in self.UNSUPPORTED.items():
            if extra.get(name) is not None and extra[name] not in idle:
                raise unsupported_field(name)
        for path, allowed in self.UNSUPPORTED_NESTED.items():
            for value in unsupported.values_at(self, path.split(".")):
                if value not in allowed:
                    raise unsupported_field(path, f" with the value {reprlib.repr(value)}")

    def field_for(self, param: str | None) -> str | None:
        """The name under which this body gave what the engine calls `param`."""
        return next((name for name in self.SPELLINGS.get(param or "", ()) if vars(self).get(name) is not None), param)


def unsupported_field(name: str, condition: str = "") -> RequestError:
    error = UnsupportedParameterError(f"{name} is not supported{condition}.")
    error.param = name
    return error


class InferenceBody(Body):
    """Of a route that runs the model."""

    @abstractmethod
    def to_request(self, adapter: Any) -> Request: ...

    def _prompts(self) -> Any:
        """The field that may hold several."""

    def refuse_truncation(self, reason: ContextLengthError) -> None:
        """Raises an error that names the field, if the request asks for a truncation that we lack."""

    @property
    def num_choices(self) -> int:
        return 1

    def num_sequences(self) -> int:
        """At once, without looking at the prompts."""
        given = self._prompts()
        many = given and isinstance(given, list) and isinstance(given[0], str | list | dict | Document)
        count = (len(given) if many else 1) * self.num_choices
        if count > MAX_SEQUENCES:
            with blaming("prompt"):
                raise RequestError(f"The request asks for {count} sequences, and may ask for {MAX_SEQUENCES}.")
        return count


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(InferenceBody):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    best_of: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    min_tokens: int | None = None
    bad_words: Items[str] | None = None
    allowed_token_ids: Items[int] | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    thinking_token_budget: int | None = None
    priority: int | None = None
    cache_salt: str | None = None
    response_format: dict[str, Any] | None = None
    # vLLM's spellings of the same.
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    # llama.cpp's.
    grammar: str | None = None
    reasoning_budget_tokens: int | None = None
    thinking_budget_tokens: int | None = None
    n_predict: Annotated[int, Field(ge=-1)] | None = None  # -1 for all the room that is left
    n_cmpl: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    json_schema: dict[str, Any] | str | None = None

    def sampling(self) -> dict[str, Any]:
        self.refuse_unsupported()
        if self.best_of not in (None, self.num_choices):
            raise unsupported_field("best_of", ", unless it equals n")
        window = (self.model_extra or {}).get("repeat_last_n")
        if window not in (None, -1) and (self.presence_penalty or self.frequency_penalty):
            raise unsupported_field("repeat_last_n", ": penalties count the whole output")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        budget = _agreed("reasoning_budget_tokens", self.reasoning_budget_tokens, self.thinking_token_budget)
        return {name: vars(self).get(name) for name in SAMPLING_OPTIONS} | {
            "thinking_token_budget": _agreed("thinking_budget_tokens", self.thinking_budget_tokens, budget),
            "min_tokens": self.min_tokens or None,  # clients send 0 for the default
            "max_tokens": _agreed("n_predict", None if self.n_predict == -1 else self.n_predict, max_tokens),
            "n": _agreed("n_cmpl", self.n_cmpl, self.n),
            "seed": None if self.seed == -1 else self.seed,
            "stop": None if self.stop == "" else self.stop,
            "response_format": self._format(),
        }

    def _request(
        self, prompts: list[Any], adapter: Any, sampling: dict[str, Any], default_max_tokens: int | None = None
    ) -> GenerationRequest:
        return GenerationRequest(
            prompts,
            [adapter] * len(prompts),
            sampling,
            default_max_tokens,
            stream=bool(self.stream),
            stream_calls=bool(self.stream),
            packs_logprobs=True,
            is_unseeded=self.seed == -1,
        )

    def _format(self) -> Any:
        guided = {"json": self.guided_json, "regex": self.guided_regex, "choice": self.guided_choice}
        grammars = (("grammar", text) for text in (self.guided_grammar, self.grammar) if text)
        given = (*guided.items(), ("json", self.json_schema), *grammars, *(self.structured_outputs or {}).items())
        with blaming("response_format"):
            formats = [_as_format(kind, value) for kind, value in given if value is not None and value is not False]
            formats += [
                own for own in (self.response_format, self._own_format()) if own not in (None, {"type": "text"})
            ]
            if len(formats) > 1:
                raise RequestError(
                    "Give only one of response_format, structured_outputs, json_schema, grammar and the guided_ fields."
                )
        return formats[0] if formats else None

    def _own_format(self) -> Any:
        """From the field that another API has for it."""

    @property
    def num_choices(self) -> int:
        return self.n or self.n_cmpl or 1


def _agreed(name: str, alias: int | None, value: int | None) -> int | None:
    if None not in (alias, value) and alias != value:
        with blaming(name):
            raise RequestError(f"{name} is {alias}, and another field for the same is {value}. Give one of them.")
    return value if alias is None else alias


def _as_format(kind: str, given: Any) -> dict[str, Any]:
    if kind in ("regex", "choice", "json_object", "grammar"):
        return {"type": kind, kind: given}
    if kind != "json":
        raise unsupported_field(f"structured_outputs.{kind[:50]}")
    schema = parse_json_string(given, "The JSON schema") if isinstance(given, str) else given
    return {"type": "json_schema", "json_schema": {"schema": schema}}


class CompletionRequest(GenerationBody):
    UNSUPPORTED = unsupported.COMPLETION

    prompt: str | list[Any]
    echo: bool | None = None
    logprobs: _TopCount | None = None

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}

    def _prompts(self) -> Any:
        return self.prompt

    def to_request(self, adapter: Any) -> Request:
        if not (prompts := as_prompts(self.prompt)):
            with blaming("prompt"):
                raise RequestError("The prompt is empty.")
        default = None if self.n_predict == -1 else _DEFAULT_MAX_TOKENS
        return self._request(prompts, adapter, self.sampling(), default)


class _ThroughTemplate(Body):
    tools: Items[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def conversation(self, messages: Any) -> Conversation:
        names = ("reasoning_effort", "add_generation_prompt", "continue_final_message")
        options = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        options |= self.chat_template_kwargs or {}
        return Conversation(messages, self.tools, options, self.tool_choice, self.parallel_tool_calls)


class ChatBody(GenerationBody, _ThroughTemplate):
    """Of any of the three chat APIs."""

    @abstractmethod
    def to_conversation(self) -> Conversation: ...

    def to_request(self, adapter: Any) -> Request:
        sampling = self.sampling()  # first, since it refuses unsupported fields
        return self._request([self.to_conversation()], adapter, sampling)


class ChatRequest(ChatBody):
    UNSUPPORTED = unsupported.CHAT
    UNSUPPORTED_NESTED = unsupported.IN_CHAT

    messages: Items[dict[str, Any]]
    logprobs: bool | None = None
    top_logprobs: _TopCount | None = None

    def sampling(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            with blaming("top_logprobs"):
                raise RequestError("top_logprobs needs logprobs to be true.")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return super().sampling() | {"logprobs": logprobs}

    def to_conversation(self) -> Conversation:
        return self.conversation(self.messages)


class SingleChatBody(ChatBody):
    """Of an API whose response has one choice."""

    def sampling(self) -> dict[str, Any]:
        if self.num_choices > 1:
            raise unsupported_field("n")
        return super().sampling()


class _PoolingBody(InferenceBody):
    truncate_prompt_tokens: int | None = None  # -1 for the model's limit

    def _texts(self) -> list[Any]:
        self.refuse_unsupported()
        if not (texts := as_prompts(self._prompts())):
            with blaming("prompt"):
                raise RequestError("There is no input.")
        return [text.text if isinstance(text, Document) else text for text in texts]


class EmbeddingRequest(_PoolingBody):
    UNSUPPORTED = unsupported.EMBEDDING

    input: str | list[Any]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None

    def _prompts(self) -> Any:
        return self.input

    def to_request(self, adapter: Any) -> Request:
        texts = self._texts()
        options = (self.truncate_prompt_tokens, self.prompt_name, self.dimensions)
        return EmbedRequest(texts, [adapter] * len(texts), *options)


class ClassificationRequest(_PoolingBody):
    UNSUPPORTED = unsupported.CLASSIFICATION

    input: str | list[Any]

    def _prompts(self) -> Any:
        return self.input

    def to_request(self, adapter: Any) -> Request:
        texts = self._texts()
        return ClassifyRequest(texts, [adapter] * len(texts), self.truncate_prompt_tokens)


class PairsRequest(_PoolingBody):
    """vLLM's `/v1/score`: one text against many, or as many on each side."""

    UNSUPPORTED = unsupported.RERANK

    text_1: str | Items[str] = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: str | Items[str] = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))

    def _prompts(self) -> Any:
        return self.text_2

    def to_request(self, adapter: Any) -> Request:
        firsts = as_prompts(self.text_1)
        seconds = self._texts()
        if len(firsts) not in (1, len(seconds)):
            with blaming("text_1"):
                raise RequestError(f"text_1 has {len(firsts)} texts for {len(seconds)}. Give one, or as many.")
        pairs = list(zip(firsts * (len(seconds) // len(firsts)), seconds, strict=True))
        return ClassifyRequest(pairs, [adapter] * len(pairs), self.truncate_prompt_tokens, as_score=True)


class Document(BaseModel):
    text: str


class RerankRequest(_PoolingBody):
    UNSUPPORTED = unsupported.RERANK

    query: str
    documents: str | Items[str | Document]
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_documents: bool | None = None

    def _prompts(self) -> Any:
        return self.documents

    def to_request(self, adapter: Any) -> Request:
        texts = self._texts()
        return ScoreRequest(texts, [adapter] * len(texts), self.truncate_prompt_tokens, self.query)


class TokenizeRequest(_ThroughTemplate):
    UNSUPPORTED = unsupported.TOKENIZE
    UNSUPPORTED_NESTED = unsupported.IN_CHAT

    prompt: str | None = None
    messages: Items[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    tokens: Items[int]


def validation_error(errors: Any, skipped: int = 0) -> RequestError:
    """Of pydantic's first error. `skipped` is how many parts of its path lie outside the body."""
    path = errors[0]["loc"][skipped:]
    error = RequestError(f"{path[0]}: {errors[0]['msg']}." if path else "The body must be a JSON object.")
    error.param = path[0] if path else None
    return error
