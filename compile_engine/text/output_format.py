"""This module decides a completion's format: the grammars that constrain it, and its parser's options."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from compile_engine.errors import RequestError
from compile_engine.text.chat.conversation import Conversation
from compile_engine.text.chat.template import (
    NO_PLACEHOLDERS,
    Placeholders,
    RenderedChat,
    learn_template,
    render_chat,
)
from compile_engine.text.chat.tools import (
    ANY_ARGUMENTS,
    ToolUse,
    argument_schemas,
    checked_tools,
    tool_use,
)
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
from compile_engine.text.grammar.response_format import Grammar, grammar_for
from compile_engine.text.parsing.known_formats import HERMES
from compile_engine.text.parsing.reply_format import ReplyFormat
from compile_engine.text.parsing.reply_parser import ParseOptions
from compile_engine.text.tokenizer import Tokenizer, require_tokenizer
from compile_engine.validation import blaming


class OutputFormat(NamedTuple):
    """An OutputFormat holds for all choices of one prompt. The default is free text."""

    parsing: ParseOptions | None = None
    grammars: Grammars | None = None
    shown: Mapping[int, str] = {}  # The parser needs to see these special tokens.
    # The completion begins a new text, whose first word has no space before it.
    is_fresh: bool = False

    @property
    def is_strict(self) -> bool:
        return bool(self.grammars and (self.grammars.start or self.grammars.answer))


def prepare_for_grammars(tokenizer: Tokenizer, size: int, end_tokens: frozenset[int]) -> None:
    """Builds the token tables now.

    The first request with a format or tools would pause every stream for that.
    """
    with suppress(RequestError):
        grammar_vocabulary(tokenizer, size)
        reply = learn_template(tokenizer, end_tokens, with_tools=True).reply
        _reply_vocabulary(tokenizer, reply, size, end_tokens)


def _reply_vocabulary(
    tokenizer: Tokenizer,
    reply: ReplyFormat,
    size: int,
    end_tokens: frozenset[int],
) -> Vocabulary:
    """Returns the vocabulary in which the reply's marks are text."""
    # llguidance takes some ordinary added tokens for special ones, because of their brackets.
    ordinary_tokens = tokenizer.added_tokens.keys() - tokenizer.skipped - end_tokens
    mark_tokens = _tokens_in_marks(tokenizer, reply.marks, end_tokens)
    return grammar_vocabulary(tokenizer, size, as_text=[*ordinary_tokens, *mark_tokens])


def _tokens_in_marks(
    tokenizer: Tokenizer,
    marks: Iterable[str],
    end_tokens: frozenset[int],
) -> dict[int, str]:
    """Returns the added tokens that these marks are made of, by id."""
    all_marks = "\0".join(marks)
    return {
        token_id: text
        for token_id, text in tokenizer.added_tokens.items()
        if text in all_marks and token_id not in end_tokens
    }


@dataclass
class OutputFormats:
    """An OutputFormats makes the format of each prompt of one request.

    They share its `response_format`.
    """

    response_format: Any
    tokenizer: Tokenizer | None
    vocab_size: int
    end_tokens: frozenset[int]  # These are the model's, and not the request's stop tokens.
    ignore_eos: bool = False
    budget: int | None = None  # It counts reasoning tokens.

    def for_text(self) -> OutputFormat:
        if self._format_matcher is None:
            return OutputFormat()
        return OutputFormat(grammars=self._no_grammars._replace(start=[self._format_matcher]))

    def for_chat(
        self,
        chat: Conversation,
        placeholders: Placeholders = NO_PLACEHOLDERS,
        renderer: Tokenizer | None = None,
    ) -> tuple[RenderedChat, OutputFormat]:
        """Returns a chat's prompt and its format.

        `renderer` has the chat template, if the tokenizer does not.
        """
        has_format = self._format_matcher is not None
        tools = []
        use = ToolUse(functions={})
        if chat.tools or chat.tool_choice:
            with blaming("tools"):
                tools = checked_tools(chat.tools)
            with blaming("tool_choice"):
                use = tool_use(tools, chat.tool_choice, chat.parallel_tool_calls)
        tokenizer = require_tokenizer(self.tokenizer, "chat")
        with blaming("messages"):
            prompt = render_chat(
                renderer or tokenizer,
                chat.messages,
                tools,
                template_options=chat.template_options,
                end_tokens=self.end_tokens,
                reasoning=chat.reasoning,
                placeholders=placeholders,
            )
        is_strict = use.required or has_format
        return prompt, self._reply_format(tokenizer, prompt, use, is_strict)

    def _reply_format(
        self,
        tokenizer: Tokenizer,
        prompt: RenderedChat,
        use: ToolUse,
        is_strict: bool,
    ) -> OutputFormat:
        """Returns a reply's format. If `is_strict`, a grammar holds all but its reasoning."""
        reply = prompt.reply
        calls = self._allowed_calls(reply, use, is_strict)
        with blaming("tools"):
            # White space after the reasoning is dropped, unless the format could begin with it.
            trims = use.required or not self._format_may_begin_with_space()
            if is_strict:
                grammars: Grammars | None = self._strict_grammars(prompt, calls, use, trims)
            else:
                grammars = self._lazy_grammars(reply, calls, use)
        if self.budget is not None and reply.reasoning:
            closer = tokenizer.encode(reply.reasoning.closer, add_special_tokens=False)
            grammars = (grammars or self._no_grammars)._replace(budget=self.budget, closer=closer)

        is_fresh = prompt.prefill is None and not is_strict
        has_marks = any(reply.text_marks)
        if is_strict and grammars:
            # If the format's own grammar holds from the first token on, the reply is only the
            # answer.
            has_marks = grammars.start != [self._format_matcher]
        if not calls.schemas and not has_marks:
            return OutputFormat(grammars=grammars, is_fresh=is_fresh)

        parsing = ParseOptions(
            reply=reply,
            formats=calls.formats,
            schemas=calls.schemas,
            parallel=calls.parallel,
            in_reasoning=prompt.in_reasoning,
            prefilled=prompt.prefill is not None,
            constrained=is_strict,
            trims=trims,
            forced=use.required,
        )
        marks = reply.marks if is_strict or calls.schemas else reply.text_marks
        mark_tokens = _tokens_in_marks(tokenizer, marks, self.end_tokens)
        shown = {token_id: text for token_id, text in mark_tokens.items() if token_id in tokenizer.skipped}
        return OutputFormat(parsing=parsing, grammars=grammars, shown=shown, is_fresh=is_fresh)

    @cached_property
    def _format_grammar(self) -> Grammar | None:
        if self.response_format is None:
            return None
        with blaming("response_format"):
            return grammar_for(self.response_format)

    @cached_property
    def _format_matcher(self) -> GrammarMatcher | None:
        if self._format_grammar is None:
            return None
        with blaming("response_format"):
            tokenizer = require_tokenizer(self.tokenizer, "response_format")
            vocabulary = grammar_vocabulary(tokenizer, self.vocab_size)
            return vocabulary.compile(self._format_grammar, "response_format", self._no_grammars.end_tokens)

    def _format_may_begin_with_space(self) -> bool:
        matcher = self._format_matcher
        return matcher is not None and bool(matcher.after(" ") or matcher.after("\n"))

    @cached_property
    def _no_grammars(self) -> Grammars:
        """Returns a record with only the vocabulary's size and the tokens that end a grammar."""
        end_tokens = frozenset[int]() if self.ignore_eos else self.end_tokens
        if not end_tokens and self.tokenizer and self.tokenizer.eos_token_id is not None:
            end_tokens = frozenset([self.tokenizer.eos_token_id])
        return Grammars(self.vocab_size, end_tokens)

    def _allowed_calls(self, reply: ReplyFormat, use: ToolUse, is_strict: bool) -> Calls:
        if not use.functions:
            return Calls(formats=(), schemas={}, parallel=use.parallel)
        if not is_strict and not reply.is_readable:
            with blaming("tool_choice"):
                raise RequestError(
                    "tool_choice 'auto' is not supported with this model: the tool call format of its chat template "
                    "cannot be parsed. Use 'required', or name a function."
                )
        formats = reply.calls[: reply.num_native] if use.required else reply.calls
        with blaming("tools"):
            calls = Calls(formats=formats, schemas=argument_schemas(use, is_strict), parallel=use.parallel)
            # A strict tool is called in JSON if the model's own notation cannot hold it to its
            # schema.
            if is_strict and use.strict_names:
                inexact_names = forced_grammar(calls).inexact_names
                if inexact_names.intersection(use.strict_names):
                    return calls._replace(formats=[HERMES])
        return calls

    def _compile(self, reply: ReplyFormat, grammar: Grammar, with_answer: bool = False) -> GrammarMatcher:
        tokenizer = require_tokenizer(self.tokenizer, "chat")
        vocabulary = _reply_vocabulary(tokenizer, reply, self.vocab_size, self.end_tokens)
        parts = None
        if with_answer and self._format_grammar:
            parts = {ANSWER: self._format_grammar}
        return vocabulary.compile(grammar, "tools", self._no_grammars.end_tokens, parts)

    def _lazy_grammars(self, reply: ReplyFormat, calls: Calls, use: ToolUse) -> Grammars | None:
        """Returns the grammar that holds a call once the model has opened one.

        The model is free not to call, so the request is served even if only the syntax, or nothing,
        can be enforced. The schemas of strict tools are never given up.
        """
        if not calls.schemas:
            return None
        strict_schemas = {name: calls.schemas[name] for name in use.strict_names}
        fallback_schemas = dict.fromkeys(calls.schemas, ANY_ARGUMENTS) | strict_schemas
        for schemas in (calls.schemas, fallback_schemas):
            try:
                matcher = self._compile(reply, lazy_grammar(calls._replace(schemas=schemas)))
            except RequestError:
                if strict_schemas and schemas is fallback_schemas:
                    raise
            else:
                return self._no_grammars._replace(
                    calls=matcher, single_call=not calls.parallel, has_strict_tool=bool(strict_schemas)
                )
        return None

    def _strict_grammars(self, prompt: RenderedChat, calls: Calls, use: ToolUse, trims: bool) -> Grammars:
        """Returns the grammars that hold a reply to an answer in the format, or to calls."""
        reply = prompt.reply
        call_matcher = None
        if calls.schemas:
            call_matcher = self._compile(reply, forced_grammar(calls).grammar)

        def alternatives(header: str, with_gap: bool) -> list[GrammarMatcher]:
            answer_matcher = None if use.required else self._format_matcher
            if answer_matcher and (header or with_gap):
                answer_matcher = self._compile(reply, answer_grammar(header, with_gap), with_answer=True)
            return [matcher for matcher in (answer_matcher, call_matcher) if matcher]

        at_start = []
        if not prompt.in_reasoning:
            at_start = alternatives("" if prompt.is_answering else reply.answer_header, with_gap=False)
        # Under a grammar, the model reasons only if the template has begun for it, or the request
        # asks for it.
        is_asked = prompt.wants_reasoning or bool(self.budget)
        may_reason = bool(at_start) and is_asked and not prompt.is_answering
        if may_reason and reply.reasoning:
            at_start.append(self._compile(reply, opener_grammar(reply.reasoning.opener)))
        after_reasoning = []
        if prompt.in_reasoning or may_reason:
            after_reasoning = alternatives(reply.answer_header, with_gap=trims)
        # Beside a format, a call that has opened can no longer become an answer.
        after_opening = None if use.required else call_matcher
        return self._no_grammars._replace(start=at_start, answer=after_reasoning, calls=after_opening)
