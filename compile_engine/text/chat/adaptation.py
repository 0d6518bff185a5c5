"""Reshapes a conversation into one that a chat template takes: it merges, splits and folds messages, and loses no text.

What is done to a message never depends on its text, so chat.py can test the result with markers in the text's place.
"""

import hashlib
import json
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Any, Literal, NamedTuple

from compile_engine.text.chat.conversation import IMAGE_MARK, WIRE_ARGUMENTS, Message
from compile_engine.text.parsing.tool_formats import HERMES, ToolCallFormat

_INSTRUCTIONS = ("system", "developer")
_FOLDED = "folded"  # a key of a message that became the user's, and so is merged with its neighbors


@dataclass(frozen=True)
class Traits:
    """What a template does, as template_probing.py found it. The defaults describe one that takes anything."""

    parts: frozenset[str] = frozenset()  # the roles whose content must be a list of parts
    system: bool = True
    developer: bool = True  # it knows the role, and does not only print its name
    several_systems: bool = True  # at the start
    late_system: bool = True
    alternates: bool = False  # it needs user and assistant in turn
    tools: Literal["variable", "system key", "text"] = "variable"
    calls: bool = True
    all_arguments: bool = True  # False if it shows only those that it knows
    results: bool = True  # the role `tool`
    result_ids: bool = True  # it shows which call a result answers
    parallel: bool = True
    string_arguments: bool = False
    omits_empty_text: bool = False  # it shows calls only in a message without content
    ids: Literal["any", "nine characters", "named"] = "any"
    needs_reasoning: bool = False  # in each of the assistant's messages, if only an empty one
    thinking_parts: bool = False  # it takes reasoning as a part of the content
    switches: tuple[str, ...] = ()  # its variables that turn reasoning on and off
    effort: bool = False  # it uses reasoning_effort
    no_effort: str = ""  # the value of that for no reasoning, if it takes one


class Repairs(NamedTuple):
    """What templates need only for some conversations."""

    split_text: bool = False  # text beside calls gets a message of its own
    strict: bool = False  # for a template that checks more than the probes found
    flat: bool = False  # only user and assistant, in turn, with calls and results as text


# The first that loses nothing is taken.
REPAIRS = (Repairs(), Repairs(True), Repairs(False, True), Repairs(True, True), Repairs(False, True, True))


def adapt(
    messages: Sequence[Message], traits: Traits, repairs: Repairs, call_format: ToolCallFormat = HERMES
) -> list[Message]:
    """`call_format` is for calls that must be written as text."""
    if repairs.strict:
        traits = replace(traits, alternates=True, several_systems=False, late_system=False)
        kept = [turn for turn in messages if turn["role"] != "assistant" or turn["content"].strip() or _calls(turn)]
        messages = _with_ids(kept or messages, fill=True)
    if repairs.flat:
        traits = replace(traits, system=False, calls=False, results=False)
    turns = _with_instructions_placed(messages, traits)
    turns = [*_with_calls_placed(turns, traits, call_format)]
    if not traits.results:
        turns = [_result_as_text(turn) if turn["role"] in ("tool", "function") else turn for turn in turns]
    turns = _merged(turns, traits.alternates, repairs.strict)
    if repairs.split_text:
        turns = [part for turn in turns for part in _split(turn, with_filler=repairs.strict)]
    return encode(turns, traits)


def encode(messages: Sequence[Message], traits: Traits) -> list[Message]:
    """Each message in the shape that the template reads."""
    return [_encoded(message, traits) for message in _with_ids(messages, style=traits.ids)]


def _calls(message: Message) -> list[Any]:
    return message.get("tool_calls", [])


def _with_instructions_placed(messages: Sequence[Message], traits: Traits) -> list[Message]:
    leading = len(list(takewhile(lambda message: message["role"] in _INSTRUCTIONS, messages)))
    turns: list[Message] = []
    for i, message in enumerate(messages):
        if message["role"] not in _INSTRUCTIONS:
            turns.append(message)
        elif not traits.system or (i >= leading and not traits.late_system):
            turns.append(message | {"role": "user", _FOLDED: True})
        else:
            turns.append(message if traits.developer else message | {"role": "system"})
    if traits.system and leading > 1 and not traits.several_systems:
        turns[:leading] = [_joined(turns[:leading])]
    return turns


def _with_calls_placed(messages: list[Message], traits: Traits, call_format: ToolCallFormat) -> Iterator[Message]:
    at = 0
    while at < len(messages):
        message = messages[at]
        calls = _calls(messages[at])
        end = at + 1
        while calls and end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        results = messages[at + 1 : end]
        at = end
        if calls and not (traits.calls and traits.parallel and traits.result_ids):  # then only order pairs them
            order = {call.get("id"): i for i, call in enumerate(calls)}
            if len(order) == len(calls) and all(result.get("tool_call_id") in order for result in results):
                results.sort(key=lambda result: order[result.get("tool_call_id")])
        if calls and not traits.calls:
            text = "\n".join(
                filter(None, [message["content"], call_format.write([call["function"] for call in calls])])
            )
            yield {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}
        elif len(calls) > 1 and not traits.parallel:
            yield from _one_call_a_turn(message, results)
            continue
        else:
            yield message
        yield from results


def _one_call_a_turn(message: Message, results: list[Message]) -> Iterator[Message]:
    """Yields each call in a message of its own, followed by the next result unless that answers another call."""
    ids = {call.get("id") for call in _calls(message)}
    waiting = deque(results)
    for i, call in enumerate(_calls(message)):
        yield ({"role": message["role"], "content": ""} if i else message) | {"tool_calls": [call]}
        if waiting:
            answered = waiting[0].get("tool_call_id")
            if answered == call.get("id") or answered not in ids:
                yield waiting.popleft()
    yield from waiting


def _result_as_text(message: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>", _FOLDED: True}


def _merged(messages: list[Message], alternates: bool, strict: bool) -> list[Message]:
    runs: list[list[Message]] = []  # each becomes one turn
    last: Message = {"role": "system"}  # it has the fields of all messages in the last run
    has_only_instructions = True
    for message in messages:
        role = message["role"]
        merges = alternates or _FOLDED in message or _FOLDED in last
        if merges and role == last["role"] and role in ("user", "assistant") and not _calls(last):
            runs[-1].append(message)
            last |= message
            continue
        if strict and (last["role"], role) == ("tool", "user"):
            runs[-1].append({"content": message["content"]})
            continue
        if alternates and role == "assistant" and has_only_instructions:
            runs.append([{"role": "user", "content": ""}])
        runs.append([message])
        last = dict(message)
        has_only_instructions &= role in _INSTRUCTIONS
    return [*map(_joined, runs)]


def _joined(messages: Sequence[Message]) -> Message:
    """Returns one message with the texts of all. Of any other field, it has the first value."""
    if len(messages) == 1:
        return messages[0]
    joined: Message = {}
    for message in reversed(messages):
        joined |= message
    for key in joined.keys() & {"content", "reasoning_content"}:
        joined[key] = "\n\n".join(filter(None, (message.get(key) for message in messages)))
    return joined


def _split(message: Message, with_filler: bool) -> list[Message]:
    if not _calls(message) or not message["content"].strip():
        return [message]
    filler = [{"role": "user", "content": ""}] if with_filler else []
    return [{"role": message["role"], "content": message["content"]}, *filler, message | {"content": ""}]


class _UnansweredCalls:
    """The calls that await a result, oldest first."""

    def __init__(self) -> None:
        self._calls: OrderedDict[int, tuple[Any, Message]] = OrderedDict()  # by number, each with its given id
        self._numbers: defaultdict[Any, deque[int]] = defaultdict(deque)  # by the given id

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, number: int, given_id: Any, call: Message) -> None:
        self._calls[number] = given_id, call
        self._numbers[given_id].append(number)

    def take(self, given_id: Any) -> Message:
        """Removes and returns the oldest call that came with this id, or else the oldest of all."""
        if not self._numbers.get(given_id):
            given_id, _ = next(iter(self._calls.values()))
        return self._calls.pop(self._numbers[given_id].popleft())[1]


def _with_ids(messages: Sequence[Message], style: str = "any", fill: bool = False) -> list[Message]:
    """Ids in the template's style. With `fill`, each call has one, and each result its call's id and name."""
    if style == "any" and not fill:
        return list(messages)
    turns = []
    numbers = count()
    unanswered = _UnansweredCalls()
    for message in messages:
        if calls := _calls(message):
            renamed = []
            for call in calls:
                number = next(numbers)
                renamed.append(call | {"id": _styled(call, style, number)})
                unanswered.add(number, call.get("id"), renamed[-1])
            message = message | {"tool_calls": renamed}
        elif message["role"] == "tool" and unanswered:
            call = unanswered.take(message.get("tool_call_id"))
            message = ({"name": call["function"]["name"]} if fill else {}) | message | {"tool_call_id": call["id"]}
        elif message["role"] == "user":
            unanswered = _UnansweredCalls()
        turns.append(message)
    return turns


def _styled(call: dict[str, Any], style: str, number: int) -> str:
    given = str(call.get("id") or f"call{number:05}")
    if style == "named":
        return f"functions.{call['function']['name']}:{number}"
    fits = style == "any" or (len(given) == 9 and given.isalnum())
    return given if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _encoded(message: Message, traits: Traits) -> Message:
    encoded = {key: value for key, value in message.items() if key != _FOLDED}
    text = message["content"]
    if len(pieces := IMAGE_MARK.split(text)) > 1:
        encoded["content"] = [
            {"type": "image", "number": int(piece)} if i % 2 else {"type": "text", "text": piece}
            for i, piece in enumerate(pieces)
            if piece
        ]
    elif message["role"] in traits.parts:
        encoded["content"] = [{"type": "text", "text": text}]
    default = "" if traits.needs_reasoning and message["role"] == "assistant" else None
    if (reasoning := message.get("reasoning_content", default)) is not None:
        encoded["reasoning"] = encoded["reasoning_content"] = reasoning  # transformers adds the third name, `thinking`
        if reasoning and traits.thinking_parts:
            parts = encoded["content"] if pieces[1:] else [{"type": "text", "text": text}]
            encoded["content"] = [{"type": "thinking", "thinking": reasoning}, *parts]
    if calls := _calls(message):
        encoded["tool_calls"] = [_encoded_call(call, traits.string_arguments) for call in calls]
        if traits.omits_empty_text and not text:
            del encoded["content"]
    return encoded


def _encoded_call(call: dict[str, Any], as_string: bool) -> dict[str, Any]:
    encoded = {key: value for key, value in call.items() if key != WIRE_ARGUMENTS}
    if as_string:
        text = call.get(WIRE_ARGUMENTS) or json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        encoded["function"] = call["function"] | {"arguments": text}
    return encoded
