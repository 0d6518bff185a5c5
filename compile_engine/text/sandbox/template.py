"""A chat template as one request uses it: where it runs, and within what bounds."""

import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn, TypeVar

from compile_engine.errors import RequestError, first_line
from compile_engine.text.sandbox import processes
from compile_engine.text.sandbox.processes import LimitExceededError, Limits
from compile_engine.text.sandbox.rendering import literals_only, plain, render
from compile_engine.text.tokenizer import Tokenizer

T = TypeVar("T")
# Messages, tools and the template's options, to its text. None if it raises.
Render = Callable[..., str | None]

MAX_SOURCE_CHARS = 1 << 20
# Each bound grows with the size of the chat. That on time is for all of a request's renderings together.
_CPU_S = 2
_CPU_S_PER_BYTE = 10e-6
_CPU_S_PER_MESSAGE = 0.01  # several real templates are quadratic in the messages
_MAX_CPU_S = 20
_MEMORY_BYTES = 64 << 20
_MEMORY_BYTES_PER_BYTE = 32
_TEXT_BYTES = 1 << 20
_TEXT_BYTES_PER_BYTE = 16
_MAX_TEXT_BYTES = 32 << 20
# The model's own template renders a chat of up to this size here, so that a first chat need not start a process.
_SMALL_BYTES = 32 << 10
_SMALL_MESSAGES = 128
# The classes whose apply_chat_template is what rendering.py does.
_STOCK_CLASSES = ("PreTrainedTokenizerBase.", "SavedTokenizer.")


class UntrustedSource(str):
    """The text of a template that came with an adapter. It is never compiled in our process.

    The type goes wherever the text is copied to, as into the tokenizer of an image processor.
    """

    __slots__ = ()


class TemplateLimitError(RequestError):
    """A chat template took more time or memory than it may, or rendered more than a prompt can hold."""


def has_untrusted_template(tokenizer: Tokenizer | None) -> bool:
    template = tokenizer.inner.chat_template if tokenizer else None
    sources = template.values() if isinstance(template, dict) else [template]
    return any(isinstance(source, UntrustedSource) for source in sources)


def is_long_chat(messages: Any) -> bool:
    """Whether it has so many messages that even the model's own template may take seconds."""
    return isinstance(messages, list | tuple) and len(messages) > _SMALL_MESSAGES


class ChatTemplate:
    """Once it has exceeded a bound, it runs no more."""

    def __init__(self, tokenizer: Tokenizer, with_tools: bool) -> None:
        """A tokenizer may have another template for tools."""
        self.tokenizer = tokenizer
        self._inner = tokenizer.inner
        if not self._inner.chat_template:
            raise RequestError(
                "The tokenizer has no chat template. Give one with chat_template, or use a plain prompt."
            )
        try:
            self.source: str = self._inner.get_chat_template(None, [] if with_tools else None)
        except ValueError as error:
            raise RequestError(f"The tokenizer has no default chat template: {first_line(error)}") from None
        self._is_trusted = not isinstance(self.source, UntrustedSource)
        self._is_stock = type(self._inner).apply_chat_template.__qualname__.startswith(_STOCK_CLASSES)
        self._spent_s = 0.0
        self._allowed_s = 0.0
        self._excess: str | None = None
        if not self._is_trusted and len(self.source) > MAX_SOURCE_CHARS:
            self._refuse(f"has more than {MAX_SOURCE_CHARS} characters")

    def text(self, messages: Any, tools: Any, options: Mapping[str, Any]) -> str:
        if self._runs_here(messages, tools, options):
            return self._apply(messages, tools, options, tokenize=False)
        return self._render_bounded(messages, tools, options)

    def token_ids(self, text: str, messages: Any, tools: Any, options: Mapping[str, Any]) -> list[int]:
        """Tokenizes `text`, which was rendered from the other arguments."""
        is_sanitized = getattr(self._inner, "sanitize_control_tokens", False)
        if not is_sanitized and (self._is_stock or not self._is_trusted):
            return self.tokenizer.encode(text, add_special_tokens=False)
        if self._runs_here(messages, tools, options):
            return self._apply(messages, tools, options, tokenize=True)
        # transformers has no public way to sanitize apart from rendering. It compiles the template that it is given,
        # to find the control tokens in its text.
        real = getattr(self._inner, "unpickled", self._inner)
        literals = self._run(processes.pickled(literals_only, str(self.source)))
        (messages,), tools, _, options = real._mark_chat_inputs(
            literals, [plain(messages)], plain(tools), None, plain(options), True, False
        )
        marked = self._render_bounded(messages, tools, options)
        if len(marked) > 3 * len(text):  # two marks around each token, at most. Only `text` was checked for its length
            self._refuse("writes too much text")
        try:
            return real(marked, add_special_tokens=False, sanitize_control_tokens=True, verbose=False)["input_ids"]
        except ValueError as error:
            raise _refusal(first_line(error)) from None

    def probe(self, learn: Callable[[Render], T], options: Mapping[str, Any]) -> T:
        """Calls `learn`, which renders conversations of its own. What it does with their texts is bounded too."""
        if self._runs_here([], None, options):
            apply = partial(self._inner.apply_chat_template, chat_template=self.source, tokenize=False, **options)
            return learn(partial(_none_if_refused, apply))
        apply = partial(_render_probe, str(self.source), self._variables(options))
        return self._run(processes.pickled(learn, partial(_none_if_refused, apply)))

    def _runs_here(self, messages: Any, tools: Any, options: Mapping[str, Any]) -> bool:
        """Whether the operator chose the template, and the request gives it too little to keep it busy."""
        if not self._is_trusted:
            return False
        if not self._is_stock:  # the model's own code takes part in the rendering
            return True
        values = (value for name, value in options.items() if name != "reasoning_effort")
        if is_long_chat(messages) or not all(isinstance(value, bool | None) for value in values):
            return False
        data = plain([messages, tools, options, self._inner.special_tokens_map])
        return len(processes.pickled(render, data)) <= _SMALL_BYTES

    def _apply(self, messages: Any, tools: Any, options: Mapping[str, Any], tokenize: bool) -> Any:
        try:
            return self._inner.apply_chat_template(
                messages,
                tools,
                chat_template=self.source,
                tokenize=tokenize,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
                **options,
            )
        except Exception as error:  # a template can raise anything
            raise _refusal(first_line(error)) from None

    def _variables(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return plain({**self._inner.special_tokens_map, **options})

    def _render_bounded(self, messages: Any, tools: Any, options: Mapping[str, Any]) -> str:
        variables = self._variables(options)
        call = processes.pickled(render, str(self.source), plain(messages), plain(tools), variables)
        return self._run(call, len(messages))

    def _run(self, call: bytes, num_messages: int = 0) -> Any:
        size = len(call)
        seconds = _CPU_S + _CPU_S_PER_BYTE * size + _CPU_S_PER_MESSAGE * num_messages
        self._allowed_s = max(self._allowed_s, min(seconds, _MAX_CPU_S))
        if self._excess or self._spent_s >= self._allowed_s:
            self._refuse(self._excess or "takes too long")
        limits = Limits(
            cpu_s=self._allowed_s - self._spent_s,
            memory_bytes=_MEMORY_BYTES + _MEMORY_BYTES_PER_BYTE * size,
            result_bytes=min(_TEXT_BYTES + _TEXT_BYTES_PER_BYTE * size, _MAX_TEXT_BYTES),
        )
        try:
            outcome = processes.run(call, limits)
        except LimitExceededError as error:
            self._refuse(
                f"{error}. For this request it may take {self._allowed_s:.1f} s of CPU time and "
                f"{limits.memory_bytes >> 20} MiB of memory, and write {limits.result_bytes >> 20} MiB"
            )
        self._spent_s += outcome.cpu_s
        if outcome.error is not None:
            raise _refusal(outcome.error)
        return pickle.loads(outcome.result)

    def _refuse(self, excess: str) -> NoReturn:
        self._excess = excess
        raise TemplateLimitError(f"The chat template {excess}.") from None


def _refusal(reason: str) -> RequestError:
    return RequestError(f"The chat template refused the messages: {reason}")


def _render_probe(source: str, variables: Mapping[str, Any], messages: Any, tools: Any, **options: Any) -> str:
    return render(source, messages, tools, {**variables, **options})


def _none_if_refused(apply: Callable[..., str], messages: Any, tools: Any, **options: Any) -> str | None:
    try:
        return apply(messages, tools, **options)
    except MemoryError:
        raise
    except Exception:  # a template can raise anything
        return None
