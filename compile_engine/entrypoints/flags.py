"""The flags that the commands share: the options of `load` and of sampling, vLLM's spellings, and `--config`."""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from compile_engine.config import BACKGROUND, OPTIONS
from compile_engine.errors import RequestError, first_line
from compile_engine.files import decode_text
from compile_engine.sampling_params import NUMERIC_OPTIONS

SAMPLING_FLAGS = [name for name in NUMERIC_OPTIONS if name not in ("n", "priority") and not name.endswith("logprobs")]
# vLLM's switches for what is always on here.
_ALWAYS_ON = ("--enable-lora", "--enable-chunked-prefill", "--enable-auto-tool-choice")
_SWITCHES = (
    *_ALWAYS_ON,
    "--enforce-eager",
    "--compile-in-background",
    "--adapters-on-demand",
    "--adapter-uploads",
    "--ignore-eos",
    "--json",
)
# The flags that may be repeated, to which a config file's list gives one item each.
_REPEATED = {name for name, option in OPTIONS.items() if option.metadata["kind"] is list}
_REPEATED |= {"adapter", "adapters", "lora_modules", "allowed_origins", "allowed_hosts", "stop", "prompt", "image"}
# These take a list too, but the command line replaces it: a key that is overruled must not go on working.
_REPLACED_WHOLE = ("api_key", "served_model_name")
_SHORT = {"tensor_parallel_size": ["-tp"], "data_parallel_size": ["-dp"], "quantization": ["-q"]}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


class _AddAdapter(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, given: Any, flag: str | None = None) -> None:
        for text in [given] if isinstance(given, str) else given:
            name, _, source = text.partition("=")
            if flag == "--lora-modules" and text.startswith("{"):
                name, source = _lora_module(text)
            if not name or not source:
                parser.error(f"{flag} takes NAME=SOURCE, not {text!r}")
            if name in (namespace.adapters or {}):
                parser.error(f"{flag} names {name!r} twice")
            namespace.adapters = {**(namespace.adapters or {}), name: source}


def _lora_module(text: str) -> tuple[str, str]:
    """vLLM's other form. Both are empty if it is not valid."""
    try:
        fields = json.loads(text)
        return str(fields["name"]), str(fields["path"])
    except (ValueError, KeyError):
        return "", ""


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_load_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("loading")
    for option in OPTIONS.values():
        kind = option.metadata["kind"]
        how: Any = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
        if option.name == "adapters":
            how = {"action": _AddAdapter, "dest": "adapters", "metavar": "NAME=SOURCE"}
        elif kind is dict:
            how = {"type": _json, "metavar": "JSON"}
        elif kind is list:
            counts = {"action": "extend", "type": _counts, "metavar": "N,N"}
            how = counts if option.name == "warmup_shapes" else {"action": "append", "metavar": "NAME"}
        flag = "--adapter" if option.name == "adapters" else _flag(option.name)
        choices = f": {', '.join(option.metadata['allowed'])}" if kind is str and option.metadata["allowed"] else ""
        group.add_argument(flag, *_SHORT.get(option.name, ()), help=option.metadata["help"] + choices, **how)
    how = {"action": "store_const", "dest": "compile"}
    group.add_argument("--compile-in-background", const=BACKGROUND, help="answer at once, and switch later", **how)
    group.add_argument("--config", metavar="FILE", help="a YAML file of flags, which those given here overrule")
    group = parser.add_argument_group("as vLLM spells them")
    group.add_argument("--lora-modules", action=_AddAdapter, dest="adapters", nargs="+", metavar="NAME=SOURCE")
    group.add_argument("--enforce-eager", const=False, help="--no-compile", **how)
    group.add_argument(*_ALWAYS_ON, action="store_true", help="these are always on")


def _counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON: {error}") from None


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    for name in SAMPLING_FLAGS:
        group.add_argument(_flag(name), type=NUMERIC_OPTIONS[name].kind)
    group.add_argument("--stop", action="append", help="a stop string; may be repeated")
    group.add_argument("--ignore-eos", action="store_true", default=None)
    group.add_argument("--use", metavar="NAME", help="the adapter to use, if several are given")


def with_config(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Puts the flags of a `--config` file before the arguments, which so overrule it.

    Also returns the file's settings that no flag can spell, as defaults: its model, and its lists of keys and names.
    """
    finder = Parser(prog="compile-engine", add_help=False, allow_abbrev=False)
    finder.add_argument("--config", "--confi", "--conf", "--con", type=Path)  # as the commands let it be shortened
    if (file := finder.parse_known_args(argv)[0].config) is None:
        return list(argv), {}
    import yaml

    try:
        text = decode_text(file.expanduser().read_bytes())
        # As it is spelled too, where a flag takes text: YAML reads the key 0123 as the number 83.
        typed = yaml.safe_load(text) or {}
        spelled = yaml.load(text, yaml.BaseLoader) or {}
        if not isinstance(typed, dict) or not all(isinstance(key, str) for key in typed):
            raise ValueError("it must map the names of flags to their values")
        _check_names_are_unique(yaml.compose(text, yaml.BaseLoader), _option_name)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", None)
        reason = first_line(error) if line is None else f"line {line + 1}: {vars(error).get('problem')}"
        raise RequestError(f"Cannot read --config {file}: {reason}") from None
    flags: list[str] = []
    defaults = {}
    for key, value in typed.items():
        name = _option_name(key)
        spelling = spelled.get(key, value)
        if isinstance(value, list) and name in _REPLACED_WHOLE:
            defaults[name] = spelling
        elif isinstance(value, list) and name not in _REPEATED and (len(value) != 1 or name == "model"):
            raise RequestError(f"In --config {file}, {key} takes one value, and not a list.")
        elif name == "model":
            defaults[name] = spelling if value else None
        else:
            flags += _flags_for(name, value, spelling)
    return [*argv[:1], *flags, *argv[1:]], defaults


def _option_name(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_")


def _check_names_are_unique(mapping: Any, name_of: Callable[[str], str] = str) -> None:
    """PyYAML would keep only the last of two settings with one name, be it a flag's or an adapter's."""
    if mapping is None or mapping.id != "mapping":
        return
    seen = set()
    for key, value in mapping.value:
        if name_of(key.value) in seen:
            raise ValueError(f"line {key.start_mark.line + 1}: {key.value} is set twice. Give its values as one list")
        seen.add(name_of(key.value))
        _check_names_are_unique(value)


def _flags_for(name: str, value: Any, spelled: Any) -> Iterator[str]:
    is_paired = name.removeprefix("no_") in OPTIONS and OPTIONS[name.removeprefix("no_")].metadata["kind"] is bool
    if name in ("adapter", "adapters") and isinstance(value, dict):
        yield from (f"--adapter={adapter}={source}" for adapter, source in spelled.items())
    elif name == "compile" and value == BACKGROUND:
        yield "--compile-in-background"
    elif isinstance(value, bool) and (is_paired or _flag(name) in _SWITCHES):  # elsewhere, YAML's "no" is text
        opposite = name.removeprefix("no_") if name.startswith("no_") else f"no_{name}"
        yield from [_flag(name)] if value else [_flag(opposite)] * is_paired
    elif isinstance(value, list):
        for item, text in zip(value, spelled, strict=True):
            yield from _flags_for(name, item, text)
    elif value is not None or name == "api_key":  # left empty, it must not open the server to all
        yield f"{_flag(name)}={json.dumps(value, default=str) if isinstance(value, dict) else spelled}"
