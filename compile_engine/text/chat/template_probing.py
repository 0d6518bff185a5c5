"""This module learns what a chat template takes.

It renders probe conversations, whose texts are markers, and looks for those markers in the result.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, get_args

from compile_engine.text.chat.adaptation import encode, marker
from compile_engine.text.chat.conversation import Message
from compile_engine.text.chat.traits import IdStyle, Traits
from compile_engine.text.sandbox.template import Render

FUNCTIONS = ("zqfirstqz", "zqsecondqz")
KEYS = ("zqkeyaqz", "zqkeybqz", "zqkeycqz")
IDS = ("call_zqidaqz0123456789abcdef", "call_zqidbqz0123456789abcdef")
PARAMETERS = {
    "type": "object",
    "properties": {
        KEYS[0]: {"type": "string", "description": "It."},
        KEYS[1]: {"type": "integer", "description": "It."},
        KEYS[2]: {"type": "array", "items": {"type": "string"}, "description": "It."},
    },
    "required": [KEYS[0]],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "It.", "parameters": PARAMETERS}}
    for name in FUNCTIONS
]
# These match where a template has printed a value's repr, or has encoded JSON twice.
_DUMPED_PART = re.compile(r"""["']text["']: ?["']zq""")
_DUMPED_ARGUMENTS = re.compile(rf"\{{'{KEYS[0]}'|\\\"{KEYS[0]}")


def _message(role: str, name: str = "") -> Message:
    return {"role": role, "content": marker(name or role)}


def message_with_calls(*arguments_of_calls: Any) -> Message:
    """Returns an assistant's message with one or two calls, which have these arguments."""
    calls = []
    for call_id, name, arguments in zip(IDS, FUNCTIONS, arguments_of_calls, strict=False):
        calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(index: int) -> Message:
    return _message("tool", f"result{index}") | {"tool_call_id": IDS[index], "name": FUNCTIONS[index]}


USER = _message("user")
ANSWER = _message("assistant")
SECOND_USER = _message("user", "again")
ONE_CALL = message_with_calls({KEYS[0]: marker("a")})
_TWO_CALLS = message_with_calls({KEYS[0]: marker("a")}, {KEYS[0]: marker("b")})
_SYSTEM = _message("system")


def after_user(text: str) -> str:
    """Returns the part of a rendered probe that follows the text of `USER`."""
    return text.rpartition(USER["content"])[2]


class Prober:
    """A Prober finds a template's `traits` as it is made.

    It then renders further probes by those traits.
    """

    def __init__(self, render: Render) -> None:
        self._render = render
        self.traits = Traits()
        if render([USER], None) is None and render([USER], TOOLS):
            # The template is only for tools.
            self._render = lambda messages, tools, **options: render(messages, TOOLS, **options)
        self._probe_content()
        self._probe_roles()
        self._probe_tools()
        self._probe_calls()
        self._probe_reasoning()

    def text(self, messages: Sequence[Message], tools: Any = None, **options: Any) -> str:
        """Renders a probe. The text is empty if the template raises."""
        return self._text_or_none(messages, tools, **options) or ""

    def _text_or_none(self, messages: Sequence[Message], tools: Any = None, **options: Any) -> str | None:
        return self._render(encode(messages, self.traits), tools, **options)

    @property
    def tools(self) -> Any:
        """Returns the probes' tools, or None if the template has no variable for them."""
        return TOOLS if self.traits.tool_placement == "variable" else None

    def _shows(self, *messages: Message, tools: Any = None, **trait_changes: Any) -> bool:
        """Returns whether the prompt has all texts and calls of these messages, and not as a repr."""
        traits = replace(self.traits, **trait_changes)
        text = self._render(encode(messages, traits), tools, add_generation_prompt=True)
        if text is None or _DUMPED_PART.search(text):
            return False
        markers = []
        for message in messages:
            markers.append(message["content"])
            for call in message.get("tool_calls", ()):
                function = call["function"]
                markers += function["arguments"].values() or [function["name"]]
        return all(expected in text for expected in markers)

    def _learn(self, **trait_changes: Any) -> None:
        self.traits = replace(self.traits, **trait_changes)

    def _probe_content(self) -> None:
        for roles, needs_reasoning in product(((), ("user", "assistant"), ("user",)), (False, True)):
            guess: dict[str, Any] = {"roles_with_parts": frozenset(roles), "needs_reasoning": needs_reasoning}
            if self._shows(USER, ANSWER, SECOND_USER, **guess):
                self._learn(**guess)
                return

    def _takes_role(self, role: str, *messages: Message, tools: Any = None) -> bool:
        """Returns whether the template shows a role's messages, and learns whether they need parts."""
        if self._shows(*messages, tools=tools):
            return True
        roles_with_parts = self.traits.roles_with_parts | {role}
        if self._shows(*messages, tools=tools, roles_with_parts=roles_with_parts):
            self._learn(roles_with_parts=roles_with_parts)
            return True
        return False

    def _probe_roles(self) -> None:
        self._learn(takes_system=self._takes_role("system", _SYSTEM, USER))
        if "system" in self.traits.roles_with_parts:
            self._learn(roles_with_parts=self.traits.roles_with_parts | {"developer"})

        # A template knows the developer only if it treats that role unlike a made-up one.
        developer = _message("developer")
        made_up = developer | {"role": "zqroleqz"}
        as_made_up = self.text([made_up, USER]).lower().replace("zqroleqz", "developer")
        takes_developer = self._shows(developer, USER) and as_made_up != self.text([developer, USER]).lower()

        second_system = developer if takes_developer else _message("system", "second")
        takes_several = self._shows(_SYSTEM, second_system, USER) and self._shows(second_system, _SYSTEM, USER)
        takes_late = all(self._shows(USER, ANSWER, late, SECOND_USER) for late in (_SYSTEM, second_system))
        second_answer = _message("assistant", "more")
        takes_repeats = self._shows(USER, SECOND_USER) and self._shows(USER, ANSWER, second_answer, SECOND_USER)
        self._learn(
            takes_developer=takes_developer,
            takes_several_systems=takes_several,
            takes_late_system=takes_late,
            needs_alternation=not takes_repeats,
        )

    def _probe_tools(self) -> None:
        if FUNCTIONS[1] in self.text([USER], TOOLS, add_generation_prompt=True):
            return
        if FUNCTIONS[1] in self.text([_SYSTEM | {"tools": json.dumps(TOOLS)}, USER]):
            self._learn(tool_placement="system key")
        else:
            self._learn(tool_placement="text")

    def _probe_calls(self) -> None:
        for id_style, omits_text, needs_string in product(get_args(IdStyle), (False, True), (False, True)):
            traits = replace(
                self.traits, id_style=id_style, omits_empty_text=omits_text, needs_string_arguments=needs_string
            )
            if self._shows_a_whole_call(traits):
                self.traits = traits
                self._probe_results(ONE_CALL)
                return
        shows_names = FUNCTIONS[0] in after_user(self.text([USER, ONE_CALL], self.tools))
        self._learn(shows_calls=shows_names, shows_all_arguments=False)
        self._probe_results(message_with_calls({}) if shows_names else ANSWER)

    def _shows_a_whole_call(self, traits: Traits) -> bool:
        # Some templates show calls only once they have a result, and some take no result.
        for results in ([], [_result(0)]):
            messages = encode([USER, ONE_CALL, *results], traits)
            text = after_user(self._render(messages, self.tools) or "")
            is_named = FUNCTIONS[0] in text.partition(marker("result0"))[0]
            if is_named and marker("a") in text and not _DUMPED_ARGUMENTS.search(text):
                return True
        return False

    def _probe_results(self, call: Message) -> None:
        tools = self.tools
        exchange = [USER, call, _result(0), _message("assistant", "last"), SECOND_USER]
        self._learn(takes_results=self._takes_role("tool", *exchange, tools=tools))
        results = [_result(0), _result(1)] if self.traits.takes_results else []
        if self.traits.shows_calls:
            two_calls = _TWO_CALLS if self.traits.shows_all_arguments else message_with_calls({}, {})
            self._learn(takes_parallel_calls=self._shows(USER, two_calls, *results, tools=tools))
        elif not self._shows(USER, ANSWER, *results, tools=tools):
            self._learn(takes_results=False)

        swapped_results = [_result(0) | {"tool_call_id": IDS[1]}, _result(1) | {"tool_call_id": IDS[0]}]
        text = self._text_or_none([USER, _TWO_CALLS, *results], tools)
        swapped_text = self._text_or_none([USER, _TWO_CALLS, *swapped_results], tools)
        self._learn(shows_result_ids=self.traits.takes_results and text != swapped_text)

    def _prompt(self, **options: Any) -> str | None:
        return self._text_or_none([USER], add_generation_prompt=True, **options)

    def _is_switch(self, name: str) -> bool:
        prompts = {self._prompt(**{name: is_on}) for is_on in (True, False)}
        return len(prompts - {None}) > 1

    def _probe_reasoning(self) -> None:
        switches = tuple(filter(self._is_switch, ("enable_thinking", "thinking")))
        switched_on = dict.fromkeys(switches, True)
        efforts = ("low", "medium", "high", "max")
        prompts = {self._prompt(reasoning_effort=effort, **switched_on) for effort in efforts}
        prompts.add(self._prompt(**switched_on))
        self._learn(reasoning_switches=switches, takes_effort=len(prompts) > 1)
        for effort in ("none", "no_think"):
            if self._prompt(reasoning_effort=effort):
                self._learn(no_effort=effort)
                break

        reasoned = [USER, ANSWER | {"reasoning_content": marker("reasoning")}]
        if marker("reasoning") not in self.text(reasoned, **switched_on):
            with_parts = encode(reasoned, replace(self.traits, takes_thinking_parts=True))
            text = self._render(with_parts, None) or ""
            self._learn(takes_thinking_parts=marker("reasoning") in text and not _DUMPED_PART.search(text))
