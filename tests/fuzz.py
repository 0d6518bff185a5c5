"""Fuzzes the readers of schemas, chats, replies and batch files. Each input is served or refused, within caps.

`python -m tests.fuzz READER EXAMPLES [SEED]` runs one reader, in a process whose memory is capped.
"""

import gzip
import json
import random
import resource
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from transformers import AutoTokenizer

from compile_engine import CompileEngineError, RequestError
from compile_engine.entrypoints.batch import _Row
from compile_engine.entrypoints.batch_files import count_requests, read_lines
from compile_engine.text.chat.conversation import Conversation
from compile_engine.text.output_format import OutputFormats
from compile_engine.text.tokenizer import Tokenizer
from tests.models import SMOL
from tests.server.api.test_any_body import BODY, ODD, places
from tests.text.parsing.stray_calls import check_a_jumble, check_a_stray_call, speaker
from tests.text.speaking import tool
from tests.text.templates import FAMILIES

MORE_BYTES, CPU_SECONDS = 1 << 30, 10  # beyond what the process has at the start; for one input
PATTERNS = [
    "a*",
    "(a|aa)*b",
    "[^\\s\\S]",
    "(.*a){20}",
    "a{9999}{99}",
    "(" * 300 + ")" * 300,
    "\\p{L}{500}",
    "/\n",
    "(?i)é$",
]
NUMBERS = [0, 1, -1, 7, 0.1, 1e-300, 10**6, 2**63, 1e308]


def schema(chance, names, depth):
    def inner():
        return schema(chance, names, depth - 1)

    def some():
        return [inner() for _ in range(chance.randrange(4))]

    def reference():
        name = chance.choice(names)
        return chance.choice([f"#/$defs/{name}"] * 6 + ["#", f"#{name}", name, f"#/%24defs/{name}", "#/$defs"])

    makers = {
        "type": lambda: chance.choice(["object", "array", "string", "integer", "number", "null", ["array", "null"]]),
        "$ref": reference,
        "const": lambda: chance.choice([*ODD, "<|im_end|>"]),
        "enum": lambda: chance.sample(ODD[:3] + PATTERNS, 3),
        "pattern": lambda: chance.choice(PATTERNS),
        "format": lambda: chance.choice(["date-time", "email", "x"]),
        "required": lambda: chance.sample("abc", 2),
        **dict.fromkeys(("$id", "$anchor"), lambda: chance.choice(names)),
        **dict.fromkeys(("minimum", "maximum", "multipleOf", "minLength", "maxLength"), lambda: chance.choice(NUMBERS)),
        **dict.fromkeys(("minItems", "maxItems", "minProperties", "maxProperties"), lambda: chance.choice(NUMBERS)),
    }
    nesting = {
        **dict.fromkeys(("items", "additionalProperties"), inner),
        **dict.fromkeys(("anyOf", "allOf", "oneOf", "prefixItems"), some),
        "properties": lambda: dict(zip("abc", some(), strict=False)),
        "patternProperties": lambda: {chance.choice(PATTERNS): inner()},
    }
    keys = chance.sample([*makers, *["$ref", "type"] * 4, *[*nesting] * 2 * (depth > 0)], chance.randrange(4))
    return {key: (makers | nesting)[key]() for key in keys}


def read_schema(chance, tokenizer):
    names = [f"d{i}" for i in range(chance.choice([1, 3, 3, 30, 300]))]
    given = schema(chance, names, 3) | {"$defs": {name: schema(chance, names, 2) for name in names}}
    response_format = {"type": "json_schema", "json_schema": {"schema": given}}
    formats = OutputFormats(response_format, tokenizer, tokenizer.num_tokens, frozenset([2]))
    grammar = formats.for_text().grammars.start[0].copy()
    for _ in range(12):
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(grammar.allowed, np.uint8), bitorder="little"))
        if grammar.is_complete or ((token := int(chance.choice(allowed))) == 2 and grammar.may_end):
            break
        grammar.accept(token)


def read_tool(chance, _):
    """In any notation, a forced call that ends is JSON, and a tool that may be called is never refused."""
    names, own = [f"d{i}" for i in range(chance.choice([1, 3, 30]))], speaker(chance.choice([*FAMILIES]))
    given = {"properties": {key: schema(chance, names, 3) for key in "ab"}, "required": ["a"]}
    tools = [tool("f", given | {"$defs": {name: schema(chance, names, 2) for name in names}})]
    try:
        own.babble(chance, tools=tools, max_tokens=1)
    except RequestError as error:
        assert "surrogate" in str(error)
    out = own.babble(chance, tools=tools, tool_choice="required", parallel=False, budget=0, max_tokens=150)
    assert out.finish_reason == "length" or "a" in json.loads(out.calls[0].arguments), out


def read_reply(chance, _):
    """A call is read wherever it stands, and any jumble of marks is read the same however it is cut."""
    name = chance.choice([*FAMILIES])
    check_a_stray_call(chance, name)
    check_a_jumble(chance, name)


def mutated(chance, body):
    body = json.loads(json.dumps(body))
    large = [
        "a" * 10**5,
        "[" * 10**5,
        "{{ 7 }}",
        "marker" * 10**4,
        "<|im_end|>",
        [{"role": "user", "content": ""}] * 999,
    ]
    for _ in range(chance.randrange(4)):
        parent, (*path, last) = body, chance.choice([*places(body)][:200])
        for key in path:
            parent = parent[key]
        parent[last] = json.loads(json.dumps(chance.choice(ODD + large)))
    return body


def read_chat(chance, tokenizer):
    tokenizer.chat_template = chance.choice([family.template for family in FAMILIES.values()])
    body = mutated(chance, BODY)
    chat = Conversation(*map(body.get, ("messages", "tools", "chat_template_kwargs", "tool_choice")))
    formats = OutputFormats(body["response_format"], tokenizer, tokenizer.num_tokens, frozenset([2]))
    formats.for_chat(chat)[0].tokenize()


def read_batch(chance, _):
    rows = [mutated(chance, {"custom_id": "é", "url": "/v1/chat/completions", "body": BODY}) for _ in range(3)]
    text = chance.choice(["\n", "\r\n", ",\n", ""]).join(
        json.dumps(row, indent=chance.choice([None] * 9 + [1])) for row in rows
    )
    raw = bytearray(text.encode(chance.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32-be"])))
    for _ in range(chance.randrange(4)):
        at = chance.randrange(len(raw))
        raw[at : at + chance.randrange(9)] = chance.choice([chance.randbytes(3), b"", b"[" * 9999, b"9" * 9999, b"\n"])
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(gzip.compress(raw, mtime=0) if chance.random() < 0.02 else raw)
        with suppress(CompileEngineError):
            count = count_requests(Path(file.name))
            assert count == len([_Row(line) for line in read_lines(Path(file.name), "")])
            return
    raise RequestError


READERS = {"schema": read_schema, "tool": read_tool, "reply": read_reply, "chat": read_chat, "batch": read_batch}


def main(reader, examples, seed=0):
    tokenizer, served = Tokenizer(AutoTokenizer.from_pretrained(SMOL)), 0
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MORE_BYTES,) * 2)
    for number in range(int(seed), int(seed) + int(examples)):
        print(f"{reader} {number}", file=sys.stderr)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # which kills the process, even in native code
        with suppress(RequestError):
            READERS[reader](random.Random(number), tokenizer)
            served += 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(served)


if __name__ == "__main__":
    main(*sys.argv[1:])
