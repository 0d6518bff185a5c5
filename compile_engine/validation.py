"""This module checks single values, for every kind of option, and says which field is at fault.

It does without pydantic, which a machine for `make test-gpu` may lack.
"""

import numbers
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from compile_engine.errors import RequestError

_UNBOUNDED = 2**62


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Marks a RequestError that is raised in the body as being about this field, unless it names one already."""
    try:
        yield
    except RequestError as error:
        error.param = error.param or param
        raise


class Range(NamedTuple):
    """A range holds the numbers that an option accepts, with both bounds included."""

    kind: type  # int or float
    low: float
    high: float = _UNBOUNDED
    words: str = ""  # for the error, in place of the bounds

    def check(self, name: str, value: Any) -> Any:
        """Returns the value as a plain int or float, or raises a RequestError that names the option."""
        accepted: Any = numbers.Integral if self.kind is int else numbers.Real
        if isinstance(value, accepted) and not isinstance(value, bool) and self.low <= value <= self.high:
            return self.kind(value)
        message = f"{name} must be {self._describe()}, not {reprlib.repr(value)}."
        if not name.isidentifier():  # a flag or a phrase is no field of a request
            raise RequestError(message)
        with blaming(name):
            raise RequestError(message)

    def _describe(self) -> str:
        noun = "an integer" if self.kind is int else "a number"
        if self.words:
            return f"{noun} {self.words}"
        if self.high == _UNBOUNDED:
            return f"{noun} of {self.low} or more"
        return f"{noun} from {self.low:.10g} to {self.high:.10g}"


POSITIVE = Range(int, 1)


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false, not {reprlib.repr(value)}.")
    return value


def check_texts(name: str, value: Any) -> tuple[str, ...]:
    """Checks an option that takes one string or a list of them.

    The error does not quote it, since it may be a key.
    """
    texts = [value] if isinstance(value, str) else value
    is_list = isinstance(texts, list | tuple | set)
    if not (is_list and texts and all(isinstance(text, str) and text for text in texts)):
        raise RequestError(f"{name} must be a non-empty string, or a list of them.")
    return tuple(texts)


def is_newer(version: Any, release: tuple[int, int]) -> bool:
    """Returns whether a library's version, as a file states it, is past this major and minor release."""
    match = re.match(r"(\d{1,9})\.(\d{1,9})", str(version))
    return match is not None and (int(match[1]), int(match[2])) > release
