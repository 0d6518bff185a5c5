"""Hostile response formats and tools, listed and at random. As a program, it follows them with capped memory and time.

    python -m tests.text.grammar.fuzz FIRST_SEED END_SEED

It stands for the server's process. So it must never die, raise anything but a RequestError, or compute for long.
"""

import json
import random
import resource
import signal
import sys
import time
from collections import Counter

import numpy as np
import psutil

from compile_engine.errors import RequestError
from compile_engine.text.chat.tools import ToolUse, argument_schemas
from compile_engine.text.grammar.reply import Calls, lazy_grammar
from compile_engine.text.grammar.response_format import grammar_for
from compile_engine.text.parsing.known_formats import HERMES
from compile_engine.text.parsing.schemas import argument_branches, fits
from tests.text.gbnf import grammars

MAX_MEMORY_BYTES = 512 << 20
MAX_CASE_S = 5  # of this process's CPU time
MAX_TOKEN_S = 0.1


def grammar(text):
    return {"type": "grammar", "grammar": text}


def schema(given):
    return {"type": "json_schema", "json_schema": {"schema": given}}


def chain(first, link, last, length, line_end="\n"):
    return grammar(line_end.join([first, *(link.format(i, i + 1) for i in range(length)), last.format(length)]))


def nested(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def product(count):
    return {"allOf": [{"anyOf": [{"properties": {f"a{i}": {"const": j}}} for j in (0, 1)]} for i in range(count)]}


AMBIGUOUS = grammar("root ::= text\ntext ::= text text | [a-z ]")
ENDLESS_OBJECT = {"type": "object", "properties": {"a" * 4000: {"$ref": "#"}}, "required": ["a" * 4000]}
# Each either gives tokens, or is refused. None of these needs a whole budget of time for that.
HOSTILE = {
    **{
        f"a chain of rules, {name}": chain("root ::= r0", "r{} ::= r{}", 'r{} ::= "a" r0 "b" | "c"', 6000, line_end)
        for name, line_end in {"LF": "\n", "CR": "\r", "CR LF": "\r\n", "LS": "\u2028"}.items()
    },
    "a chain of Lark rules": chain("start: r0", "r{}:r{}", 'r{}: "a" r0?', 9000, "\r"),
    "a chain of Lark terminals": chain("start: T0", 'T{}:"a"T{}', 'T{}: "a"', 7000),
    "rules that double": chain("root ::= r0", "r{0} ::= r{1} r{1}", 'r{} ::= "a"', 64),
    "groups": grammar("root ::= " + "(" * 60_000 + '"a"' + ")" * 60_000),
    "operators": grammar('root ::= "a"' + "?" * 20_000),
    "Lark's groups": grammar("start: " + "(" * 60_000 + '"a"' + ")" * 60_000),
    "Lark's negations": grammar("start: A\nA: " + "~" * 120_000 + '"a"'),
    "grammars in grammars": grammar("start: " + "%lark {\nstart: " * 7000 + '"a"' + "\n}" * 7000),
    "a schema in a grammar": grammar("start: %json " + '{"items":' * 10_000 + "{}" + "}" * 10_000),
    "counts": grammar('root ::= [ab] (("c"{1000000000}){1000000000}){1000000000}'),
    "blank lines": grammar("\n" * 130_000),
    "a regex's groups": {"type": "regex", "regex": "(" * 100_000 + "a" + ")" * 100_000},
    "a regex's counts": {"type": "regex", "regex": "[ab]((c{1000}){1000}){1000}"},
    "a regex's states": {"type": "regex", "regex": "(.*a.{200}){50}"},
    "a product of unions": schema(product(24)),
}
# These run until a budget is spent.
HOSTILE_FOR_LONG = {
    "endless fixed text": grammar('root ::= [ab] more\nmore ::= "é" more "x"'),
    "endless parameters": grammar('start: /[ab]/ b::0\nb::_: "" c::incr([0:64]) | "x"\nc::_: b::_ "y"'),
    "many empty choices": grammar('root ::= "(" root ")" | [ab] (' + "|".join(["x{0,11}"] * 9000) + ")\nx ::= root?"),
    "an endless object": schema(ENDLESS_OBJECT),
    "arrays that multiply": schema(
        nested(20, lambda x: {"type": "array", "minItems": 16, "items": x}, {"const": "a" * 4000})
    ),
}

_PIECES = [
    *'()[]{}|*+?.,"\\^-#<>!~&/:\r\n\t\0\x0b\x85\u2028é😀',
    *("::=", "root", "start", "{1000000}", "{0,2000}", r"\u", r"\U", r"\x", "<[", "]>", "<think>", "%json", "%lark"),
    *("%ignore", "%if", "::_", "[lazy]", "[max_tokens=2]", '[stop="a"]', "@answer", '%regex {"substring_chars":"ab"}'),
]
_LARK = [
    'start: item+ END\nitem: "(" start ")" | WORD | %json {"type": "integer"}\nWORD: /[a-z]+/ & ~"ab"\nEND: "."{1,3}',
    'start: p::0x0\np::_: "" %if is_ones([0:2]) | "a" p::set_bit(0) %if bit_clear(0) | "b" p::set_bit(1)\n%ignore " "',
    'start: text <think> %lark {\nstart: /[ab]*/ "c"\n}\ntext[lazy]: /(.|\\n)*b/',
]


def mutated(text, rng):
    for _ in range(rng.choice([0, 1, 1, 2, 4])):
        start = rng.randrange(len(text) + 1)
        end = start + rng.choice([0, 0, 1, 3, 12])
        piece = rng.choice([rng.choice(_PIECES), text[start:end], ""])
        text = text[:start] + piece * rng.choice([1, 1, 1, 2, 40, 3000]) + text[end:]
    return text


def random_regex(rng, depth=3):
    if not depth:
        return rng.choice(["a", "é", ".", r"\w", "[^a]", r"(?i:\p{L})", "", "^"])
    inner = [random_regex(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return f"({rng.choice(['', '|']).join(inner)}){rng.choice(['', '*', '?', '{30}', '{0,900}', '{99999}'])}"


def random_schema(rng, depth=3):
    def count():
        return rng.choice([0, 1, 2, 16, 1000, 10**9, -1])

    def some():
        return [random_schema(rng, depth - 1) for _ in range(rng.randint(1, 3))] * rng.choice([1, 1, 1, 8])

    leaves = [
        lambda: {"type": "string", "minLength": count(), "maxLength": count()},
        lambda: {"type": "string", "format": rng.choice(["date-time", "email", "uri", "ipv6"])},
        lambda: {"type": "string", "pattern": random_regex(rng, 2)},
        lambda: {
            "type": "number",
            rng.choice(["minimum", "maximum", "multipleOf"]): rng.choice([1e-7, 7.3, 1e18, 1e300]),
        },
        lambda: {"const": "a" * rng.choice([1, 500, 8000])},
        lambda: {"enum": list(range(rng.choice([1, 1500])))},
        lambda: {"$ref": rng.choice(["#", "#/$defs/a", "#/$defs/a", "#/properties/p0"])},
        lambda: rng.choice([{}, {"type": "null"}, {"type": 7}, {"required": [[]]}, {"items": 1}, {"$ref": []}]),
    ]
    containers = [
        lambda: {"type": "array", "items": some()[0], "minItems": count()},
        lambda: {"type": "object", "properties": {f"p{i}": each for i, each in enumerate(some())}, "required": ["p0"]},
        lambda: {rng.choice(["anyOf", "anyOf", "anyOf", "oneOf", "allOf"]): some()},
    ]
    return rng.choice(containers if depth and rng.random() < 0.8 else leaves)()


def random_case(rng):
    """Returns a response format, or a tool's function."""
    kind = rng.choice(["GBNF", "GBNF", "Lark", "regex", "schema", "tool"])
    if kind == "GBNF":
        return grammar(mutated(grammars.spelled(grammars.random_rules(rng), rng), rng))
    if kind == "Lark":
        return grammar(mutated(rng.choice(_LARK), rng))
    if kind == "regex":
        return {"type": "regex", "regex": mutated(random_regex(rng), rng)}
    given = random_schema(rng) | {"$defs": {"a": random_schema(rng, 1)}}
    if kind == "schema":
        return schema(given)
    return {"parameters": {"properties": {"p0": given}, "$defs": given["$defs"]}, "strict": rng.random() < 0.2}


def grammar_of(case):
    if "parameters" not in case:
        return grammar_for(case)
    schemas = argument_schemas(ToolUse({"f": case}), strictly=True)
    fits([[1, {"p0": [2]}]] * 9, argument_branches("p0", schemas["f"]), schemas["f"])  # as the parser of calls does
    return lazy_grammar(Calls([HERMES], schemas, parallel=True))


def follow(case, rng, max_tokens=40):
    """Returns how the case ended, and the most CPU time that one token took in this thread."""
    vocabulary = grammars.vocabulary()
    worst_s = 0
    try:
        matcher = vocabulary.compile(grammar_of(case), "The grammar", [grammars.token("</s>")])
    except RequestError:
        return "refused", worst_s
    for _ in range(max_tokens):
        started = time.thread_time()
        try:
            bits = np.unpackbits(np.frombuffer(matcher.allowed, np.uint8), bitorder="little")[: vocabulary.source.size]
            choices = [int(token) for token in np.flatnonzero(bits) if token != grammars.token("</s>")]
            if matcher.is_complete or not choices:
                break
            matcher.draft_masks(rng.choices(choices, k=2))
            matcher.accept(rng.choice(choices))
        except RequestError:
            return "failed", max(worst_s, time.thread_time() - started)
        worst_s = max(worst_s, time.thread_time() - started)
    return "followed", worst_s


def main(cases):
    """`cases` has pairs of a name and a case. The last line that it prints counts their outcomes."""
    grammars.vocabulary()
    limit = psutil.Process().memory_info().vms + MAX_MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
    outcomes = Counter()
    for name, case in cases:
        print(name, end=": ", flush=True)
        signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CASE_S)
        outcome, worst_s = follow(case, random.Random(name))
        print(outcome, f"{1000 * worst_s:.0f} ms", flush=True)
        assert worst_s < MAX_TOKEN_S
        outcomes[outcome] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    if sys.argv[1].isdigit():
        main((seed, random_case(random.Random(seed))) for seed in range(int(sys.argv[1]), int(sys.argv[2])))
    else:
        main({"quick": HOSTILE, "long": HOSTILE_FOR_LONG}[sys.argv[1]].items())
