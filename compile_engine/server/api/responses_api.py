"""OpenAI's Responses API: its request as a conversation, and its response and typed events."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import PrivateAttr

from compile_engine.errors import ContextLengthError, RequestError, blaming
from compile_engine.outputs import Completion
from compile_engine.server.api import unsupported
from compile_engine.server.api.blocks import Block, BlockBuilder
from compile_engine.server.api.builders import Json
from compile_engine.server.api.protocol import Items, Options, SingleChatBody, at_most, unsupported_field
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

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class TextOptions(Options):
    format: dict[str, Any] | None = None


class ReasoningOptions(Options):
    effort: str | None = None
    context: str | None = None


class ResponsesRequest(SingleChatBody):
    UNSUPPORTED = unsupported.RESPONSES
    UNSUPPORTED_NESTED = unsupported.IN_RESPONSES
    SPELLINGS: ClassVar[dict[str, tuple[str, ...]]] = SingleChatBody.SPELLINGS | {
        "messages": ("input",),
        "max_tokens": ("max_output_tokens", "max_tokens"),
        "response_format": ("text", *SingleChatBody.SPELLINGS["response_format"]),
    }

    input: str | Items[dict[str, Any]] | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Items[str] | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    metadata: Annotated[dict[str, str], at_most(MAX_METADATA_PAIRS)] | None = None
    truncation: Literal["auto", "disabled"] | None = None

    _responses: ResponseStore = PrivateAttr(default_factory=ResponseStore)
    _items: list[Json] = PrivateAttr(default_factory=list)  # with those of the responses before
    _functions: list[Json] = PrivateAttr(default_factory=list)  # with those in namespaces

    def use_store(self, responses: ResponseStore) -> None:
        self._responses = responses

    def keep(self, response: Json) -> None:
        if self.store is not False:
            self._responses.add(response, self._items)

    def sampling(self) -> dict[str, Any]:
        if "message.output_text.logprobs" in (self.include or ()):
            raise unsupported_field("include", " with message.output_text.logprobs")
        limit = {} if self.max_output_tokens is None else {"max_tokens": self.max_output_tokens}
        return super().sampling() | limit

    def _own_format(self) -> Any:
        given = self.text.format if self.text else None
        return {"type": "json_schema", "json_schema": given} if given and given.get("type") == "json_schema" else given

    def to_conversation(self) -> Conversation:
        with blaming("tools"):
            self._functions = flat_functions(self.tools or ())
            tools = [chat_tool(function) for function in self._functions]
        given = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input or []
        with blaming("input"):
            self._items = self._responses.conversation(self.previous_response_id, given)
            if not self._items:
                raise RequestError("There is no input.")
            messages = chat_messages(self._items, num_earlier=len(self._items) - len(given))
        reasoning = self.reasoning or ReasoningOptions()
        if reasoning.context == "current_turn":
            questions = [i for i, message in enumerate(messages) if message["role"] == "user"]
            messages = with_reasoning_from(messages, max(questions, default=0))
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        try:  # the response repeats them
            json.dumps([self.tools, self.tool_choice, self.text and self.text.format], allow_nan=False)
        except ValueError:
            raise RequestError("The tools or the format have a number that is not finite, which is not JSON.") from None
        choice = chat_tool_choice(self.tool_choice)
        conversation = self.conversation([*system, *messages])
        return conversation._replace(tools=tools, tool_choice=choice, reasoning=reasoning.effort)

    def refuse_truncation(self, reason: ContextLengthError) -> None:
        if self.truncation == "auto":
            with blaming("truncation"):
                raise ContextLengthError(f"{reason} truncation 'auto' is not supported: no item is ever dropped.")

    def function_named(self, name: str) -> Json:
        """Returns the function that the model knows by this name."""
        return next(function for function in self._functions if full_name(function) == name)


class ResponsesBuilder(BlockBuilder):
    def __init__(self, model: str, body: ResponsesRequest) -> None:
        super().__init__()
        self._body = body
        self._key = uuid.uuid4().hex
        self._numbers = itertools.count()
        self._output: list[Json] = []
        echoed = ("instructions", "max_output_tokens", "previous_response_id", "temperature", "top_p")
        self._header = {name: getattr(body, name) for name in echoed} | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
            "store": body.store is not False,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "truncation": "disabled",
        }

    def first_events(self) -> Iterator[Json]:
        yield from (self._event(name, response=self._header) for name in ("created", "in_progress"))

    def error_event(self, error: Json, status: int) -> Json:
        code = "server_error" if status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": error["error"]["message"]}}
        # Clients raise for an event with `error`, and otherwise would take the stream to have ended well.
        return self._event("failed", response=self._header | failed | {"output": self._output}) | error

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}_{block.index}"

    def _place(self, block: Block) -> Json:
        return {"item_id": self._id(block), "output_index": block.index} | ({} if block.call else {"content_index": 0})

    def _part(self, block: Block) -> Json:
        extra: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
        return {"type": _EVENT_STEMS[block.kind], "text": block.text} | extra

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._id(block), "status": status}
        content = [] if status == "in_progress" else [self._part(block)]
        if call := block.call:
            function = self._body.function_named(call.name)
            names = {key: function[key] for key in ("name", "namespace") if function.get(key)}
            return item | {"type": "function_call", "call_id": call.id, **names, "arguments": block.text}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        return item | {"type": "reasoning", "summary": [], "content": content}

    def _open(self, block: Block) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if not block.call:
            yield self._event("content_part.added", **self._place(block), part=self._part(block))

    def _fill(self, block: Block, text: str) -> Json:
        extra: Json = {"logprobs": []} if block.kind == "text" else {}
        return self._event(f"{_EVENT_STEMS[block.kind]}.delta", **self._place(block), delta=text, **extra)

    def _close(self, block: Block, is_cut: bool) -> Iterator[Json]:
        done = f"{_EVENT_STEMS[block.kind]}.done"
        place = self._place(block)
        if block.call:
            yield self._event(done, **place, arguments=block.text)
        else:
            yield self._event(done, **place, text=block.text, **({"logprobs": []} if block.kind == "text" else {}))
            yield self._event("content_part.done", **place, part=self._part(block))
        self._output.append(self._item(block, "incomplete" if is_cut else "completed"))
        yield self._event("output_item.done", output_index=block.index, item=self._output[-1])

    def _end(self, last: Completion) -> Iterator[Json]:
        response = self._response(last)
        self._body.keep(response)  # before the client can learn that it is done
        yield self._event(response["status"], response=response)

    def _response(self, last: Completion) -> Json:
        tokens = self._tokens
        is_cut = last.finish_reason == "length"
        return self._header | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output,
            "usage": {
                "input_tokens": tokens["prompt"],
                "input_tokens_details": {"cached_tokens": tokens["cached"], "cache_write_tokens": 0},
                "output_tokens": tokens["completion"],
                "output_tokens_details": {"reasoning_tokens": tokens["reasoning"]},
                "total_tokens": tokens["prompt"] + tokens["completion"],
            },
        }
