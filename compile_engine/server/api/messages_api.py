"""This module has the request, the response and the events of Anthropic's Messages API."""

import uuid
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from compile_engine.errors import RequestError
from compile_engine.outputs import Completion
from compile_engine.server.api import unsupported
from compile_engine.server.api.blocks import Block, BlockBuilder
from compile_engine.server.api.errors import anthropic_body
from compile_engine.server.api.json_writer import Json
from compile_engine.server.api.messages_input import (
    chat_messages,
    chat_tool_choice,
    chat_tools,
    signature_of,
    system_text,
)
from compile_engine.server.api.protocol import Alias, Items, Options, SingleChatBody, values_at
from compile_engine.text.chat.conversation import Conversation, parse_arguments, with_reasoning_from
from compile_engine.validation import POSITIVE, blaming

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# For each kind of block, this has the type of its deltas and the field that holds their text.
_DELTA_SHAPES = {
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
        # Claude Code sends a budget of 0 with adaptive thinking, and means that there is no limit.
        if self.type == "adaptive" and not self.budget_tokens:
            return None
        return self.budget_tokens


class OutputConfig(Options):
    effort: str | None = None
    format: Json | None = None


class ContextManagement(Options):
    edits: Items[Json] | None = None

    def num_turns_with_reasoning(self) -> int | None:
        """Returns how many of the last turns keep their reasoning, or None for all.

        Edits of any other kind have been refused before.
        """
        limits = []
        for edit in self.edits or ():
            keep = edit.get("keep") or {"value": 1}
            if keep in ("all", {"type": "all"}):
                continue
            num_turns = keep.get("value") if isinstance(keep, dict) else keep
            limits.append(POSITIVE.check("context_management.edits.keep.value", num_turns))
        return min(limits, default=None)


class CountTokensRequest(SingleChatBody):
    UNSUPPORTED = unsupported.COUNT_TOKENS
    UNSUPPORTED_NESTED = unsupported.IN_MESSAGES

    messages: Annotated[Items[Json], Alias("prompt")]
    system: str | Items[Json] | None = None
    stop_sequences: Annotated[Items[str] | None, Alias("stop", overrides=True)] = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = None  # the older place of output_config.format
    context_management: ContextManagement | None = None

    def sampling(self) -> Json:
        options = super().sampling()
        if self.thinking and self.thinking.budget is not None:
            options["thinking_token_budget"] = self.thinking.budget
        return options

    def _native_format(self) -> Any:
        output_format = self.output_format
        if self.output_config and self.output_config.format:
            output_format = self.output_config.format
        if not output_format:
            return output_format
        return {"type": output_format.get("type"), "json_schema": output_format}

    def to_conversation(self) -> Conversation:
        system_messages = []
        with blaming("messages"):
            if self.system:
                system_messages.append({"role": "system", "content": system_text(self.system)})
            turns = chat_messages(self.messages)
        if self.context_management and (num_kept := self.context_management.num_turns_with_reasoning()):
            turns = with_reasoning_from(turns, _start_of_last_answers(turns, num_kept))
        conversation = self.conversation([*system_messages, *turns])

        template_options = dict(conversation.template_options or {})
        if _is_prefill(turns[-1]):
            template_options.setdefault("continue_final_message", True)

        referenced_tools = values_at(self.messages, ("content", "content", "tool_name"))
        with blaming("tools"):
            tools = chat_tools(self.tools or (), list(referenced_tools))
        return conversation._replace(
            tools=tools,
            template_options=template_options,
            tool_choice=chat_tool_choice(self.tool_choice),
            parallel_tool_calls=self._allows_parallel_calls(),
            reasoning=self._reasoning(turns),
        )

    def _allows_parallel_calls(self) -> bool:
        if isinstance(self.tool_choice, dict) and self.tool_choice.get("disable_parallel_tool_use"):
            return False
        return self.parallel_tool_calls is not False

    def _reasoning(self, turns: list[Json]) -> str | None:
        """Returns the value for `Conversation.reasoning`. The last effort in a message wins."""
        effort = self.output_config.effort if self.output_config else None
        for later_effort in values_at(self.messages, ("output_config", "effort")):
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


def _is_prefill(turn: Json) -> bool:
    """Says whether this last turn is the beginning of an answer, which the model is to continue."""
    return turn["role"] == "assistant" and bool(turn["content"]) and "tool_calls" not in turn


def _start_of_last_answers(turns: list[Json], num_answers: int) -> int:
    """Returns where the assistant's last answers begin. A loop of calls and results is one answer."""
    starts = []
    for index in range(1, len(turns)):
        if turns[index]["role"] == "assistant" and turns[index - 1]["role"] != "tool":
            starts.append(index)
    if num_answers > len(starts):
        return 0
    return starts[-num_answers]


def _follows_a_call(turns: list[Json]) -> bool:
    answers = [turn for turn in turns if turn["role"] == "assistant"]
    return bool(answers) and "tool_calls" in answers[-1]


class MessagesBuilder(BlockBuilder):
    def __init__(self, model: str, body: MessagesRequest) -> None:
        super().__init__()
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._header: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def error_event(self, error: Json, status: int) -> Json:
        return anthropic_body(error, status)

    def _begin(self) -> Iterator[Json]:
        message: Json = {
            **self._header,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }
        yield {"type": "message_start", "message": message}

    def _content(self, block: Block) -> Json:
        if block.call:
            arguments = parse_arguments(block.text, "A call's input") if block.text else {}
            return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if self._is_omitted(block) and block.text:
            return {"type": "thinking", "thinking": "", "signature": signature_of(block.text)}
        return {"type": "thinking", "thinking": block.text, "signature": ""}

    def _is_omitted(self, block: Block) -> bool:
        return self._omits_thinking and block.kind == "reasoning"

    def _open(self, block: Block) -> Iterator[Json]:
        content = self._content(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _fill(self, block: Block, text: str) -> Json:
        if self._is_omitted(block):
            return {"type": "ping"}  # or the stream would be silent for all of the reasoning
        delta_type, text_field = _DELTA_SHAPES[block.kind]
        return _delta_event(block, {"type": delta_type, text_field: text})

    def _close(self, block: Block, is_cut: bool) -> Iterator[Json]:
        if self._is_omitted(block):
            signature = signature_of(block.text)
            yield _delta_event(block, {"type": "signature_delta", "signature": signature})
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, last_delta: Completion) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": _stop_fields(last_delta), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _final_response(self, last_delta: Completion) -> Json:
        return {
            **self._header,
            "content": [self._content(block) for block in self._blocks],
            **_stop_fields(last_delta),
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        # In this API, the prompt's length is the sum of the three kinds of input tokens.
        tokens = self._tokens
        return {
            "input_tokens": tokens.prompt - tokens.cached,
            "cache_read_input_tokens": tokens.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": tokens.completion,
            "output_tokens_details": {"thinking_tokens": tokens.reasoning},
        }


def _delta_event(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _stop_fields(last_delta: Completion) -> Json:
    stop_sequence = last_delta.stop_reason if last_delta.finish_reason == "stop" else None
    stop_reason = _STOP_REASONS[str(last_delta.finish_reason)]
    if stop_sequence:
        stop_reason = "stop_sequence"
    return {"stop_reason": stop_reason, "stop_sequence": stop_sequence}
