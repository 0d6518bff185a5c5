"""This module has the request of OpenAI's Responses API, and turns it into a conversation."""

import json
from typing import Annotated, Any, Literal

from pydantic import PrivateAttr

from compile_engine.errors import ContextLengthError, RequestError
from compile_engine.server.api import unsupported
from compile_engine.server.api.json_writer import Json
from compile_engine.server.api.protocol import Alias, Items, Options, SingleChatBody, at_most, unsupported_field
from compile_engine.server.api.response_store import ResponseStore
from compile_engine.server.api.responses_input import (
    chat_messages,
    chat_tool,
    chat_tool_choice,
    flat_functions,
    full_name,
)
from compile_engine.server.limits import MAX_METADATA_PAIRS
from compile_engine.text.chat.conversation import Conversation, with_reasoning_from
from compile_engine.validation import blaming


class TextOptions(Options):
    format: Json | None = None


class ReasoningOptions(Options):
    effort: str | None = None
    context: str | None = None


class ResponsesRequest(SingleChatBody):
    UNSUPPORTED = unsupported.RESPONSES
    UNSUPPORTED_NESTED = unsupported.IN_RESPONSES

    input: Annotated[str | Items[Json] | None, Alias("prompt"), Alias("messages")] = None
    instructions: str | None = None
    max_output_tokens: Annotated[int | None, Alias("max_tokens", overrides=True)] = None
    text: Annotated[TextOptions | None, Alias("response_format")] = None
    reasoning: ReasoningOptions | None = None
    include: Items[str] | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    metadata: Annotated[dict[str, str], at_most(MAX_METADATA_PAIRS)] | None = None
    truncation: Literal["auto", "disabled"] | None = None

    _responses: ResponseStore = PrivateAttr(default_factory=ResponseStore)
    # `to_conversation` sets these two.
    _items: list[Json] = PrivateAttr(default_factory=list)  # with those of the responses before
    _functions: list[Json] = PrivateAttr(default_factory=list)  # with those in namespaces

    def use_store(self, responses: ResponseStore) -> None:
        self._responses = responses

    def store_response(self, response: Json) -> None:
        if self.store is not False:
            self._responses.add(response, self._items)

    @property
    def text_format(self) -> Json | None:
        return self.text.format if self.text else None

    def sampling(self) -> Json:
        if "message.output_text.logprobs" in (self.include or ()):
            raise unsupported_field("include", " with message.output_text.logprobs")
        return super().sampling()

    def _native_format(self) -> Any:
        text_format = self.text_format
        if text_format and text_format.get("type") == "json_schema":
            return {"type": "json_schema", "json_schema": text_format}
        return text_format

    def to_conversation(self) -> Conversation:
        with blaming("tools"):
            self._functions = flat_functions(self.tools or ())
            tools = [chat_tool(function) for function in self._functions]
        with blaming("input"):
            messages = self._input_messages()

        reasoning = self.reasoning or ReasoningOptions()
        if reasoning.context == "current_turn":
            user_indices = [i for i, message in enumerate(messages) if message["role"] == "user"]
            messages = with_reasoning_from(messages, max(user_indices, default=0))
        if self.instructions:
            messages = [{"role": "system", "content": self.instructions}, *messages]

        self._check_echoed_fields()
        return self.conversation(messages)._replace(
            tools=tools,
            tool_choice=chat_tool_choice(self.tool_choice),
            reasoning=reasoning.effort,
        )

    def _new_items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input or []

    def _input_messages(self) -> list[Json]:
        new_items = self._new_items()
        self._items = self._responses.conversation(self.previous_response_id, new_items)
        if not self._items:
            raise RequestError("There is no input.")
        return chat_messages(self._items, num_stored=len(self._items) - len(new_items))

    def _check_echoed_fields(self) -> None:
        """Refuses values that the response, which repeats these fields, could not write as JSON."""
        try:
            json.dumps([self.tools, self.tool_choice, self.text_format], allow_nan=False)
        except ValueError:
            message = "The tools or the format have a number that is not finite, which is not JSON."
            raise RequestError(message) from None

    def refuse_truncation(self, reason: ContextLengthError) -> None:
        if self.truncation == "auto":
            message = f"{reason} truncation 'auto' is not supported: no item is ever dropped."
            with blaming("truncation"):
                raise ContextLengthError(message)

    def function_named(self, name: str) -> Json:
        """Returns the function that the model knows by this name."""
        return next(function for function in self._functions if full_name(function) == name)
