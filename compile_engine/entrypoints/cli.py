"""This module has the `compile-engine` command. A subcommand's docstring is its help text."""

import argparse
import dataclasses
import importlib
import json
import math
import os
import runpy
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import compile_engine
from compile_engine.config import BACKGROUND, OPTIONS, EngineConfig
from compile_engine.entrypoints.api_keys import api_keys_from_environment
from compile_engine.entrypoints.config_file import with_config
from compile_engine.entrypoints.flags import SAMPLING_FLAGS, Parser, add_load_flags, add_sampling_flags
from compile_engine.errors import CompileEngineError, RequestError, first_line
from compile_engine.files import decode_text
from compile_engine.process_tuning import limit_malloc_arenas
from compile_engine.sampling_params import SamplingParams
from compile_engine.validation import POSITIVE, Range

if TYPE_CHECKING:
    from compile_engine.entrypoints.api import Engine
    from compile_engine.outputs import CompletionDelta


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        argv = sys.argv[1:]
    try:
        argv, defaults = with_config(argv)
        arguments = _parser(defaults).parse_args(argv)
        return arguments.run(arguments) or 0
    except CompileEngineError as error:
        message = " ".join(str(error).splitlines())
        print(f"compile-engine: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _parser(defaults: Mapping[str, Any]) -> argparse.ArgumentParser:
    """Builds the parser of all subcommands. `defaults` come from a config file."""
    parser = Parser(prog="compile-engine", description="Runs and serves transformers models.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {compile_engine.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any) -> argparse.ArgumentParser:
        subparser = commands.add_parser(run.__name__.lstrip("_"), help=run.__doc__, description=run.__doc__)
        model = subparser.add_argument("model", metavar="MODEL", help="a Hub id, a folder, a GGUF file or REPO:QUANT")
        model.required = defaults.get("model") is None
        add_load_flags(subparser)
        subparser.set_defaults(run=run, **defaults)
        return subparser

    _add_serve_flags(command(_serve))
    _add_batch_flags(command(_batch))
    _add_generate_flags(command(_generate))
    _add_chat_flags(command(_chat))
    _add_explain_flags(command(_explain))
    _add_check_flags(command(_check))
    command(_compile)
    cache = commands.add_parser("cache", help=_cache.__doc__, description=_cache.__doc__)
    cache.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    cache.set_defaults(run=_cache)
    return parser


def _add_serve_flags(serve: argparse.ArgumentParser) -> None:
    serve.add_argument("--host", default="127.0.0.1")
    serve.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    serve.add_argument("--api-key", help="or COMPILE_ENGINE_API_KEY, VLLM_API_KEY or LLAMA_API_KEY")
    serve.add_argument("--adapter-root", help="let clients load adapters from inside this folder")
    serve.add_argument("--adapters-on-demand", action="store_true", help="`model` may name any folder under the root")
    serve.add_argument("--adapter-uploads", action="store_true", help="allow PUT /v1/adapters/NAME, into the root")
    serve.add_argument("--allowed-origins", action="append", metavar="ORIGIN", help="for CORS; may be repeated")
    serve.add_argument("--allowed-hosts", action="append", metavar="NAME", help="a proxy's name; may be repeated")
    serve.add_argument("--max-queue", type=int, help="the most sequences that may wait; more get a 429")


def _add_batch_flags(batch: argparse.ArgumentParser) -> None:
    batch.add_argument("input", type=Path, metavar="IN.jsonl")
    batch.add_argument("output", type=Path, metavar="OUT.jsonl", help="if it is there, the job goes on from its end")


def _add_generate_flags(generate: argparse.ArgumentParser) -> None:
    # With "*", argparse would take the prompts to be absent if a flag came between MODEL and them.
    prompts = generate.add_argument("prompts", nargs="+", default=[], metavar="PROMPT", help="or standard input")
    prompts.required = False
    generate.add_argument("--prompt", action="append", default=[], help="the same, as a flag")
    add_sampling_flags(generate)
    generate.add_argument("--n", type=int, help="completions for each prompt")
    generate.add_argument("--json", action="store_true", help="print each completion as a line of JSON")


def _add_chat_flags(chat: argparse.ArgumentParser) -> None:
    chat.add_argument("--system", help="a system message")
    chat.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="for the first turn; may be repeated"
    )
    add_sampling_flags(chat)


def _add_explain_flags(explain: argparse.ArgumentParser) -> None:
    explain.add_argument("--out", dest="dump_dir", metavar="DIR", help="write the graphs and index.html here")
    explain.add_argument("--target", metavar="cuda:90", help="show the Triton kernels for a GPU, without needing one")


def _add_check_flags(check: argparse.ArgumentParser) -> None:
    check.add_argument("--tokens", type=int, default=150, help="the longest prompt; make it pass the model's window")
    check.add_argument("--tolerance", type=float, default=1e-3, help="on log-probabilities")
    check.add_argument("--image", metavar="FILE", help="also compare a chat about this image")


def _load_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the options of `load`.

    It checks them first, before the seconds that importing torch takes.
    """
    options = {name: getattr(arguments, name) for name in OPTIONS}
    EngineConfig.parse(options | {"extra_passes": None})
    passes = [_import_pass(text) for text in arguments.extra_passes or ()]
    return options | {"extra_passes": passes}


def _import_pass(text: str) -> Any:
    module, _, name = text.rpartition(":")
    if not module:
        raise RequestError(f"--extra-passes takes FILE.py:FUNCTION or MODULE:FUNCTION, not {text!r}.")
    try:
        if module.endswith(".py"):
            return runpy.run_path(module)[name]
        sys.path.append(os.getcwd())
        return vars(importlib.import_module(module))[name]
    except Exception as error:  # it is the user's code
        raise RequestError(f"Cannot get the pass {text}: {type(error).__name__}: {first_line(error)}") from None


def _load(arguments: argparse.Namespace, background: bool = False) -> "Engine":
    """Loads the model.

    With `background`, it compiles in the background unless a flag asks for something else.
    """
    options = _load_options(arguments)
    must_wait = arguments.debug or arguments.backend or arguments.dump_dir
    if background and arguments.compile is None and not must_wait:
        options["compile"] = BACKGROUND
    return compile_engine.load(arguments.model, **options)


def _sampling_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the sampling options and the adapter, checked before the model is loaded."""
    sampling = {name: getattr(arguments, name, None) for name in (*SAMPLING_FLAGS, "stop", "ignore_eos", "n")}
    SamplingParams.parse(sampling, vocab_size=1)
    names = list(arguments.adapters or ())
    if arguments.use or len(names) > 1:
        if arguments.use not in names:
            raise RequestError(f"--use must name one of the adapters that --adapter gives: {names}.")
        return sampling | {"adapter": arguments.use}
    return sampling | {"adapter": next(iter(names), None)}


def _serve(arguments: argparse.Namespace) -> None:
    """Serve OpenAI's API."""
    from compile_engine.server.http.logs import logging_to_stderr
    from compile_engine.server.settings import ServerSettings

    names = (field.name for field in dataclasses.fields(ServerSettings))
    settings = {name: getattr(arguments, name) for name in names}
    with logging_to_stderr():
        if settings["api_key"] is None:
            settings["api_key"] = api_keys_from_environment()
        ServerSettings.parse(**settings)  # a bad setting is refused before the model is loaded
        limit_malloc_arenas()  # before the engine's threads take their own
        with _load(arguments, background=True) as engine:
            engine.serve(**settings, block=True)


def _batch(arguments: argparse.Namespace) -> None:
    """Run a file of requests in OpenAI's batch format."""
    options = _load_options(arguments)
    from compile_engine.entrypoints.batch_job import run_job

    run_job(arguments, options)


def _explain(arguments: argparse.Namespace) -> None:
    """Show what the trace, each pass and Inductor do to the model."""
    if arguments.target is None:
        with _load(arguments) as engine:
            print(engine.explain())
        return
    options = _load_options(arguments)
    from compile_engine.debug.offline import explain_for, kernel_sources

    report = explain_for(arguments.model, arguments.target, options)
    print(report, *kernel_sources(report), sep="\n\n")


def _check(arguments: argparse.Namespace) -> int:
    """Compare the engine with transformers and PEFT, and find where they diverge."""
    options = _load_options(arguments)
    POSITIVE.check("--tokens", arguments.tokens)
    Range(float, 0, math.inf).check("--tolerance", arguments.tolerance)
    from compile_engine.entrypoints.check import check

    is_right = check(
        arguments.model, tokens=arguments.tokens, tolerance=arguments.tolerance, image=arguments.image, **options
    )
    return 0 if is_right else 1


def _compile(arguments: argparse.Namespace) -> None:
    """Fill the compile cache, so that a start with the same options is a warm one."""
    config = EngineConfig.parse(_load_options(arguments))
    from compile_engine.cache.interruption import ending_compilers_on_signal
    from compile_engine.server.http.logs import logging_to_stderr
    from compile_engine.startup.precompile import fill_cache

    with logging_to_stderr(), ending_compilers_on_signal():
        allows_warm_start = fill_cache(arguments.model, config)
    message = f"{arguments.model} is in the cache."
    if not allows_warm_start:
        message += " Each start still imports transformers."
    print(message)


def _cache(arguments: argparse.Namespace) -> None:
    """List the compile cache's entries, or clear it."""
    from compile_engine.cache.eviction import list_entries, remove, size_limit
    from compile_engine.cache.store import Cache

    root = Cache().root
    entries = list_entries(root)
    total_gb = sum(entry.nbytes for entry in entries) / 1e9
    total = f"{len(entries)} entries, {total_gb:.2f} GB"
    if arguments.action == "list":
        for entry in reversed(entries):
            last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
            label = ascii(entry.label)[1:-1]
            print(f"{entry.kind:<9}{entry.nbytes / 1e6:>10.1f} MB  {last_used}  {label}".rstrip())
        print(f"{total} of at most {size_limit() / 1e9:g}, in {root}")
        return
    try:
        for entry in reversed(entries):
            remove(entry)
    except OSError as error:
        raise CompileEngineError(f"Cannot clear the cache at {root}: {error.strerror}.") from None
    print(f"Removed {total}.")


def _generate(arguments: argparse.Namespace) -> None:
    """Continue each prompt."""
    sampling = _sampling_options(arguments)
    prompts = [*arguments.prompts, *arguments.prompt] or [_read_input()]
    with _load(arguments, background=True) as engine:
        if len(prompts) == 1 and not arguments.n and not arguments.json:
            _print_stream(engine.stream(prompts[0], **sampling))
            return
        for completion in engine.generate(prompts, **sampling):
            if arguments.json:
                print(json.dumps(dataclasses.asdict(completion)))
            else:
                print(completion.text)


def _read_input() -> str:
    if sys.stdin.isatty():
        raise RequestError("Give a prompt as an argument, or pipe one in.")
    try:
        return decode_text(sys.stdin.buffer.read()).removesuffix("\n")
    except UnicodeDecodeError as error:
        reason = f"{error.reason} at byte {error.start}"
        raise RequestError(f"The prompt on standard input is not UTF-8: {reason}.") from None


def _chat(arguments: argparse.Namespace) -> None:
    """Talk to the model, a line a turn. A line `/image FILE` adds an image to the next. Ctrl-D ends."""
    from compile_engine.entrypoints.image_paths import read_image

    sampling = _sampling_options(arguments)
    images = [read_image(path) for path in arguments.image]
    messages: list[Any] = []
    if arguments.system:
        messages.append({"role": "system", "content": arguments.system})
    with _load(arguments, background=True) as engine:
        while True:
            try:
                line = input("> " if sys.stdin.isatty() else "")
            except EOFError:
                return
            if line.startswith("/image "):
                path = line.removeprefix("/image ").strip().strip("'\"")
                try:
                    images.append(read_image(path))
                except RequestError as error:  # a typo should not end the chat
                    if not sys.stdin.isatty():
                        raise
                    print(error, file=sys.stderr)
            elif line.strip():
                content = [*images, {"type": "text", "text": line}] if images else line
                images = []
                messages.append({"role": "user", "content": content})
                answer = _print_stream(engine.stream(messages, **sampling))
                messages.append({"role": "assistant", "content": answer})


def _print_stream(deltas: Iterable["CompletionDelta"]) -> str:
    """Prints each delta as it comes, and returns the whole text."""
    texts = []
    for delta in deltas:
        texts.append(delta.text)
        print(delta.text, end="", flush=True)
    print()
    return "".join(texts)
