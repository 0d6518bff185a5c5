"""No call is lost: not without its opening tag, not in open reasoning, and not where the template's probes fail."""

import random

import pytest

from compile_engine import RequestError
from tests.text.parsing.stray_calls import check_a_jumble, check_a_stray_call
from tests.text.speaking import ASK, Speaker, as_history, byte_tokenizer, calls_of, tool
from tests.text.templates import FAMILIES

TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
NEEDS_A_SYSTEM_MESSAGE = "{% if messages[0].role != 'system' %}{{ raise_exception('system') }}{% endif %}"
TIME = '{"name": "time", "arguments": {}}'


def template(calls, before=TOOLS, shown_if="true"):
    each = f"{{% for c in m.tool_calls or [] if {shown_if} %}}{calls}{{% endfor %}}"
    return f"{before}{{% for m in messages %}}<{{{{ m.role }}}}>{{{{ m.content }}}}{each}</s>{{% endfor %}}<assistant>"


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_without_their_opening_tag_or_in_reasoning(name):
    for seed in range(6):
        check_a_stray_call(random.Random(f"{name} {seed}"), name)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_jumble_of_marks_is_read_alike_however_it_is_cut(name):
    for seed in range(30):
        check_a_jumble(random.Random(f"{name} {seed}"), name)


LISTED = "[TOOL_CALLS][{{ c.function | tojson }}]"
NEVER = "c.type == 'native'"  # which no probe is


@pytest.mark.parametrize(
    ("source", "script"),
    [
        (template(LISTED).replace("</s>", "").removesuffix("<assistant>"), f"[TOOL_CALLS][{TIME}]"),
        (template(LISTED, shown_if=NEVER), f"[TOOL_CALLS][{TIME}]"),
        (template(LISTED, "", NEVER), f"[TOOL_CALLS][{TIME}]"),
        (template(LISTED, NEEDS_A_SYSTEM_MESSAGE + TOOLS), f"[TOOL_CALLS][{TIME}]"),
        (
            template("<tool_call><function={{ c.function.name }}>", "", NEVER),
            "<tool_call><function=time></function></tool_call>",
        ),
        (template("", "<|start_header_id|>"), f"<|python_tag|>{TIME}"),
        (template("", TOOLS + '{{ \'Call <do>{"name": ..., "arguments": ...}</do>\' if tools }}'), f"<do>{TIME}</do>"),
        (template("Action: {{ c.function | tojson }}", ""), f"\nAction: {TIME}"),
    ],
    ids=["no turn ends", "hidden", "hidden, no tools", "raises", "XML", "Llama", "instructed", "no tag, no tools"],
)
def test_calls_of_a_template_whose_probes_fail(source, script):
    speaker = Speaker(byte_tokenizer(source, ["[TOOL_CALLS]", "<|python_tag|>"]))
    messages = [{"role": "system", "content": "Be brief."}, *ASK]
    out = speaker.say(f"Wait.{script}", messages=messages)
    assert (out.text, calls_of(out)) == ("Wait.", [("time", {})])
    assert "Result 0." in speaker.prompt([*messages, *as_history(out)])


@pytest.mark.parametrize(
    "source",
    [
        template("<do>{{ c.function.name }} {{ c.function.arguments | tojson }}", shown_if=NEVER),
        template("<do>{{ c.function.name }}"),
        template("<do>{{ c.function.arguments.values() | join }} to {{ c.function.name }}", ""),
        template("<do>{{ c.function.arguments | tojson }} to {{ c.function.name }}", "<|start_header_id|>" + TOOLS),
        template("", TOOLS + "{{ 'To call one, write DO and its name.' if tools }}"),
        template("<" + "a" * 600 + ">{{ c.function | tojson }}"),
    ],
    ids=["hidden", "only names", "no tools", "another family's tag", "instructed", "a huge mark"],
)
def test_auto_is_refused_where_calls_cannot_be_read(source):
    speaker = Speaker(byte_tokenizer(source))
    with pytest.raises(RequestError, match="tool_choice 'auto' is not supported"):
        speaker.say("Hello.")
    forced = speaker.babble(random.Random(0), tools=[tool("time")], tool_choice="required", parallel=False)
    assert calls_of(forced) == [("time", {})]
