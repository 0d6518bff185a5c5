"""This module reads the values of a call's arguments in any notation, and emits them as JSON as they come."""

import json

from compile_engine.text.json_limits import MAX_JSON_DEPTH
from compile_engine.text.parsing.marks import SPACE, escape
from compile_engine.text.parsing.reader import Emit, Malformed, Parse, Reader
from compile_engine.text.parsing.tool_formats import Notation

BARE_KEY = r"[^\s<:,{}\[\]\x22\x27][^\n<:,{}]{0,127}"
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_CONSTANTS = {
    "true": "true",
    "True": "true",
    "false": "false",
    "False": "false",
    "null": "null",
    "None": "null",
}
_CONSTANT = "|".join(_CONSTANTS)
_TRIPLE_QUOTE = "'''|\"\"\""
_HEX = "[0-9a-fA-F]"
_ESCAPES = (
    rf"\\u[dD][89abAB]{_HEX * 2}\\u[dD][c-fC-F]{_HEX * 2}",
    rf"\\u{_HEX * 4}",
    rf"\\U000{_HEX * 5}",
    rf"\\x{_HEX * 2}",
    r"\\.",
)


def json_string(text: str) -> str:
    """Returns the text as a JSON string, without its quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def value_as_json(text: str, notation: Notation) -> str | None:
    """Returns the text as JSON if all of it is one value, and otherwise None."""
    reader = Reader()
    reader.text = text
    reader.ended = True
    pieces: list[str] = []
    try:
        next(read_value(reader, notation, pieces.append), None)
    except Malformed:
        return None
    if reader.text.strip():
        return None
    return "".join(pieces)


def read_value(reader: Reader, notation: Notation, emit: Emit, depth: int = 0) -> Parse[None]:
    """Reads one value: in JSON, in Python's syntax, or with the notation's own quotes."""
    if depth > MAX_JSON_DEPTH // 2:
        raise Malformed
    yield from reader.match(SPACE)
    quote = None
    if notation.python:
        quote = yield from reader.match(_TRIPLE_QUOTE)
    if not quote:
        quote = yield from reader.match(_quote_pattern(notation))
    if quote:
        yield from _read_string(reader, quote[0], emit)
        return
    match = yield from reader.expect(r"\{", r"\[", _NUMBER, _CONSTANT)
    if match[0] == "{":
        yield from read_object(reader, notation, emit, depth + 1)
    elif match[0] == "[":
        yield from _read_array(reader, notation, emit, depth + 1)
    else:
        emit(_CONSTANTS.get(match[0], match[0]))


def read_object(reader: Reader, notation: Notation, emit: Emit, depth: int = 0) -> Parse[None]:
    """Reads an object whose opening brace has been consumed."""
    emit("{")
    is_first = True
    while (yield from _has_next_item(reader, r"\}", is_first, emit)):
        if quote := (yield from reader.match(_quote_pattern(notation))):
            yield from _read_string(reader, quote[0], emit)
        elif notation.quote:
            key = yield from reader.expect(BARE_KEY)
            emit(f'"{json_string(key[0].rstrip())}"')
        else:
            raise Malformed
        yield from reader.expect(SPACE + ":")
        emit(": ")
        yield from read_value(reader, notation, emit, depth)
        is_first = False
    emit("}")


def _read_array(reader: Reader, notation: Notation, emit: Emit, depth: int) -> Parse[None]:
    """Reads an array whose opening bracket has been consumed."""
    emit("[")
    is_first = True
    while (yield from _has_next_item(reader, r"\]", is_first, emit)):
        yield from read_value(reader, notation, emit, depth)
        is_first = False
    emit("]")


def _has_next_item(reader: Reader, closer: str, is_first: bool, emit: Emit) -> Parse[bool]:
    """Consumes either the container's closer, or the comma before its next item."""
    yield from reader.match(SPACE)
    if (yield from reader.match(closer)):
        return False
    if not is_first:
        yield from reader.expect("," + SPACE)
        emit(", ")
    return True


def _quote_pattern(notation: Notation) -> str:
    quotes = "\"|'" if notation.python else '"'
    if notation.quote:
        return f"{escape(notation.quote)}|{quotes}"
    return quotes


def _read_string(reader: Reader, quote: str, emit: Emit) -> Parse[None]:
    """Reads a string whose opening quote has been consumed."""
    emit('"')
    closer = escape(quote)
    stops = [closer]
    if quote[0] in "'\"":  # A notation's own quotes have no escapes between them.
        stops.append(r"\\")
    while True:
        yield from reader.until(stops, lambda text: emit(json_string(text)))
        match = yield from reader.expect(closer, *_ESCAPES)
        if match[0] == quote:
            emit('"')
            return
        emit(json_string(_unescaped(match[0])))


def _unescaped(sequence: str) -> str:
    try:
        if len(sequence) == 10:  # It is Python's \UXXXXXXXX, which JSON spells otherwise.
            sequence = json.dumps(chr(int(sequence[2:], 16)))[1:-1]
        text = json.loads(f'"{sequence}"'.replace("\\x", "\\u00"))
    except ValueError:  # Python keeps the backslash of an escape that it does not know.
        return "'" if sequence == "\\'" else sequence
    # A lone surrogate becomes the replacement character.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
