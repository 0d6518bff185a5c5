"""This module has the bodies of completions and chats, and what all request bodies share.

A body checks types, and becomes the engine's request. The engine checks ranges, as it does for a
call from Python.
"""

import reprlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from compile_engine.engine.client import GenerationRequest, Request, as_prompts
from compile_engine.errors import ContextLengthError, RequestError, UnsupportedParameterError
from compile_engine.frontend.lora_registry import MAX_MIXED
from compile_engine.sampling_params import SAMPLING_OPTIONS
from compile_engine.server.api import unsupported
from compile_engine.server.api.json_writer import Json
from compile_engine.server.limits import MAX_CHOICES, MAX_SEQUENCES, MAX_TOP_LOGPROBS
from compile_engine.text.chat.conversation import Conversation
from compile_engine.text.json_limits import parse_json_string
from compile_engine.validation import blaming

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's max_tokens on /v1/completions
_NumTopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_NumChoices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
_TokenLimit = Annotated[int, Field(ge=-1)]  # -1 for all the room that is left
_Item = TypeVar("_Item")
# Without fail_fast, pydantic describes every wrong item, on the event loop.
Items = Annotated[list[_Item], Field(fail_fast=True)]


@dataclass(frozen=True)
class Alias:
    """In a field's annotation, an alias says that the field is another name for an engine's option.

    The annotation is all that a new alias needs: the option then takes the field's value, and an
    error about the option names the field.
    """

    option: str
    overrides: bool = False  # it wins over other fields for the option; otherwise they must agree
    unset: Any = None  # a value that means the same as null
    format_kind: str | None = None  # for an alias of response_format: the kind of its constraint


def _format_alias(kind: str | None, unset: Any = None) -> Alias:
    return Alias("response_format", unset=unset, format_kind=kind)


class _AliasValue(NamedTuple):
    field: str
    alias: Alias
    value: Any


def at_most(max_entries: int) -> BeforeValidator:
    """Limits a dict's size before its values are checked. pydantic's own limit applies after."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > max_entries:
            raise ValueError(f"it has {len(value)} entries, and may have at most {max_entries}")
        return value

    return BeforeValidator(check)


class Options(BaseModel):
    """This object of a request keeps unknown fields, so that they can be refused by name."""

    model_config = ConfigDict(extra="allow")


class Body(Options):
    UNSUPPORTED: ClassVar[unsupported.Fields] = {}
    UNSUPPORTED_NESTED: ClassVar[unsupported.NestedFields] = {}
    ALIASES: ClassVar[list[tuple[str, Alias]]] = []  # with their fields' names, in their order

    model: str | None = None
    # A mix of adapters has a weight for each name.
    adapters: Annotated[dict[str, float], Field(min_length=1), at_most(MAX_MIXED)] | None = None

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        cls.ALIASES = []
        for name, field in cls.model_fields.items():
            cls.ALIASES += [(name, alias) for alias in field.metadata if isinstance(alias, Alias)]

    @property
    def adapter_names(self) -> list[str]:
        """Lists the adapters that the body may need. The base model's name can be among them."""
        if self.adapters:
            return list(self.adapters)
        return [self.model] if self.model else []

    def refuse_unsupported(self) -> None:
        unknown_fields = self.model_extra or {}
        for name, neutral_values in self.UNSUPPORTED.items():
            value = unknown_fields.get(name)
            if value is not None and value not in neutral_values:
                raise unsupported_field(name)
        for path, neutral_nested_values in self.UNSUPPORTED_NESTED.items():
            for value in values_at(self, path.split(".")):
                if value not in neutral_nested_values:
                    raise unsupported_field(path, f" with the value {reprlib.repr(value)}")

    def field_for(self, option: str | None) -> str | None:
        """Returns the name under which this body gave what the engine calls `option`."""
        chosen = None
        for field, alias, _ in self._alias_values():
            if alias.option == option and (chosen is None or alias.overrides):
                chosen = field
        return chosen or option

    def _alias_values(self) -> Iterator[_AliasValue]:
        """Yields the aliases that this body sets."""
        for field, alias in self.ALIASES:
            value = getattr(self, field)
            if value is not None and value != alias.unset:
                yield _AliasValue(field, alias, value)


def values_at(node: Any, path: Sequence[str]) -> Iterator[Any]:
    """Yields every value but null at this path in a body. A list stands for each of its items."""
    if not path:
        if node is not None:
            yield node
    elif isinstance(node, list):
        for item in node:
            yield from values_at(item, path)
    elif isinstance(node, dict):
        yield from values_at(node.get(path[0]), path[1:])
    elif isinstance(node, BaseModel):
        yield from values_at(vars(node) | (node.model_extra or {}), path)


def unsupported_field(name: str, condition: str = "") -> RequestError:
    error = UnsupportedParameterError(f"{name} is not supported{condition}.")
    error.param = name
    return error


def validation_error(errors: Any, num_outer_parts: int = 0) -> RequestError:
    """Converts pydantic's first error, whose path may begin with parts outside the body."""
    path = errors[0]["loc"][num_outer_parts:]
    if not path:
        return RequestError("The body must be a JSON object.")
    error = RequestError(f"{path[0]}: {errors[0]['msg']}.")
    error.param = path[0]
    return error


class InferenceBody(Body):
    """This is the body of a route that runs the model."""

    @abstractmethod
    def to_request(self, adapter: Any) -> Request: ...

    def _prompts(self) -> Any:
        """Returns the value of the field that may hold several prompts, if there is one."""

    def refuse_truncation(self, reason: ContextLengthError) -> None:
        """Raises an error that names the field, if the body asks for an unsupported truncation."""

    @property
    def num_choices(self) -> int:
        return 1

    def num_sequences(self) -> int:
        """Counts the sequences that the body asks for, without reading the prompts."""
        prompts = self._prompts()
        num_prompts = 1  # a list of token ids is one prompt
        if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list | dict | BaseModel):
            num_prompts = len(prompts)
        count = num_prompts * self.num_choices
        if count > MAX_SEQUENCES:
            message = f"The request asks for {count} sequences, and may ask for {MAX_SEQUENCES}."
            with blaming("prompt"):
                raise RequestError(message)
        return count


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(InferenceBody):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None  # -1 for a random one
    n: _NumChoices | None = None
    best_of: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json | None = None
    min_tokens: int | None = None
    bad_words: Items[str] | None = None
    allowed_token_ids: Items[int] | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    thinking_token_budget: int | None = None
    priority: int | None = None
    cache_salt: str | None = None
    response_format: Json | None = None

    # This is the table of other names for the options above. OpenAI has one:
    max_completion_tokens: Annotated[int | None, Alias("max_tokens", overrides=True)] = None
    # vLLM has these. The keys of structured_outputs are the kinds of its constraints.
    structured_outputs: Annotated[Json | None, _format_alias(kind=None)] = None
    guided_json: Annotated[Json | str | None, _format_alias("json")] = None
    guided_regex: Annotated[str | None, _format_alias("regex")] = None
    guided_choice: Annotated[Items[str] | None, _format_alias("choice")] = None
    guided_grammar: Annotated[str | None, _format_alias("grammar", unset="")] = None
    # llama.cpp has these.
    json_schema: Annotated[Json | str | None, _format_alias("json")] = None
    grammar: Annotated[str | None, _format_alias("grammar", unset="")] = None
    reasoning_budget_tokens: Annotated[int | None, Alias("thinking_token_budget")] = None
    thinking_budget_tokens: Annotated[int | None, Alias("thinking_token_budget")] = None
    n_predict: Annotated[_TokenLimit | None, Alias("max_tokens", unset=-1)] = None
    n_cmpl: Annotated[_NumChoices | None, Alias("n")] = None

    @property
    def num_choices(self) -> int:
        return self.n or self.n_cmpl or 1

    def sampling(self) -> Json:
        """Returns the engine's sampling options. It raises if the body has an unsupported field."""
        self.refuse_unsupported()
        if self.best_of not in (None, self.num_choices):
            raise unsupported_field("best_of", ", unless it equals n")
        penalty_window = (self.model_extra or {}).get("repeat_last_n")
        if penalty_window not in (None, -1) and (self.presence_penalty or self.frequency_penalty):
            raise unsupported_field("repeat_last_n", ": penalties count the whole output")

        options = {name: vars(self).get(name) for name in SAMPLING_OPTIONS}
        # Clients send these values to ask for the default.
        for name, unset in (("min_tokens", 0), ("seed", -1), ("stop", "")):
            if options[name] == unset:
                options[name] = None
        self._apply_aliases(options)
        with blaming("response_format"):
            options["response_format"] = self._response_format()
        return options

    def _apply_aliases(self, options: Json) -> None:
        for field, alias, value in self._alias_values():
            if alias.option not in options:  # it names the prompt or the response format
                continue
            earlier = options[alias.option]
            if not alias.overrides and earlier not in (None, value):
                message = f"{field} is {value}, and another field for the same is {earlier}. Give one of them."
                with blaming(field):
                    raise RequestError(message)
            options[alias.option] = value

    def _response_format(self) -> Any:
        formats = []
        for _, alias, value in self._alias_values():
            if alias.format_kind:
                formats.append(_format_of_constraint(alias.format_kind, value))
        for kind, value in (self.structured_outputs or {}).items():
            if value is not None and value is not False:
                formats.append(_format_of_constraint(kind, value))
        for response_format in (self.response_format, self._native_format()):
            if response_format not in (None, {"type": "text"}):
                formats.append(response_format)
        if len(formats) > 1:
            raise RequestError(
                "Give only one of response_format, structured_outputs, json_schema, grammar and the guided_ fields."
            )
        return formats[0] if formats else None

    def _native_format(self) -> Any:
        """Returns the response format from the field that the Responses or Messages API has for it."""

    def _generation_request(
        self,
        prompts: list[Any],
        adapter: Any,
        sampling: Json,
        default_max_tokens: int | None = None,
    ) -> GenerationRequest:
        # A seed of -1 asks for a random one, even if the generation config has a seed.
        ignored_defaults = {"seed"} if self.seed == -1 else set()
        return GenerationRequest(
            prompts=prompts,
            adapters=[adapter] * len(prompts),
            sampling=sampling,
            default_max_tokens=default_max_tokens,
            stream=bool(self.stream),
            stream_calls=bool(self.stream),
            ignored_defaults=frozenset(ignored_defaults),
        )


def _format_of_constraint(kind: str, constraint: Any) -> Json:
    if kind in ("regex", "choice", "json_object", "grammar"):
        return {"type": kind, kind: constraint}
    if kind != "json":
        raise unsupported_field(f"structured_outputs.{kind[:50]}")
    schema = constraint
    if isinstance(schema, str):
        schema = parse_json_string(schema, "The JSON schema")
    return {"type": "json_schema", "json_schema": {"schema": schema}}


class CompletionRequest(GenerationBody):
    UNSUPPORTED = unsupported.COMPLETION

    prompt: str | list[Any]
    echo: bool | None = None
    logprobs: _NumTopLogprobs | None = None

    def sampling(self) -> Json:
        options = super().sampling()
        options["logprobs"] = self.logprobs
        options["prompt_logprobs"] = self.logprobs if self.echo else None
        return options

    def _prompts(self) -> Any:
        return self.prompt

    def to_request(self, adapter: Any) -> Request:
        prompts = as_prompts(self.prompt)
        if not prompts:
            with blaming("prompt"):
                raise RequestError("The prompt is empty.")
        default_max_tokens = None if self.n_predict == -1 else _DEFAULT_COMPLETION_TOKENS
        return self._generation_request(prompts, adapter, self.sampling(), default_max_tokens)


class TemplateBody(Body):
    """This body has the fields that go to the chat template."""

    tools: Items[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def conversation(self, messages: Any) -> Conversation:
        template_options = {}
        for name in ("reasoning_effort", "add_generation_prompt", "continue_final_message"):
            value = getattr(self, name)
            if value is not None:
                template_options[name] = value
        template_options.update(self.chat_template_kwargs or {})
        return Conversation(
            messages=messages,
            tools=self.tools,
            template_options=template_options,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )


class ChatBody(GenerationBody, TemplateBody):
    """This is the body of any of the three chat APIs."""

    @abstractmethod
    def to_conversation(self) -> Conversation: ...

    def to_request(self, adapter: Any) -> Request:
        sampling = self.sampling()  # this comes first, since it refuses unsupported fields
        return self._generation_request([self.to_conversation()], adapter, sampling)


class ChatRequest(ChatBody):
    UNSUPPORTED = unsupported.CHAT
    UNSUPPORTED_NESTED = unsupported.IN_CHAT

    messages: Annotated[Items[Json], Alias("prompt")]
    logprobs: bool | None = None
    top_logprobs: _NumTopLogprobs | None = None

    def sampling(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            with blaming("top_logprobs"):
                raise RequestError("top_logprobs needs logprobs to be true.")
        options = super().sampling()
        options["logprobs"] = (self.top_logprobs or 0) if self.logprobs else None
        return options

    def to_conversation(self) -> Conversation:
        return self.conversation(self.messages)


class SingleChatBody(ChatBody):
    """This is the body of a chat API whose response has one choice."""

    def sampling(self) -> Json:
        if self.num_choices > 1:
            raise unsupported_field("n")
        return super().sampling()
