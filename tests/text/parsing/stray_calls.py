"""Random replies in a family's format, whose calls lack their opening tags or stand in reasoning."""

import functools
import re
from itertools import pairwise

from compile_engine.text.chat.template import learn_template
from compile_engine.text.parsing.marks import atoms
from compile_engine.text.parsing.reply_parser import Parsed, ParseOptions, ReplyParser
from tests.text.speaking import ASK, Speaker, as_history, calls_of, tokenizer_of, tool
from tests.text.templates import FAMILIES

_TEXT = {"type": "string"}
_TOOLS = [tool("note", {"type": "object", "properties": {"text": _TEXT, "days": {"type": "integer"}}}), tool("time")]
_WORDS = ["the time", "a note", "x < y", "[1]", '{"a": 1}', "é🙂", "note(s)", "`time`", "call: me", "\n", "\n\n", "<b>"]
_FIRST_TAG = re.compile(r"^(?:<[^<>=]+>|\[[A-Z_]+\])")


@functools.cache
def speaker(name):
    return Speaker(tokenizer_of(FAMILIES[name]), FAMILIES[name].ends.split())


def _sentence(chance):
    return " ".join(["So", *chance.choices(_WORDS, k=chance.randrange(6)), "it is."])


def check_a_stray_call(chance, name):
    """Its calls are read, whole and streamed, and are taken back. What only looks like them stays as it is."""
    family = FAMILIES[name]
    reply = learn_template(speaker(name).tokenizer, speaker(name).ends, with_tools=True).reply
    calls = [("note", {"text": _sentence(chance), "days": 2}), ("note", {"text": "b"})][: chance.randint(1, 2)]
    is_unknown = chance.random() < 0.2
    if reply.calls[0].is_message or is_unknown:
        del calls[1:]
    functions = [{"name": "other" if is_unknown else called, "arguments": arguments} for called, arguments in calls]
    section = reply.calls[0].write(functions).strip()
    if is_unknown or chance.random() < 0.7:
        section = _FIRST_TAG.sub("", section).strip()
    sentence = _sentence(chance)
    body = f"{sentence}\n{section}"
    opener, _, closer = family.reasoning.partition("{reasoning}")
    place = chance.choice(["answer", "open reasoning", "closed reasoning"] if family.reasoning else ["answer"])
    script = {
        "answer": family.reasoning.format(reasoning="Hm.") + family.answer.format(text=body),
        "open reasoning": opener + body,
        "closed reasoning": opener + body + closer + family.answer.format(text="No."),
    }[place]
    if is_unknown or place == "closed reasoning":
        calls = []
    rest = sentence if calls else body
    expected = {
        "answer": ("Hm." if family.reasoning else "", rest, calls),
        "open reasoning": (rest, "", calls),
        "closed reasoning": (rest, "No.", calls),
    }[place]
    for stream in (False, True):
        out = speaker(name).say(script, tools=_TOOLS, options=family.options, stream=stream)
        assert (out.reasoning, out.text, calls_of(out)) == expected, script
        assert out.finish_reason == ("tool_calls" if calls else "stop")
    prompt = speaker(name).prompt([*ASK, *as_history(out), {"role": "user", "content": "Go on."}], _TOOLS)
    assert all(f"Result {call.index}." in prompt for call in out.calls)


def check_a_jumble(chance, name):
    """Parts of calls and of reasoning, in any order, are read alike however they are cut. No text is lost."""
    reply = learn_template(speaker(name).tokenizer, speaker(name).ends, with_tools=True).reply
    parts = []
    for _ in range(chance.randint(1, 5)):
        call = atoms(chance.choice(reply.calls).write([{"name": "note", "arguments": {"text": "b"}}]))
        start, end = chance.choice([0, 0, 1, 2, 3]), chance.choice([None, None, -1, -2, -3, -8])
        parts += [
            "".join(call[start:end]),
            chance.choice(["", " ", "\n", "```", "§.", "\n§", *(reply.reasoning or ())]),
        ]
    source = "".join(parts)
    schemas = {entry["function"]["name"]: entry["function"]["parameters"] for entry in _TOOLS}
    options = ParseOptions(reply, reply.calls, schemas, in_reasoning=bool(reply.reasoning) and chance.random() < 0.5)

    def read(cuts):
        parser, out = ReplyParser(options), Parsed()
        for start, end in pairwise(sorted({0, *cuts, len(source)})):
            parser.push(source[start:end], out, last=False)
        parser.push("", out, last=True)
        return out.reasoning, out.text, [(call.name, call.arguments) for call in out.calls]

    whole = read([])
    assert whole == read(range(len(source))) == read(chance.choices(range(len(source) + 1), k=5)), source
    if not reply.other_headers:  # which take any words
        assert ascii(whole).count("\\xa7") == source.count("§"), source
