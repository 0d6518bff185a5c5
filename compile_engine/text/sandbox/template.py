"""This module renders a chat template, in this process if that is safe, and otherwise in a sandbox process.

`render` gives the text that transformers gives, without importing that library, which takes
seconds.
"""

import dataclasses
import pickle
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from compile_engine.errors import RequestError, first_line
from compile_engine.text.sandbox.budget import TemplateBudget, TemplateLimitError, template_refusal
from compile_engine.text.sandbox.environment import compile_template, literals_only

if TYPE_CHECKING:  # A sandbox process imports this module, and needs no tokenizer.
    from compile_engine.text.tokenizer import Tokenizer

T = TypeVar("T")
# A Render takes messages, tools and the template's options. It returns None if the template raises.
Render = Callable[..., str | None]

MAX_SOURCE_CHARS = 1 << 20
# The model's own template renders a chat of up to this size here, so a first chat starts no
# process.
_SMALL_CHAT_BYTES = 32 << 10
_SMALL_CHAT_MESSAGES = 128
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_END_OF_PREFILL = "CONTINUE_FINAL_MESSAGE_TAG "


class UntrustedSource(str):
    """An UntrustedSource is a template that came with an adapter.

    It is never compiled in our process. The type goes wherever the text is copied to, as into the
    tokenizer of an image processor.
    """

    __slots__ = ()


def has_untrusted_template(tokenizer: "Tokenizer | None") -> bool:
    template = tokenizer.chat_template if tokenizer else None
    sources = template.values() if isinstance(template, dict) else [template]
    return any(isinstance(source, UntrustedSource) for source in sources)


def is_long_chat(messages: Any) -> bool:
    """Returns whether a chat has so many messages that even the model's own template may take seconds."""
    return isinstance(messages, list | tuple) and len(messages) > _SMALL_CHAT_MESSAGES


class ChatTemplate:
    """A ChatTemplate is a tokenizer's template as one request uses it.

    Its renderings share one budget.
    """

    def __init__(self, tokenizer: "Tokenizer", with_tools: bool) -> None:
        """Picks the tokenizer's template. It may have a separate one for chats with tools."""
        self.tokenizer = tokenizer
        if not tokenizer.chat_template:
            raise RequestError(
                "The tokenizer has no chat template. Give one with chat_template, or use a plain prompt."
            )
        try:
            self.source = tokenizer.template_source(with_tools)
        except ValueError as error:
            raise RequestError(f"The tokenizer has no default chat template: {first_line(error)}") from None
        self._is_trusted = not isinstance(self.source, UntrustedSource)
        self._is_stock = _has_stock_rendering(tokenizer)
        if not self._is_trusted and len(self.source) > MAX_SOURCE_CHARS:
            raise TemplateLimitError(f"The chat template has more than {MAX_SOURCE_CHARS} characters.")

    def text(self, messages: Any, tools: Any, options: Mapping[str, Any]) -> str:
        if self._runs_here(messages, tools, options):
            return self._apply_here(messages, tools, options, tokenize=False)
        return self._render_in_sandbox(messages, tools, options)

    def token_ids(self, text: str, messages: Any, tools: Any, options: Mapping[str, Any]) -> list[int]:
        """Tokenizes `text`, which was rendered from the other arguments."""
        runs_model_code = self._is_trusted and not self._is_stock
        if not self.tokenizer.sanitizes_control_tokens and not runs_model_code:
            return self.tokenizer.encode(text, add_special_tokens=False)
        if self._runs_here(messages, tools, options):
            return self._apply_here(messages, tools, options, tokenize=True)
        return self._sanitize_in_sandbox(text, messages, tools, options)

    def probe(self, learn: Callable[[Render], T], options: Mapping[str, Any]) -> T:
        """Calls `learn`, which renders probe conversations.

        The limits cover its work on their texts too.
        """
        runs_here = self._runs_here([], None, options)
        if runs_here and not self.tokenizer.is_saved:
            apply_chat_template = self.tokenizer.as_transformers().apply_chat_template
            apply = partial(apply_chat_template, chat_template=self.source, tokenize=False, **options)
        else:
            apply = partial(_render_probe, str(self.source), self._variables(options))
        render_probe = partial(_none_if_refused, apply)
        if runs_here:
            return learn(render_probe)
        return self._budget.run(learn, render_probe)

    def _runs_here(self, messages: Any, tools: Any, options: Mapping[str, Any]) -> bool:
        """Returns whether the operator chose the template, and the request is too small to keep it busy."""
        if not self._is_trusted:
            return False
        if not self._is_stock:  # The model's own code takes part in the rendering.
            return True
        if is_long_chat(messages):
            return False
        for name, value in options.items():
            if name != "reasoning_effort" and not isinstance(value, bool | None):
                return False
        inputs = plain([messages, tools, options, self.tokenizer.special_tokens_map])
        return len(pickle.dumps((render, (inputs,)), pickle.HIGHEST_PROTOCOL)) <= _SMALL_CHAT_BYTES

    def _apply_here(self, messages: Any, tools: Any, options: Mapping[str, Any], tokenize: bool) -> Any:
        try:
            if self.tokenizer.is_saved and not tokenize:
                return render(self.source, plain(messages), plain(tools), self._variables(options))
            return self.tokenizer.as_transformers().apply_chat_template(
                messages,
                tools,
                chat_template=self.source,
                tokenize=tokenize,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
                **options,
            )
        except Exception as error:  # A template can raise anything.
            raise template_refusal(first_line(error)) from None

    def _variables(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return plain({**self.tokenizer.special_tokens_map, **options})

    @cached_property
    def _budget(self) -> TemplateBudget:
        return TemplateBudget()

    def _render_in_sandbox(self, messages: Any, tools: Any, options: Mapping[str, Any]) -> str:
        return self._budget.run(
            render,
            str(self.source),
            plain(messages),
            plain(tools),
            self._variables(options),
            num_messages=len(messages),
        )

    def _sanitize_in_sandbox(
        self,
        text: str,
        messages: Any,
        tools: Any,
        options: Mapping[str, Any],
    ) -> list[int]:
        """Returns the token ids of a chat, in which a control token that a message spells is plain text."""
        # transformers has no public way to sanitize apart from rendering. It compiles the template
        # that it is given, to find the control tokens in its text.
        sanitizer = self.tokenizer.as_transformers()
        literals = self._budget.run(literals_only, str(self.source))
        (marked_messages,), marked_tools, _, marked_options = sanitizer._mark_chat_inputs(
            literals, [plain(messages)], plain(tools), None, plain(options), True, False
        )
        marked_text = self._render_in_sandbox(marked_messages, marked_tools, marked_options)
        # Each token gets at most two marks. The caller has checked only the length of `text`.
        if len(marked_text) > 3 * len(text):
            self._budget.refuse("writes too much text")
        try:
            encoded = sanitizer(marked_text, add_special_tokens=False, sanitize_control_tokens=True, verbose=False)
        except ValueError as error:
            raise template_refusal(first_line(error)) from None
        return encoded["input_ids"]


def _has_stock_rendering(tokenizer: "Tokenizer") -> bool:
    """Returns whether the tokenizer's `apply_chat_template` is transformers' own, which `render` equals."""
    if tokenizer.is_saved:
        return True
    method = type(tokenizer.as_transformers()).apply_chat_template
    return method.__qualname__.startswith("PreTrainedTokenizerBase.")


def _render_probe(
    source: str,
    variables: Mapping[str, Any],
    messages: Any,
    tools: Any,
    **options: Any,
) -> str:
    return render(source, messages, tools, {**variables, **options})


def _none_if_refused(apply: Callable[..., str], messages: Any, tools: Any, **options: Any) -> str | None:
    try:
        return apply(messages, tools, **options)
    except MemoryError:
        raise
    except Exception:  # A template can raise anything.
        return None


def plain(value: Any) -> Any:
    """Returns a copy in JSON's own types, so that a template cannot reach the methods of other objects."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(plain(item) for item in value)
    if isinstance(value, str):  # An enum's member is one example.
        return str.__str__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if getattr(value, "shape", None) == () and type(value).__module__ == "numpy":
        return plain(value.item())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if callable(getattr(value, "model_dump", None)):
        return plain(value.model_dump())
    return f"<{type(value).__name__}>"


def render(source: str, messages: list[dict[str, Any]], tools: Any, variables: Mapping[str, Any]) -> str:
    """Renders `plain` data.

    The variables have the special tokens, and may have `continue_final_message`.
    """
    variables = {"add_generation_prompt": False, **variables}
    continued = variables.pop("continue_final_message", False)
    messages = [_normalized(message) for message in messages]
    if not continued:
        return compile_template(source).render(messages=messages, tools=tools, documents=None, **variables)
    if variables["add_generation_prompt"]:
        raise ValueError("continue_final_message and add_generation_prompt cannot both be set.")
    field = continued if isinstance(continued, str) else "content"
    prefill = _mark_end_of_prefill(messages[-1], field, source)
    text = render(source, messages, tools, variables)
    before, end_mark, after = text.rpartition(_END_OF_PREFILL.strip())
    if not end_mark or prefill.strip() not in text:
        raise ValueError("continue_final_message is set, and the template leaves out some of the final message.")
    if after.startswith(" "):
        return before
    return before.rstrip()  # The template trims texts.


def _normalized(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message without its empty fields, and with its reasoning under each name that templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message


def _mark_end_of_prefill(message: dict[str, Any], field: str, source: str) -> str:
    """Appends a mark to the text that is continued, in the message itself, and returns that text."""
    prefill = message.get(field)
    if prefill is None:
        raise ValueError(f"continue_final_message is set, and the final message has no {field}.")
    fields = [field]
    if field in _REASONING_KEYS:
        fields = [key for key in _REASONING_KEYS if message.get(key) == prefill]
    if not any(key in source for key in fields):
        raise ValueError(f"continue_final_message is set, and the template does not use a message's {field}.")
    if isinstance(prefill, str):
        message.update(dict.fromkeys(fields, prefill + _END_OF_PREFILL))
        return prefill
    parts = list(prefill)
    message[field] = parts
    for index, part in reversed(list(enumerate(parts))):
        if "text" in part:
            parts[index] = part | {"text": part["text"] + _END_OF_PREFILL}
            return part["text"]
    raise ValueError("continue_final_message is set, and the final message has no text.")
