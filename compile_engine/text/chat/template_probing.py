"""Learns what a chat template takes by rendering probe conversations, whose texts are markers, and looking for them."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from compile_engine.text.chat.adaptation import Traits, encode
from compile_engine.text.chat.conversation import Message

# Messages, tools and the template's options, to its text. None if it raises.
Render = Callable[..., str | None]

MARKER = re.compile(r"zq[a-z0-9]{1,40}?qz")
_DUMPED_PART = re.compile(r"""["']text["']: ?["']zq""")
FUNCTIONS = ("zqfirstqz", "zqsecondqz")
KEYS = ("zqkeyaqz", "zqkeybqz", "zqkeycqz")
IDS = ("call_zqidaqz0123456789abcdef", "call_zqidbqz0123456789abcdef")
_TYPES: tuple[dict[str, Any], ...] = (
    {"type": "string"},
    {"type": "integer"},
    {"type": "array", "items": {"type": "string"}},
)
PARAMETERS = {
    "type": "object",
    "properties": {key: kind | {"description": "It."} for key, kind in zip(KEYS, _TYPES, strict=True)},
    "required": [KEYS[0]],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "It.", "parameters": PARAMETERS}}
    for name in FUNCTIONS
]


def marker(name: object) -> str:
    return f"zq{name}qz"


def turn(role: str, name: str = "") -> Message:
    return {"role": role, "content": marker(name or role)}


def calling(*arguments: Any) -> Message:
    """A message with a call for each of `arguments`."""
    functions = [{"name": name, "arguments": given} for name, given in zip(FUNCTIONS, arguments, strict=False)]
    calls = [{"id": IDS[i], "type": "function", "function": function} for i, function in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(index: int) -> Message:
    return turn("tool", f"result{index}") | {"tool_call_id": IDS[index], "name": FUNCTIONS[index]}


USER = turn("user")
ANSWER = turn("assistant")
AGAIN = turn("user", "again")
SYSTEM = turn("system")
_ONE = calling({KEYS[0]: marker("a")})
_TWO = calling({KEYS[0]: marker("a")}, {KEYS[0]: marker("b")})


class Prober:
    def __init__(self, render: Render) -> None:
        self._render = render
        self.traits = Traits()
        if render([USER], None) is None and render([USER], TOOLS):  # a template that is only for tools
            self._render = lambda messages, tools, **options: render(messages, TOOLS, **options)
        self._probe_content()
        self._probe_roles()
        self._probe_tools()
        self._probe_calls()
        self._probe_reasoning()

    def text(self, messages: Sequence[Message], tools: Any = None, **options: Any) -> str | None:
        return self._render(encode(messages, self.traits), tools, **options)

    @property
    def tools(self) -> Any:
        """The probes' tools, if the template takes them."""
        return TOOLS if self.traits.tools == "variable" else None

    def _shows(self, *messages: Message, tools: Any = None, **changes: Any) -> bool:
        """Whether all their texts and calls are in the prompt, with these changes to the traits, and not as a repr."""
        text = self._render(encode(messages, replace(self.traits, **changes)), tools, add_generation_prompt=True)
        wanted = [message["content"] for message in messages]
        for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
            wanted += call["arguments"].values() or [call["name"]]
        return text is not None and all(mark in text for mark in wanted) and not _DUMPED_PART.search(text)

    def _learn(self, **found: Any) -> None:
        self.traits = replace(self.traits, **found)

    def _probe_content(self) -> None:
        for roles, needs in product(((), ("user", "assistant"), ("user",)), (False, True)):
            if self._shows(USER, ANSWER, AGAIN, parts=frozenset(roles), needs_reasoning=needs):
                return self._learn(parts=frozenset(roles), needs_reasoning=needs)

    def _takes_role(self, role: str, *messages: Message, tools: Any = None) -> bool:
        as_parts = self.traits.parts | {role}
        if self._shows(*messages, tools=tools):
            return True
        if takes := self._shows(*messages, tools=tools, parts=as_parts):
            self._learn(parts=as_parts)
        return takes

    def _probe_roles(self) -> None:
        self._learn(system=self._takes_role("system", SYSTEM, USER))
        if "system" in self.traits.parts:
            self._learn(parts=self.traits.parts | {"developer"})
        developer = turn("developer")
        unknown = turn("developer") | {"role": "zqroleqz"}
        generic = (self.text([unknown, USER]) or "").lower().replace("zqroleqz", "developer")
        knows = self._shows(developer, USER) and generic != (self.text([developer, USER]) or "").lower()
        second = developer if knows else turn("system", "second")
        self._learn(
            developer=knows,
            several_systems=self._shows(SYSTEM, second, USER) and self._shows(second, SYSTEM, USER),
            late_system=all(self._shows(USER, ANSWER, late, AGAIN) for late in (SYSTEM, second)),
            alternates=not (self._shows(USER, AGAIN) and self._shows(USER, ANSWER, turn("assistant", "more"), AGAIN)),
        )

    def _probe_tools(self) -> None:
        if FUNCTIONS[1] not in (self.text([USER], TOOLS, add_generation_prompt=True) or ""):
            keyed = self.text([SYSTEM | {"tools": json.dumps(TOOLS)}, USER]) or ""
            self._learn(tools="system key" if FUNCTIONS[1] in keyed else "text")

    def _probe_calls(self) -> None:
        tools = self.tools
        for ids, omits, as_string in product(("any", "nine characters", "named"), (False, True), (False, True)):
            found = {"ids": ids, "omits_empty_text": omits, "string_arguments": as_string}
            # Some show calls only once they have a result, and some take no result.
            for after in ([], [result(0)]):
                messages = encode([USER, _ONE, *after], replace(self.traits, **found))  # type: ignore[arg-type]
                text = (self._render(messages, tools) or "").rpartition(USER["content"])[2]
                is_named = FUNCTIONS[0] in text.partition(marker("result0"))[0]
                if is_named and marker("a") in text and not re.search(rf"\{{'{KEYS[0]}'|\\\"{KEYS[0]}", text):
                    self._learn(**found)
                    return self._probe_results(_ONE)
        names_them = FUNCTIONS[0] in (self.text([USER, _ONE], tools) or "").rpartition(USER["content"])[2]
        self._learn(calls=names_them, all_arguments=False)
        self._probe_results(calling({}) if names_them else ANSWER)

    def _probe_results(self, call: Message) -> None:
        tools = self.tools
        last = turn("assistant", "last")
        self._learn(results=self._takes_role("tool", USER, call, result(0), last, AGAIN, tools=tools))
        results = [result(0), result(1)] if self.traits.results else []
        if self.traits.calls:
            self._learn(
                parallel=self._shows(
                    USER, _TWO if self.traits.all_arguments else calling({}, {}), *results, tools=tools
                )
            )
        elif not self._shows(USER, ANSWER, *results, tools=tools):
            self._learn(results=False)
        swapped = [result(i) | {"tool_call_id": IDS[1 - i]} for i in range(2)]
        texts = {self.text([USER, _TWO, *order], tools) for order in (results, swapped)}
        self._learn(result_ids=self.traits.results and len(texts) > 1)

    def _probe_reasoning(self) -> None:
        def matters(name: str, *values: Any) -> bool:
            texts = {self.text([USER], add_generation_prompt=True, **{name: value}) for value in values}
            return len(texts - {None}) > 1

        switches = tuple(name for name in ("enable_thinking", "thinking") if matters(name, True, False))
        efforts = ("low", "medium", "high", "max")
        on = dict.fromkeys(switches, True)
        by_effort = {self.text([USER], add_generation_prompt=True, reasoning_effort=level, **on) for level in efforts}
        self._learn(
            switches=switches, effort=len(by_effort | {self.text([USER], add_generation_prompt=True, **on)}) > 1
        )
        offs = (
            off for off in ("none", "no_think") if self.text([USER], add_generation_prompt=True, reasoning_effort=off)
        )
        self._learn(no_effort=next(offs, ""))
        reasoned = [USER, ANSWER | {"reasoning_content": marker("reasoning")}]
        if marker("reasoning") not in (self.text(reasoned, **on) or ""):
            text = self._render(encode(reasoned, replace(self.traits, thinking_parts=True)), None) or ""
            self._learn(thinking_parts=marker("reasoning") in text and not _DUMPED_PART.search(text))
