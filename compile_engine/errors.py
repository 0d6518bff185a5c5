"""This module has the exceptions that users catch, and an error as plain data.

Every layer may import it.
"""

import difflib
import logging
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

logger = logging.getLogger("compile_engine")
T = TypeVar("T")


class CompileEngineError(Exception):
    """This is the base class of every error that compile_engine raises on purpose."""

    graphs: Sequence[Any] = ()  # if a pass failed: the stages before it, for the dump
    param: str | None = None  # the field of a request that is at fault; see `validation.blaming`


class UnsupportedModelError(CompileEngineError):
    """The model cannot be served correctly. The message names the module or op."""


class AdapterError(CompileEngineError):
    """An adapter cannot be loaded or removed. The message names the file and the cause."""


class AdapterChangingError(AdapterError):
    """An on-demand adapter cannot be loaded, and its files may still be being written."""


class RequestError(CompileEngineError, ValueError):
    """A prompt or an option is invalid. Other requests are not affected."""


class ContextLengthError(RequestError):
    """A prompt, or a prompt and its output, is longer than max_model_len."""


class ModelNotFoundError(RequestError):
    """A request names a model or an adapter that the engine does not have."""


class ResponseNotFoundError(RequestError):
    """A request names a response that the server has not stored."""


class UnsupportedParameterError(RequestError):
    """A request has a field of another server's that would change the result."""


class NotFiniteError(CompileEngineError):
    """The model's output for one request is not finite.

    Unlike a failed step, it would happen again.
    """


class HubUnavailableError(CompileEngineError):
    """The Hub gave neither a file nor word that there is none.

    This is not an OSError, which callers would take to mean that the file does not exist.
    """


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, which is short enough to quote in one of ours."""
    for line in str(error).splitlines():
        if line.strip():
            return line.strip()
    return type(error).__name__


class ErrorInfo(NamedTuple):
    """This record crosses threads and processes in place of an exception, whose frames would keep the weights alive."""

    message: str
    kind: type[CompileEngineError] = CompileEngineError
    param: str | None = None

    @classmethod
    def of(cls, error: BaseException, context: str) -> "ErrorInfo":
        """Describes an exception.

        One that is not ours is logged, and its message gets `context` before it.
        """
        if isinstance(error, CompileEngineError):
            return cls(str(error), type(error), error.param)
        # The traceback is logged as text, since a handler may keep the record, and with it the
        # frames.
        logger.error("%s\n%s", context, "".join(traceback.format_exception(error)))
        return cls(f"{context}: {first_line(error)}")

    def exception(self) -> CompileEngineError:
        error = self.kind(self.message)
        error.param = self.param
        return error


def capture_error(function: Callable[[], T], context: str) -> T | ErrorInfo:
    """Returns the function's result, or the description of the exception that it raises."""
    try:
        return function()
    except Exception as error:
        return ErrorInfo.of(error, context)


def unwrap(result: T | ErrorInfo) -> T:
    """Returns the result, or raises the error that stands in its place."""
    if isinstance(result, ErrorInfo):
        raise result.exception()
    return result


def nearest(name: str, known: Iterable[str]) -> str:
    """Lists the three known names that are most like an unknown one, for an error message."""
    return ", ".join(difflib.get_close_matches(name[:200], list(known), 3, cutoff=0))
