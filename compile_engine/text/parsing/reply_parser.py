"""This module finds reasoning and tool calls in text as it arrives.

How the text is split changes nothing.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from compile_engine.outputs import ToolCall
from compile_engine.text.parsing.call_finding import CallFinder, Finding
from compile_engine.text.parsing.call_parsing import head_pattern, read_section
from compile_engine.text.parsing.marks import SPACE, TAG, pattern
from compile_engine.text.parsing.reader import Emit, Malformed, Parse, Reader, TextSoFar
from compile_engine.text.parsing.reply_format import ReplyFormat
from compile_engine.text.parsing.schemas import Schema
from compile_engine.text.parsing.tool_formats import ToolCallFormat

_BEFORE_A_CALL = "\n.!?:\u3002"  # After any other character, a tag may only be mentioned.
_PARAGRAPH_BREAK = "\n\n"


@dataclass
class Parsed:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def add_call(self, call: ToolCall) -> None:
        """Adds a new call, or more arguments to the last one if it has the same index."""
        if self.calls and self.calls[-1].index == call.index:
            last = self.calls.pop()
            call = ToolCall(last.id, last.name, last.arguments + call.arguments, last.index)
        self.calls.append(call)


class Phase(enum.Enum):
    START = enum.auto()  # At the start of a message, it is not yet known what follows.
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


@dataclass(frozen=True)
class ParseOptions:
    """ParseOptions hold for all choices of one prompt."""

    reply: ReplyFormat
    formats: Sequence[ToolCallFormat] = ()
    # It has each function that may be called.
    schemas: Mapping[str, Schema] = field(default_factory=dict)
    parallel: bool = True
    in_reasoning: bool = False  # The prompt ends inside reasoning.
    prefilled: bool = False  # The prompt ends in the middle of a text.
    # A grammar holds all but the reasoning, so an answer is passed on as it is.
    constrained: bool = False
    trims: bool = True  # If this is False, white space after the reasoning is part of the answer.
    forced: bool = False  # There is no answer, only calls.

    @cached_property
    def inline_formats(self) -> list[ToolCallFormat]:
        """Returns the formats that may open in the middle of a text."""
        return [call_format for call_format in self.formats if call_format.trigger and not call_format.is_message]

    @cached_property
    def inline_triggers(self) -> list[str]:
        return list(dict.fromkeys(pattern(call_format.trigger) for call_format in self.inline_formats))


class ReplyParser:
    """A ReplyParser splits one completion into reasoning, text and tool calls.

    It reads the calls that open as their format says. All other text and reasoning goes through a
    CallFinder. What does not parse as a call stays text.
    """

    def __init__(self, options: ParseOptions) -> None:
        self.phase = Phase.START
        self.num_phase_changes = 0
        self.num_calls = 0
        self.is_broken = False  # A call that was handed out has no end.
        self._options = options
        self._reader = Reader()
        self._output = Parsed()
        self._is_cut_short = False

        self._section_pieces: list[str] = []  # This is the text since the section of calls opened.
        self._finished_chars = 0  # Finished calls account for this much of the section.
        # Its id is empty once its start has been handed out.
        self._open_call: ToolCall | None = None
        self._argument_pieces: list[str] = []  # These have not been handed out.

        self._answer = TextSoFar()
        self._has_reasoned = False
        self._has_answered = False
        # This goes before more text, or more reasoning, that follows something else.
        self._gap = ""
        self._finder: CallFinder | None = None  # It searches the current text or reasoning.
        # Reasoning waits here from its first call on, until it is known whether the reasoning is
        # closed.
        self._held_reasoning: list[Finding] = []
        self._parse = self._read_reply()
        next(self._parse)

    @property
    def section(self) -> str:
        """Returns the text since the current section of calls opened."""
        return "".join(self._section_pieces)

    def push(self, text: str, output: Parsed, last: bool, is_cut_short: bool = False) -> None:
        """Adds what is now certain to `output`. A call is added when it is whole.

        With the last text, `is_cut_short` says that a limit or a stop string ended the completion.
        """
        self._is_cut_short = is_cut_short
        self._output = output
        self._reader.ended = last
        self._reader.text += text
        if self.phase is Phase.CALL:
            self._section_pieces.append(text)
        next(self._parse, None)

    def flush_call(self, output: Parsed) -> None:
        """Hands out the open call as far as it has come.

        It can then no longer turn out to be text.
        """
        call = self._open_call
        if call and (call.id or self._argument_pieces):
            if self._options.parallel or not call.index:
                output.add_call(ToolCall(call.id, call.name, "".join(self._argument_pieces), call.index))
            self._open_call = ToolCall("", "", "", call.index)
            self._argument_pieces.clear()

    def _enter(self, phase: Phase) -> None:
        if phase is Phase.START:
            self._close_finder()
            self._gap = _PARAGRAPH_BREAK
        self.phase = phase
        self.num_phase_changes += 1

    def _read_reply(self) -> Parse[None]:
        options = self._options
        reader = self._reader
        # A model that writes its reply as messages may go back to reasoning.
        may_reason_again = bool(options.reply.headers)
        may_reason = True
        is_first = True
        if options.in_reasoning:
            yield from self._read_reasoning(trims=not options.prefilled)
            may_reason = may_reason_again
            is_first = False
        while reader.text or not reader.ended:
            if not is_first and options.trims:
                yield from reader.match(SPACE)
            is_first = False
            if (yield from self._read_calls(at_start=True)):
                if self.phase is Phase.TEXT:
                    yield from self._read_text()
            elif may_reason and (yield from self._opens_reasoning()):
                yield from self._read_reasoning(trims=True)
                may_reason = may_reason_again
            elif (yield from self._opens_answer()):
                yield from self._read_text()
            elif not (yield from reader.match(*self._separator_patterns())):
                yield from self._read_text()
                may_reason = may_reason_again
        self._close_finder()

    def _opens_reasoning(self) -> Parse[bool]:
        marks = self._options.reply.reasoning
        if marks is None:
            return False
        return bool((yield from self._reader.match(SPACE + pattern(marks.opener))))

    def _opens_answer(self) -> Parse[bool]:
        header = yield from self._reader.match(*(SPACE + header for header in self._options.reply.headers))
        return bool(header) or (self._options.constrained and not self.num_calls)

    def _separator_patterns(self) -> list[str]:
        """Returns the patterns of what may stand before a message, and is dropped."""
        between_messages = self._options.reply.separator_patterns
        if not self.num_calls:
            return between_messages
        formats = self._options.formats
        glues = [call_format.glue.strip() for call_format in formats]
        patterns = [pattern(glue) for glue in glues if glue] + between_messages
        if any(not call_format.trigger for call_format in formats):
            patterns.append("[;,]")
        return patterns

    # Reasoning

    def _read_reasoning(self, trims: bool) -> Parse[None]:
        reader = self._reader
        options = self._options
        marks = options.reply.reasoning
        assert marks
        self._close_finder()
        self._enter(Phase.REASONING)
        if trims:
            yield from reader.match(SPACE)
        closer = pattern(marks.closer.strip())
        # A closer of several tags may be cut short after the first, where the model ends its turn.
        first_tag = TAG.match(marks.closer.strip())
        closer_start = pattern(first_tag[0]) if first_tag else closer
        while (yield from reader.until([closer_start], self._add_reasoning, trim=True)):
            closing = yield from reader.match(SPACE + closer)
            if not closing and not options.constrained:
                # The next message may lack the closer's other tags.
                closing = yield from reader.match(*self._separators_before_headers())
            if closing or self._ends_within(marks.closer):
                # A grammar begins at the next token, so it has not seen what else the closer's
                # token holds.
                if not closing or options.constrained:
                    reader.text = ""
                self._end_reasoning(is_closed=bool(closing))
                self._enter(Phase.START)
                return
            self._add_reasoning(reader.text[0])
            reader.text = reader.text[1:]
        self._end_reasoning(is_closed=False)

    def _ends_within(self, mark: str) -> bool:
        """Returns whether the text has ended, with nothing left but the start of the mark."""
        reader = self._reader
        return reader.ended and _without_space(mark).startswith(_without_space(reader.text))

    def _separators_before_headers(self) -> list[str]:
        reply = self._options.reply
        return [f"{SPACE}{end}(?={header})" for end in reply.separator_patterns for header in reply.headers]

    def _end_reasoning(self, is_closed: bool) -> None:
        self._close_finder()
        # Calls are only drafts if the reasoning was closed, or if the model reasoned on until it
        # was stopped.
        reasoned_on = self._is_cut_short and any(not finding.calls for finding in self._held_reasoning)
        for finding in self._held_reasoning:
            if is_closed or reasoned_on:
                self._hand_out_reasoning(finding.source)
            else:
                self._hand_out(finding)
        self._held_reasoning.clear()

    def _add_reasoning(self, text: str) -> None:
        self._search_for_calls(text, self._hold_from_first_call)

    def _hold_from_first_call(self, finding: Finding) -> None:
        if finding.calls or self._held_reasoning:
            self._held_reasoning.append(finding)
        else:
            self._hand_out_reasoning(finding.source)

    def _hand_out_reasoning(self, text: str) -> None:
        if self._has_reasoned:
            text = self._gap + text
        self._output.reasoning += text
        self._has_reasoned = True
        self._gap = ""

    # Text

    def _read_text(self) -> Parse[None]:
        """Reads text up to the end of its message, or through a section of calls."""
        options = self._options
        reader = self._reader
        self._enter(Phase.TEXT)
        separators = []
        stops = []
        if not options.constrained:
            separators = options.reply.separator_patterns
            stops = options.inline_triggers + separators
        while (yield from reader.until(stops, self._add_text, trim=True)):
            if (yield from self._read_calls(at_start=False)):
                if self.phase is Phase.TEXT:
                    continue
                return
            if (yield from reader.match(*(SPACE + separator for separator in separators))):
                self._enter(Phase.START)
                return
            self._add_text(reader.take_character())

    def _add_text(self, text: str) -> None:
        if self._options.forced or (self._options.constrained and self.num_calls):
            return  # The grammar allows no text here, so this is part of a mark.
        self._answer.add(text)
        self._search_for_calls(text, self._hand_out)

    def _search_for_calls(self, text: str, hand_on: Callable[[Finding], None]) -> None:
        """Passes free text through the finder, if the request allows any call."""
        options = self._options
        if options.constrained or not options.schemas:
            hand_on(Finding(text))
            return
        if self._finder is None:
            self._finder = CallFinder([*options.formats, *options.reply.possible_calls], options.schemas, hand_on)
        self._finder.push(text)

    def _close_finder(self) -> None:
        if self._finder:
            self._finder.push("", last=True)
            self._finder = None

    def _hand_out(self, finding: Finding) -> None:
        for name, arguments in finding.calls:
            if self._options.parallel or not self.num_calls:
                self._output.add_call(ToolCall(self._options.reply.new_id(), name, arguments, self.num_calls))
            self.num_calls += 1
            self._gap = _PARAGRAPH_BREAK
        if finding.source and not finding.calls:
            if self._has_answered:
                self._output.text += self._gap
            self._output.text += finding.source
            self._has_answered = True
            self._gap = ""

    # Calls that open as their format says

    def _read_calls(self, at_start: bool) -> Parse[bool]:
        """Reads a section of calls, and returns whether one opened.

        A malformed one is passed on as text.
        """
        options = self._options
        reader = self._reader
        formats = options.formats if at_start else options.inline_formats
        triggers = [SPACE + pattern(call_format.trigger.strip()) for call_format in formats if call_format.trigger]
        trigger = yield from reader.peek(*triggers)
        # Where a tag may only be mentioned, as where there is no tag, it takes a tool's name to
        # open a call.
        is_open = bool(trigger) and (at_start or self._stands_apart())
        if is_open:
            self._open_section()
        for call_format in formats:
            head = yield from reader.peek(SPACE + head_pattern(call_format.patterns.head.removeprefix(SPACE)))
            if head and head["name"] in options.schemas:
                break
        else:
            if is_open:
                self._abandon_section(trigger.end())
            return is_open
        if not is_open:
            self._open_section()
        reader.text = reader.text[head.end() :]
        try:
            yield from read_section(
                reader, call_format, head["name"], options.schemas, self._begin_call, self._finish_call
            )
        except Malformed:
            self._abandon_section(0)
        else:
            self._enter(Phase.START)
        return True

    def _stands_apart(self) -> bool:
        """Returns whether what comes next is outside any sentence and code block."""
        before = self._answer.last_char + self._reader.leading_space()
        return before[-1:] in _BEFORE_A_CALL and not self._answer.in_code_block

    def _open_section(self) -> None:
        self._enter(Phase.CALL)
        self._section_pieces = [self._reader.text]
        self._finished_chars = 0

    def _abandon_section(self, trigger_chars: int) -> None:
        """Passes the section's rest on as text, with `trigger_chars` more, so that those do not open it again."""
        reader = self._reader
        reader.text = "" if reader.ended else reader.text[trigger_chars:]
        if self._open_call and (self._options.constrained or not self._open_call.id):
            self.flush_call(self._output)
            self.is_broken = True
        elif not self._options.constrained:
            section = self.section
            self._add_text(section[self._finished_chars : len(section) - len(reader.text)])
        self._open_call = None
        self._argument_pieces.clear()
        self._enter(Phase.TEXT)

    def _begin_call(self, name: str) -> Emit:
        self._close_finder()
        self._open_call = ToolCall(self._options.reply.new_id(), name, "", self.num_calls)
        return self._argument_pieces.append

    def _finish_call(self) -> None:
        self.flush_call(self._output)
        self._open_call = None
        self.num_calls += 1
        self._finished_chars = sum(map(len, self._section_pieces)) - len(self._reader.text)


def _without_space(text: str) -> str:
    return "".join(text.split())
