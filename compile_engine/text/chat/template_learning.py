"""All that is learned from a chat template by probing it. For an adapter's template, this runs in the sandbox."""

from dataclasses import replace
from typing import NamedTuple

from compile_engine.text.chat.adaptation import Traits
from compile_engine.text.chat.reply_probing import TemplateHints, probe_reply
from compile_engine.text.chat.template_probing import AGAIN, USER, Prober, Render, marker
from compile_engine.text.parsing.marks import ID, INDEX
from compile_engine.text.parsing.reply_format import ReplyFormat

# Marks become regular expressions that every reply is searched for. Real ones are far within these bounds.
_MAX_MARK_CHARS = 512
_MAX_IDS_IN_A_MARK = 2


class Learned(NamedTuple):
    traits: Traits
    reply: ReplyFormat
    cuts_answers: bool  # it drops an earlier answer's text up to the reasoning's closer
    cuts_switches: bool  # it removes /think from a message, wherever that stands


def learn(checkpoint: TemplateHints, render: Render) -> Learned:
    prober = Prober(render)
    reply = _with_usable_marks(probe_reply(prober, checkpoint))
    closer = reply.reasoning.closer if reply.reasoning else ""
    answer = {"role": "assistant", "content": marker("before") + closer + marker("after")}
    cuts_answers = marker("before") not in (prober.text([USER, answer, AGAIN]) or "")
    path = f"{marker('path')}/thinking"
    text = prober.text([{"role": role, "content": path} for role in ("system", "user")]) or ""
    return Learned(prober.traits, reply, cuts_answers, text.count(path) < text.count(marker("path")))


def _with_usable_marks(reply: ReplyFormat) -> ReplyFormat:
    # A template may end every chat with a long instruction, which looks like a separator and is none.
    reply = replace(reply, separators=tuple(filter(_is_usable, reply.separators)))
    if all(map(_is_usable, reply.marks)):
        return reply
    return ReplyFormat(is_readable=False)


def _is_usable(mark: str) -> bool:
    return len(mark) <= _MAX_MARK_CHARS and mark.count(ID) + mark.count(INDEX) <= _MAX_IDS_IN_A_MARK
