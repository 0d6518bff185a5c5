"""The `compile-engine` command."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import compile_engine
from compile_engine.errors import CompileEngineError, RequestError
from compile_engine.metadata.sampling import SamplingParams
from compile_engine.options import Options

if TYPE_CHECKING:
    from compile_engine.engine import Engine
    from compile_engine.outputs import Piece

_SAMPLING_FLAGS = {
    **dict.fromkeys(("max_tokens", "top_k", "seed"), int),
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), float),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


class _AddAdapter(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, text: Any, flag: str | None = None) -> None:
        name, _, source = text.partition("=")
        if not name or not source:
            parser.error(f"--adapter takes NAME=SOURCE, not {text!r}")
        if name in (namespace.adapters or {}):
            parser.error(f"--adapter names {name!r} twice")
        namespace.adapters = {**(namespace.adapters or {}), name: source}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except CompileEngineError as error:
        print(f"compile-engine: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="compile-engine", description="Runs and serves transformers models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any) -> argparse.ArgumentParser:
        each = commands.add_parser(run.__name__.lstrip("_"), help=run.__doc__, description=run.__doc__)
        each.add_argument("model", metavar="MODEL", help="a Hub id or a folder")
        each.set_defaults(run=run)
        _add_load_flags(each)
        return each

    serve = command(_serve)
    serve.add_argument("--host", default="127.0.0.1")
    serve.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    serve.add_argument("--api-key", default=os.environ.get("COMPILE_ENGINE_API_KEY"), help="or COMPILE_ENGINE_API_KEY")
    serve.add_argument("--adapter-root", help="let clients load adapters from inside this folder")
    generate = command(_generate)
    generate.add_argument("prompts", nargs="*", metavar="PROMPT", help="standard input if there is none")
    generate.add_argument("--prompt", action="append", default=[], help="the same, as a flag")
    _add_sampling_flags(generate)
    generate.add_argument("--n", type=int, help="answers for each prompt")
    generate.add_argument("--json", action="store_true", help="print each completion as a line of JSON")
    chat = command(_chat)
    chat.add_argument("--system", help="a system message")
    _add_sampling_flags(chat)
    return parser


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_load_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("loading")
    for option in dataclasses.fields(Options):
        kind = option.metadata["kind"]
        how: Any = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
        if option.name == "adapters":
            how = {"action": _AddAdapter, "dest": "adapters", "metavar": "NAME=SOURCE"}
        elif kind is dict:
            how = {"type": _json, "metavar": "JSON"}
        flag = "--adapter" if option.name == "adapters" else _flag(option.name)
        group.add_argument(flag, help=option.metadata["help"], **how)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON: {error}") from None


def _add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    for name, kind in _SAMPLING_FLAGS.items():
        group.add_argument(_flag(name), type=kind)
    group.add_argument("--stop", action="append", help="a stop string; may be repeated")
    group.add_argument("--ignore-eos", action="store_true")
    group.add_argument("--use", metavar="NAME", help="the adapter that answers, if several are given")


def _load(arguments: argparse.Namespace) -> "Engine":
    options = {each.name: getattr(arguments, each.name) for each in dataclasses.fields(Options)}
    Options.parse(options)  # before the seconds that importing torch takes
    return compile_engine.load(arguments.model, **options)


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    sampling = {name: getattr(arguments, name, None) for name in (*_SAMPLING_FLAGS, "stop", "ignore_eos", "n")}
    SamplingParams.parse(sampling, vocab_size=1)
    names = list(arguments.adapters or ())
    if arguments.use not in names and (arguments.use or len(names) > 1):
        raise RequestError(f"--use must name one of the adapters that --adapter gives: {names}.")
    return sampling | {"adapter": arguments.use or next(iter(names), None)}


def _serve(arguments: argparse.Namespace) -> None:
    """Serve OpenAI's API."""
    with _load(arguments) as engine:
        engine.serve(arguments.host, arguments.port, arguments.api_key, block=True, adapter_root=arguments.adapter_root)


def _generate(arguments: argparse.Namespace) -> None:
    """Continue each prompt."""
    sampling = _sampling(arguments)
    prompts = [*arguments.prompts, *arguments.prompt] or [_read_input()]
    with _load(arguments) as engine:
        if len(prompts) == 1 and not arguments.n and not arguments.json:
            _print_stream(engine.stream(prompts[0], **sampling))
            return
        for each in engine.generate(prompts, **sampling):
            print(json.dumps(dataclasses.asdict(each)) if arguments.json else each.text)


def _read_input() -> str:
    if sys.stdin.isatty():
        raise RequestError("Give a prompt as an argument, or pipe one in.")
    raw = sys.stdin.buffer.read()
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"The prompt on standard input is not UTF-8: {error.reason} at byte {error.start}."
        ) from None
    return text.replace("\r\n", "\n").removesuffix("\n")


def _chat(arguments: argparse.Namespace) -> None:
    """Talk to the model, a line a turn. Ctrl-D ends."""
    sampling = _sampling(arguments)
    messages = [{"role": "system", "content": arguments.system}] if arguments.system else []
    with _load(arguments) as engine:
        while True:
            try:
                line = input("> " if sys.stdin.isatty() else "")
            except EOFError:
                return
            if line.strip():
                messages.append({"role": "user", "content": line})
                messages.append({"role": "assistant", "content": _print_stream(engine.stream(messages, **sampling))})


def _print_stream(pieces: Iterable["Piece"]) -> str:
    texts = []
    for piece in pieces:
        texts.append(piece.text)
        print(piece.text, end="", flush=True)
    print()
    return "".join(texts)
