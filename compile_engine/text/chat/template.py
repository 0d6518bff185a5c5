"""This module renders a conversation through the model's chat template.

It drops nothing silently.
"""

import re
import reprlib
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from compile_engine.errors import AdapterError, ErrorInfo, RequestError
from compile_engine.text.chat.adaptation import (
    MARKER,
    REPAIRS,
    Repairs,
    adapt,
    check_markers_kept,
    leading_instructions,
    marker,
    with_markers,
)
from compile_engine.text.chat.conversation import ImagePart, Message, checked_messages
from compile_engine.text.chat.reasoning import reasoning_prefill, with_effort, without_mentioned_opener
from compile_engine.text.chat.template_learning import PROBED_OPTIONS, LearnedTemplate, probe_template
from compile_engine.text.chat.template_probing import USER
from compile_engine.text.chat.tool_placement import ToolPlacement, place_tools
from compile_engine.text.parsing.known_formats import HERMES
from compile_engine.text.parsing.marks import common_length
from compile_engine.text.parsing.reply_format import ReplyFormat
from compile_engine.text.sandbox.budget import TemplateLimitError
from compile_engine.text.sandbox.template import ChatTemplate, has_untrusted_template
from compile_engine.text.tokenizer import ESCAPE, Tokenizer, check_unicode
from compile_engine.validation import blaming

# transformers' apply_chat_template does not pass these on to the template. One would even replace
# it.
RESERVED_OPTIONS = frozenset({
    "self", "conversation", "conversations", "messages", "tools", "documents", "chat_template", "tokenize",
    "sanitize_control_tokens", "padding", "truncation", "max_length", "return_tensors", "return_dict",
    "return_assistant_tokens_mask", "tokenizer_kwargs", "kwargs",
})  # fmt: skip
# A guard breaks up a mark while the template is rendered, and is then removed. A sanitizing
# tokenizer must tokenize the template's own output, so its guard stays in.
_INVISIBLE_GUARD = "\u200b"
_GUARD = "\ue005" + _INVISIBLE_GUARD
_SWITCH_IN_A_WORD = re.compile(r"(?<=\w)/(?=(?:no_)?think)|/(?=(?:no_)?think(?:[\w/-]|\.\w))")
_MAX_LEARNED_PER_TOKENIZER = 16
# A chat's opening, with a probe's message after it, may be longer than the chat by this much.
_MAX_OPENING_EXCESS_CHARS = 1024


class Placeholders(NamedTuple):
    """Placeholders are the tokens that stand for media.

    Where users' text spells one, it stays text.
    """

    tokens: Collection[str] = ()
    image: str = ""  # This is what the template writes for an image, if that is known.

    def escaped(self, value: Any) -> Any:
        """Returns a copy of a JSON value, with `ESCAPE` inside each placeholder that its strings spell."""
        if not self.tokens:
            return value
        if isinstance(value, str):
            # The guard is escaped too, since removing one could join the halves of a token.
            for token in (*self.tokens, _GUARD):
                value = value.replace(token, token[0] + ESCAPE + token[1:])
            return value
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(item) for item in value]
        return value


NO_PLACEHOLDERS = Placeholders()


def text_placeholders(tokenizer: Tokenizer | None, token_ids: Collection[int]) -> Placeholders:
    """Returns the placeholders for a chat without images."""
    if not token_ids or not tokenizer or not tokenizer.backend:
        return NO_PLACEHOLDERS
    if tokenizer.sanitizes_control_tokens:
        # It keeps all special tokens out of users' text by itself.
        return NO_PLACEHOLDERS
    added_tokens = tokenizer.added_tokens
    return Placeholders([added_tokens[token_id] for token_id in token_ids if token_id in added_tokens])


class RenderedChat(NamedTuple):
    text: str  # It spells out its special tokens.
    # The text alone cannot tell a template's special token from a user's spelling of it.
    tokenize: Callable[[], list[int]]
    # This counts the chat's tokens before the first turn's text: the system prompt and the tools.
    opening_len: Callable[[Sequence[int]], int]
    reply: ReplyFormat
    # If the chat continues a message, this is the text since the message before.
    prefill: str | None
    wants_reasoning: bool
    # The images are in the text's order. With any, the model's processor must tokenize the text.
    images: Sequence[ImagePart] = ()

    @property
    def in_reasoning(self) -> bool:
        marks = self.reply.reasoning
        if marks is None:
            return False
        opener = marks.opener.strip()
        if self.prefill is None:
            return self.text.rstrip().endswith(opener)
        return self.prefill.rfind(opener) > self.prefill.rfind(marks.closer.strip())

    @property
    def is_answering(self) -> bool:
        """Returns whether the answer has begun, so that neither reasoning nor a header is to come."""
        if self.prefill is not None:
            return not self.in_reasoning
        marks = self.reply.reasoning
        if marks is None or self.reply.header:
            return False
        return self.text.rstrip().endswith(marks.closer.strip())


# A template that passed a limit while it was probed has its error here, so that it is not run
# again.
_learned = weakref.WeakKeyDictionary[Tokenizer, dict[Any, LearnedTemplate | ErrorInfo]]()
_learned_lock = threading.Lock()


def learn_template(tokenizer: Tokenizer, end_tokens: Collection[int], with_tools: bool) -> LearnedTemplate:
    return _learn_once(ChatTemplate(tokenizer, with_tools), end_tokens, options={})


def check_template_bounds(tokenizer: Tokenizer | None, end_tokens: Collection[int]) -> None:
    """Raises AdapterError if an adapter's template passes a limit on the probes, and so could serve no chat."""
    if tokenizer is None or not has_untrusted_template(tokenizer):
        return
    for with_tools in (False, True):
        try:
            learn_template(tokenizer, end_tokens, with_tools)
        except TemplateLimitError as error:
            raise AdapterError(str(error)) from None
        except RequestError:  # It has a template only for the other case.
            continue


def _learn_once(
    template: ChatTemplate,
    end_tokens: Collection[int],
    options: Mapping[str, Any],
) -> LearnedTemplate:
    """Probes a template, or returns the earlier result.

    Its options count, since they may change its formats.
    """
    tokenizer = template.tokenizer
    options = {name: value for name, value in options.items() if name not in PROBED_OPTIONS}
    key = (template.source, frozenset(end_tokens), hash(repr(options)))
    learned = _learned.get(tokenizer, {}).get(key)
    if learned is None:
        try:
            learned = probe_template(template, end_tokens, options)
        except TemplateLimitError as error:
            learned = ErrorInfo(str(error), TemplateLimitError)
        with _learned_lock:
            entries = [*_learned.get(tokenizer, {}).items(), (key, learned)]
            _learned[tokenizer] = dict(entries[-_MAX_LEARNED_PER_TOKENIZER:])
    if isinstance(learned, ErrorInfo):
        raise learned.exception()
    return learned


def render_chat(
    tokenizer: Tokenizer,
    messages: Any,
    tools: Sequence[Any] = (),
    template_options: Mapping[str, Any] | None = None,
    end_tokens: Collection[int] = (),
    reasoning: str | None = None,
    placeholders: Placeholders = NO_PLACEHOLDERS,
) -> RenderedChat:
    """Checks a chat and renders it. `reasoning` means what it does in `Conversation`."""
    with blaming("chat_template_kwargs"):
        options = _checked_options(template_options or {})
    template = ChatTemplate(tokenizer, with_tools=bool(tools))
    chat = _render_unframed(template, messages, tools, options, end_tokens, reasoning, placeholders)
    return chat._replace(tokenize=lambda: tokenizer.framed_chat(chat.tokenize()))


def _checked_options(options: Any) -> dict[str, Any]:
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise RequestError(f"chat_template_kwargs must be a dict, not {reprlib.repr(options)}.")
    if reserved := options.keys() & RESERVED_OPTIONS:
        raise RequestError(f"chat_template_kwargs may not set {min(reserved)}.")
    return {"add_generation_prompt": not options.get("continue_final_message"), **options}


def _render_unframed(
    template: ChatTemplate,
    messages: Any,
    tools: Sequence[Any],
    options: dict[str, Any],
    end_tokens: Collection[int],
    reasoning: str | None,
    placeholders: Placeholders,
) -> RenderedChat:
    """Renders a chat whose ids still lack what `Tokenizer.framed_chat` adds."""
    tokenizer = template.tokenizer
    learned = _learn_once(template, end_tokens, options)
    reasoning_marks = learned.reply.reasoning
    options, wants_reasoning = _reasoning_options(options, reasoning, learned)
    checked, images = checked_messages(messages)
    checked = placeholders.escaped(checked)
    tools = placeholders.escaped(tools)
    options = placeholders.escaped(options)
    guard = _INVISIBLE_GUARD if tokenizer.sanitizes_control_tokens else _GUARD
    conversation = [_guarded(message, learned, guard) for message in checked]

    renderer = _Renderer(template, learned, options, placeholders.image)
    try:
        render, prefill = renderer.fit(conversation, tools)
    except RequestError:
        # Some templates strip or refuse a prefill of reasoning. It is then appended to the prompt.
        prefill = reasoning_prefill(checked, options, reasoning_marks)
        if prefill is None:
            raise
        options = options | {"continue_final_message": False, "add_generation_prompt": True}
        earlier = _render_unframed(template, messages[:-1], tools, options, end_tokens, "on", placeholders)
        return _with_reasoning_appended(earlier, prefill, tokenizer)
    if prefill and reasoning_marks:
        prefill = without_mentioned_opener(prefill, checked[-1], reasoning_marks)

    text, tokenize, image_order = render(conversation, tools)
    if _GUARD in text:
        text = text.replace(_GUARD, "")
        tokenize = partial(tokenizer.encode, text, add_special_tokens=False)
    if placeholders.tokens and ESCAPE in text:
        tokenize = partial(tokenizer.encode_escaped, text)
    return RenderedChat(
        text=check_unicode(text),
        tokenize=tokenize,
        opening_len=partial(_opening_len, tokenizer, render, conversation, tools, len(text)),
        reply=learned.reply,
        prefill=prefill,
        wants_reasoning=wants_reasoning,
        images=[images[index] for index in image_order],
    )


def _reasoning_options(
    options: dict[str, Any], reasoning: str | None, learned: LearnedTemplate
) -> tuple[dict[str, Any], bool]:
    """Returns the options with the template's switches set, and whether the request asks for reasoning."""
    effort = options.get("reasoning_effort")
    if effort is None:
        effort = reasoning
    if effort is None:
        return options, any(options.get(name) is True for name in ("enable_thinking", "thinking"))
    options = with_effort(options, effort, learned)
    return options, effort != "none" and all(options[name] for name in learned.traits.reasoning_switches)


def _guarded(message: Message, learned: LearnedTemplate, guard: str) -> Message:
    """Breaks up the marks that a message's text only happens to contain, so that the template cuts nothing."""
    text = message["content"]
    marks = learned.reply.reasoning
    if learned.cuts_switches:
        text = _SWITCH_IN_A_WORD.sub(f"/{guard}", text)
    if learned.cuts_answers and marks and message["role"] == "assistant":
        closer = marks.closer.strip()
        inline_reasoning = ""
        answer = text
        # An answer that begins with the opener has its reasoning inline, which the template may
        # drop.
        if "reasoning_content" not in message and text.lstrip().startswith(marks.opener):
            before_closer, first_closer, answer = text.partition(closer)
            inline_reasoning = before_closer + first_closer
        text = inline_reasoning + answer.replace(closer, closer[:2] + guard + closer[2:])
    return message | {"content": text}


def _with_reasoning_appended(chat: RenderedChat, prefill: str, tokenizer: Tokenizer) -> RenderedChat:
    assert chat.reply.reasoning
    added_text = prefill
    if chat.in_reasoning:  # The prompt has written the opener.
        added_text = prefill.removeprefix(chat.reply.reasoning.opener).lstrip()
    if ESCAPE in added_text and tokenizer.backend:
        added_ids = tokenizer.encode_escaped(added_text)
    else:
        added_ids = tokenizer.encode(added_text, add_special_tokens=False)
    return chat._replace(
        text=chat.text + added_text,
        tokenize=lambda: chat.tokenize() + added_ids,
        prefill=prefill,
    )


class _Rendering(NamedTuple):
    text: str
    tokenize: Callable[[], list[int]]
    image_order: list[int]  # These are the images' indices, in the order of the text.


def _opening_len(
    tokenizer: Tokenizer,
    render: Callable[..., _Rendering],
    conversation: list[Message],
    tools: Sequence[Any],
    chat_chars: int,
    token_ids: Sequence[int],
) -> int:
    """Counts the tokens that a chat shares with another that has the same instructions and tools."""
    # If the template refuses the other chat, no chat begins like that.
    with suppress(RequestError):
        other_chat = render([*leading_instructions(conversation), USER], tools)
        if len(other_chat.text) <= chat_chars + _MAX_OPENING_EXCESS_CHARS:
            return common_length(token_ids, tokenizer.framed_chat(other_chat.tokenize()))
    return 0


class _Renderer:
    """A _Renderer finds the repairs that a conversation needs, and renders with them."""

    def __init__(
        self,
        template: ChatTemplate,
        learned: LearnedTemplate,
        options: Mapping[str, Any],
        image_token: str,
    ) -> None:
        self._template = template
        self._traits = learned.traits
        self._options = options
        self._image_token = image_token
        # Calls become text in the model's own format, unless that has the marks of whole messages
        # in it.
        self._call_format = HERMES if learned.reply.header else learned.reply.calls[0]

    def fit(
        self,
        conversation: list[Message],
        tools: Sequence[Any],
    ) -> tuple[Callable[..., _Rendering], str | None]:
        """Returns the render function that changes the conversation least and loses nothing, and the prefill."""
        marks_arguments = self._traits.shows_calls and not self._traits.shows_all_arguments
        marked = [with_markers(message, index, marks_arguments) for index, message in enumerate(conversation)]
        to_check = marked
        continues = bool(self._options.get("continue_final_message"))
        if continues:  # transformers itself makes sure that the last message is kept.
            to_check = marked[:-1]
            marked = [*to_check, conversation[-1]]
        marked_tools = [
            tool | {"function": {**tool["function"], "name": marker(f"tool{index}")}}
            for index, tool in enumerate(tools)
        ]
        placement = self._tool_placement(marked_tools)
        errors = []
        for repairs in REPAIRS:
            render = partial(self._render, placement="text" if repairs.flat else placement, repairs=repairs)
            try:
                text, _, image_order = render(marked, marked_tools)
                check_markers_kept(text, to_check, marked_tools, marks_arguments)
                if text.count(self._image_token) < len(image_order):
                    raise RequestError("The model's chat template leaves an image out.")
            except TemplateLimitError:
                raise
            except RequestError as error:
                errors.append(error)
            else:
                prefill = MARKER.split(text)[-1] if continues else None
                return render, prefill
        raise errors[0]

    def _tool_placement(self, tools: Sequence[Any]) -> ToolPlacement:
        if not tools or self._traits.tool_placement != "variable":
            return self._traits.tool_placement
        for placement in ("variable", "completed variable"):
            with suppress(RequestError):
                self._render(
                    [USER], tools, placement, Repairs(), add_generation_prompt=True, continue_final_message=False
                )
                return placement
        return "text"

    def _render(
        self,
        messages: list[Message],
        tools: Any,
        placement: ToolPlacement,
        repairs: Repairs,
        **overrides: Any,
    ) -> _Rendering:
        if tools:
            messages, tools = place_tools(messages, tools, placement, self._call_format)
        tools = tools or None
        turns = adapt(messages, self._traits, repairs, self._call_format)
        image_order = []
        for turn in turns:
            if isinstance(turn.get("content"), list):
                image_order += [part["number"] for part in turn["content"] if part["type"] == "image"]
        options = {**self._options, **overrides}
        text = self._template.text(turns, tools, options)
        tokenize = partial(self._template.token_ids, text, turns, tools, options)
        return _Rendering(text, tokenize, image_order)
