"""This module gathers all that probes learn from a chat template."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from compile_engine.text.chat.adaptation import marker
from compile_engine.text.chat.reply_probing import TemplateHints, probe_reply
from compile_engine.text.chat.template_probing import SECOND_USER, USER, Prober
from compile_engine.text.chat.traits import Traits
from compile_engine.text.parsing.marks import ID, INDEX
from compile_engine.text.parsing.reply_format import ReplyFormat
from compile_engine.text.sandbox.template import ChatTemplate, Render

# The probes set these options themselves.
PROBED_OPTIONS = frozenset(
    {"add_generation_prompt", "continue_final_message", "enable_thinking", "thinking", "reasoning_effort"}
)
# Marks become regular expressions that every reply is searched for. Real ones are far within these
# limits.
_MAX_MARK_CHARS = 512
_MAX_IDS_IN_A_MARK = 2


class LearnedTemplate(NamedTuple):
    traits: Traits
    reply: ReplyFormat
    cuts_answers: bool  # It drops an earlier answer's text up to the reasoning's closer.
    cuts_switches: bool  # It removes /think from a message, wherever that stands.


def probe_template(
    template: ChatTemplate,
    end_tokens: Collection[int],
    options: Mapping[str, Any],
) -> LearnedTemplate:
    """Runs all probes. For an adapter's template, they run in a sandbox process."""
    tokenizer = template.tokenizer
    added_tokens = tokenizer.added_tokens_decoder
    end_ids = {*end_tokens, tokenizer.eos_token_id}
    hints = TemplateHints(
        source=str(template.source),
        added_tokens={token.content: token.special for token in added_tokens.values()},
        end_tokens=[token.content for token_id, token in added_tokens.items() if token_id in end_ids],
        response_template=tokenizer.response_template,
    )
    return template.probe(partial(_learn, hints), options)


def _learn(hints: TemplateHints, render: Render) -> LearnedTemplate:
    prober = Prober(render)
    reply = _with_usable_marks(probe_reply(prober, hints))
    return LearnedTemplate(
        traits=prober.traits,
        reply=reply,
        cuts_answers=_cuts_answers(prober, reply),
        cuts_switches=_cuts_switches(prober),
    )


def _cuts_answers(prober: Prober, reply: ReplyFormat) -> bool:
    closer = reply.reasoning.closer if reply.reasoning else ""
    answer = {"role": "assistant", "content": marker("before") + closer + marker("after")}
    return marker("before") not in prober.text([USER, answer, SECOND_USER])


def _cuts_switches(prober: Prober) -> bool:
    path = f"{marker('path')}/thinking"
    text = prober.text([{"role": role, "content": path} for role in ("system", "user")])
    return text.count(path) < text.count(marker("path"))


def _with_usable_marks(reply: ReplyFormat) -> ReplyFormat:
    # A template may end every chat with a long instruction, which only looks like a separator.
    reply = replace(reply, separators=tuple(filter(_is_usable, reply.separators)))
    if all(map(_is_usable, reply.marks)):
        return reply
    return ReplyFormat(is_readable=False)


def _is_usable(mark: str) -> bool:
    return len(mark) <= _MAX_MARK_CHARS and mark.count(ID) + mark.count(INDEX) <= _MAX_IDS_IN_A_MARK
