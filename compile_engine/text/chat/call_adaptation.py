"""This module reshapes a conversation's tool calls and their results into what a chat template takes."""

import hashlib
import json
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from compile_engine.text.chat.conversation import WIRE_ARGUMENTS, Message, without_field
from compile_engine.text.chat.traits import IdStyle, Traits
from compile_engine.text.parsing.tool_formats import ToolCallFormat


def place_calls(messages: list[Message], traits: Traits, call_format: ToolCallFormat) -> Iterator[Message]:
    """Yields the messages, with their calls as text or one to a message where the template needs that."""
    pairs_by_id = traits.shows_calls and traits.takes_parallel_calls and traits.shows_result_ids
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        calls = message.get("tool_calls")
        if not calls:
            yield message
            continue
        results = []
        while index < len(messages) and messages[index]["role"] == "tool":
            results.append(messages[index])
            index += 1
        if not pairs_by_id:  # Then only their order pairs calls and results.
            _sort_by_call(results, calls)
        if not traits.shows_calls:
            yield _with_calls_as_text(message, call_format)
            yield from results
        elif len(calls) > 1 and not traits.takes_parallel_calls:
            yield from _one_call_per_message(message, results)
        else:
            yield message
            yield from results


def _sort_by_call(results: list[Message], calls: list[Message]) -> None:
    """Sorts the results into the order of their calls, if each names exactly one call."""
    index_of = {call.get("id"): index for index, call in enumerate(calls)}
    if len(index_of) == len(calls) and all(result.get("tool_call_id") in index_of for result in results):
        results.sort(key=lambda result: index_of[result.get("tool_call_id")])


def _with_calls_as_text(message: Message, call_format: ToolCallFormat) -> Message:
    calls_text = call_format.write([call["function"] for call in message["tool_calls"]])
    content = "\n".join(filter(None, [message["content"], calls_text]))
    return without_field(message, "tool_calls") | {"content": content}


def _one_call_per_message(message: Message, results: list[Message]) -> Iterator[Message]:
    """Yields each call in a separate message, followed by the next result unless that answers another call."""
    call_ids = {call.get("id") for call in message["tool_calls"]}
    waiting = deque(results)
    for index, call in enumerate(message["tool_calls"]):
        if index == 0:
            yield message | {"tool_calls": [call]}
        else:
            yield {"role": message["role"], "content": "", "tool_calls": [call]}
        if waiting:
            answered_id = waiting[0].get("tool_call_id")
            if answered_id == call.get("id") or answered_id not in call_ids:
                yield waiting.popleft()
    yield from waiting


def split_text_from_calls(message: Message, with_filler: bool) -> list[Message]:
    """Gives the text beside calls a separate message.

    The filler is an empty user message between the two.
    """
    if not message.get("tool_calls") or not message["content"].strip():
        return [message]
    messages = [{"role": message["role"], "content": message["content"]}]
    if with_filler:
        messages.append({"role": "user", "content": ""})
    messages.append(message | {"content": ""})
    return messages


class _UnansweredCalls:
    """_UnansweredCalls holds the calls that await a result, oldest first."""

    def __init__(self) -> None:
        # Each call is kept under its number, with the id that it came with.
        self._calls: OrderedDict[int, tuple[Any, Message]] = OrderedDict()
        self._numbers_by_id: defaultdict[Any, deque[int]] = defaultdict(deque)

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, number: int, original_id: Any, call: Message) -> None:
        self._calls[number] = (original_id, call)
        self._numbers_by_id[original_id].append(number)

    def take(self, original_id: Any) -> Message:
        """Removes and returns the oldest call that came with this id, or else the oldest of all."""
        if not self._numbers_by_id.get(original_id):
            original_id, _ = next(iter(self._calls.values()))
        number = self._numbers_by_id[original_id].popleft()
        _, call = self._calls.pop(number)
        return call


def assign_ids(messages: Sequence[Message], style: IdStyle, names_results: bool = False) -> list[Message]:
    """Gives each call an id in the template's style, and each result its call's id.

    With `names_results`, a result without a name also gets that of its call's function.
    """
    assigned = []
    numbers = count()
    unanswered = _UnansweredCalls()
    for message in messages:
        if message.get("tool_calls"):
            renamed_calls = []
            for call in message["tool_calls"]:
                number = next(numbers)
                renamed = call | {"id": _styled_id(call, style, number)}
                renamed_calls.append(renamed)
                unanswered.add(number, call.get("id"), renamed)
            message = message | {"tool_calls": renamed_calls}
        elif message["role"] == "tool" and unanswered:
            call = unanswered.take(message.get("tool_call_id"))
            if names_results:
                message = {"name": call["function"]["name"]} | message
            message = message | {"tool_call_id": call["id"]}
        elif message["role"] == "user":
            unanswered = _UnansweredCalls()
        assigned.append(message)
    return assigned


def _styled_id(call: Message, style: IdStyle, number: int) -> str:
    if style == "named":
        return f"functions.{call['function']['name']}:{number}"
    call_id = str(call.get("id") or f"call{number:05}")
    if style == "any" or (len(call_id) == 9 and call_id.isalnum()):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


def encode_call(call: Message, traits: Traits) -> Message:
    """Returns a call in the shape that the template reads."""
    encoded = without_field(call, WIRE_ARGUMENTS)
    if traits.needs_string_arguments:
        function = call["function"]
        text = call.get(WIRE_ARGUMENTS) or json.dumps(function["arguments"], ensure_ascii=False, default=str)
        encoded["function"] = function | {"arguments": text}
    return encoded
