"""Response formats as grammars in llguidance's dialect of Lark."""

import json
import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from compile_engine.errors import RequestError, first_line
from compile_engine.text.json_limits import check_schema

MAX_GRAMMAR_CHARS = 1 << 20
# llguidance follows rules and groups by recursion, and overflows a stack of 8 MiB at 2,000 to 3,000 of them.
MAX_GRAMMAR_RULES = 1024
_MAX_GROUP_DEPTH = 30  # llguidance refuses more in one rule
# Given free white space, a model may write it forever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FORMATS = "text, json_object, json_schema, regex, choice or grammar"


def grammar_for(response_format: Any) -> str | None:
    """None for plain text."""
    if hasattr(response_format, "model_json_schema"):  # a pydantic model
        return f"start: {json_rule(response_format.model_json_schema(), 'response_format')}"
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    given = response_format.get(kind) if isinstance(kind, str) else None
    if kind == "text":
        return None
    if kind == "json_object":  # llama.cpp's may have a schema
        return f"start: {json_rule(response_format.get('schema') or {'type': 'object'}, 'response_format')}"
    if kind == "json_schema" and isinstance(given, Mapping) and "schema" in given:
        return f"start: {json_rule(given['schema'], 'response_format')}"
    if kind == "regex" and isinstance(given, str):
        return f"start: {regex_rule(given)}"
    if kind == "choice" and isinstance(given, list | tuple) and given and all(isinstance(text, str) for text in given):
        # One terminal, since each alternative of a rule would be an item for the parser at every token.
        return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, given))}"
    if kind == "grammar" and isinstance(given, str):
        return _users_grammar(_unicode(given))
    needs = {"json_schema": "an object with a schema", "choice": "a list of strings"}
    if isinstance(kind, str) and kind in (*needs, "regex", "grammar"):
        raise RequestError(f"response_format.{kind} must be {needs.get(kind, 'a string')}, not {reprlib.repr(given)}.")
    raise RequestError(f"response_format must have a type of {_FORMATS}, not {reprlib.repr(response_format)}.")


def _users_grammar(text: str) -> str:
    """In GBNF or in Lark."""
    from llguidance.gbnf_to_lark import any_to_lark

    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if len(text) > MAX_GRAMMAR_CHARS // 8:
        raise RequestError(f"The grammar has more than {MAX_GRAMMAR_CHARS // 8} characters.")
    _check_rules(text)
    try:
        lark = any_to_lark(text)
    except Exception as error:  # its converter raises plain ones
        raise RequestError(f"The grammar has no Lark rule `start`, and is not GBNF: {first_line(error)}") from None
    for found in re.finditer(r"%json\s*", lark):
        with suppress(json.JSONDecodeError):  # llguidance names the place
            try:
                schema = json.JSONDecoder().raw_decode(lark, found.end())[0]
            except RecursionError:
                raise RequestError("A schema in the grammar is nested too deeply.") from None
            check_schema(schema if isinstance(schema, Mapping) else {}, "the grammar")
    return lark


def _check_rules(text: str) -> None:
    """Counts what could be nested, without parsing: a line's brackets count even inside its strings."""
    depths = (min(line.count("(") + line.count("["), _MAX_GROUP_DEPTH) + (":" in line) for line in text.split("\n"))
    if sum(depths) > MAX_GRAMMAR_RULES:
        raise RequestError(f"The grammar has more than {MAX_GRAMMAR_RULES} rules and groups.")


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


def check_grammar(lark: str, label: str) -> None:
    if error := _error(lark):
        raise RequestError(f"{label} cannot be enforced: {reason(error)}")


def is_valid(lark: str) -> bool:
    return not (_remembered_error(lark) if len(lark) < 4096 else _error(lark))


def _error(lark: str) -> str:
    from llguidance import LLMatcher

    is_error, messages = LLMatcher.validate_grammar_with_warnings(lark)
    return messages[0] if is_error else ""


_remembered_error = lru_cache(4096)(_error)


def reason(error: str) -> str:
    """Without the quotes from our own grammar, and the dump of the parser's state."""
    lines = (line.strip() for line in error.partition("<state>")[0].splitlines())
    return " ".join(line for line in lines if line and not line.lstrip("0123456789 ").startswith("|"))[:500]
