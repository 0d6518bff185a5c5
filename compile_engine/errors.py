"""The exceptions that users catch. A leaf module: every layer may import it."""


class CompileEngineError(Exception):
    """Base of every error that compile_engine raises on purpose."""


class UnsupportedModelError(CompileEngineError):
    """The model cannot be served correctly. The message names the module or op."""


class AdapterError(CompileEngineError):
    """An adapter cannot be loaded or removed. The message names the file and the cause."""


class RequestError(CompileEngineError, ValueError):
    """A prompt or an option is invalid. Other requests are not affected."""


class NotFiniteError(CompileEngineError):
    """The model's output for one request is not finite. Unlike a failed step, it would happen again."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
