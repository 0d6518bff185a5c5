"""The manual names everything that a user can set or call, and no flag that the command lacks."""

import contextlib
import dataclasses
import functools
import io
import json
import re
from urllib.request import ProxyHandler, build_opener

import pytest

import compile_engine
from compile_engine.config import OPTIONS
from compile_engine.entrypoints.cli import main
from tests.docs.blocks import PAGES, blocks_of, prose_of, text_of, words_of

USER_PAGES = [page for page in PAGES if page.startswith(("docs/guides/", "docs/reference/"))]
COMMANDS = ("serve", "batch", "generate", "chat", "explain", "check", "compile", "cache")
DOCKER_FLAGS = {"--entrypoint", "--health-cmd", "--stop-timeout", "--read-only", "--tmpfs"}
GGUF_TOOL_FLAGS = {"--remove-metadata"}


def help_text(*arguments):
    """Returns what `--help` prints after these arguments, whose values the parser checks first."""
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as stop:
        main([*arguments, "--help"])
    assert stop.value.code == 0
    return output.getvalue()


def flags_in(text):
    return set(re.findall(r"(?<![\w#-])--[a-z][a-z-]*", text))


@functools.cache
def flags_of(*command):
    usage = help_text(*command).partition("\n\n")[0]
    aliases = re.findall(r"^  (-.*?)(?:  |$)", help_text(*command), re.MULTILINE)
    return flags_in(" ".join([usage, *aliases]))


def all_flags():
    return flags_of().union(*map(flags_of, COMMANDS))


@functools.cache
def names_in_the_manual():
    spans = re.findall(r"`([^`]+)`", "\n".join(map(prose_of, USER_PAGES)))
    return set(re.findall(r"[\w/-]+", " ".join(spans)))


@pytest.mark.parametrize("page", PAGES)
def test_commands_have_flags_that_the_parser_takes(page):
    commands = [words_of(command) for block in blocks_of(page) for command in block.commands]
    for program, *arguments in commands:
        if program != "compile-engine":
            continue
        assert flags_in(" ".join(arguments)) <= flags_of(arguments[0])
        if "--config" not in arguments:  # its file exists only while the page runs
            help_text(*arguments)


@pytest.mark.parametrize("page", USER_PAGES)
def test_flags_in_prose_exist(page):
    prose = prose_of(page)
    if page.endswith("migrating.md"):
        prose = re.sub(r"^\|[^|]*", "", prose, flags=re.MULTILINE)  # the first column is another program's
    assert flags_in(prose) - all_flags() - DOCKER_FLAGS - GGUF_TOOL_FLAGS == set()


def test_options_flags_methods_and_fields_are_documented():
    documented = names_in_the_manual()
    methods = {name for name in dir(compile_engine.Engine) if not name.startswith("_")}
    fields = {field.name for field in dataclasses.fields(compile_engine.Completion)}
    assert {*OPTIONS, *COMMANDS, *methods, *fields} - documented == set()
    for flag in all_flags() - documented:
        assert flag.removeprefix("--").removeprefix("no-").replace("-", "_") in documented, flag


def test_routes_and_metrics_are_documented(llama_folder):
    fetch = build_opener(ProxyHandler({})).open
    with compile_engine.load(llama_folder, compile=False) as engine, engine.serve(port=0, block=False) as server:
        routes = json.load(fetch(f"{server.url}/openapi.json"))["paths"]
        exposition = fetch(f"{server.url}/metrics").read().decode()
    documented = {re.sub(r"/(ID|NAME)$", "/", name) for name in names_in_the_manual()}
    assert {route.partition("{")[0] for route in routes} - documented == set()
    metrics = set(re.findall(r"^# TYPE compile_engine_(\w+)(?<!_created) ", exposition, re.MULTILINE))
    assert metrics and metrics - documented == set()


def right_types(sweep_page):
    names = text_of(sweep_page).partition("log-probability:\n\n")[2].partition("\n\n")[0]
    return set(re.findall(r"[\w.-]+", names))


def test_the_families_and_the_readme_agree_with_the_sweeps():
    with_text = right_types("docs/reference/model-sweep.md")
    with_images = right_types("docs/reference/image-sweep.md")
    table = text_of("docs/reference/models.md").partition("| Family |")[2].partition("\n\n")[0]
    for row in table.splitlines()[2:]:
        text_only, text_and_images = (set(re.findall(r"`(\w+)`", cell)) for cell in row.split("|")[2:4])
        assert text_only <= with_text - with_images
        assert text_and_images <= with_images
    for types in (with_text, with_images):
        assert f"[{len(types)} match it]" in text_of("README.md")
