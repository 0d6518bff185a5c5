"""Anthropic's Messages API: its request as a conversation, its response and events, and the shape of its errors."""

import reprlib
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field

from compile_engine.errors import RequestError, blaming
from compile_engine.outputs import Completion
from compile_engine.server import unsupported
from compile_engine.server.blocks import Block, BlockBuilder
from compile_engine.server.builders import Json
from compile_engine.server.errors import anthropic_body
from compile_engine.server.protocol import Items, SingleChatBody, unsupported_field
from compile_engine.text.conversation import Conversation, parse_arguments

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Thinking(BaseModel):
    type: str
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputConfig(BaseModel):
    effort: str | None = None
    format: dict[str, Any] | None = None


class CountTokensRequest(SingleChatBody):
    UNSUPPORTED = unsupported.MESSAGES
    SPELLINGS: ClassVar[dict[str, tuple[str, ...]]] = SingleChatBody.SPELLINGS | {"stop": ("stop_sequences",)}

    messages: Items[dict[str, Any]]
    system: str | Items[dict[str, Any]] | None = None
    stop_sequences: Items[str] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: dict[str, Any] | None = None  # the older place of output_config.format

    def sampling(self) -> dict[str, Any]:
        own = {
            "stop": self.stop_sequences or None,
            "thinking_token_budget": self.thinking and self.thinking.budget_tokens,
        }
        return super().sampling() | {name: value for name, value in own.items() if value is not None}

    def _own_format(self) -> Any:
        given = (self.output_config and self.output_config.format) or self.output_format
        return given and {"type": given.get("type"), "json_schema": given}

    def to_conversation(self) -> Conversation:
        with blaming("messages"):
            system = [{"role": "system", "content": _text(self.system, "system")}] if self.system else []
            turns = [turn for i, message in enumerate(self.messages) for turn in _turns(message, f"messages[{i}]")]
            if not turns:
                raise RequestError("messages must be a list of at least one message.")
        conversation, last = self.conversation([*system, *turns]), turns[-1]
        options = dict(conversation.template_options or {})
        if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:  # a prefill
            options.setdefault("continue_final_message", True)
        effort = self.output_config and self.output_config.effort
        if self.thinking:
            effort = "none" if self.thinking.type == "disabled" else effort or "on"
        choice, parallel = _tool_choice(self.tool_choice)
        return Conversation(
            conversation.messages, [*map(_tool, self.tools or ())], options, choice, parallel, effort or None
        )


class MessagesRequest(CountTokensRequest):
    max_tokens: int


def _blocks(content: Any, path: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise RequestError(f"The content of {path} must be a string or a list of blocks.")
    return content


def _text(content: Any, path: str, kind: str = "text") -> str:
    for block in (blocks := _blocks(content, path)):
        if block.get("type") != kind or not isinstance(block.get(kind), str):
            found = reprlib.repr(block.get("type"))
            raise RequestError(f"{path} has a block of the type {found} that is not supported there.")
    return "\n".join(block[kind] for block in blocks)


def _content(content: Any, path: str) -> str | list[Json]:
    """Text, or parts if there are images."""
    blocks = _blocks(content, path)
    if not any(block.get("type") == "image" for block in blocks):
        return _text(blocks, path)
    return [_image(x, path) if x.get("type") == "image" else {"type": "text", "text": _text([x], path)} for x in blocks]


def _image(block: Json, path: str) -> Json:
    source = block.get("source")
    if not isinstance(source, dict) or source.get("type") != "base64" or not isinstance(source.get("data"), str):
        raise RequestError(f"{path} has an image without a base64 source. Images must be inline: no URL is fetched.")
    return {"type": "image", "image": f"data:;base64,{source['data']}"}


def _turns(message: Json, path: str) -> Iterator[Json]:
    """In the shape of chat completions, where each tool result is a message."""
    role, blocks = message.get("role"), _blocks(message.get("content"), path)

    def of_type(*kinds: str) -> list[Json]:
        return [block for block in blocks if block.get("type") in kinds]

    if role not in ("user", "assistant", "system"):
        raise RequestError(f"{path}.role must be user, assistant or system.")
    special = ("thinking", "redacted_thinking", "tool_use") if role == "assistant" else ("tool_result",)
    turn: Json = {
        "role": role,
        "content": _content([block for block in blocks if block.get("type") not in special], path),
    }
    if thoughts := of_type("thinking"):
        turn["reasoning_content"] = _text(thoughts, path, "thinking")
    for call in of_type("tool_use"):
        function = {"name": call.get("name"), "arguments": call.get("input")}
        turn.setdefault("tool_calls", []).append({"id": call.get("id"), "type": "function", "function": function})
    for result in (results := of_type("tool_result")):
        content = _content(result.get("content") or "", f"A tool_result in {path}")
        if result.get("is_error"):
            content = (
                f"Error: {content}" if isinstance(content, str) else [{"type": "text", "text": "Error:"}, *content]
            )
        yield {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": content}
    if turn["content"] or not results:
        yield turn


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise unsupported_field("tools", f" with a tool of the type {reprlib.repr(tool['type'])}: only custom ones are")
    names = {"name": "name", "description": "description", "parameters": "input_schema", "strict": "strict"}
    return {
        "type": "function",
        "function": {ours: tool[its] for ours, its in names.items() if tool.get(its) is not None},
    }


def _tool_choice(choice: Any) -> tuple[Any, bool]:
    """And whether there may be several calls."""
    kind = choice.get("type") if isinstance(choice, dict) else None
    if choice is not None and kind not in (*_TOOL_CHOICES, "tool"):
        with blaming("tool_choice"):
            raise RequestError("tool_choice must be an object with the type auto, any, tool or none.")
    named = {"type": "function", "function": {"name": choice.get("name")}} if kind == "tool" else None
    return named or _TOOL_CHOICES.get(kind or ""), not (choice or {}).get("disable_parallel_tool_use")


class MessagesBuilder(BlockBuilder):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._header: Json = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}

    def error_event(self, error: Json, status: int) -> Json:
        return anthropic_body(error, status)

    def _begin(self) -> Iterator[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        yield {"type": "message_start", "message": self._header | empty}

    def _content(self, block: Block) -> Json:
        if call := block.call:
            arguments = parse_arguments(block.text, "A call's input") if block.text else {}
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        return {"type": "thinking", "thinking": block.text, "signature": ""}

    def _open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def _fill(self, block: Block, text: str) -> Json:
        kind, field = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def _close(self, block: Block, is_cut: bool) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, last: Completion) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": _stop(last), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _response(self, last: Completion) -> Json:
        return self._header | {"content": [*map(self._content, self._blocks)], **_stop(last), "usage": self._usage()}

    def _usage(self) -> Json:
        """In this API, the prompt is the sum of the three kinds of input tokens."""
        tokens = self._tokens
        return {
            "input_tokens": tokens["prompt"] - tokens["cached"],
            "cache_read_input_tokens": tokens["cached"],
            "cache_creation_input_tokens": 0,
            "output_tokens": tokens["completion"],
            "output_tokens_details": {"thinking_tokens": tokens["reasoning"]},
        }


def _stop(last: Completion) -> Json:
    found = last.stop_reason if last.finish_reason == "stop" else None
    return {"stop_reason": "stop_sequence" if found else _STOP_REASONS[str(last.finish_reason)], "stop_sequence": found}
