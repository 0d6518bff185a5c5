"""Reads the public surface as a user would meet it.

`python -m tests.release.surface` prints what the user docs show of it, to pin a release.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import logging
import re
from importlib.metadata import entry_points
from pathlib import Path
from urllib.request import Request, urlopen

import torch
from prometheus_client.parser import text_string_to_metric_families

import compile_engine
from compile_engine import passes
from tests.models import tiny
from tests.peft_adapters import trained

COMMANDS = ("serve", "batch", "generate", "chat", "explain", "check")
INTERNAL_PAGES = ("architecture", "performance")


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def parameters(name, function):
    """A positional parameter is pinned with its place."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"{name}({each.name}{default}) {place if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name}"


def python_names():
    yield from (f"compile_engine.{name}" for name in compile_engine.__all__)
    for name in compile_engine.__all__:
        bases = getattr(getattr(compile_engine, name), "__mro__", ())[1:] if name.endswith("Error") else ()
        yield from (f"{name} is a {base.__name__}" for base in bases)
    yield from parameters("load", compile_engine.load)
    for owner, label, names in ((compile_engine.Engine, "Engine", None), (passes, "passes", passes.__all__)):
        for name in names or public(owner):
            yield f"{label}.{name}"
            if inspect.isfunction(function := getattr(owner, name)):
                yield from parameters(f"{label}.{name}", function)


def flags(main):
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([command, "--help"])
        yield from (f"{command} {flag}" for flag in re.findall(r"(?:^  |, )(--[a-z-]+)", text.getvalue(), re.M))


def http(server):
    body = json.dumps({"prompt": [5, 6], "max_tokens": 2, "ignore_eos": True}).encode()
    urlopen(Request(f"{server.url}/v1/completions", body, {"Content-Type": "application/json"})).read()
    api = json.load(urlopen(f"{server.url}/openapi.json"))
    for route, methods in api["paths"].items():
        for method, operation in methods.items():
            yield f"{method.upper()} {route}"
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            schema = api["components"]["schemas"][body["$ref"].rpartition("/")[2]] if "$ref" in body else body
            yield from (f"body {route} {field}" for field in schema.get("properties", ()))
    for family in text_string_to_metric_families(urlopen(f"{server.url}/metrics").read().decode()):
        yield from (f"metric {family.type} {each.name}{sorted(each.labels)}" for each in family.samples)


def of_an_engine():
    with compile_engine.load(tiny("llama"), compile=False, adapters={"it": trained(tiny("llama"))}) as engine:
        with engine.profile() as profile:
            (completion,) = engine.generate([5, 6], "it", max_tokens=2)
        records = {"Completion": completion, "delta": next(engine.stream([5])), "stats": engine.stats()}
        for label, record in (records | {"adapter": engine.adapters["it"]}).items():
            yield from (f"{label}.{field.name}" for field in dataclasses.fields(record))
        yield from (f"profile.steps {name}" for name in profile.steps[0]._fields)
        yield from (f"profile.ops {name}" for name in profile.ops)
        try:
            engine.generate([5], unknown=1)
        except compile_engine.RequestError as error:
            yield from (f"sampling {name}" for name in re.findall(r"\w+", str(error).partition("are: ")[2]))
        with engine.serve(port=0, block=False) as server:
            yield from (f"server.{name}" for name in ("url", "port", "stop") if hasattr(server, name))
            yield from http(server)
    for options in ({"quantization": "int8"}, {"matmul_dtype": "bfloat16"}, {"tensor_parallel_size": 2}):
        with compile_engine.load(tiny("llama", num_hidden_layers=1), compile=False, **options) as engine:
            yield from (f"pass {stage.name}" for stage in engine.explain().stages)


def surface(main):
    found = {*python_names(), *flags(main), *of_an_engine()}
    ops = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("compile_engine::"))
    found |= {f"op {name}" for name in ops}
    return found | {f"logger {name}" for name in logging.root.manager.loggerDict if name.startswith("compile_engine")}


def documented(lines, user_docs):
    """Leaves out the ops, passes and rows of a profile that the docs never name. Those are internal."""
    for line in lines:
        kind, _, name = line.replace("compile_engine::", "").partition(" ")
        if kind not in ("op", "pass", "profile.ops") or re.search(rf"[`\"'.]{re.escape(name)}[`\"'(,)]", user_docs):
            yield line


if __name__ == "__main__":
    (command,) = entry_points(group="console_scripts", name="compile-engine")
    pages = [Path("README.md"), *Path("docs").rglob("*.md")]
    user_pages = [page for page in pages if "internals" not in page.parts and page.stem not in INTERNAL_PAGES]
    print(*sorted(documented(surface(command.load()), "".join(map(Path.read_text, user_pages)))), sep="\n")
