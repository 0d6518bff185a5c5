"""This module shapes outputs as the response and the typed events of OpenAI's Responses API."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from compile_engine.outputs import Completion
from compile_engine.server.api.blocks import Block, BlockBuilder
from compile_engine.server.api.json_writer import Json
from compile_engine.server.api.responses_api import ResponsesRequest

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


class ResponsesBuilder(BlockBuilder):
    def __init__(self, model: str, body: ResponsesRequest) -> None:
        super().__init__()
        self._body = body
        self._key = uuid.uuid4().hex  # a part of the response's id, and of each of its items' ids
        self._sequence_numbers = itertools.count()
        self._output_items: list[Json] = []
        effort = body.reasoning.effort if body.reasoning else None
        self._header: Json = {
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "previous_response_id": body.previous_response_id,
            "temperature": body.temperature,
            "top_p": body.top_p,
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
            "reasoning": {"effort": effort, "summary": None},
            "store": body.store is not False,
            "text": {"format": body.text_format or {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "truncation": "disabled",
        }

    def first_events(self) -> Iterator[Json]:
        yield self._event("created", response=self._header)
        yield self._event("in_progress", response=self._header)

    def error_event(self, error: Json, status: int) -> Json:
        code = "server_error" if status >= 500 else "invalid_prompt"
        response = {
            **self._header,
            "status": "failed",
            "error": {"code": code, "message": error["error"]["message"]},
            "output": self._output_items,
        }
        # Clients raise for an event with `error`. Without it they take the stream to have ended well.
        return self._event("failed", response=response) | error

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}_{block.index}"

    def _content_event(self, name: str, block: Block, **fields: Any) -> Json:
        """Returns an event about the content of a block, with the fields that say where that is."""
        location: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if not block.call:
            location["content_index"] = 0
        return self._event(name, **location, **fields)

    def _text_event(self, stage: str, block: Block, **fields: Any) -> Json:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._content_event(f"{_EVENT_STEMS[block.kind]}.{stage}", block, **fields)

    def _part(self, block: Block) -> Json:
        part: Json = {"type": _EVENT_STEMS[block.kind], "text": block.text}
        if block.kind == "text":
            part["annotations"] = []
            part["logprobs"] = []
        return part

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.call:
            function = self._body.function_named(block.call.name)
            names = {key: function[key] for key in ("name", "namespace") if function.get(key)}
            return {
                **item,
                "type": "function_call",
                "call_id": block.call.id,
                **names,
                "arguments": block.text,
            }
        content = [] if status == "in_progress" else [self._part(block)]
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": content}
        return {**item, "type": "reasoning", "summary": [], "content": content}

    def _open(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        yield self._event("output_item.added", output_index=block.index, item=item)
        if not block.call:
            yield self._content_event("content_part.added", block, part=self._part(block))

    def _fill(self, block: Block, text: str) -> Json:
        return self._text_event("delta", block, delta=text)

    def _close(self, block: Block, is_cut: bool) -> Iterator[Json]:
        if block.call:
            yield self._text_event("done", block, arguments=block.text)
        else:
            yield self._text_event("done", block, text=block.text)
            yield self._content_event("content_part.done", block, part=self._part(block))
        item = self._item(block, "incomplete" if is_cut else "completed")
        self._output_items.append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _end(self, last_delta: Completion) -> Iterator[Json]:
        response = self._final_response(last_delta)
        self._body.store_response(response)  # before the client can learn that it is done
        yield self._event(response["status"], response=response)

    def _final_response(self, last_delta: Completion) -> Json:
        response = {
            **self._header,
            "status": "completed",
            "output": self._output_items,
            "usage": self._usage(),
        }
        if last_delta.finish_reason == "length":
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response

    def _usage(self) -> Json:
        tokens = self._tokens
        return {
            "input_tokens": tokens.prompt,
            "input_tokens_details": {"cached_tokens": tokens.cached, "cache_write_tokens": 0},
            "output_tokens": tokens.completion,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.prompt + tokens.completion,
        }
