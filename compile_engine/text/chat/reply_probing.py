"""Learns how a model lays out its reply, from what its template writes for replies with reasoning, text and calls."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from compile_engine.text.chat.call_probing import derive_call_format
from compile_engine.text.chat.conversation import Message
from compile_engine.text.chat.template_probing import (
    AGAIN,
    ANSWER,
    FUNCTIONS,
    KEYS,
    TOOLS,
    USER,
    Prober,
    calling,
    marker,
)
from compile_engine.text.parsing.marks import TAG, common_prefix, common_suffix, without_placeholders
from compile_engine.text.parsing.reply_format import HARMONY_REPLY, ReasoningMarks, ReplyFormat
from compile_engine.text.parsing.tool_formats import GENERIC, HERMES, KNOWN, ToolCallFormat, json_call, json_list

_TEXT = ANSWER["content"]
_REASONING = marker("reasoning")
_CALL = calling({KEYS[0]: marker("a")})
# For templates that never write reasoning back into a prompt.
_CLOSER = re.compile(r"([<\[◁])/([\w:|]*(?:think|thought|reasoning)[\w:|]*[>\]▷])", re.IGNORECASE)
_UNPAIRED = (
    ReasoningMarks("<|channel>thought\n", "<channel|>"),
    ReasoningMarks("<|inner_prefix|>", "<|inner_suffix|>"),
)
# For templates whose calls the probes cannot see: what their source, and their instructions to the model, give away.
_USES_A_CALL = re.compile(r"""(?:\.|\[["'])(?:arguments|function)\b""")
_TELLS_HOW_TO_CALL = re.compile(r"(?<![a-z])(?:call|invok|respond|reply|answer|write|format)", re.IGNORECASE)
_JSON_ARGUMENTS = re.compile(r"""["']arguments["']""")
_TAGGED_EXAMPLE = re.compile(rf'(?P<tag>{TAG.pattern})\s*(?P<bracket>\[)?\s*\{{\s*"name":[^{{}}]{{1,80}}"arguments"')


class TemplateHints(NamedTuple):
    """What is known besides the template's behavior."""

    source: str  # of the template
    added_tokens: Mapping[str, bool]  # and whether each is special
    end_tokens: Collection[str]
    response_template: Any  # transformers' description of a reply, if there is one


def probe_reply(prober: Prober, checkpoint: TemplateHints) -> ReplyFormat:
    probe = _ReplyProbe(prober, checkpoint)
    if "<|channel|>" in probe.before_text and "<|message|>" in probe.before_text:
        return HARMONY_REPLY
    return probe.with_calls(probe.reply())


class _ReplyProbe:
    """Its texts all begin after the user's message."""

    def __init__(self, prober: Prober, checkpoint: TemplateHints) -> None:
        self._prober = prober
        self._checkpoint = checkpoint
        self._on = dict.fromkeys(prober.traits.switches, True)
        self._prompt = self._after_user(add_generation_prompt=True)
        self.before_text, _, self._after_text = self._after_user(ANSWER).partition(_TEXT)
        self._earlier = self._after_user(ANSWER, AGAIN).partition(_TEXT)[0]
        self._before_call = self._after_user(_CALL).partition(FUNCTIONS[0])[0] if prober.traits.all_arguments else ""
        reasoning = {"reasoning_content": _REASONING}
        self._reasoned = [self._after_user(message | reasoning) for message in (ANSWER, _CALL)]
        # The turn's own header, which the prompt has written.
        self._role = common_prefix(self._prompt, self.before_text)

    def _after_user(self, *messages: Message, **options: Any) -> str:
        text = self._prober.text([USER, *messages], self._prober.tools, **self._on, **options) or ""
        return without_placeholders(text.rpartition(USER["content"])[2])

    def _before_end(self, text: str) -> str:
        return text[
            : min((at for end in self._checkpoint.end_tokens if (at := text.find(end)) >= 0), default=len(text))
        ]

    def _own_start(self, before: str, marks: ReasoningMarks | None) -> str:
        """What the model itself writes of `before`, once it has reasoned."""
        if marks and (closer := marks.closer.strip()) in before:
            tail = before.rpartition(closer)[2]
            if len(tail) <= len(before.removeprefix(self._role)):
                return tail
        rest = self._prompt.removeprefix(self._role).strip()
        if rest and not (marks and rest.startswith((marks.opener.strip(), marks.closer.strip()))):
            # The prompt's header is not that of earlier turns, so only what sets `before` apart is known.
            return before.removeprefix(common_prefix(before, self.before_text))
        return before.removeprefix(common_prefix(before, self._role))

    def reply(self) -> ReplyFormat:
        marks = self._rendered_marks() or self._stated_marks()
        header = self._own_start(self.before_text, marks)
        return ReplyFormat(marks, header if header.strip() else "")

    def _rendered_marks(self) -> ReasoningMarks | None:
        shown = next((text for text in self._reasoned if _REASONING in text), "")
        closers = list(filter(None, map(self._closer, self._reasoned, (_TEXT, FUNCTIONS[0]))))
        if not closers:
            return None
        closer = common_prefix(closers[0], closers[-1]).rstrip()
        opener = self._opener(shown.partition(_REASONING)[0], closer.strip()).strip()
        return ReasoningMarks(opener, closer) if opener and closer else None

    def _closer(self, text: str, next_marker: str) -> str:
        """What follows the reasoning, without the start of the answer or the call."""
        gap, found, _ = text.partition(_REASONING)[2].partition(next_marker)
        before = self.before_text if next_marker == _TEXT else self._before_call
        rest = gap.removesuffix(before.removeprefix(common_prefix(before, self._prompt)))
        if not found or (rest.strip() and (rest != gap or next_marker == _TEXT)):
            return found and rest
        tag = TAG.search(gap)
        return gap[: tag.end()] if tag and next_marker != _TEXT else gap

    def _opener(self, before: str, closer: str) -> str:
        role = common_prefix(self._earlier, before)
        role = role if self._is_renamed else common_prefix(self._prompt, role)
        if (own := before.removeprefix(role)).strip():
            return own
        if (opened := self._prompt.removeprefix(role)).strip() and closer not in opened:
            return opened  # only the prompt writes it
        # Every turn has it, so it is the last tag, or the two around a word.
        last = re.search(rf"(?:(?:{TAG.pattern})(?:think|thought)\w*)?(?:{TAG.pattern})\s*$", before)
        return last[0] if last else ""

    @property
    def _is_renamed(self) -> bool:
        """Whether the prompt calls the assistant by another word than earlier turns do."""
        return self._prompt.removeprefix(common_prefix(self._prompt, self._earlier))[:1].isalpha()

    def _stated_marks(self) -> ReasoningMarks | None:
        """Those that the checkpoint names: in its response template, its chat template or its special tokens."""
        for field in self._fields("reasoning_content", "thinking", "reasoning"):
            return ReasoningMarks(field["open"].strip(), field["close"])
        specials = "\n".join(token for token, special in self._checkpoint.added_tokens.items() if special)
        for text in (self._prompt, self._checkpoint.source, specials):
            for marks in _UNPAIRED:
                if marks.closer in text:
                    return marks._replace(opener=marks.opener.strip())
            if found := _CLOSER.search(text) or _CLOSER.search(re.sub(r"[<\[◁](?!/)", r"\g<0>/", text)):
                return ReasoningMarks(found[1] + found[2], found[0])
        return None

    def _fields(self, *names: str) -> list[Mapping[str, Any]]:
        """Of the response template, those whose marks are literal."""
        template = self._checkpoint.response_template
        fields = template.get("fields") if isinstance(template, Mapping) else None
        found = [fields.get(name) for name in names] if isinstance(fields, Mapping) else []
        return [
            field
            for field in found
            if isinstance(field, Mapping) and all(isinstance(field.get(key), str) for key in ("open", "close"))
        ]

    def _section(self, reply: ReplyFormat, *arguments: Any) -> str:
        before, name, rest = self._after_user(calling(*arguments)).partition(FUNCTIONS[0])
        rest = rest.removesuffix(common_suffix(rest, self._after_text))
        return name and self._own_start(before, reply.reasoning) + name + self._before_end(rest)

    def with_calls(self, reply: ReplyFormat) -> ReplyFormat:
        traits = self._prober.traits
        separators = self._separators(reply)
        derived = self._derived(reply, separators)
        # A template that writes no tag around a call may still ask for one in its instructions.
        is_tagged = bool(derived and (derived.trigger or reply.header))
        known = self._known(derived) if is_tagged or traits.tools != "text" else ()
        if is_tagged:
            calls = [derived, *known]
        elif traits.tools != "text":
            calls = [*known, derived]
        else:  # we describe the tools, and the model is asked for the first format
            calls = []
        if traits.tools == "text" or not (is_tagged or known):
            calls += GENERIC
        named = () if derived else self._named_in_checkpoint()
        # Once their tag has opened a call, the grammar must allow these too.
        calls += [call for call in named if call.trigger == HERMES.trigger]
        formats = tuple(dict.fromkeys(filter(None, calls)))
        possible = tuple(call for call in dict.fromkeys([derived, *named]) if call and call not in formats)
        return replace(
            reply,
            separators=separators,
            calls=formats,
            possible_calls=possible,
            is_readable=derived is not None or self._is_readable([*known, *named]),
            short_ids=traits.ids == "nine characters" or formats[0].trigger == "[TOOL_CALLS]",
        )

    def _derived(self, reply: ReplyFormat, separators: tuple[str, ...]) -> ToolCallFormat | None:
        if not self._prober.traits.all_arguments:
            return None
        others = [*(reply.reasoning or ()), reply.header, *separators]
        derived = derive_call_format(lambda *arguments: self._section(reply, *arguments), others)
        if derived and derived.first != self._before_end(derived.first):
            return None
        return derived

    def _is_readable(self, guesses: list[ToolCallFormat]) -> bool:
        """Whether the model's calls can be read, although no format could be derived."""
        if self._prober.traits.all_arguments:  # the guess must fit what the template writes
            written = self._after_user(_CALL)
            is_json = f'"{KEYS[0]}"' in written
            return is_json and any(call.trigger and not call.members and call.trigger in written for call in guesses)
        if guesses:
            return True
        source = self._checkpoint.source
        if self._prober.traits.calls or ("tool_calls" in source and _USES_A_CALL.search(source)):
            return False  # it has a format, which the probes did not bring out
        instructions = self._instructions
        return not _TELLS_HOW_TO_CALL.search(instructions) or bool(_JSON_ARGUMENTS.search(instructions))

    @cached_property
    def _instructions(self) -> str:
        """What tools add to a prompt. It is empty if the template has no place for them."""
        without = self._prober.text([USER], None) or ""
        text = self._prober.text([USER], self._prober.tools) or ""
        text = text.removeprefix(common_prefix(text, without))
        return text.removesuffix(common_suffix(text, without))

    def _named_in_checkpoint(self) -> tuple[ToolCallFormat, ...]:
        """The formats whose tags are in any branch of the template, or else in the vocabulary."""
        return _with_tag_in(self._checkpoint.source) or _with_tag_in(" ".join(self._checkpoint.added_tokens))

    def _separators(self, reply: ReplyFormat) -> tuple[str, ...]:
        """Without a header, only those that have a word in them: special tokens never reach the text."""
        after_call = self._after_user(_CALL).partition(marker("a"))[2]
        marks = [self._after_text, common_suffix(after_call, self._after_text)]
        marks += [reply.reasoning.closer] if reply.reasoning and reply.header else []
        tokens = tuple(self._checkpoint.added_tokens)
        cut = dict.fromkeys(self._before_end(mark).strip() for mark in marks)
        return tuple(mark for mark in cut if mark.startswith(tokens) and (reply.header or TAG.sub("", mark).strip()))

    def _known(self, derived: ToolCallFormat | None) -> tuple[ToolCallFormat, ...]:
        """The formats that the checkpoint names or has the tags of."""
        for field in self._fields("tool_calls"):
            if not derived and field.get("content") == "json":
                return (json_call(field["open"], field["close"]),)
        if derived and derived.trigger:  # only other spellings after the same tag
            same = [calls for calls in KNOWN.values() if calls[0].trigger == derived.trigger]
            return next((calls for calls in same if calls[0].notation == derived.notation), ())
        if self._prober.traits.all_arguments and not derived and f'"{KEYS[0]}"' not in self._after_user(_CALL):
            return ()  # whatever its tags, it is not a format that we know
        system = {"role": "system", "content": "", "tools": "[]"}
        texts = [self._prober.text([*start, USER, _CALL], TOOLS) or "" for start in ([], [system])]
        if found := _with_tag_in("".join(texts)):
            return found
        if example := _TAGGED_EXAMPLE.search(self._instructions):
            closer = "</" + example["tag"][1:] if example["tag"].startswith("<") else "[/" + example["tag"][1:]
            make = json_list if example["bracket"] else json_call
            return (make(example["tag"], closer if closer in self._instructions else ""),)
        return () if self._prober.traits.all_arguments else self._named_in_checkpoint()


def _with_tag_in(text: str) -> tuple[ToolCallFormat, ...]:
    return next((calls for tag, calls in KNOWN.items() if tag in text), ())
