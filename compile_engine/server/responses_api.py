"""OpenAI's Responses API: its request as a conversation, and its response and typed events."""

import itertools
import json
import reprlib
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, PrivateAttr

from compile_engine.errors import RequestError, blaming
from compile_engine.outputs import Completion
from compile_engine.server import unsupported
from compile_engine.server.blocks import Block, BlockBuilder
from compile_engine.server.builders import Json
from compile_engine.server.protocol import Items, SingleChatBody, unsupported_field
from compile_engine.server.response_store import ResponseStore
from compile_engine.text.conversation import Conversation, unsupported_part

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class TextOptions(BaseModel):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class ReasoningOptions(BaseModel):
    effort: str | None = None


class ResponsesRequest(SingleChatBody):
    UNSUPPORTED = unsupported.RESPONSES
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
    metadata: dict[str, str] | None = None

    _responses: ResponseStore = PrivateAttr(default_factory=ResponseStore)
    _items: list[Json] = PrivateAttr(default_factory=list)  # with those of the responses before

    def use_store(self, responses: ResponseStore) -> None:
        self._responses = responses

    def keep(self, response: Json) -> None:
        if self.store is not False:
            self._responses.add(response, self._items)

    def sampling(self) -> dict[str, Any]:
        if "message.output_text.logprobs" in (self.include or ()):
            raise unsupported_field("include", " with message.output_text.logprobs")
        if self.text and self.text.verbosity not in (None, "medium"):
            raise unsupported_field("text", " with a verbosity")
        limit = {} if self.max_output_tokens is None else {"max_tokens": self.max_output_tokens}
        return super().sampling() | limit

    def _own_format(self) -> Any:
        given = self.text.format if self.text else None
        return {"type": "json_schema", "json_schema": given} if given and given.get("type") == "json_schema" else given

    def to_conversation(self) -> Conversation:
        with blaming("previous_response_id"):
            earlier = self._responses.items(self.previous_response_id) if self.previous_response_id else []
        given = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input or []
        with blaming("input"):
            self._items = earlier + [self._resolved(item) for item in given]
            if not self._items:
                raise RequestError("There is no input.")
            messages = _messages(self._items, len(earlier))
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        tools = [_tool(function) for function in self.functions()]
        try:  # the response repeats them
            json.dumps([self.tools, self.tool_choice, self.text and self.text.format], allow_nan=False)
        except ValueError:
            raise RequestError("The tools or the format have a number that is not finite, which is not JSON.") from None
        effort = self.reasoning.effort if self.reasoning else None
        conversation = self.conversation([*system, *messages])
        return conversation._replace(tools=tools, tool_choice=_tool_choice(self.tool_choice), reasoning=effort)

    def functions(self) -> Iterator[Json]:
        """Those in a namespace have its name."""
        for tool in self.tools or ():
            members = tool.get("tools") if tool.get("type") == "namespace" else None
            if isinstance(members, list) and all(isinstance(member, dict) for member in members):
                for member in members:
                    texts = (text for each in (tool, member) if isinstance(text := each.get("description"), str))
                    yield member | {"namespace": tool.get("name"), "description": " ".join(texts)}
            else:
                yield tool

    def _resolved(self, item: Json) -> Json:
        is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
        return self._responses.item(str(item.get("id"))) if is_reference else item


def _full_name(function: Json) -> Any:
    """By which the model knows it."""
    return f"{function['namespace']}.{function.get('name')}" if function.get("namespace") else function.get("name")


def _messages(items: Sequence[Json], num_earlier: int) -> list[Json]:
    """The items of one turn of the assistant's become one message."""
    messages: list[Json] = []
    for i, item in enumerate(items):
        kind, path = item.get("type") or "message", f"input[{i - num_earlier}]"
        if kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": _content(item, "output", path)}
            )
        elif kind == "message" and item.get("role") != "assistant":
            if item.get("role") not in ("user", "system", "developer"):
                raise RequestError(f"{path}.role must be user, assistant, system or developer.")
            messages.append({"role": item["role"], "content": _content(item, "content", path)})
        elif kind in ("message", "reasoning", "function_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            _add_to_turn(messages[-1], kind, item, path)
        else:
            raise RequestError(f"{path} has the type {reprlib.repr(kind)}, which is not supported.")
    return messages


def _add_to_turn(message: Json, kind: str, item: Json, path: str) -> None:
    if kind == "function_call":
        function = {"name": _full_name(item), "arguments": item.get("arguments")}
        message.setdefault("tool_calls", []).append(
            {"id": item.get("call_id"), "type": "function", "function": function}
        )
        return
    field = "content" if kind == "message" or item.get("content") else "summary"
    key = "content" if kind == "message" else "reasoning_content"
    text = _text(item, field, path) if kind == "message" or item.get(field) else ""
    message[key] = "\n\n".join(filter(None, [message.get(key), text]))


def _content(item: Json, field: str, path: str) -> str | list[Json]:
    """Text, or parts if there are images."""
    parts = item.get(field)
    if not isinstance(parts, list) or not any(map(_is_image, parts)):
        return _text(item, field, path)
    if any(_is_image(part) and not part.get("image_url") for part in parts):
        raise RequestError(f"{path} has an image without an image_url. Images must be inline, as base64 data URLs.")
    return [
        part | {"type": "image_url"}
        if _is_image(part)
        else {"type": "text", "text": _text({field: [part]}, field, path)}
        for part in parts
    ]


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "input_image"


def _text(item: Json, field: str, path: str) -> str:
    parts = item.get(field)
    if not isinstance(parts, str | list):
        raise RequestError(f"{path}.{field} must be a string or a list of parts.")
    texts = []
    for part in [{"type": "text", "text": parts}] if isinstance(parts, str) else parts:
        kind = part.get("type") if isinstance(part, dict) else None
        text = part.get("refusal" if kind == "refusal" else "text") if kind in _TEXT_PARTS else None
        if not isinstance(text, str):
            raise RequestError(unsupported_part(path, kind or part))
        texts.append(text)
    return "\n".join(texts)


def _tool(tool: Json, field: str = "tools") -> Json:
    """In the shape of chat completions."""
    if tool.get("type") != "function":
        raise unsupported_field(field, f" with a tool of the type {reprlib.repr(tool.get('type'))}: only functions are")
    tool, names = tool | {"name": _full_name(tool)}, ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {name: tool[name] for name in names if tool.get(name) is not None}}


def _tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _tool(choice, "tool_choice")
    tools = choice.get("tools")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        with blaming("tool_choice"):
            raise RequestError("tool_choice.tools must be a list of tools.")
    allowed = {"mode": choice.get("mode"), "tools": [_tool(tool, "tool_choice") for tool in tools]}
    return {"type": "allowed_tools", "allowed_tools": allowed}


class ResponsesBuilder(BlockBuilder):
    def __init__(self, model: str, body: ResponsesRequest) -> None:
        super().__init__()
        self._body, self._key, self._numbers = body, uuid.uuid4().hex, itertools.count()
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
        item, content = (
            {"id": self._id(block), "status": status},
            [] if status == "in_progress" else [self._part(block)],
        )
        if call := block.call:
            function = next(function for function in self._body.functions() if _full_name(function) == call.name)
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
        done, place = f"{_EVENT_STEMS[block.kind]}.done", self._place(block)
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
        tokens, is_cut = self._tokens, last.finish_reason == "length"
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
