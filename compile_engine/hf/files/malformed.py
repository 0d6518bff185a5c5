"""This module words the errors that a malformed file causes in the code that reads it."""

from compile_engine.errors import first_line


def reason_for(error: Exception) -> str:
    """Says what is wrong with a file whose reader raised `error`.

    A KeyError names something that it lacks.
    """
    if isinstance(error, KeyError):
        return f"it has no {error}"
    return first_line(error)
