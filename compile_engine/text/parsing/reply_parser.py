"""Finds stop strings, reasoning and tool calls in text as it arrives. The result does not depend on how it is split."""

import enum
from bisect import bisect_left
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


class StopScanner:
    def __init__(self, stops: Sequence[str], inclusive: bool = False) -> None:
        self._stops = sorted(stops)
        self._inclusive = inclusive
        self.held = ""  # text that may yet turn out to begin a stop string
        self.found: str | None = None

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, text: str) -> str:
        """The text that is certain to come before any stop string, and that string if `inclusive`."""
        first_new = len(self.held)
        text = self.held + text
        # A stop string that is not found yet ends in the new text.
        places = ((text.find(stop, max(first_new + 1 - len(stop), 0)), stop) for stop in self._stops)
        if found := [(at, stop) for at, stop in places if at >= 0]:
            at, self.found = min(found)
            self.held = ""
            return text[: at + len(self.found) * self._inclusive]
        # Each character that this passes over leaves the held text, so it is passed over only once.
        safe = next((at for at in range(len(text)) if self._begins_a_stop(text[at:])), len(text))
        self.held = text[safe:]
        return text[:safe]

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


@dataclass
class Parsed:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def add_call(self, call: ToolCall) -> None:
        """A new one, or more arguments for the last."""
        if self.calls and self.calls[-1].index == call.index:
            last = self.calls.pop()
            call = ToolCall(last.id, last.name, last.arguments + call.arguments, last.index)
        self.calls.append(call)


class Phase(enum.Enum):
    START = enum.auto()  # of a message, where it is not yet known what follows
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


@dataclass(frozen=True)
class ParseOptions:
    """For all choices of one prompt."""

    reply: ReplyFormat
    formats: Sequence[ToolCallFormat] = ()
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of the functions that may be called
    parallel: bool = True
    in_reasoning: bool = False  # the prompt ends there
    prefilled: bool = False  # the prompt ends in the middle of a text
    constrained: bool = False  # a grammar holds all but the reasoning, so an answer is passed on as it is
    trims: bool = True  # False if white space after the reasoning is part of the answer
    forced: bool = False  # there is no answer, only calls

    @cached_property
    def triggers(self) -> list[str]:
        return [*dict.fromkeys(pattern(call.trigger) for call in self.formats if call.trigger and not call.is_message)]


class ReplyParser:
    """Splits one completion into reasoning, text and tool calls. What does not parse as a call stays text.

    It reads the calls that open as their format says. All other text and reasoning goes through a CallFinder.
    """

    def __init__(self, options: ParseOptions) -> None:
        self._options = options
        self._reader = Reader()
        self._out = Parsed()
        self.phase = Phase.START
        self.changes = 0  # of the phase
        self.num_calls = 0
        self.is_broken = False  # a call that was handed out has no end
        self._section: list[str] = []  # the text since the section of calls opened
        self._unparsed = 0  # where, in that, the text begins that no finished call accounts for
        self._call: ToolCall | None = None  # the open one, with the arguments that have not been handed out
        self._pieces: list[str] = []
        self._answer = TextSoFar()
        self._has_reasoned = False
        self._has_answered = False
        self._finder: CallFinder | None = None  # of the current text or reasoning
        self._held: list[Finding] = []  # reasoning from its first call on, until it is known whether that is closed
        self._is_cut_short = False
        self._gap = ""  # what goes before more text, or more reasoning, after something else
        self._parse = self._read_reply()
        next(self._parse)

    @property
    def section(self) -> str:
        return "".join(self._section)

    def push(self, text: str, out: Parsed, last: bool, is_cut_short: bool = False) -> None:
        """Adds what is now certain to `out`. A call is added when it is whole.

        With the last text, `is_cut_short` says that a limit or a stop string ended the completion, and not the model.
        """
        self._is_cut_short = is_cut_short
        self._out = out
        self._reader.ended = last
        self._reader.text += text
        if self.phase is Phase.CALL:
            self._section.append(text)
        next(self._parse, None)

    def flush_call(self, out: Parsed) -> None:
        """Hands out the open call as far as it has come. It can then no longer turn out to be text."""
        if (call := self._call) and (call.id or self._pieces):
            if self._options.parallel or not call.index:
                out.add_call(ToolCall(call.id, call.name, "".join(self._pieces), call.index))
            self._call = ToolCall("", "", "", call.index)
            self._pieces.clear()

    def _enter(self, phase: Phase) -> None:
        if phase is Phase.START:
            self._close_finder()
        self.phase, self.changes = phase, self.changes + 1
        if phase is Phase.START:
            self._gap = "\n\n"

    def _read_reply(self) -> Parse[None]:
        options = self._options
        reader = self._reader
        reply = options.reply
        is_first = True
        may_reason = options.reply.reasoning is not None
        if options.in_reasoning:
            yield from self._read_reasoning(trims=not options.prefilled)
            is_first = False
            may_reason = bool(reply.headers)
        while reader.text or not reader.ended:
            if not is_first and options.trims:
                yield from reader.match(SPACE)
            if (yield from self._read_calls(at_start=True)):
                if self.phase is Phase.TEXT:
                    yield from self._read_text()
            elif (
                may_reason and reply.reasoning and (yield from reader.match(SPACE + pattern(reply.reasoning.opener)))[1]
            ):
                yield from self._read_reasoning(trims=True)
                may_reason = bool(reply.headers)  # a model that writes in messages may go back to it
            elif (yield from reader.match(*(SPACE + header for header in reply.headers)))[1] or (
                options.constrained and not self.num_calls
            ):
                yield from self._read_text()
            elif not (yield from reader.match(*self._separators()))[1]:
                yield from self._read_text()
                may_reason &= bool(reply.headers)
            is_first = False
        self._close_finder()

    def _separators(self) -> list[str]:
        glues = [call.glue.strip() for call in self._options.formats if self.num_calls and call.glue.strip()]
        commas = ["[;,]"] if self.num_calls and any(not call.trigger for call in self._options.formats) else []
        return [*map(pattern, glues), *self._options.reply.separator_patterns, *commas]

    def _read_reasoning(self, trims: bool) -> Parse[None]:
        reader = self._reader
        marks = self._options.reply.reasoning
        assert marks
        self._close_finder()
        self._enter(Phase.REASONING)
        if trims:
            yield from reader.match(SPACE)
        closer = pattern(marks.closer.strip())
        # A closer of several tags may be cut short after the first, where the model ends its turn.
        first = TAG.match(marks.closer.strip())
        while (yield from reader.until([pattern(first[0]) if first else closer], self._add_reasoning, trim=True)):
            _, found = yield from reader.match(SPACE + closer)
            if not found and not self._options.constrained:  # the next message may lack the closer's other tags
                _, found = yield from reader.match(*self._ends_before_headers())
            if found or (reader.ended and "".join(marks.closer.split()).startswith("".join(reader.text.split()))):
                # A grammar begins at the next token, so it has not seen what else the closer's token holds.
                reader.text = reader.text if found and not self._options.constrained else ""
                self._end_reasoning(is_closed=bool(found))
                return self._enter(Phase.START)
            self._add_reasoning(reader.text[0])
            reader.text = reader.text[1:]
        self._end_reasoning(is_closed=False)

    def _ends_before_headers(self) -> list[str]:
        reply = self._options.reply
        return [f"{SPACE}{end}(?={header})" for end in reply.separator_patterns for header in reply.headers]

    def _end_reasoning(self, is_closed: bool) -> None:
        """Calls in reasoning are drafts if it was closed, or if the model went on reasoning until it was stopped."""
        self._close_finder()
        goes_on = self._is_cut_short and any(not finding.calls for finding in self._held)
        for finding in self._held:
            if is_closed or goes_on:
                self._hand_out_reasoning(finding.source)
            else:
                self._hand_out(finding)
        self._held.clear()

    def _add_reasoning(self, text: str) -> None:
        self._search(text, self._hold_from_a_call_on)

    def _hold_from_a_call_on(self, finding: Finding) -> None:
        if finding.calls or self._held:
            self._held.append(finding)
        else:
            self._hand_out_reasoning(finding.source)

    def _hand_out_reasoning(self, text: str) -> None:
        self._out.reasoning += self._gap * self._has_reasoned + text
        self._has_reasoned = True
        self._gap = ""

    def _add_text(self, text: str) -> None:
        if not self._options.forced and not (self._options.constrained and self.num_calls):  # or it is part of a mark
            self._answer.add(text)
            self._search(text, self._hand_out)

    def _search(self, text: str, hand_on: Callable[[Finding], None]) -> None:
        """Looks for calls in free text, where the request allows any."""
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
                self._out.add_call(ToolCall(self._options.reply.new_id(), name, arguments, self.num_calls))
            self.num_calls += 1
            self._gap = "\n\n"
        if finding.source and not finding.calls:
            self._out.text += self._gap * self._has_answered + finding.source
            self._has_answered = True
            self._gap = ""

    def _read_text(self) -> Parse[None]:
        """Up to the end of its message, or through a section of calls."""
        options = self._options
        reader = self._reader
        self._enter(Phase.TEXT)
        separators = [] if options.constrained else options.reply.separator_patterns
        ends = [] if options.constrained else [*options.triggers, *separators]
        while (yield from reader.until(ends, self._add_text, trim=True)):
            if (yield from self._read_calls(at_start=False)):
                if self.phase is Phase.TEXT:
                    continue
                return
            if (yield from reader.match(*(SPACE + separator for separator in separators)))[1]:
                return self._enter(Phase.START)
            skipped = len(reader.text) - len(reader.text.lstrip()) + 1
            self._add_text(reader.text[:skipped])
            reader.text = reader.text[skipped:]

    def _read_calls(self, at_start: bool) -> Parse[bool]:
        """Says if the text began with a section of calls, or with something that has now been passed on as text."""
        options = self._options
        reader = self._reader
        formats = [call for call in options.formats if at_start or (call.trigger and not call.is_message)]
        _, trigger = yield from reader.peek(
            *(SPACE + pattern(call.trigger.strip()) for call in formats if call.trigger)
        )
        # Within a sentence or a code block, a tag may only be mentioned. There, as without a tag, a name opens a call.
        before = self._answer.last + reader.text.removesuffix(reader.text.lstrip())
        is_open = bool(trigger) and (at_start or (before[-1:] in "\n.!?:\u3002" and not self._answer.in_code_block))
        if is_open:
            self._open_section()
        for call_format in formats:
            _, head = yield from reader.peek(SPACE + head_pattern(call_format.patterns.head.removeprefix(SPACE)))
            if head and head["name"] in options.schemas:
                break
        else:
            if is_open:
                self._close_section(trigger.end())
            return is_open
        if not is_open:
            self._open_section()
        reader.text = reader.text[head.end() :]
        try:
            yield from read_section(reader, call_format, head["name"], options.schemas, self._begin, self._finish)
        except Malformed:
            self._close_section(0)
        else:
            self._enter(Phase.START)
        return True

    def _open_section(self) -> None:
        self._enter(Phase.CALL)
        self._section = [self._reader.text]
        self._unparsed = 0

    def _close_section(self, consumed: int) -> None:
        """It is no call from here on. `consumed` more characters are passed on, so that they do not open it again."""
        reader = self._reader
        reader.text = "" if reader.ended else reader.text[consumed:]
        if self._call and (self._options.constrained or not self._call.id):
            self.flush_call(self._out)
            self.is_broken = True
        elif not self._options.constrained:
            section = self.section
            self._add_text(section[self._unparsed : len(section) - len(reader.text)])
        self._call = None
        self._pieces.clear()
        self._enter(Phase.TEXT)

    def _begin(self, name: str) -> Emit:
        self._close_finder()
        self._call = ToolCall(self._options.reply.new_id(), name, "", self.num_calls)
        return self._pieces.append

    def _finish(self) -> None:
        self.flush_call(self._out)
        self._call, self.num_calls = None, self.num_calls + 1
        self._unparsed = sum(map(len, self._section)) - len(self._reader.text)
