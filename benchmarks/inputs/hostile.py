"""Grammars and uploads that would crash, stall or exhaust a server without bounds. The soak test mixes them in."""

import random
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.wire import request, send, upload

_UPLOAD_NAME = "up/hostile"
_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
_ENDLESS_LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
_DOUBLING = "{% set n = namespace(s='a') %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}"
_TRIGGER = "boom"


class HostileGrammar(NamedTuple):
    fields: dict[str, Any]  # of a request
    statuses: tuple[int, ...] = (400,)  # those that are right


def _chain(line_end: str, rules: int) -> str:
    lines = ["root ::= r0", *(f"r{i} ::= r{i + 1}" for i in range(rules)), f'r{rules} ::= "a" r0?']
    return line_end.join(lines)


def _either_value(name: str) -> dict[str, Any]:
    return {"anyOf": [{"properties": {name: {"const": value}}} for value in (0, 1)]}


GRAMMARS = [
    *(HostileGrammar({"grammar": _chain(line_end, 6000)}, (200,)) for line_end in ("\n", "\r", "\r\n")),
    HostileGrammar({"grammar": "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000}),
    HostileGrammar({"grammar": 'root ::= (("a"{999}){999}){999}'}, (200, 400)),
    HostileGrammar({"grammar": "root ::= text\ntext ::= text text | [a-z ]", "min_tokens": 64}, (200, 400)),
    HostileGrammar({"grammar": "root ::= " + " " * 140_000}),
    HostileGrammar({"grammar": 'root ::= [cd]{4} more\nmore ::= "é" more "x"'}),  # it forces text without end
    HostileGrammar({"grammar": "start: A\nA: " + "~" * 120_000 + '"a"'}),
    HostileGrammar({"grammar": "start: " + "%lark {\nstart: " * 7000 + '"a"' + "\n}" * 7000}),
    HostileGrammar({"guided_regex": "[ab]((c{1000}){1000}){1000}"}),
    HostileGrammar({"guided_json": {"allOf": [_either_value(f"a{i}") for i in range(24)]}}),
    HostileGrammar({"guided_regex": "(.*a.{20}){20}"}, (200, 400)),
    HostileGrammar({"guided_json": {"type": "array", "minItems": 10**9}}, (200, 400)),
]
# The first kind exceeds a bound on any chat, and so is refused as it is uploaded. The second waits for its trigger.
ALWAYS_HOSTILE_TEMPLATES = ["{{ ' ' * 10**10 }}", "{{ 9 ** (9 ** 9) > 0 }}", _DOUBLING, _ENDLESS_LOOP]
TRIGGERED_TEMPLATES = ["{{ 'a' | center(messages | length * 10**9) }}", "{{ 'a' * 5000000 }}", _DOUBLING, _ENDLESS_LOOP]


async def hostile_grammar(port: int, chance: random.Random) -> bool:
    """Sends one, and tells whether the server's answer was right."""
    grammar = chance.choice(GRAMMARS)
    body = {"prompt": "Hello", "max_tokens": 64, "seed": chance.randrange(1000), **grammar.fields}
    status, _ = await send(port, request("/v1/completions", body))
    return status in grammar.statuses


async def hostile_upload(port: int, chance: random.Random, adapter: Path) -> bool:
    """Uploads the adapter with a hostile chat template, and tells whether the server's answers were right."""
    if chance.random() < 0.5:
        return await _upload_with(port, adapter, chance.choice(ALWAYS_HOSTILE_TEMPLATES)) == 400
    triggered = f"{{% if '{_TRIGGER}' in messages[0].content %}}{chance.choice(TRIGGERED_TEMPLATES)}{{% endif %}}"
    statuses = [await _upload_with(port, adapter, triggered)]
    for text in (_TRIGGER, "Hello"):
        chat = {"model": _UPLOAD_NAME, "messages": [{"role": "user", "content": text}], "max_tokens": 2}
        status, _ = await send(port, request("/v1/chat/completions", chat))
        statuses.append(status)
    return statuses == [200, 400, 200]


async def _upload_with(port: int, adapter: Path, template_end: str) -> int:
    template = {"chat_template.jinja": (_PLAIN_TEMPLATE + template_end).encode()}
    status, _ = await send(port, upload(_UPLOAD_NAME, adapter, template))
    return status
