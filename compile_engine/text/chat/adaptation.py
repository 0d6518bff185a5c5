"""This module reshapes a conversation into one that a chat template takes, and loses no text.

It merges, splits and folds messages. What it does to a message never depends on the message's text,
so the result can be tested with markers in the text's place.
"""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from compile_engine.errors import RequestError
from compile_engine.text.chat.call_adaptation import (
    assign_ids,
    encode_call,
    place_calls,
    split_text_from_calls,
)
from compile_engine.text.chat.conversation import IMAGE_MARK, INSTRUCTION_ROLES, Message, without_field
from compile_engine.text.chat.traits import Traits
from compile_engine.text.parsing.tool_formats import ToolCallFormat

MARKER = re.compile(r"zq[a-z0-9]{1,40}?qz")
# A message with this key became the user's, and so is merged with its neighbors.
_FOLDED = "folded"


class Repairs(NamedTuple):
    """Repairs are changes that a template needs only for some conversations."""

    split_text: bool = False  # Text beside calls gets a separate message.
    strict: bool = False  # This is for a template that checks more than the probes found.
    # Only the user and the assistant remain, in turn, with calls and results as text.
    flat: bool = False


# The first that loses nothing is taken.
REPAIRS = (
    Repairs(),
    Repairs(split_text=True),
    Repairs(strict=True),
    Repairs(split_text=True, strict=True),
    Repairs(strict=True, flat=True),
)


def adapt(
    messages: Sequence[Message],
    traits: Traits,
    repairs: Repairs,
    call_format: ToolCallFormat,
) -> list[Message]:
    """Returns the messages for the template.

    Calls that must become text are written in `call_format`.
    """
    if repairs.strict:
        traits = replace(traits, needs_alternation=True, takes_several_systems=False, takes_late_system=False)
        kept = [message for message in messages if not _is_empty_answer(message)]
        messages = assign_ids(kept or messages, style="any", names_results=True)
    if repairs.flat:
        traits = replace(traits, takes_system=False, shows_calls=False, takes_results=False)
    turns = _place_instructions(messages, traits)
    if _has_calls(turns):
        turns = list(place_calls(turns, traits, call_format))
    if not traits.takes_results:
        turns = [_result_as_text(turn) for turn in turns]
    turns = _merge_turns(turns, traits.needs_alternation, repairs.strict)
    if repairs.split_text:
        turns = [part for turn in turns for part in split_text_from_calls(turn, with_filler=repairs.strict)]
    return encode(turns, traits)


def encode(messages: Sequence[Message], traits: Traits) -> list[Message]:
    """Returns each message in the shape that the template reads."""
    if traits.id_style != "any" and _has_calls(messages):
        messages = assign_ids(messages, traits.id_style)
    return [_encode_message(message, traits) for message in messages]


def _has_calls(messages: Sequence[Message]) -> bool:
    return any(message.get("tool_calls") for message in messages)


def _is_empty_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"].strip() and not message.get("tool_calls")


def leading_instructions(messages: Sequence[Message]) -> list[Message]:
    """Returns the system and developer messages that a conversation begins with."""
    return list(takewhile(lambda message: message["role"] in INSTRUCTION_ROLES, messages))


def _place_instructions(messages: Sequence[Message], traits: Traits) -> list[Message]:
    num_leading = len(leading_instructions(messages))
    turns: list[Message] = []
    for index, message in enumerate(messages):
        is_late = index >= num_leading
        if message["role"] not in INSTRUCTION_ROLES:
            turns.append(message)
        elif not traits.takes_system or (is_late and not traits.takes_late_system):
            turns.append(message | {"role": "user", _FOLDED: True})
        elif traits.takes_developer:
            turns.append(message)
        else:
            turns.append(message | {"role": "system"})
    if traits.takes_system and num_leading > 1 and not traits.takes_several_systems:
        turns[:num_leading] = [_join(turns[:num_leading])]
    return turns


def _result_as_text(message: Message) -> Message:
    """Turns a tool's result into a user message, and returns any other message as it is."""
    if message["role"] not in ("tool", "function"):
        return message
    content = f"<tool_response>\n{message['content']}\n</tool_response>"
    return {"role": "user", "content": content, _FOLDED: True}


def _merge_turns(messages: list[Message], needs_alternation: bool, strict: bool) -> list[Message]:
    runs: list[list[Message]] = []  # Each run becomes one turn.
    last_run: Message = {"role": "system"}  # It has the fields of all messages in the last run.
    has_only_instructions = True
    for message in messages:
        role = message["role"]
        may_merge = needs_alternation or _FOLDED in message or _FOLDED in last_run
        repeats_role = role == last_run["role"] and role in ("user", "assistant")
        if may_merge and repeats_role and not last_run.get("tool_calls"):
            runs[-1].append(message)
            last_run |= message
            continue
        if strict and last_run["role"] == "tool" and role == "user":
            runs[-1].append({"content": message["content"]})
            continue
        if needs_alternation and role == "assistant" and has_only_instructions:
            runs.append([{"role": "user", "content": ""}])
        runs.append([message])
        last_run = dict(message)
        if role not in INSTRUCTION_ROLES:
            has_only_instructions = False
    return [_join(run) for run in runs]


def _join(messages: Sequence[Message]) -> Message:
    """Returns one message with the texts of all. Of any other field, it has the first value."""
    if len(messages) == 1:
        return messages[0]
    joined: Message = {}
    for message in reversed(messages):
        joined |= message
    for key in joined.keys() & {"content", "reasoning_content"}:
        joined[key] = "\n\n".join(message[key] for message in messages if message.get(key))
    return joined


def _encode_message(message: Message, traits: Traits) -> Message:
    encoded = without_field(message, _FOLDED)
    text = message["content"]
    parts = [{"type": "text", "text": text}]
    if IMAGE_MARK.search(text):
        parts = _parts_with_images(text)
        encoded["content"] = parts
    elif message["role"] in traits.roles_with_parts:
        encoded["content"] = parts

    reasoning = message.get("reasoning_content")
    if reasoning is None and traits.needs_reasoning and message["role"] == "assistant":
        reasoning = ""
    if reasoning is not None:
        # transformers adds the third name, `thinking`.
        encoded["reasoning"] = reasoning
        encoded["reasoning_content"] = reasoning
        if reasoning and traits.takes_thinking_parts:
            encoded["content"] = [{"type": "thinking", "thinking": reasoning}, *parts]

    if calls := message.get("tool_calls"):
        encoded["tool_calls"] = [encode_call(call, traits) for call in calls]
        if traits.omits_empty_text and not text:
            del encoded["content"]
    return encoded


def _parts_with_images(text: str) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    # The pieces are texts and image numbers in turn.
    for index, piece in enumerate(IMAGE_MARK.split(text)):
        if index % 2:
            parts.append({"type": "image", "number": int(piece)})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts


def marker(name: object) -> str:
    """Returns a word that stands for a text.

    Templates trim, quote and cut texts, but leave such a word intact.
    """
    return f"zq{name}qz"


def with_markers(message: Message, index: int, marks_arguments: bool) -> Message:
    """Returns the message with a marker in place of each text, and of the name of each call."""
    image_marks = "".join(match[0] for match in IMAGE_MARK.finditer(message["content"]))
    text = IMAGE_MARK.sub("", message["content"])
    if text.strip():
        text = marker(index)
    marked = message | {"content": image_marks + text}
    if message.get("reasoning_content"):
        marked["reasoning_content"] = marker("reasoning")
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [
            _call_with_markers(call, f"{index}call{number}", marks_arguments) for number, call in enumerate(calls)
        ]
    return marked


def _call_with_markers(call: Message, name: str, marks_arguments: bool) -> Message:
    function = call["function"] | {"name": marker(name)}
    arguments = function["arguments"]
    if marks_arguments and isinstance(arguments, Mapping):
        function["arguments"] = {key: marker(f"{name}value{number}") for number, key in enumerate(arguments)}
    return call | {"function": function}


def check_markers_kept(
    text: str,
    messages: list[Message],
    tools: Sequence[Any],
    marks_arguments: bool,
) -> None:
    """Raises RequestError unless the rendered text has every marker of the messages and the tools."""
    kept = set(MARKER.findall(text))
    if any(tool["function"]["name"] not in kept for tool in tools):
        raise RequestError("The model's chat template leaves the tools out.")
    for index, message in enumerate(messages):
        calls = [call["function"] for call in message.get("tool_calls", ())]
        if not marks_arguments:
            calls = [function["name"] for function in calls]
        if not kept.issuperset(MARKER.findall(str(calls))):
            raise RequestError(f"The model's chat template has no place for the tool_calls of messages[{index}].")
        if not kept.issuperset(MARKER.findall(message["content"])):
            role = reprlib.repr(message["role"])
            raise RequestError(f"The model's chat template drops the text of messages[{index}], a {role} message.")
