"""Tries a folder of real chat templates: `python -m tests.text.holding FOLDER`.

A template comes without its tokenizer, so its tags are taken for special tokens, and the usual ones for end tokens.
"""

import random
import re
import sys
from pathlib import Path

from compile_engine.text.chat.template import learn_template
from compile_engine.text.parsing.marks import common_prefix
from tests.text.speaking import ASK, Speaker, as_history, byte_tokenizer, calls_of, tool

_ENDS = re.compile(
    r"<[|｜](?:ifm\|)?(?:im_end|eot|eo[tm]_id|end.of.(?:text|sentence|msg)|END_OF_TURN_TOKEN|return|calls?|role_end|"  # noqa: RUF001
    r"message_sep|assistant_end|observation|content_model_end_sampling|tool_response)[|｜]?>|"  # noqa: RUF001
    r"<turn\|>|<end_of_\w+>|<seed:eos>|<SPECIAL_12>|\[e~\[|</assistant>|<sep>|<.hy_eos:\w+.>"
)
_FIRST_TAG = re.compile(r"^(?:<[^<>=]+>|\[[A-Z_]+\])")
_TEXT = {"type": "string", "description": "It."}
_PROPERTIES = {"port": _TEXT | {"enum": ["Brest", "Cork"]}, "days": _TEXT | {"type": "integer"}, "note": _TEXT}
_TOOLS = [tool("tide", {"type": "object", "properties": _PROPERTIES, "required": ["port"]})]
_ARGUMENTS = {"days": 2, "note": "a b", "port": "Cork"}


def _call(id, note):
    return {"id": id, "type": "function", "function": {"name": "tide", "arguments": _ARGUMENTS | {"note": note}}}


_LOOP = [
    {"role": "system", "content": "Text0."},
    {"role": "developer", "content": "Text1."},
    {"role": "user", "content": "Text2."},
    {
        "role": "assistant",
        "content": "Text3.",
        "reasoning": "Hm.",
        "tool_calls": [_call("a", "Text4."), _call("b", "Text5.")],
    },
    {"role": "tool", "tool_call_id": "a", "content": "Text6."},
    {"role": "tool", "tool_call_id": "b", "content": "Text7."},
    {"role": "user", "content": "Text8."},
    {"role": "assistant", "content": "Text9."},
    {"role": "system", "content": "Text10."},
    {"role": "user", "content": "Text11."},
]


def check(template):
    """Returns what it could not try."""
    shown = template + Speaker(byte_tokenizer(template)).prompt(_LOOP, _TOOLS)
    ends = ["</s>", *dict.fromkeys(_ENDS.findall(shown))]
    tags = re.findall(r"<[|｜][^<>\s'+]+>|<[^<>\s'+]+[|｜]>|\[/?[A-Z_]{4,}\]", shown)  # noqa: RUF001
    speaker = Speaker(byte_tokenizer(template, sorted({*tags, *ends})), ends)
    for length, count in ((3, 3), (6, 8), (7, 9), (10, 12)):
        prompt = speaker.prompt(_LOOP[:length], _TOOLS)
        assert all(f"Text{i}." in prompt for i in range(count)), "text is lost"
    forced = speaker.babble(random.Random(0), tools=[tool("time")], tool_choice="required", parallel=False, budget=0)
    assert calls_of(forced) == [("time", {})], "a forced call fails"
    assert "Result 0." in speaker.prompt([*ASK, *as_history(forced)], _TOOLS)
    traits = learn_template(speaker.tokenizer, speaker.ends, with_tools=True).traits
    options = dict.fromkeys(traits.reasoning_switches, True)
    if traits.takes_effort:
        options["reasoning_effort"] = _effort(template)
    # What the template writes for a reply is what its model would write.
    for reply in ({"content": "It is 4."}, {"tool_calls": [_call("a", "a b")]})[: 1 + traits.shows_calls]:
        start = speaker.prompt(ASK, _TOOLS, **options).rpartition("tide?")[2]
        turn = [*ASK, {"role": "assistant", "reasoning": "Hm.", **reply}]
        whole = speaker.prompt(turn, _TOOLS, add_generation_prompt=False, **options).rpartition("tide?")[2]
        script = _ENDS.split(whole.removeprefix(common_prefix(start, whole)).replace("</s>", "<sep>"))[0]
        script = script.partition("<|START_OF_TURN_TOKEN|>")[0]  # Command R+ writes no end token after a call
        out = speaker.say(script, tools=_TOOLS, options=options, stream=True)
        if out.reasoning and "Hm." not in script:  # the prompt opens reasoning, and the template never writes it
            closer = learn_template(speaker.tokenizer, speaker.ends, True).reply.reasoning.closer
            out = speaker.say(f"Hm.{closer}{script}", tools=_TOOLS, options=options, stream=True)
        calls = [("tide", _ARGUMENTS)] * ("tool_calls" in reply)
        found = (out.text.strip(), calls_of(out), out.reasoning or "Hm.")
        assert found == (reply.get("content", ""), calls, "Hm."), f"{script!r} is read as {found}"
        if calls:
            _check_stray_calls(speaker, options, script, calls)
    return "" if traits.shows_calls else " (it shows no calls)"


def _effort(template):
    """Templates refuse the levels that they do not know."""
    return "xhigh" if "xhigh" in template else "high"


def _check_stray_calls(speaker, options, script, calls):
    """The same call after a sentence, without its first tag, and in reasoning that is closed or is not."""
    reply = learn_template(speaker.tokenizer, speaker.ends, True).reply
    opener, closer = reply.reasoning or ("", "")
    call = (
        script.partition("Hm.")[2].strip().removeprefix(closer.strip()).strip() if "Hm." in script else script.strip()
    )
    call = call.removeprefix(opener).strip().removeprefix(closer.strip()).strip()
    is_open = opener and speaker.prompt(ASK, _TOOLS, **options).rstrip().endswith(opener)
    thought = "Hm.\n" if is_open else f"{opener}Hm.\n"
    start = f"{thought}{closer}" * bool(opener) + reply.header
    start += f"Wait.\n{reply.calls[0].glue.strip(' ;')}"
    cases = {start + call: calls, start + _FIRST_TAG.sub("", call): calls}
    if opener and closer.strip() not in call:
        cases |= {thought + call: calls, f"{thought}{call}{closer}{reply.header}No.": []}
    for text, expected in cases.items():
        out = speaker.say(text, tools=_TOOLS, options=options, stream=True)
        assert calls_of(out) == expected and "tide" not in out.text, f"{text!r} is read as {out}"


def main():
    files, held = sorted(Path(sys.argv[1]).glob("*.jinja")), 0
    for file in files:
        try:
            print(f"{file.stem}: holds{check(file.read_text())}")
            held += 1
        except (AssertionError, ValueError) as error:
            print(f"{file.stem}: FAILS: {error}")
    print(f"{held} of {len(files)} hold.")


if __name__ == "__main__":
    main()
