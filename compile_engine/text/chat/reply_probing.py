"""This module learns how a model lays out its reply.

It reads that from what the model's template writes for replies with reasoning, text and calls.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from compile_engine.text.chat.adaptation import marker
from compile_engine.text.chat.call_probing import derive_call_format
from compile_engine.text.chat.conversation import Message
from compile_engine.text.chat.template_probing import (
    ANSWER,
    FUNCTIONS,
    KEYS,
    ONE_CALL,
    SECOND_USER,
    TOOLS,
    USER,
    Prober,
    after_user,
    message_with_calls,
)
from compile_engine.text.parsing.known_formats import GENERIC, HERMES, KNOWN, json_call, json_list
from compile_engine.text.parsing.marks import TAG, common_prefix, common_suffix, without_placeholders
from compile_engine.text.parsing.reply_format import HARMONY_REPLY, ReasoningMarks, ReplyFormat
from compile_engine.text.parsing.tool_formats import ToolCallFormat

_ANSWER_TEXT = ANSWER["content"]
_REASONING = marker("reasoning")
_JSON_KEY = f'"{KEYS[0]}"'

# These find the marks of a template that never writes reasoning back into a prompt.
_REASONING_CLOSER = re.compile(r"([<\[◁])/([\w:|]*(?:think|thought|reasoning)[\w:|]*[>\]▷])", re.IGNORECASE)
_UNPAIRED_MARKS = (
    ReasoningMarks("<|channel>thought\n", "<channel|>"),
    ReasoningMarks("<|inner_prefix|>", "<|inner_suffix|>"),
)
# This matches the last tag of a text, or the two tags around a word such as "think".
_LAST_TAG = re.compile(rf"(?:(?:{TAG.pattern})(?:think|thought)\w*)?(?:{TAG.pattern})\s*$")

# Where the probes cannot see a template's calls, these search its source and its instructions to
# the model.
_USES_A_CALL = re.compile(r"""(?:\.|\[["'])(?:arguments|function)\b""")
_TELLS_HOW_TO_CALL = re.compile(r"(?<![a-z])(?:call|invok|respond|reply|answer|write|format)", re.IGNORECASE)
_JSON_ARGUMENTS = re.compile(r"""["']arguments["']""")
_TAGGED_EXAMPLE = re.compile(rf'(?P<tag>{TAG.pattern})\s*(?P<bracket>\[)?\s*\{{\s*"name":[^{{}}]{{1,80}}"arguments"')


class TemplateHints(NamedTuple):
    """TemplateHints hold what is known of a template besides its behavior."""

    source: str
    added_tokens: Mapping[str, bool]  # Each token maps to whether it is special.
    end_tokens: Collection[str]
    response_template: Any  # This is transformers' description of a reply, if there is one.


def probe_reply(prober: Prober, hints: TemplateHints) -> ReplyFormat:
    probe = _ReplyProbe(prober, hints)
    if "<|channel|>" in probe.before_answer and "<|message|>" in probe.before_answer:
        return HARMONY_REPLY
    return probe.with_calls(probe.text_format())


class _ReplyProbe:
    """A _ReplyProbe compares renderings of one turn.

    Its texts all begin after the user's message.
    """

    def __init__(self, prober: Prober, hints: TemplateHints) -> None:
        self._prober = prober
        self._traits = prober.traits
        self._hints = hints
        self._prompt = self._render_turn(add_generation_prompt=True)
        self.before_answer, _, self._after_answer = self._render_turn(ANSWER).partition(_ANSWER_TEXT)
        self._before_earlier_answer = self._render_turn(ANSWER, SECOND_USER).partition(_ANSWER_TEXT)[0]
        self._call = self._render_turn(ONE_CALL)
        self._before_call = ""
        if self._traits.shows_all_arguments:
            self._before_call = self._call.partition(FUNCTIONS[0])[0]
        self._reasoned_answer = self._render_turn(ANSWER | {"reasoning_content": _REASONING})
        self._reasoned_call = self._render_turn(ONE_CALL | {"reasoning_content": _REASONING})
        self._role_header = common_prefix(self._prompt, self.before_answer)  # The prompt writes it.

    def _render_turn(self, *messages: Message, **options: Any) -> str:
        switched_on = dict.fromkeys(self._traits.reasoning_switches, True)
        text = self._prober.text([USER, *messages], self._prober.tools, **switched_on, **options)
        return without_placeholders(after_user(text))

    def _before_end_token(self, text: str) -> str:
        positions = [text.find(token) for token in self._hints.end_tokens if token in text]
        return text[: min(positions, default=len(text))]

    def _written_by_model(self, start: str, marks: ReasoningMarks | None) -> str:
        """Returns the part of a turn's start that the model itself writes, once it has reasoned."""
        if marks and marks.closer.strip() in start:
            after_reasoning = start.rpartition(marks.closer.strip())[2]
            if len(after_reasoning) <= len(start.removeprefix(self._role_header)):
                return after_reasoning
        prompt_end = self._prompt.removeprefix(self._role_header).strip()
        ends_in_a_mark = marks and prompt_end.startswith((marks.opener.strip(), marks.closer.strip()))
        if prompt_end and not ends_in_a_mark:
            # The prompt's header is not that of earlier turns, so only what sets `start` apart is
            # known.
            return start.removeprefix(common_prefix(start, self.before_answer))
        return start.removeprefix(common_prefix(start, self._role_header))

    # Reasoning and text

    def text_format(self) -> ReplyFormat:
        """Returns the format of a reply's reasoning and answer. It has nothing about calls yet."""
        marks = self._rendered_marks() or self._stated_marks()
        header = self._written_by_model(self.before_answer, marks)
        return ReplyFormat(reasoning=marks, header=header if header.strip() else "")

    def _rendered_marks(self) -> ReasoningMarks | None:
        """Returns the marks that the template writes around reasoning, if it writes any."""
        closers = [closer for closer in (self._closer_before_answer(), self._closer_before_call()) if closer]
        if not closers:
            return None
        closer = common_prefix(closers[0], closers[-1]).rstrip()
        reasoned = self._reasoned_answer if _REASONING in self._reasoned_answer else self._reasoned_call
        opener = self._opener(reasoned.partition(_REASONING)[0], closer.strip()).strip()
        if not opener or not closer:
            return None
        return ReasoningMarks(opener, closer)

    def _closer_before_answer(self) -> str:
        gap = _gap_after_reasoning(self._reasoned_answer, _ANSWER_TEXT)
        closer = gap.removesuffix(self._beyond_prompt(self.before_answer))
        return closer if closer.strip() else gap

    def _closer_before_call(self) -> str:
        gap = _gap_after_reasoning(self._reasoned_call, FUNCTIONS[0])
        closer = gap.removesuffix(self._beyond_prompt(self._before_call))
        if closer.strip() and closer != gap:
            return closer
        # Where the call begins is not known, so the closer is taken to end with the first tag.
        tag = TAG.search(gap)
        return gap[: tag.end()] if tag else gap

    def _beyond_prompt(self, start: str) -> str:
        return start.removeprefix(common_prefix(start, self._prompt))

    def _opener(self, before_reasoning: str, closer: str) -> str:
        role_header = common_prefix(self._before_earlier_answer, before_reasoning)
        if not self._prompt_renames_assistant():
            role_header = common_prefix(self._prompt, role_header)
        in_turn = before_reasoning.removeprefix(role_header)
        if in_turn.strip():
            return in_turn
        in_prompt = self._prompt.removeprefix(role_header)
        if in_prompt.strip() and closer not in in_prompt:
            return in_prompt  # Only the prompt writes it.
        last_tag = _LAST_TAG.search(before_reasoning)  # Every turn has it.
        return last_tag[0] if last_tag else ""

    def _prompt_renames_assistant(self) -> bool:
        """Returns whether the prompt calls the assistant by another word than earlier turns do."""
        difference = self._prompt.removeprefix(common_prefix(self._prompt, self._before_earlier_answer))
        return difference[:1].isalpha()

    def _stated_marks(self) -> ReasoningMarks | None:
        """Returns the marks that the response template, the chat template or the special tokens name."""
        if fields := self._literal_fields("reasoning_content", "thinking", "reasoning"):
            return ReasoningMarks(fields[0]["open"].strip(), fields[0]["close"])
        special_tokens = [token for token, is_special in self._hints.added_tokens.items() if is_special]
        for text in (self._prompt, self._hints.source, "\n".join(special_tokens)):
            for marks in _UNPAIRED_MARKS:
                if marks.closer in text:
                    return marks._replace(opener=marks.opener.strip())
            closer = _REASONING_CLOSER.search(text)
            if not closer:
                # The text may have only the opener, so each opening tag is made a closing one.
                closer = _REASONING_CLOSER.search(re.sub(r"[<\[◁](?!/)", r"\g<0>/", text))
            if closer:
                return ReasoningMarks(opener=closer[1] + closer[2], closer=closer[0])
        return None

    def _literal_fields(self, *names: str) -> list[Mapping[str, Any]]:
        """Returns the response template's fields of these names whose marks are literal text."""
        template = self._hints.response_template
        fields = template.get("fields") if isinstance(template, Mapping) else None
        if not isinstance(fields, Mapping):
            return []
        literal_fields = []
        for field in map(fields.get, names):
            if isinstance(field, Mapping) and all(isinstance(field.get(key), str) for key in ("open", "close")):
                literal_fields.append(field)
        return literal_fields

    # Calls

    def with_calls(self, reply: ReplyFormat) -> ReplyFormat:
        """Adds the separators and the tool call formats to a reply's format."""
        separators = self._separators(reply)
        derived = self._derived_format(reply, separators)
        is_tagged = bool(derived and (derived.trigger or reply.header))
        # Where we describe the tools ourselves, the model is asked for the first format.
        describes_tools = self._traits.tool_placement == "text"

        known: tuple[ToolCallFormat, ...] = ()
        candidates = []
        if is_tagged:
            known = self._known_formats(derived)
            candidates = [derived, *known]
        elif not describes_tools:
            # A template that writes no tag around a call may still ask for one in its instructions.
            known = self._known_formats(derived)
            candidates = [*known, derived]
        if describes_tools or not (is_tagged or known):
            candidates += GENERIC
        named = () if derived else self._formats_named_in_hints()
        # Once their tag has opened a call, the grammar must allow these too.
        candidates += [call_format for call_format in named if call_format.trigger == HERMES.trigger]

        formats = tuple(dict.fromkeys(filter(None, candidates)))
        others = dict.fromkeys(filter(None, [derived, *named]))
        return replace(
            reply,
            separators=separators,
            calls=formats,
            possible_calls=tuple(call_format for call_format in others if call_format not in formats),
            is_readable=derived is not None or self._is_readable([*known, *named]),
            short_ids=self._traits.id_style == "nine characters" or formats[0].trigger == "[TOOL_CALLS]",
        )

    def _separators(self, reply: ReplyFormat) -> tuple[str, ...]:
        """Returns the marks that stand between two messages of one reply."""
        after_call = self._call.partition(marker("a"))[2]
        marks = [self._after_answer, common_suffix(after_call, self._after_answer)]
        if reply.reasoning and reply.header:
            marks.append(reply.reasoning.closer)
        added_tokens = tuple(self._hints.added_tokens)
        separators = []
        for mark in marks:
            separator = self._before_end_token(mark).strip()
            # Without a header, special tokens never reach the text, so a separator needs a word.
            reaches_the_text = reply.header or TAG.sub("", separator).strip()
            if separator.startswith(added_tokens) and reaches_the_text:
                separators.append(separator)
        return tuple(dict.fromkeys(separators))

    def _derived_format(self, reply: ReplyFormat, separators: tuple[str, ...]) -> ToolCallFormat | None:
        if not self._traits.shows_all_arguments:
            return None
        other_marks = [*(reply.reasoning or ()), reply.header, *separators]
        derived = derive_call_format(partial(self._render_section, reply), other_marks)
        if derived and derived.first != self._before_end_token(derived.first):
            return None
        return derived

    def _render_section(self, reply: ReplyFormat, *arguments_of_calls: Any) -> str:
        """Returns what the model would write for these calls, or "" if the template does not take them."""
        turn = self._render_turn(message_with_calls(*arguments_of_calls))
        before_name, name, after_name = turn.partition(FUNCTIONS[0])
        if not name:
            return ""
        after_name = after_name.removesuffix(common_suffix(after_name, self._after_answer))
        opening = self._written_by_model(before_name, reply.reasoning)
        return opening + name + self._before_end_token(after_name)

    def _known_formats(self, derived: ToolCallFormat | None) -> tuple[ToolCallFormat, ...]:
        """Returns the known formats that the checkpoint names or has the tags of."""
        for field in self._literal_fields("tool_calls"):
            if not derived and field.get("content") == "json":
                return (json_call(field["open"], field["close"]),)
        if derived and derived.trigger:  # Only other spellings after the same tag are added.
            for formats in KNOWN.values():
                if formats[0].trigger == derived.trigger and formats[0].notation == derived.notation:
                    return formats
            return ()
        if self._traits.shows_all_arguments and not derived and _JSON_KEY not in self._call:
            return ()  # Whatever its tags are, it is not a format that we know.

        system = {"role": "system", "content": "", "tools": "[]"}
        rendered = self._prober.text([USER, ONE_CALL], TOOLS)
        rendered += self._prober.text([system, USER, ONE_CALL], TOOLS)
        if formats := _formats_with_tag_in(rendered):
            return formats
        if example := _TAGGED_EXAMPLE.search(self._instructions):
            return (self._format_of_example(example),)
        if self._traits.shows_all_arguments:
            return ()
        return self._formats_named_in_hints()

    def _format_of_example(self, example: re.Match[str]) -> ToolCallFormat:
        opener = example["tag"]
        closer = f"{opener[0]}/{opener[1:]}"
        if closer not in self._instructions:
            closer = ""
        if example["bracket"]:
            return json_list(opener, closer)
        return json_call(opener, closer)

    def _formats_named_in_hints(self) -> tuple[ToolCallFormat, ...]:
        """Returns the formats whose tags are in any branch of the template, or else in the vocabulary."""
        in_source = _formats_with_tag_in(self._hints.source)
        return in_source or _formats_with_tag_in(" ".join(self._hints.added_tokens))

    def _is_readable(self, guesses: list[ToolCallFormat]) -> bool:
        """Returns whether the model's calls can be read, although no format could be derived."""
        if self._traits.shows_all_arguments:  # A guess must fit what the template writes.
            triggers = [guess.trigger for guess in guesses if guess.trigger and not guess.members]
            return _JSON_KEY in self._call and any(trigger in self._call for trigger in triggers)
        if guesses:
            return True
        source = self._hints.source
        if self._traits.shows_calls or ("tool_calls" in source and _USES_A_CALL.search(source)):
            return False  # It has a format, which the probes did not bring out.
        if not _TELLS_HOW_TO_CALL.search(self._instructions):
            return True
        return bool(_JSON_ARGUMENTS.search(self._instructions))

    @cached_property
    def _instructions(self) -> str:
        """Returns what tools add to a prompt, or "" if the template has no place for them."""
        without_tools = self._prober.text([USER], None)
        text = self._prober.text([USER], self._prober.tools)
        text = text.removeprefix(common_prefix(text, without_tools))
        return text.removesuffix(common_suffix(text, without_tools))


def _gap_after_reasoning(turn: str, next_marker: str) -> str:
    """Returns the text between the reasoning and the next marker, or "" if the turn lacks either."""
    gap, shown_marker, _ = turn.partition(_REASONING)[2].partition(next_marker)
    return gap if shown_marker else ""


def _formats_with_tag_in(text: str) -> tuple[ToolCallFormat, ...]:
    for tag, formats in KNOWN.items():
        if tag in text:
            return formats
    return ()
