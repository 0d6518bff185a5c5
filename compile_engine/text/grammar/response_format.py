"""This module turns response formats into grammars: in llguidance's dialect of Lark, or in the user's GBNF."""

import json
import pickle
import re
import reprlib
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from compile_engine.errors import RequestError, first_line
from compile_engine.text.gbnf.reader import is_gbnf
from compile_engine.text.json_limits import check_schema
from compile_engine.text.matching.limits import compile_in_turn
from compile_engine.text.matching.local import readable_error
from compile_engine.text.matching.plain import MAX_PLAIN_CHARS, is_plain_schema
from compile_engine.text.sandbox.processes import pickled, run

T = TypeVar("T")

MAX_GRAMMAR_CHARS = 1 << 20
_MAX_USERS_GRAMMAR_CHARS = 1 << 17
_MAX_REMEMBERED_CHARS = 4096
# Given free white space, a model may write it forever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FORMAT_TYPES = "text, json_object, json_schema, regex, choice or grammar"
# A format of each of these types has a field of the same name, which must hold this.
_EXPECTED_SPECS = {
    "json_schema": "an object with a schema",
    "choice": "a list of strings",
    "regex": "a string",
    "grammar": "a string",
}
_LARK_START = re.compile(r"^[ \t]*+(?:%llguidance\b|[?!]?start\b(?![ \t]*+::=))", re.MULTILINE)


class Grammar(NamedTuple):
    text: str
    is_plain: bool = False  # Its size bounds its cost, so it needs no separate process.


def grammar_for(response_format: Any) -> Grammar | None:
    """Returns the grammar of a response format, or None for free text."""
    if hasattr(response_format, "model_json_schema"):  # It is a pydantic model.
        return _schema_grammar(response_format.model_json_schema())
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if kind == "text":
        return None
    if kind == "json_object":  # In llama.cpp's API, it may have a schema.
        return _schema_grammar(response_format.get("schema") or {"type": "object"})
    if not isinstance(kind, str) or kind not in _EXPECTED_SPECS:
        raise RequestError(f"response_format must have a type of {_FORMAT_TYPES}, not {reprlib.repr(response_format)}.")
    spec = response_format.get(kind)
    if kind == "json_schema" and isinstance(spec, Mapping) and "schema" in spec:
        return _schema_grammar(spec["schema"])
    if kind == "regex" and isinstance(spec, str):
        check_length(len(spec), "response_format")
        return Grammar(f"start: {regex_rule(spec)}")
    if kind == "choice" and isinstance(spec, list | tuple) and spec and all(isinstance(text, str) for text in spec):
        chars = sum(map(len, spec)) + len(spec)
        check_length(chars, "response_format")
        # It is one terminal, since each alternative of a rule would be an item for the parser at
        # every token.
        choices = " | ".join(map(literal, spec))
        return Grammar(f"start: CHOICE\nCHOICE: {choices}", is_plain=chars <= MAX_PLAIN_CHARS)
    if kind == "grammar" and isinstance(spec, str):
        return Grammar(_users_grammar(spec))
    raise RequestError(f"response_format.{kind} must be {_EXPECTED_SPECS[kind]}, not {reprlib.repr(spec)}.")


def check_length(chars: int, label: str, limit: int = MAX_GRAMMAR_CHARS) -> None:
    if chars > limit:
        raise RequestError(f"{label} has more than {limit} characters.")


def _schema_grammar(schema: Any) -> Grammar:
    rule = json_rule(schema, "response_format")
    return Grammar(f"start: {rule}", is_plain=is_plain_schema(schema))


def _users_grammar(text: str) -> str:
    """Returns a grammar in GBNF, or in Lark with line feeds.

    Only an isolated process reads more of it.
    """
    check_length(len(text) - text.count("\r\n"), "The grammar", _MAX_USERS_GRAMMAR_CHARS)
    text = _checked_unicode(text).removeprefix("\ufeff")
    # GBNF's reader takes any line end, and one inside a string or a class means itself.
    if is_gbnf(text):
        return text
    text = text.replace("\r\n", "\n")
    if "\n" not in text:
        text = text.replace("\r", "\n")
    if not _LARK_START.search(text):
        raise RequestError("The grammar has no Lark rule `start`, and is not GBNF, which begins with `name ::=`.")
    return text


def _checked_unicode(text: str) -> str:
    try:
        return text.encode().decode()
    except UnicodeEncodeError:
        raise RequestError("A format or a tool is not valid Unicode: it has a lone surrogate.") from None


def literal(text: str) -> str:
    """Returns Lark's expression for a fixed text."""
    return json.dumps(_checked_unicode(text), ensure_ascii=False).replace("\x7f", "\\u007f")


def regex_rule(pattern: str, ascii_classes: str = "") -> str:
    """Returns Lark's expression for a regular expression."""
    from llguidance import regex_to_lark

    if not pattern:
        return '""'
    return f"/{regex_to_lark(_checked_unicode(pattern), ascii_classes)}/"


def json_rule(schema: Any, label: str, lenient: bool = False) -> str:
    """Returns Lark's expression for a JSON schema.

    With `lenient`, llguidance skips the keywords that it cannot enforce. Otherwise it refuses them.
    """
    if schema is True:
        schema = {}
    if not isinstance(schema, Mapping):
        raise RequestError(f"The schema of {label} must be an object, not {reprlib.repr(schema)}.")
    check_schema(schema, label)
    options = _JSON_STYLE | {"lenient": lenient, "json_allow_general_unicode_escapes": lenient}
    try:
        return "%json " + json.dumps({**schema, "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"The schema of {label} is not JSON: {first_line(error)}") from None


def within_limits(function: Callable[[Any], T], argument: Any, label: str) -> T:
    """Calls a function that writes a grammar, in another process and with the limits of a compilation."""
    try:
        call = pickled(function, argument)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        # A schema from Python may hold anything.
        raise RequestError(f"{label} cannot be enforced: it is not JSON. {first_line(error)}") from None
    return pickle.loads(_run_or_recall(call, label))


def _run_in_sandbox(call: bytes, label: str) -> bytes:
    outcome = compile_in_turn(partial(run, call), label)
    if outcome.error is not None:
        raise RequestError(f"{label} cannot be enforced: {outcome.error}")
    return outcome.result


_run_or_recall = lru_cache(8)(_run_in_sandbox)  # An agent sends the same tools with every turn.


def check_grammar(lark: str, label: str) -> None:
    """Raises RequestError unless the grammar compiles. It finds that out in another process."""
    call = pickled(_compile_error, lark)
    if error := pickle.loads(_run_in_sandbox(call, label)):
        raise RequestError(f"{label} cannot be enforced: {error}")


def is_valid(lark: str) -> bool:
    """Compiles a grammar in this process.

    Unless the grammar is plain, call this only under `within_limits`.
    """
    if len(lark) < _MAX_REMEMBERED_CHARS:
        return not _remembered_compile_error(lark)
    return not _compile_error(lark)


def _compile_error(lark: str) -> str:
    from llguidance import LLMatcher

    is_error, messages = LLMatcher.validate_grammar_with_warnings(lark)
    return readable_error(messages[0]) if is_error else ""


_remembered_compile_error = lru_cache(4096)(_compile_error)
