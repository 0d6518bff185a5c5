"""Renders a conversation in OpenAI's format through the model's chat template. Nothing in it is dropped silently."""

import contextlib
import inspect
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from compile_engine.errors import RequestError, UnsupportedParameterError, blaming, first_line
from compile_engine.text.json_limits import parse_json_string
from compile_engine.text.tokenizer import Tokenizer, check_unicode
from compile_engine.text.tool_formats import HERMES, ToolCallFormat, call_as_text, call_format_of, tools_as_text

Message = dict[str, Any]

_SWITCHES = {"add_generation_prompt", "continue_final_message"}


class Conversation(NamedTuple):
    """A prompt that goes through the chat template."""

    messages: Any
    tools: Any = None
    template_options: Mapping[str, Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None


class RenderedChat(NamedTuple):
    text: str  # with its special tokens
    tokenize: Callable[[], list[int]]  # the text cannot tell a template's special token from a user's spelling of it
    call_format: ToolCallFormat | None  # in which the model will call tools, if we know it
    # How many of these tokens come before the first turn's text: the system prompt and the tools.
    opening_len: Callable[[Sequence[int]], int]


def render_chat(
    tokenizer: Tokenizer, messages: Any, tools: Sequence[Any] = (), template_options: Mapping[str, Any] | None = None
) -> RenderedChat:
    template = str(tokenizer.inner.chat_template or "")
    if not template:
        raise RequestError("The tokenizer has no chat template. Give one with chat_template, or use a plain prompt.")
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.")
    has_developer = "developer" in template
    conversation = [_normalized(message, f"messages[{i}]", has_developer) for i, message in enumerate(messages)]
    with blaming("chat_template_kwargs"):
        options = _checked_options(template_options or {}, template)

    def render(conversation: list[Message], tools: Any, tokenize: bool = False) -> Any:
        how = {"tokenize": tokenize, "return_dict": False, "tokenizer_kwargs": {"verbose": False}}
        try:
            return tokenizer.inner.apply_chat_template(conversation, tools=tools or None, **how, **options)
        except Exception as error:  # a template can raise anything
            raise RequestError(f"The chat template refused the messages: {first_line(error)}") from None

    call_format, shift = call_format_of(template), 0
    if "tool_calls" not in template:
        conversation = [_with_calls_as_text(message) for message in conversation]
    if tools and "tools" not in template:
        shift = conversation[0]["role"] != "system"
        conversation, tools, call_format = _with_tools_as_text(conversation, tools), (), HERMES
    text = render(conversation, tools)
    if tools and text == render(conversation, None):
        raise RequestError("The model's chat template leaves the tools out.")
    # Templates trim, quote and cut text, so what they keep is tested with markers in its place.
    marked = [_marked(message, i) for i, message in enumerate(conversation)]
    kept = set(re.findall(r"marker\w+?end", render(marked, tools)))
    lost = {i for i, turn in enumerate(conversation) if turn["content"].strip() and _marker("text", i) not in kept}
    for i, message in enumerate(conversation):
        path = f"messages[{i - shift}]" if i >= shift else "the description of the tools"
        if message.get("tool_calls") and _marker("call", i) not in kept:
            raise RequestError(f"The model's chat template has no place for the tool_calls of {path}.")
        if i in lost and not message.get("tool_calls"):
            raise RequestError(f"The model's chat template drops the text of {path}, a {message['role']!r} message.")
    if lost:  # Llama 3's shows a message's calls or its text, so each of these becomes two messages
        split = [part for i, turn in enumerate(conversation) for part in (_split(turn) if i in lost else [turn])]
        return render_chat(tokenizer, split, tools, options)._replace(call_format=call_format)

    def opening_len(token_ids: Sequence[int]) -> int:
        opening = takewhile(lambda message: message["role"] in ("system", "developer"), conversation)
        with contextlib.suppress(RequestError):  # then no chat begins like that
            other = render([*opening, {"role": "user", "content": _marker("text", 0)}], tools, tokenize=True)
            return len(list(takewhile(bool, map(eq, token_ids, other))))
        return 0

    tokenize = partial(render, conversation, tools, tokenize=True)
    return RenderedChat(check_unicode(text), tokenize, call_format, opening_len)


def _split(message: Message) -> list[Message]:
    return [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]


def _checked_options(options: Any, template: str) -> dict[str, Any]:
    """Variables for the template. transformers' own arguments are not among them: one would replace the template."""
    if not isinstance(options, Mapping):
        raise RequestError(f"chat_template_kwargs must be a dict, not {reprlib.repr(options)}.")
    reserved = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - _SWITCHES
    if taken := sorted(options.keys() & {*reserved, "messages", "conversations"}):
        raise RequestError(f"chat_template_kwargs may not set {taken[0]}.")
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    effort = options.get("reasoning_effort")
    if effort is not None and "reasoning_effort" not in template:
        if effort != "none":
            with blaming("reasoning_effort"):
                raise UnsupportedParameterError(
                    "reasoning_effort is not supported by the model's chat template, unless it is 'none'."
                )
        options.setdefault("enable_thinking", False)
    return options


def _with_calls_as_text(message: Message) -> Message:
    calls = [call_as_text(call["function"]) for call in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _with_tools_as_text(conversation: list[Message], tools: Sequence[Any]) -> list[Message]:
    first, *rest = conversation
    if first["role"] != "system":
        return [{"role": "system", "content": tools_as_text(tools)}, *conversation]
    return [first | {"content": f"{first['content']}\n\n{tools_as_text(tools)}"}, *rest]


def _marker(kind: str, index: int) -> str:
    return f"marker{kind}{index}end"


def _marked(message: Message, index: int) -> Message:
    marked = message | {"content": message["content"] and _marker("text", index)}
    if calls := message.get("tool_calls"):
        name = {"name": _marker("call", index)}
        marked["tool_calls"] = [call | {"function": call["function"] | name} for call in calls]
    return marked


def _normalized(message: Any, path: str, has_developer: bool) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{path} must be an object with a role and content, not {reprlib.repr(message)}.")
    result = {key: value for key, value in message.items() if value is not None}
    if "audio" in result:
        raise RequestError(f"{path} has audio; only text is supported.")
    if result["role"] == "developer" and not has_developer:
        result["role"] = "system"
    if "reasoning" in result:  # templates know it by its older name
        result.setdefault("reasoning_content", result["reasoning"])
    if "function_call" in result and isinstance(result.setdefault("tool_calls", []), list | tuple):
        result["tool_calls"] = [*result["tool_calls"], {"type": "function", "function": result.pop("function_call")}]
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{path}.tool_calls must be a list.")
        result["tool_calls"] = [_tool_call(call, f"{path}.tool_calls[{i}]") for i, call in enumerate(calls)]
    contents = [result.pop(name) for name in ("content", "refusal") if name in result]
    if not contents and result["role"] != "assistant":
        raise RequestError(f"{path} has no content.")
    return result | {"content": "\n".join(filter(None, (_text(content, path) for content in contents)))}


def _text(content: Any, path: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{path}.content must be a string or a list of parts, not {reprlib.repr(content)}.")
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            found = reprlib.repr(kind or part)
            raise RequestError(f"{path} has a part that is not text: {found}. Only text is supported.")
        texts.append(part[kind])
    return "\n".join(texts)


def _tool_call(call: Any, path: str) -> dict[str, Any]:
    """Arguments are a string on the wire, and an object in a template."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{path} must be a call of a function with a name.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json_string(arguments, f"{path}.function.arguments")
    return {**call, "function": {**function, "arguments": arguments}}
