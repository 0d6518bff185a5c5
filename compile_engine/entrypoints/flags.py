"""This module has the flags that the commands share: the options of `load` and of sampling, and vLLM's spellings."""

import argparse
import json
from dataclasses import Field
from typing import Any, NoReturn

from compile_engine.config import BACKGROUND, OPTIONS
from compile_engine.sampling_params import NUMERIC_OPTIONS

SAMPLING_FLAGS = [name for name in NUMERIC_OPTIONS if name not in ("n", "priority", "logprobs", "prompt_logprobs")]
# These are vLLM's switches for what is always on here.
ALWAYS_ON = ("--enable-lora", "--enable-chunked-prefill", "--enable-auto-tool-choice")
_SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "data_parallel_size": ["-dp"], "quantization": ["-q"]}


class Parser(argparse.ArgumentParser):
    """This parser reports an error in one line, without the long usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


class _AddAdapter(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None) -> None:
        texts = [values] if isinstance(values, str) else values
        for text in texts:
            name, _, source = text.partition("=")
            if flag == "--lora-modules" and text.startswith("{"):
                name, source = _parse_lora_module(text)
            if not name or not source:
                parser.error(f"{flag} takes NAME=SOURCE, not {text!r}")
            adapters = namespace.adapters or {}
            if name in adapters:
                parser.error(f"{flag} names {name!r} twice")
            namespace.adapters = adapters | {name: source}


def _parse_lora_module(text: str) -> tuple[str, str]:
    """Returns the name and the source from vLLM's JSON form of an adapter.

    Both are empty if it is not valid.
    """
    try:
        fields = json.loads(text)
        return str(fields["name"]), str(fields["path"])
    except (ValueError, KeyError):
        return "", ""


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_load_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("loading")
    for option in OPTIONS.values():
        flag = "--adapter" if option.name == "adapters" else flag_for(option.name)
        short_flags = _SHORT_FLAGS.get(option.name, ())
        help_text = option.metadata["help"]
        if option.metadata["kind"] is str and option.metadata["allowed"]:
            help_text += ": " + ", ".join(option.metadata["allowed"])
        group.add_argument(flag, *short_flags, help=help_text, **_parsing_of(option))
    group.add_argument(
        "--compile-in-background",
        action="store_const",
        dest="compile",
        const=BACKGROUND,
        help="answer at once, and switch later",
    )
    group.add_argument("--config", metavar="FILE", help="a YAML file of flags, which those given here overrule")

    group = parser.add_argument_group("as vLLM spells them")
    group.add_argument("--lora-modules", action=_AddAdapter, dest="adapters", nargs="+", metavar="NAME=SOURCE")
    group.add_argument("--enforce-eager", action="store_const", dest="compile", const=False, help="--no-compile")
    group.add_argument(*ALWAYS_ON, action="store_true", help="these are always on")


def _parsing_of(option: Field[Any]) -> dict[str, Any]:
    """Returns the arguments of `add_argument` that say how an option's flag is parsed."""
    kind = option.metadata["kind"]
    if option.name == "adapters":
        return {"action": _AddAdapter, "dest": "adapters", "metavar": "NAME=SOURCE"}
    if option.name == "warmup_shapes":
        return {"action": "extend", "type": _counts, "metavar": "N,N"}
    if kind is list:
        return {"action": "append", "metavar": "NAME"}
    if kind is dict:
        return {"type": _json, "metavar": "JSON"}
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": kind}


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
        group.add_argument(flag_for(name), type=NUMERIC_OPTIONS[name].kind)
    group.add_argument("--stop", action="append", help="a stop string; may be repeated")
    group.add_argument("--ignore-eos", action="store_true", default=None)
    group.add_argument("--use", metavar="NAME", help="the adapter to use, if several are given")
