"""This module turns the YAML file that `--config` names into flags."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from compile_engine.config import BACKGROUND, OPTIONS
from compile_engine.entrypoints.flags import ALWAYS_ON, Parser, flag_for
from compile_engine.errors import RequestError, first_line
from compile_engine.files import decode_text

# These flags take no value, and have no opposite.
_SWITCHES = (
    *ALWAYS_ON,
    "--enforce-eager",
    "--compile-in-background",
    "--adapters-on-demand",
    "--adapter-uploads",
    "--ignore-eos",
    "--json",
)
# These flags may be repeated, so a list in the file gives one flag for each item.
_REPEATED = {name for name, option in OPTIONS.items() if option.metadata["kind"] is list}
_REPEATED |= {"adapter", "adapters", "lora_modules", "allowed_origins", "allowed_hosts", "stop", "prompt", "image"}
# These take a list too, but the command line replaces it: a key that is overruled must not go on
# working.
_REPLACED_WHOLE = ("api_key", "served_model_name")


def with_config(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Returns the arguments with the flags of a `--config` file before them, so that they overrule the file.

    It also returns the file's settings that no flag can spell, as defaults: its model, and its
    lists of keys and names.
    """
    finder = Parser(prog="compile-engine", add_help=False, allow_abbrev=False)
    finder.add_argument("--config", "--confi", "--conf", "--con", type=Path)  # as the commands let it be shortened
    file = finder.parse_known_args(argv)[0].config
    if file is None:
        return list(argv), {}
    values, spellings = _read_settings(file)
    flags: list[str] = []
    defaults = {}
    for key, value in values.items():
        name = _option_name(key)
        spelling = spellings.get(key, value)
        if isinstance(value, list) and name in _REPLACED_WHOLE:
            defaults[name] = spelling
        elif isinstance(value, list) and name not in _REPEATED and (len(value) != 1 or name == "model"):
            raise RequestError(f"In --config {file}, {key} takes one value, and not a list.")
        elif name == "model":
            defaults[name] = spelling if value else None
        else:
            flags += _flags_for(name, value, spelling)
    return [*argv[:1], *flags, *argv[1:]], defaults


def _read_settings(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the file's settings twice: with the types that YAML gives them, and as they are spelled.

    A flag that takes text needs the spelling, since YAML reads the key 0123 as the number 83.
    """
    import yaml

    try:
        text = decode_text(file.expanduser().read_bytes())
        values = yaml.safe_load(text) or {}
        spellings = yaml.load(text, yaml.BaseLoader) or {}
        if not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
            raise ValueError("it must map the names of flags to their values")
        _check_names_are_unique(yaml.compose(text, yaml.BaseLoader), _option_name)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        reason = first_line(error)
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None:
            reason = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise RequestError(f"Cannot read --config {file}: {reason}") from None
    return values, spellings


def _option_name(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_")


def _check_names_are_unique(mapping: Any, name_of: Callable[[str], str] = str) -> None:
    """Refuses two settings with one name, be it a flag's or an adapter's.

    PyYAML would keep only the last.
    """
    if mapping is None or mapping.id != "mapping":
        return
    seen = set()
    for key, value in mapping.value:
        if name_of(key.value) in seen:
            raise ValueError(f"line {key.start_mark.line + 1}: {key.value} is set twice. Give its values as one list")
        seen.add(name_of(key.value))
        _check_names_are_unique(value)


def _flags_for(name: str, value: Any, spelling: Any) -> Iterator[str]:
    """Yields the flags that stand for one setting."""
    flag = flag_for(name)
    option = OPTIONS.get(name.removeprefix("no_"))
    has_opposite = option is not None and option.metadata["kind"] is bool
    if name in ("adapter", "adapters") and isinstance(value, dict):
        for adapter, source in spelling.items():
            yield f"--adapter={adapter}={source}"
    elif name == "compile" and value == BACKGROUND:
        yield "--compile-in-background"
    elif isinstance(value, bool) and (has_opposite or flag in _SWITCHES):  # for any other flag, YAML's "no" is text
        if value:
            yield flag
        elif has_opposite:
            yield flag_for(_opposite(name))
    elif isinstance(value, list):
        for item, item_spelling in zip(value, spelling, strict=True):
            yield from _flags_for(name, item, item_spelling)
    elif isinstance(value, dict):
        yield f"{flag}={json.dumps(value, default=str)}"
    elif value is not None or name == "api_key":  # a key that is left empty must not open the server to all
        yield f"{flag}={spelling}"


def _opposite(name: str) -> str:
    if name.startswith("no_"):
        return name.removeprefix("no_")
    return f"no_{name}"
