"""Response formats as grammars: in llguidance's dialect of Lark, or in GBNF if the user wrote that."""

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
from compile_engine.text.matching.limits import in_turn
from compile_engine.text.matching.local import reason
from compile_engine.text.matching.plain import MAX_PLAIN_CHARS, is_plain_schema
from compile_engine.text.sandbox.processes import pickled, run

T = TypeVar("T")

MAX_GRAMMAR_CHARS = 1 << 20
_MAX_USERS_GRAMMAR_CHARS = 1 << 17
# Given free white space, a model may write it forever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FORMATS = "text, json_object, json_schema, regex, choice or grammar"
_LARK_START = re.compile(r"^[ \t]*+(?:%llguidance\b|[?!]?start\b(?![ \t]*+::=))", re.MULTILINE)


class Grammar(NamedTuple):
    text: str
    is_plain: bool = False  # its size bounds its cost, so it needs no process of its own


def grammar_for(response_format: Any) -> Grammar | None:
    """Returns None for free text."""
    if hasattr(response_format, "model_json_schema"):  # a pydantic model
        return _schema_grammar(response_format.model_json_schema())
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    given = response_format.get(kind) if isinstance(kind, str) else None
    if kind == "text":
        return None
    if kind == "json_object":  # llama.cpp's may have a schema
        return _schema_grammar(response_format.get("schema") or {"type": "object"})
    if kind == "json_schema" and isinstance(given, Mapping) and "schema" in given:
        return _schema_grammar(given["schema"])
    if kind == "regex" and isinstance(given, str):
        check_length(len(given), "response_format")
        return Grammar(f"start: {regex_rule(given)}")
    if kind == "choice" and isinstance(given, list | tuple) and given and all(isinstance(text, str) for text in given):
        chars = sum(map(len, given)) + len(given)
        check_length(chars, "response_format")
        # One terminal, since each alternative of a rule would be an item for the parser at every token.
        return Grammar(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, given))}", chars <= MAX_PLAIN_CHARS)
    if kind == "grammar" and isinstance(given, str):
        return Grammar(_users_grammar(given))
    needs = {"json_schema": "an object with a schema", "choice": "a list of strings"}
    if isinstance(kind, str) and kind in (*needs, "regex", "grammar"):
        raise RequestError(f"response_format.{kind} must be {needs.get(kind, 'a string')}, not {reprlib.repr(given)}.")
    raise RequestError(f"response_format must have a type of {_FORMATS}, not {reprlib.repr(response_format)}.")


def check_length(chars: int, label: str, limit: int = MAX_GRAMMAR_CHARS) -> None:
    if chars > limit:
        raise RequestError(f"{label} has more than {limit} characters.")


def _schema_grammar(schema: Any) -> Grammar:
    return Grammar(f"start: {json_rule(schema, 'response_format')}", is_plain_schema(schema))


def _users_grammar(text: str) -> str:
    """Returns a grammar in GBNF, or in Lark with line feeds. Only an isolated process reads more of it."""
    check_length(len(text) - text.count("\r\n"), "The grammar", _MAX_USERS_GRAMMAR_CHARS)
    text = _unicode(text).removeprefix("\ufeff")
    if is_gbnf(text):  # its reader takes any line end, and one inside a string or a class means itself
        return text
    text = text.replace("\r\n", "\n")
    if "\n" not in text:
        text = text.replace("\r", "\n")
    if not _LARK_START.search(text):
        raise RequestError("The grammar has no Lark rule `start`, and is not GBNF, which begins with `name ::=`.")
    return text


def _unicode(text: str) -> str:
    try:
        return text.encode().decode()
    except UnicodeEncodeError:
        raise RequestError("A format or a tool is not valid Unicode: it has a lone surrogate.") from None


def literal(text: str) -> str:
    return json.dumps(_unicode(text), ensure_ascii=False).replace("\x7f", "\\u007f")


def regex_rule(pattern: str, ascii_classes: str = "") -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(_unicode(pattern), ascii_classes)}/" if pattern else '""'


def json_rule(schema: Any, label: str, lenient: bool = False) -> str:
    """`lenient` skips the keywords that cannot be enforced. Otherwise they are refused."""
    schema = {} if schema is True else schema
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
    except (pickle.PicklingError, TypeError, AttributeError) as error:  # a schema from Python may hold anything
        raise RequestError(f"{label} cannot be enforced: it is not JSON. {first_line(error)}") from None
    return pickle.loads(_remembered_result(call, label))


def _result(call: bytes, label: str) -> bytes:
    outcome = in_turn(partial(run, call), label)
    if outcome.error is not None:
        raise RequestError(f"{label} cannot be enforced: {outcome.error}")
    return outcome.result


_remembered_result = lru_cache(8)(_result)  # an agent sends the same tools with every turn


def check_grammar(lark: str, label: str) -> None:
    if error := pickle.loads(_result(pickled(_error, lark), label)):
        raise RequestError(f"{label} cannot be enforced: {error}")


def is_valid(lark: str) -> bool:
    """It compiles the grammar in this process. Unless that is plain, call it only under `within_limits`."""
    return not (_remembered_error(lark) if len(lark) < 4096 else _error(lark))


def _error(lark: str) -> str:
    from llguidance import LLMatcher

    is_error, messages = LLMatcher.validate_grammar_with_warnings(lark)
    return reason(messages[0]) if is_error else ""


_remembered_error = lru_cache(4096)(_error)
