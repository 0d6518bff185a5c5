"""Renders a conversation through the model's chat template. Nothing in it is dropped silently."""

import contextlib
import json
import re
import reprlib
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from compile_engine.errors import AdapterError, ErrorInfo, RequestError, UnsupportedParameterError, blaming, unwrap
from compile_engine.text.chat.adaptation import REPAIRS, Repairs, adapt
from compile_engine.text.chat.conversation import IMAGE_MARK, ImagePart, Message, checked_messages
from compile_engine.text.chat.reply_probing import TemplateHints
from compile_engine.text.chat.template_learning import Learned, learn
from compile_engine.text.chat.template_probing import MARKER, USER, marker
from compile_engine.text.parsing.reply_format import ReplyFormat
from compile_engine.text.parsing.tool_formats import HERMES, tools_as_text
from compile_engine.text.sandbox.template import ChatTemplate, TemplateLimitError, has_untrusted_template
from compile_engine.text.saved_tokenizer import TEMPLATE_ARGUMENTS
from compile_engine.text.tokenizer import ESCAPE, Tokenizer, check_unicode

_SWITCHES = {"add_generation_prompt", "continue_final_message"}
_PROBED = {*_SWITCHES, "enable_thinking", "thinking", "reasoning_effort"}  # the probes set these themselves
_GUARD = "\ue005\u200b"  # breaks up a mark while the template is rendered
_SWITCH_IN_A_WORD = re.compile(r"(?<=\w)/(?=(?:no_)?think)|/(?=(?:no_)?think(?:[\w/-]|\.\w))")
_MAX_LEARNED = 16  # for one tokenizer
_MAX_OPENING_EXCESS_CHARS = 1024  # by which a chat's opening, with a probe's message, may be longer than the chat


class Placeholders(NamedTuple):
    """The tokens that stand for media. Where users' text spells one, it stays text."""

    tokens: Collection[str] = ()
    image: str = ""  # what a template writes for an image, if that is known

    def escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            for token in (*self.tokens, _GUARD) if self.tokens else ():  # removing a guard could join a token
                value = value.replace(token, token[0] + ESCAPE + token[1:])
        elif self.tokens and isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        elif self.tokens and isinstance(value, list | tuple):
            return [*map(self.escaped, value)]
        return value


NO_PLACEHOLDERS = Placeholders()


def text_placeholders(tokenizer: Tokenizer | None, token_ids: Collection[int]) -> Placeholders:
    """For a chat without images. A tokenizer that sanitizes keeps all special tokens out of users' text by itself."""
    if (
        not token_ids
        or not tokenizer
        or not tokenizer.backend
        or getattr(tokenizer.inner, "sanitize_control_tokens", False)
    ):
        return NO_PLACEHOLDERS
    return Placeholders([tokenizer.added_tokens[token] for token in token_ids if token in tokenizer.added_tokens])


class RenderedChat(NamedTuple):
    text: str  # with its special tokens
    tokenize: Callable[[], list[int]]  # the text cannot tell a template's special token from a user's spelling of it
    # How many of these tokens come before the first turn's text: the system prompt and the tools.
    opening_len: Callable[[Sequence[int]], int]
    reply: ReplyFormat
    prefill: str | None  # if it continues a message: the text since the message before
    wants_reasoning: bool
    images: Sequence[ImagePart] = ()  # in the text's order. With any, the model's processor must tokenize the text

    @property
    def in_reasoning(self) -> bool:
        if self.reply.reasoning is None:
            return False
        opener, closer = map(str.strip, self.reply.reasoning)
        if self.prefill is None:
            return self.text.rstrip().endswith(opener)
        return self.prefill.rfind(opener) > self.prefill.rfind(closer)

    @property
    def is_answering(self) -> bool:
        """Whether the answer has begun, so that neither reasoning nor a header is to come."""
        if self.prefill is not None:
            return not self.in_reasoning
        marks = self.reply.reasoning
        return bool(marks and not self.reply.header and self.text.rstrip().endswith(marks.closer.strip()))


# A template that exceeded a bound while it was probed has the error here, so that it is not run again.
_learned: weakref.WeakKeyDictionary[Tokenizer, dict[Any, Learned | ErrorInfo]] = weakref.WeakKeyDictionary()
_learned_lock = threading.Lock()


def learn_template(
    tokenizer: Tokenizer, end_tokens: Collection[int], with_tools: bool, options: Mapping[str, Any] | None = None
) -> Learned:
    """A tokenizer may have another template for tools, and a template's own variables may change its formats."""
    return _learn_once(ChatTemplate(tokenizer, with_tools), end_tokens, options or {})


def check_template_bounds(tokenizer: Tokenizer | None, end_tokens: Collection[int]) -> None:
    """Raises AdapterError if an adapter's template exceeds a bound on the probes, and so could serve no chat."""
    if tokenizer is None or not has_untrusted_template(tokenizer):
        return
    for with_tools in (False, True):
        try:
            learn_template(tokenizer, end_tokens, with_tools)
        except TemplateLimitError as error:
            raise AdapterError(str(error)) from None
        except RequestError:  # it has a template only for the other case
            continue


def _learn_once(template: ChatTemplate, end_tokens: Collection[int], options: Mapping[str, Any]) -> Learned:
    tokenizer = template.tokenizer
    options = {name: value for name, value in options.items() if name not in _PROBED}
    key = (template.source, frozenset(end_tokens), hash(repr(options)))
    if (learned := _learned.get(tokenizer, {}).get(key)) is None:
        try:
            learned = template.probe(partial(learn, _checkpoint(template, end_tokens)), options)
        except TemplateLimitError as error:
            learned = ErrorInfo(str(error), TemplateLimitError)
        with _learned_lock:
            known = [*_learned.get(tokenizer, {}).items(), (key, learned)]
            _learned[tokenizer] = dict(known[-_MAX_LEARNED:])
    return unwrap(learned)


def _checkpoint(template: ChatTemplate, end_tokens: Collection[int]) -> TemplateHints:
    inner = template.tokenizer.inner
    added = inner.added_tokens_decoder
    is_special = {token.content: token.special for token in added.values()}
    ends = [added[token].content for token in {*end_tokens, inner.eos_token_id} & added.keys()]
    return TemplateHints(str(template.source), is_special, ends, getattr(inner, "response_template", None))


def render_chat(
    tokenizer: Tokenizer,
    messages: Any,
    tools: Sequence[Any] = (),
    template_options: Mapping[str, Any] | None = None,
    end_tokens: Collection[int] = (),
    reasoning: str | None = None,
    placeholders: Placeholders = NO_PLACEHOLDERS,
) -> RenderedChat:
    """See Conversation for `reasoning`."""
    with blaming("chat_template_kwargs"):
        options = _checked_options(template_options or {})
    template = ChatTemplate(tokenizer, bool(tools))
    chat = _render_unframed(template, messages, tools, options, end_tokens, reasoning, placeholders)
    return chat._replace(tokenize=lambda: tokenizer.framed_chat(chat.tokenize()))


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
    options, wants_reasoning = _with_reasoning(options, reasoning, learned)
    checked, images = checked_messages(messages)
    checked, tools, options = map(placeholders.escaped, (checked, tools, options))
    # A sanitizing tokenizer must tokenize the template's own output, so there the guard stays in, and is invisible.
    guard = _GUARD[1:] if getattr(tokenizer.inner, "sanitize_control_tokens", False) else _GUARD
    conversation = [_guarded(message, learned, guard) for message in checked]
    renderer = _Renderer(template, learned, options, placeholders.image)
    try:
        render, prefill = renderer.fit(conversation, tools)
    except RequestError:
        if (opened := _open_reasoning(checked, options, learned.reply)) is None:
            raise
        rest = options | {"continue_final_message": False, "add_generation_prompt": True}
        earlier = _render_unframed(template, messages[:-1], tools, rest, end_tokens, "on", placeholders)
        return _continued(earlier, opened, tokenizer)
    text, tokenize, image_order = render(conversation, tools)
    images = [images[number] for number in image_order]
    if prefill and learned.reply.reasoning:  # an opener in the middle of a text is only mentioned
        opener = learned.reply.reasoning.opener
        last = checked[-1]["content"].strip()
        prefill = prefill if not last or last.startswith(opener) else prefill.replace(last, last.replace(opener, ""))

    def opening_len(token_ids: Sequence[int]) -> int:
        opening = takewhile(lambda message: message["role"] in ("system", "developer"), conversation)
        with contextlib.suppress(RequestError):  # then no chat begins like that
            other = render([*opening, USER], tools)
            if len(other.text) <= len(text) + _MAX_OPENING_EXCESS_CHARS:
                return len(list(takewhile(bool, map(eq, token_ids, tokenizer.framed_chat(other.tokenize())))))
        return 0

    if _GUARD in text:
        text = text.replace(_GUARD, "")
        tokenize = partial(tokenizer.encode, text, add_special_tokens=False)
    if placeholders.tokens and ESCAPE in text:
        tokenize = partial(tokenizer.encode_escaped, text)
    return RenderedChat(check_unicode(text), tokenize, opening_len, learned.reply, prefill, wants_reasoning, images)


def _open_reasoning(messages: list[Message], options: Mapping[str, Any], reply: ReplyFormat) -> str | None:
    """A prefill that is reasoning, with its opener. Some templates strip or refuse it."""
    last = messages[-1]
    if not (options.get("continue_final_message") and reply.reasoning and messages[1:] and last["role"] == "assistant"):
        return None
    if not last["content"] and last.get("reasoning_content"):
        return f"{reply.reasoning.opener}\n{last['reasoning_content']}"
    return last["content"].lstrip() if last["content"].lstrip().startswith(reply.reasoning.opener) else None


def _continued(chat: RenderedChat, prefill: str, tokenizer: Tokenizer) -> RenderedChat:
    assert chat.reply.reasoning
    more = prefill.removeprefix(chat.reply.reasoning.opener).lstrip() if chat.in_reasoning else prefill
    ids = tokenizer.encode_escaped(more) if ESCAPE in more and tokenizer.backend else tokenizer.encode(more, False)
    return chat._replace(text=chat.text + more, tokenize=lambda: chat.tokenize() + ids, prefill=prefill)


class _Rendering(NamedTuple):
    text: str
    tokenize: Callable[[], list[int]]
    image_order: list[int]  # the images' indices, in the order of the text


class _Renderer:
    def __init__(self, template: ChatTemplate, learned: Learned, options: Mapping[str, Any], image_token: str) -> None:
        self._template = template
        self._traits = learned.traits
        self._options = options
        self._image_token = image_token
        # Calls are written as text in the model's own format, unless that has the marks of whole messages in it.
        self._call_format = learned.reply.calls[0] if not learned.reply.header else HERMES

    def fit(self, conversation: list[Message], tools: Sequence[Any]) -> tuple[Callable[..., _Rendering], str | None]:
        """The way to render it that changes it least and loses nothing, and its prefill.

        Templates trim, quote and cut text, so what they keep is tested with markers in its place.
        """
        continues = bool(self._options.get("continue_final_message"))
        picky = self._traits.calls and not self._traits.all_arguments
        marked = [_marked(message, i, picky) for i, message in enumerate(conversation)]
        marked[-1] = conversation[-1] if continues else marked[-1]  # transformers makes sure of that one
        named = [tool | {"function": {**tool["function"], "name": marker(f"tool{i}")}} for i, tool in enumerate(tools)]
        placement = self._placement(named)
        errors = []
        for repairs in REPAIRS:
            render = partial(self._render, placement="text" if repairs.flat else placement, repairs=repairs)
            try:
                text, _, image_order = render(marked, named)
                _check_kept(marked[: -1 if continues else None], named, set(MARKER.findall(text)), picky)
                if text.count(self._image_token) < len(image_order):
                    raise RequestError("The model's chat template leaves an image out.")
            except TemplateLimitError:
                raise
            except RequestError as error:
                errors.append(error)
            else:
                return render, MARKER.split(text)[-1] if continues else None
        raise errors[0]

    def _placement(self, tools: Sequence[Any]) -> str:
        if not tools or self._traits.tools != "variable":
            return self._traits.tools
        for placement in ("variable", "completed variable"):
            with contextlib.suppress(RequestError):
                self._render(
                    [USER], tools, placement, Repairs(), add_generation_prompt=True, continue_final_message=False
                )
                return placement
        return "text"

    def _render(self, messages: list[Message], tools: Any, placement: str, repairs: Repairs, **more: Any) -> _Rendering:
        if tools and placement == "completed variable":
            empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
            given = [{key: value for key, value in tool["function"].items() if value} for tool in tools]
            tools = [{"type": "function", "function": empty | function} for function in given]
        elif tools and placement != "variable":
            messages = self._with_tools(messages, tools, placement)
            tools = None
        turns = adapt(messages, self._traits, repairs, self._call_format)
        parts = (part for turn in turns if isinstance(turn.get("content"), list) for part in turn["content"])
        image_order = [part["number"] for part in parts if part["type"] == "image"]
        inputs = (turns, tools or None, {**self._options, **more})
        text = self._template.text(*inputs)
        return _Rendering(text, partial(self._template.token_ids, text, *inputs), image_order)

    def _with_tools(self, messages: list[Message], tools: Sequence[Any], placement: str) -> list[Message]:
        has_system = messages[0]["role"] in ("system", "developer")
        first = messages[0] if has_system else {"role": "system", "content": ""}
        if placement == "system key":
            listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False, default=str)
            return [first | {"role": "system", "tools": listed}, *messages[has_system:]]
        text = "\n\n".join(filter(None, [first["content"], tools_as_text(tools, self._call_format)]))
        return [first | {"content": text}, *messages[has_system:]]


def _marked(message: Message, index: int, with_arguments: bool) -> Message:
    images = "".join(x[0] for x in IMAGE_MARK.finditer(message["content"]))
    text = IMAGE_MARK.sub("", message["content"])
    marked = message | {"content": images + (marker(index) if text.strip() else text)}
    if message.get("reasoning_content"):
        marked["reasoning_content"] = marker("reasoning")
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [_marked_call(call, f"{index}call{i}", with_arguments) for i, call in enumerate(calls)]
    return marked


def _marked_call(call: Message, name: str, with_arguments: bool) -> Message:
    function = call["function"] | {"name": marker(name)}
    if with_arguments and isinstance(function["arguments"], Mapping):
        function["arguments"] = {key: marker(f"{name}value{i}") for i, key in enumerate(function["arguments"])}
    return call | {"function": function}


def _check_kept(marked: list[Message], tools: Sequence[Any], kept: set[str], with_arguments: bool) -> None:
    if any(tool["function"]["name"] not in kept for tool in tools):
        raise RequestError("The model's chat template leaves the tools out.")
    for i, message in enumerate(marked):
        calls = [call["function"] for call in message.get("tool_calls", ())]
        if not kept.issuperset(MARKER.findall(str(calls if with_arguments else [call["name"] for call in calls]))):
            raise RequestError(f"The model's chat template has no place for the tool_calls of messages[{i}].")
        if not kept.issuperset(MARKER.findall(message["content"])):
            role = reprlib.repr(message["role"])
            raise RequestError(f"The model's chat template drops the text of messages[{i}], a {role} message.")


def _guarded(message: Message, learned: Learned, guard: str) -> Message:
    """Hides from the template what it would take for a mark and cut, where a text only happens to contain it."""
    text = message["content"]
    marks = learned.reply.reasoning
    if learned.cuts_switches:
        text = _SWITCH_IN_A_WORD.sub(f"/{guard}", text)
    if learned.cuts_answers and marks and message["role"] == "assistant":
        closer = marks.closer.strip()
        # An answer that begins with the opener has its reasoning inline, which is the template's to drop.
        is_inline = "reasoning_content" not in message and text.lstrip().startswith(marks.opener)
        reasoning, end, answer = text.partition(closer) if is_inline else ("", "", text)
        text = reasoning + end + answer.replace(closer, closer[:2] + guard + closer[2:])
    return message | {"content": text}


def _checked_options(options: Any) -> dict[str, Any]:
    """Variables for the template. transformers' own arguments are not among them: one would replace the template."""
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise RequestError(f"chat_template_kwargs must be a dict, not {reprlib.repr(options)}.")
    if taken := sorted(options.keys() & {*TEMPLATE_ARGUMENTS, "messages", "conversations"}):
        raise RequestError(f"chat_template_kwargs may not set {taken[0]}.")
    return {"add_generation_prompt": not options.get("continue_final_message"), **options}


def _with_reasoning(options: dict[str, Any], wish: str | None, learned: Learned) -> tuple[dict[str, Any], bool]:
    """Sets the template's own switches. Also says whether the request asks for reasoning."""
    traits = learned.traits
    effort = options.get("reasoning_effort")
    if effort not in (None, "none") and not (traits.effort or traits.switches or learned.reply.reasoning):
        with blaming("reasoning_effort"):
            raise UnsupportedParameterError(
                "reasoning_effort is not supported by the model's chat template, unless it is 'none'."
            )
    if (wish := wish if effort is None else effort) is None:
        return options, any(options.get(name) is True for name in ("enable_thinking", "thinking"))
    level = {"reasoning_effort": wish} if traits.effort and wish not in ("on", "none") else {}
    options = dict.fromkeys(traits.switches, wish != "none") | level | options
    if wish == "none" and traits.effort and traits.no_effort != effort:
        options.pop("reasoning_effort", None)
        options |= {"reasoning_effort": traits.no_effort} if traits.no_effort else {}
    return options, wish != "none" and all(options[name] for name in traits.switches)
