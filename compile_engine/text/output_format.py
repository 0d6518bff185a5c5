"""The format of a completion: the grammars that constrain it, and the options of the parser that takes it apart."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from compile_engine.errors import RequestError, blaming
from compile_engine.text.chat.conversation import Conversation
from compile_engine.text.chat.template import NO_PLACEHOLDERS, Placeholders, RenderedChat, learn_template, render_chat
from compile_engine.text.chat.tools import ANY_ARGUMENTS, ToolUse, argument_schemas, checked_tools, tool_use
from compile_engine.text.grammar.constraint import Grammars
from compile_engine.text.grammar.matcher import GrammarMatcher, Vocabulary, grammar_vocabulary
from compile_engine.text.grammar.reply import (
    ANSWER,
    Calls,
    answer_grammar,
    forced_grammar,
    lazy_grammar,
    opener_grammar,
)
from compile_engine.text.grammar.response_format import Grammar, grammar_for, within_limits
from compile_engine.text.matching.plain import are_plain_schemas
from compile_engine.text.parsing.reply_format import ReplyFormat
from compile_engine.text.parsing.reply_parser import ParseOptions
from compile_engine.text.parsing.tool_formats import HERMES
from compile_engine.text.tokenizer import Tokenizer, require_tokenizer

T = TypeVar("T")


class OutputFormat(NamedTuple):
    """For all choices of one prompt. The default is free text."""

    parsing: ParseOptions | None = None
    grammars: Grammars | None = None
    shown: Mapping[int, str] = {}  # special tokens that the parser needs to see
    is_fresh: bool = False  # it begins a text of its own, whose first word has no space

    @property
    def is_strict(self) -> bool:
        return bool(self.grammars and (self.grammars.start or self.grammars.answer))


def mark_tokens(tokenizer: Tokenizer, marks: Iterable[str], end_tokens: frozenset[int]) -> dict[int, str]:
    """The added tokens that these marks are made of."""
    text = "\0".join(marks)
    added = tokenizer.added_tokens
    return {token: added[token] for token in added.keys() - end_tokens if added[token] in text}


def reply_vocabulary(tokenizer: Tokenizer, reply: ReplyFormat, size: int, end_tokens: frozenset[int]) -> Vocabulary:
    """In it, marks are text. So are added tokens that only llguidance takes for special, for their brackets."""
    plain = tokenizer.added_tokens.keys() - tokenizer.skipped - end_tokens
    return grammar_vocabulary(tokenizer, size, [*plain, *mark_tokens(tokenizer, reply.marks, end_tokens)])


def prepare_for_grammars(tokenizer: Tokenizer, size: int, end_tokens: frozenset[int]) -> None:
    """Does now what the first request with a format or with tools would pause every stream for."""
    with suppress(RequestError):
        grammar_vocabulary(tokenizer, size)
        reply_vocabulary(tokenizer, learn_template(tokenizer, end_tokens, with_tools=True).reply, size, end_tokens)


def _written(write: Callable[[Calls], T], calls: Calls) -> tuple[T, bool]:
    """Returns what `write` makes of the calls, and whether their schemas are plain. If not, it runs within limits."""
    if are_plain_schemas(calls.schemas.values()):
        return write(calls), True
    return within_limits(write, calls, "tools"), False


def _forced(calls: Calls) -> tuple[Grammar, set[str]]:
    (lark, skipped), is_plain = _written(forced_grammar, calls)
    return Grammar(lark, is_plain), skipped


@dataclass
class OutputFormats:
    """For the prompts of one request."""

    response_format: Any
    tokenizer: Tokenizer | None
    vocab_size: int
    end_tokens: frozenset[int]  # the model's
    ignore_eos: bool = False
    budget: int | None = None  # of reasoning tokens

    @cached_property
    def _grammar(self) -> Grammar | None:
        with blaming("response_format"):
            return None if self.response_format is None else grammar_for(self.response_format)

    @cached_property
    def _none(self) -> Grammars:
        ends = frozenset() if self.ignore_eos else self.end_tokens
        own = self.tokenizer.eos_token_id if self.tokenizer else None
        return Grammars(self.vocab_size, ends or frozenset(() if own is None else [own]))

    @cached_property
    def _plain(self) -> GrammarMatcher | None:
        if self._grammar is None:
            return None
        with blaming("response_format"):
            vocabulary = grammar_vocabulary(require_tokenizer(self.tokenizer, "response_format"), self.vocab_size)
            return vocabulary.compile(self._grammar, "response_format", self._none.end_tokens)

    def for_text(self) -> OutputFormat:
        return OutputFormat(None, self._none._replace(start=[self._plain]) if self._plain else None)

    def for_chat(
        self, chat: Conversation, placeholders: Placeholders = NO_PLACEHOLDERS, renderer: Tokenizer | None = None
    ) -> tuple[RenderedChat, OutputFormat]:
        """The rendered prompt too. `renderer` has the chat template, if the tokenizer does not."""
        plain = self._plain
        tools = []
        use = ToolUse({})
        if chat.tools or chat.tool_choice:
            with blaming("tools"):
                tools = checked_tools(chat.tools)
            with blaming("tool_choice"):
                use = tool_use(tools, chat.tool_choice, chat.parallel_tool_calls)
        tokenizer = require_tokenizer(self.tokenizer, "chat")
        wish = chat.reasoning
        with blaming("messages"):
            prompt = render_chat(
                renderer or tokenizer, chat.messages, tools, chat.template_options, self.end_tokens, wish, placeholders
            )
        reply = prompt.reply
        is_strict = use.required or plain is not None
        if use.functions and not is_strict and not reply.is_readable:
            with blaming("tool_choice"):
                raise RequestError(
                    "tool_choice 'auto' is not supported with this model: the tool call format of its chat template "
                    "cannot be parsed. Use 'required', or name a function."
                )
        with blaming("tools"):
            formats = reply.calls[: reply.num_own] if use.required else reply.calls
            calls = Calls(formats if use.functions else (), argument_schemas(use, is_strict), use.parallel)
            if is_strict:
                calls = self._enforceable(calls, use)
            # White space after the reasoning is dropped, unless the format could begin with it.
            trims = use.required or not (plain and (plain.after(" ") or plain.after("\n")))
            grammars = self._strict(prompt, calls, use, trims) if is_strict else self._lazy(reply, calls, use)
        if self.budget is not None and reply.reasoning:
            closer = tokenizer.encode(reply.reasoning.closer, add_special_tokens=False)
            grammars = (grammars or self._none)._replace(budget=self.budget, closer=closer)
        is_fresh = prompt.prefill is None and not is_strict
        has_marks = any(reply.text_marks) if not is_strict else grammars is None or grammars.start != [plain]
        if not calls.schemas and not has_marks:
            return prompt, OutputFormat(None, grammars, is_fresh=is_fresh)
        flags = (prompt.in_reasoning, prompt.prefill is not None, is_strict, trims, use.required)
        marks = reply.marks if is_strict or calls.schemas else reply.text_marks
        shown = mark_tokens(tokenizer, marks, self.end_tokens)
        shown = {token: text for token, text in shown.items() if token in tokenizer.skipped}
        return prompt, OutputFormat(ParseOptions(reply, *calls, *flags), grammars, shown, is_fresh)

    def _compile(self, reply: ReplyFormat, grammar: Grammar, with_answer: bool = False) -> GrammarMatcher:
        vocabulary = reply_vocabulary(
            require_tokenizer(self.tokenizer, "chat"), reply, self.vocab_size, self.end_tokens
        )
        parts = {ANSWER: self._grammar} if with_answer and self._grammar else None
        return vocabulary.compile(grammar, "tools", self._none.end_tokens, parts)

    def _lazy(self, reply: ReplyFormat, calls: Calls, use: ToolUse) -> Grammars | None:
        """The model is free to call, so a request is served even if only the syntax, or nothing, can be enforced.

        The schemas of strict tools are never given up.
        """
        if not calls.schemas:
            return None
        strict = {name: calls.schemas[name] for name, function in use.functions.items() if function.get("strict")}
        fewest = dict.fromkeys(calls.schemas, ANY_ARGUMENTS) | strict
        for schemas in (calls.schemas, fewest):
            try:
                matcher = self._compile(reply, Grammar(*_written(lazy_grammar, calls._replace(schemas=schemas))))
            except RequestError:
                if strict and schemas is fewest:
                    raise
            else:
                return self._none._replace(calls=matcher, single_call=not calls.parallel, has_strict_tool=bool(strict))
        return None

    def _enforceable(self, calls: Calls, use: ToolUse) -> Calls:
        """A strict tool is called in JSON if the model's own notation cannot hold it to its schema."""
        strict = {name for name, function in use.functions.items() if function.get("strict")}
        if strict and strict & _forced(calls)[1]:
            return calls._replace(formats=[HERMES])
        return calls

    def _strict(self, prompt: RenderedChat, calls: Calls, use: ToolUse, trims: bool) -> Grammars:
        reply = prompt.reply
        forced = self._compile(reply, _forced(calls)[0]) if calls.schemas else None

        def choices(header: str, gap: bool) -> list[GrammarMatcher]:
            answer = None if use.required else self._plain
            if answer and (header or gap):
                answer = self._compile(reply, Grammar(answer_grammar(header, gap), is_plain=True), with_answer=True)
            return [*filter(None, (answer, forced))]

        start = [] if prompt.in_reasoning else choices("" if prompt.is_answering else reply.answer_header, gap=False)
        # Under a grammar, the model reasons only if the template has begun for it, or the request asks for it.
        may_reason = bool(start) and (prompt.wants_reasoning or bool(self.budget)) and not prompt.is_answering
        if may_reason and reply.reasoning:
            start.append(self._compile(reply, Grammar(opener_grammar(reply.reasoning.opener), is_plain=True)))
        after = choices(reply.answer_header, gap=trims) if prompt.in_reasoning or may_reason else []
        # Beside a format, a call that has opened can no longer become an answer.
        return self._none._replace(start=start, answer=after, calls=None if use.required else forced)
