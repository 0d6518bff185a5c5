"""The soak test sends these grammars and uploads, which would harm a server that had no limits."""

import random
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.wire import post_request, send, upload_request

_UPLOAD_NAME = "up/hostile"
_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
_ENDLESS_LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
_DOUBLING = "{% set n = namespace(s='a') %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}"
_TRIGGER = "boom"


class HostileGrammar(NamedTuple):
    fields: dict[str, Any]  # of a request
    statuses: tuple[int, ...] = (400,)  # those that are right


def _chain(line_end: str, num_rules: int) -> str:
    lines = ["root ::= r0"]
    lines += [f"r{i} ::= r{i + 1}" for i in range(num_rules)]
    lines.append(f'r{num_rules} ::= "a" r0?')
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
# These exceed a bound on any chat, and so are refused as they are uploaded.
ALWAYS_HOSTILE_TEMPLATES = [
    "{{ ' ' * 10**10 }}",
    "{{ 9 ** (9 ** 9) > 0 }}",
    _DOUBLING,
    _ENDLESS_LOOP,
]
# These are uploaded behind a condition, and run only for a chat that has the trigger.
TRIGGERED_TEMPLATES = [
    "{{ 'a' | center(messages | length * 10**9) }}",
    "{{ 'a' * 5000000 }}",
    _DOUBLING,
    _ENDLESS_LOOP,
]


async def hostile_grammar(port: int, rng: random.Random) -> bool:
    """Sends a hostile grammar, and says whether the server's answer was right."""
    grammar = rng.choice(GRAMMARS)
    body = {"prompt": "Hello", "max_tokens": 64, "seed": rng.randrange(1000), **grammar.fields}
    reply = await send(port, post_request("/v1/completions", body))
    return reply.status in grammar.statuses


async def hostile_upload(port: int, rng: random.Random, adapter: Path) -> bool:
    """Uploads the adapter with a hostile template, and says whether the server answered rightly."""
    if rng.random() < 0.5:
        return await _upload_with(port, adapter, rng.choice(ALWAYS_HOSTILE_TEMPLATES)) == 400
    template = rng.choice(TRIGGERED_TEMPLATES)
    triggered = f"{{% if '{_TRIGGER}' in messages[0].content %}}{template}{{% endif %}}"
    statuses = [await _upload_with(port, adapter, triggered)]
    for text in (_TRIGGER, "Hello"):
        chat = {"model": _UPLOAD_NAME, "messages": [{"role": "user", "content": text}], "max_tokens": 2}
        reply = await send(port, post_request("/v1/chat/completions", chat))
        statuses.append(reply.status)
    return statuses == [200, 400, 200]


async def _upload_with(port: int, adapter: Path, template_end: str) -> int:
    template = {"chat_template.jinja": (_PLAIN_TEMPLATE + template_end).encode()}
    reply = await send(port, upload_request(_UPLOAD_NAME, adapter, template))
    return reply.status
