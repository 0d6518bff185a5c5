"""Anthropic's Messages API: its request as a conversation, its response and events, and the shape of its errors."""

import uuid
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from compile_engine.errors import RequestError, blaming
from compile_engine.outputs import Completion
from compile_engine.server.api import unsupported
from compile_engine.server.api.blocks import Block, BlockBuilder
from compile_engine.server.api.builders import Json
from compile_engine.server.api.errors import anthropic_body
from compile_engine.server.api.messages_input import chat_messages, chat_tools, signature_of, system_text
from compile_engine.server.api.protocol import Items, Options, SingleChatBody
from compile_engine.text.chat.conversation import Conversation, parse_arguments, with_reasoning_from
from compile_engine.validation import POSITIVE

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Thinking(Options):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None

    @property
    def budget(self) -> int | None:
        """Claude Code sends a budget of 0 with adaptive thinking, and means none."""
        if self.type == "adaptive" and not self.budget_tokens:
            return None
        return self.budget_tokens


class OutputConfig(Options):
    effort: str | None = None
    format: dict[str, Any] | None = None


class ContextManagement(Options):
    edits: Items[dict[str, Any]] | None = None

    def turns_with_reasoning(self) -> int | None:
        """Returns how many of the last turns keep their reasoning, or None for all. Other edits are refused."""
        counts = []
        for edit in self.edits or ():
            keep = edit.get("keep") or {"value": 1}
            if keep not in ("all", {"type": "all"}):
                count = keep.get("value") if isinstance(keep, dict) else keep
                counts.append(POSITIVE.check("context_management.edits.keep.value", count))
        return min(counts, default=None)


class CountTokensRequest(SingleChatBody):
    UNSUPPORTED = unsupported.COUNT_TOKENS
    UNSUPPORTED_NESTED = unsupported.IN_MESSAGES
    SPELLINGS: ClassVar[dict[str, tuple[str, ...]]] = SingleChatBody.SPELLINGS | {"stop": ("stop_sequences",)}

    messages: Items[dict[str, Any]]
    system: str | Items[dict[str, Any]] | None = None
    stop_sequences: Items[str] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: dict[str, Any] | None = None  # the older place of output_config.format
    context_management: ContextManagement | None = None

    def sampling(self) -> dict[str, Any]:
        sampling = super().sampling()
        if self.stop_sequences is not None:
            sampling["stop"] = self.stop_sequences
        if self.thinking and self.thinking.budget is not None:
            sampling["thinking_token_budget"] = self.thinking.budget
        return sampling

    def _own_format(self) -> Any:
        given = (self.output_config and self.output_config.format) or self.output_format
        return given and {"type": given.get("type"), "json_schema": given}

    def to_conversation(self) -> Conversation:
        with blaming("messages"):
            system = [{"role": "system", "content": system_text(self.system)}] if self.system else []
            turns = chat_messages(self.messages)
        if self.context_management and (count := self.context_management.turns_with_reasoning()):
            turns = with_reasoning_from(turns, _start_of_last_answers(turns, count))
        conversation = self.conversation([*system, *turns])
        options = dict(conversation.template_options or {})
        last = turns[-1]
        if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:  # a prefill
            options.setdefault("continue_final_message", True)
        referenced = unsupported.values_at(self.messages, ("content", "content", "tool_name"))
        with blaming("tools"):
            tools = chat_tools(self.tools or (), list(referenced))
        choice, is_parallel = _tool_choice(self.tool_choice)
        return conversation._replace(
            tools=tools,
            template_options=options,
            tool_choice=choice,
            parallel_tool_calls=is_parallel and self.parallel_tool_calls is not False,
            reasoning=self._reasoning(turns),
        )

    def _reasoning(self, turns: list[Json]) -> str | None:
        """Returns the value for `Conversation.reasoning`. A system message's effort holds from there on."""
        effort = self.output_config.effort if self.output_config else None
        for later_effort in unsupported.values_at(self.messages, ("output_config", "effort")):
            if not isinstance(later_effort, str):
                raise RequestError("The output_config.effort of a message must be a string.")
            effort = later_effort
        if self.thinking is None:
            return effort or None
        if self.thinking.type == "disabled":
            return "none"
        if self.thinking.type == "between_tools" and not _follows_a_call(turns):
            return "none"
        return effort or "on"


class MessagesRequest(CountTokensRequest):
    UNSUPPORTED = unsupported.MESSAGES

    max_tokens: int


def _start_of_last_answers(turns: list[Json], count: int) -> int:
    """Returns where the assistant's last so many turns begin. A loop of calls and results is one turn."""
    starts = [i for i in range(1, len(turns)) if turns[i]["role"] == "assistant" and turns[i - 1]["role"] != "tool"]
    return starts[-count] if count <= len(starts) else 0


def _follows_a_call(turns: list[Json]) -> bool:
    answers = [turn for turn in turns if turn["role"] == "assistant"]
    return bool(answers) and "tool_calls" in answers[-1]


def _tool_choice(choice: Any) -> tuple[Any, bool]:
    """And whether there may be several calls."""
    kind = choice.get("type") if isinstance(choice, dict) else None
    if choice is not None and kind not in (*_TOOL_CHOICES, "tool"):
        with blaming("tool_choice"):
            raise RequestError("tool_choice must be an object with the type auto, any, tool or none.")
    named = {"type": "function", "function": {"name": choice.get("name")}} if kind == "tool" else None
    return named or _TOOL_CHOICES.get(kind or ""), not (choice or {}).get("disable_parallel_tool_use")


class MessagesBuilder(BlockBuilder):
    def __init__(self, model: str, body: MessagesRequest) -> None:
        super().__init__()
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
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
        if self._is_omitted(block) and block.text:
            return {"type": "thinking", "thinking": "", "signature": signature_of(block.text)}
        return {"type": "thinking", "thinking": block.text, "signature": ""}

    def _is_omitted(self, block: Block) -> bool:
        return self._omits_thinking and block.kind == "reasoning"

    def _open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def _fill(self, block: Block, text: str) -> Json:
        if self._is_omitted(block):
            return {"type": "ping"}  # the stream would be silent for all of the reasoning
        kind, field = _DELTAS[block.kind]
        return _delta(block, {"type": kind, field: text})

    def _close(self, block: Block, is_cut: bool) -> Iterator[Json]:
        if self._is_omitted(block):
            yield _delta(block, {"type": "signature_delta", "signature": signature_of(block.text)})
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


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _stop(last: Completion) -> Json:
    found = last.stop_reason if last.finish_reason == "stop" else None
    return {"stop_reason": "stop_sequence" if found else _STOP_REASONS[str(last.finish_reason)], "stop_sequence": found}
