"""Chat templates in each tool call format, cut down to what tells them apart."""

# ruff: noqa: E501

import json
from collections.abc import Mapping
from typing import NamedTuple

_CALLS = (
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
)


def _template(instruction, ending=""):
    turns = f"{{% for m in messages %}}{{{{ m.role }}}}: {{{{ m.content }}}}{_CALLS}\n{{% endfor %}}"
    return f"{{% if tools %}}{instruction} {{{{ tools | tojson }}}}{{% endif %}}{turns}assistant:{ending}"


HERMES = _template("Call inside <tool_call></tool_call>. Think inside <think></think>.")
LLAMA = _template("<|start_header_id|>Answer with JSON.")
MISTRAL = _template("Begin calls with [TOOL_CALLS].")
THINKS_FIRST = _template("<tool_call>", " <think>\n")


class Family(NamedTuple):
    """A stand-in with a family's traits, and what its model writes for REASONING, TEXT and the two CALLS."""

    template: str
    calls: str
    answer: str = "{text}"
    reasoning: str = ""
    special: str = ""  # its special tokens, which are not end tokens
    ends: str = "</s>"
    options: Mapping = {}  # that turn its reasoning on


TEXT, REASONING = "It is <b>4</b>.", "Hm, a < b."
NOTE = 'a "b" </tool_call> \\ é\n  c </parameter> d\n'
CALLS = [("tide", {"days": 2, "note": NOTE, "port": "Cork", "spots": [{"at": 0.5, "wet": True}]}), ("time", {})]
_JSON = json.dumps(CALLS[0][1])
_SPOTS = json.dumps(CALLS[0][1]["spots"])
_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_EACH = "{% for c in m.tool_calls or [] %}"
_MEMBERS = "{% for k, v in c.function.arguments.items() %}"
_RAW = "{{ v if v is string else v | tojson }}"
_IN_TURN = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('take turns') }}{% endif %}{% endfor %}"
)


def _chat(calls, before=_TOOLS, think="", content="{{ m.content }}", opens=""):
    turns = f"{{% for m in messages %}}<|turn|>{{{{ m.role }}}}\n{think}{content}{calls}</s>{{% endfor %}}"
    return f"{before}{turns}{{% if add_generation_prompt %}}<|turn|>assistant\n{opens}{{% endif %}}"


def _xml(member, **arguments):
    return "".join(member.format(k, v) for k, v in (CALLS[0][1] | {"spots": _SPOTS} | arguments).items())


_HERMES = (
    _EACH
    + '\n<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
)
_HERMES_CALLS = f'<tool_call>\n{{"name": "tide", "arguments": {_JSON}}}\n</tool_call>\n<tool_call>\n{{"name": "time", "arguments": {{}}}}\n</tool_call>'
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
FAMILIES = {
    # It keeps reasoning only after the last question, and cuts earlier answers at the closer.
    "Hermes": Family(
        _chat(
            _HERMES,
            think="{% if not messages[loop.index :] | selectattr('role', 'eq', 'user') | list %}"
            + _THINK
            + "{% endif %}",
            content="{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}",
            opens="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        ),
        _HERMES_CALLS,
        reasoning="<think>\n{reasoning}\n</think>\n\n",
        options={"enable_thinking": True},
    ),
    # Its prompt opens the reasoning, and it takes one system message, at the start.
    "Qwen XML": Family(
        _chat(
            _EACH
            + "\n<tool_call>\n<function={{ c.function.name }}>\n"
            + _MEMBERS
            + "<parameter={{ k }}>\n"
            + _RAW
            + "\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}",
            _TOOLS
            + "{% for m in messages[1:] if m.role in ('system', 'developer') %}{{ raise_exception('late') }}{% endfor %}",
            _THINK,
            opens="<think>\n",
        ),
        "<tool_call>\n<function=tide>\n"
        + _xml("<parameter={}>\n{}\n</parameter>\n")
        + "</function>\n</tool_call>\n<tool_call>\n<function=time>\n</function>\n</tool_call>",
        reasoning="{reasoning}\n</think>\n\n",
    ),
    "GLM": Family(
        _chat(
            _EACH
            + "<tool_call>{{ c.function.name }}"
            + _MEMBERS
            + "<arg_key>{{ k }}</arg_key><arg_value>"
            + _RAW
            + "</arg_value>{% endfor %}</tool_call>{% endfor %}"
        ),
        "<tool_call>tide"
        + _xml("<arg_key>{}</arg_key><arg_value>{}</arg_value>")
        + "</tool_call><tool_call>time</tool_call>",
        special="<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "typed XML": Family(
        _chat(
            "{% if m.tool_calls %}<calls>"
            + _EACH
            + '<invoke name="{{ c.function.name }}">'
            + _MEMBERS
            + '<arg name="{{ k }}" string="{{ (v is string) | tojson }}">'
            + _RAW
            + "</arg>{% endfor %}</invoke>{% endfor %}</calls>{% endif %}"
        ),
        '<calls><invoke name="tide"><arg name="days" string="false">2</arg>'
        f'<arg name="note" string="true">{NOTE}</arg><arg name="port" string="true">Cork</arg>'
        f'<arg name="spots" string="false">{_SPOTS}</arg></invoke><invoke name="time"></invoke></calls>',
    ),
    "Gemma 4": Family(
        _chat(
            _EACH + "<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>{% endfor %}",
            _GEMMA_VALUE + "{% if enable_thinking %}<|think|>{% endif %}" + _TOOLS,
            "{% if m.reasoning and m.tool_calls %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
        ),
        f'<|tool_call>call:tide{{days:2,note:<|"|>{NOTE}<|"|>,port:<|"|>Cork<|"|>,spots:[{{at:0.5,wet:true}}]}}'
        "<tool_call|><|tool_call>call:time{}<tool_call|>",
        reasoning="<|channel>thought\n{reasoning}<channel|>",
        special='<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|think|>',
        options={"enable_thinking": True},
    ),
    # It shows a message's first call only, and no text beside it.
    "harmony": Family(
        _TOOLS + "Effort: {{ reasoning_effort or 'medium' }}{% for m in messages %}{% if m.thinking %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}<|start|>{{ m.role }}"
        "{% if m.tool_calls %} to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
        "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>{% else %}"
        "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{_JSON}",
        "<|channel|>final<|message|>{text}",
        "<|channel|>analysis<|message|>{reasoning}<|end|><|start|>assistant",
        "<|start|> <|channel|> <|message|> <|end|> <|constrain|>",
        "<|call|> </s>",
        {"reasoning_effort": "low"},
    ),
    "headers": Family(
        _chat(
            "{% if m.tool_calls %}<|act|>[" + _EACH + '{"id": "{{ loop.index0 }}", "tool": "{{ c.function.name }}", '
            "\"input\": {{ c.function.arguments | tojson }}}{{ '' if loop.last else ', ' }}{% endfor %}]<|/act|>{% endif %}",
            think="{% if m.reasoning_content %}<|mull|>{{ m.reasoning_content }}<|/mull|>{% endif %}",
            content="{{ '<|say|>' ~ m.content ~ '<|/say|>' if m.role == 'assistant' and m.content else m.content }}",
        ),
        f'<|act|>[{{"id": "0", "tool": "tide", "input": {_JSON}}}, {{"id": "1", "tool": "time", "input": {{}}}}]<|/act|>',
        "<|say|>{text}",
        "<|mull|>{reasoning}<|/mull|>",
        "<|act|> <|/act|> <|mull|> <|/mull|> <|say|> <|/say|>",
        options={"enable_thinking": True},
    ),
    # It has no place for tools, and joins arguments to a string.
    "DeepSeek": Family(
        _chat(
            "{% if m.tool_calls %}<|calls|>" + _EACH + "<|call|>function<|sep|>{{ c.function.name }}\n```json\n"
            "{{ '' + c.function.arguments }}\n```<|/call|>{% endfor %}<|/calls|>{% endif %}",
            before="",
        ),
        f"<|calls|><|call|>function<|sep|>tide\n```json\n{_JSON}\n```<|/call|>"
        "<|call|>function<|sep|>time\n```json\n{}\n```<|/call|><|/calls|>",
        special="<|calls|> <|/calls|> <|call|> <|/call|> <|sep|>",
    ),
    # A call's id is all that names its function.
    "Kimi": Family(
        _chat(
            "{% if m.tool_calls %}<|section|>" + _EACH + "<|call|>{{ c.id }}<|args|>{{ c.function.arguments | tojson }}"
            "<|/call|>{% endfor %}<|/section|>{% endif %}{{ m.tool_call_id }}"
        ),
        f"<|section|><|call|>functions.tide:0<|args|>{_JSON}<|/call|><|call|>functions.time:1<|args|>{{}}<|/call|><|/section|>",
        special="<|section|> <|/section|> <|call|> <|/call|> <|args|>",
    ),
    # Ids have nine characters, turns alternate, and an answer may not be empty.
    "Mistral": Family(
        _chat(
            _EACH + "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}[TOOL_CALLS]{{ c.function.name }}"
            "[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
            _TOOLS + _IN_TURN,
            content="{% if not m.tool_calls %}{{ m.content or (m.role == 'assistant' and raise_exception('empty')) or '' }}{% endif %}",
        ),
        f"[TOOL_CALLS]tide[ARGS]{_JSON}[TOOL_CALLS]time[CALL_ID]a1b2c3d4e[ARGS]{{}}",
        special="[TOOL_CALLS] [ARGS] [CALL_ID]",
    ),
    "Llama 3": Family(
        _chat(
            "{% if m.tool_calls %}{% if m.tool_calls[1:] %}{{ raise_exception('one call') }}{% endif %}"
            '{"name": "{{ m.tool_calls[0].function.name }}", "parameters": {{ m.tool_calls[0].function.arguments | tojson }}}{% endif %}',
            "<|start_header_id|>" + _TOOLS,
            content="{{ '' if m.tool_calls else m.content }}",
        ),
        f'<|python_tag|>{{"name": "tide", "parameters": {_JSON}}}; {{"type": "function", "name": "time", "parameters": {{}}}}',
        special="<|start_header_id|> <|python_tag|>",
    ),
    "Python list": Family(
        _chat(
            "{% if m.tool_calls %}[" + _EACH + "{{ c.function.name }}(" + _MEMBERS + "{{ k }}={{ v | tojson }}"
            "{{ '' if loop.last else ', ' }}{% endfor %}){{ '' if loop.last else ', ' }}{% endfor %}]{% endif %}"
        ),
        "[tide(" + ", ".join(f"{k}={v!r}" for k, v in CALLS[0][1].items()) + "), time()]",
    ),
    # It lists tools, and never shows a call.
    "LFM2": Family(
        _chat("", "{% if tools %}<|tool_list_start|>{{ tools | tojson }}{% endif %}"),
        "<|tool_call_start|>[tide("
        + ", ".join(f"{k}={json.dumps(v)}" for k, v in CALLS[0][1].items())
        + "), time()]<|tool_call_end|>",
        special="<|tool_list_start|> <|tool_call_start|> <|tool_call_end|>",
    ),
    "user and assistant only": Family(
        _chat(
            "",
            _IN_TURN
            + "{% for m in messages if m.role not in ('user', 'assistant') %}{{ raise_exception('role') }}{% endfor %}",
        ),
        _HERMES_CALLS,
    ),
    "parts only": Family(_chat("", "", content="{% for p in m.content %}{{ p.text }}{% endfor %}"), _HERMES_CALLS),
    "tools in the system message": Family(
        _chat("", "", content="{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"),
        f'<|tool_call|>[{{"name": "tide", "arguments": {_JSON}}}, {{"name": "time", "arguments": {{}}}}]<|/tool_call|>',
        special="<|tool|> <|/tool|> <|tool_call|> <|/tool_call|>",
    ),
}
# transformers has Jinja drop a line break after a block's tag.
FAMILIES = {
    name: family._replace(template=family.template.replace("%}\n", "%}{{ '\\n' }}"))
    for name, family in FAMILIES.items()
}
UNREADABLE = _chat(_EACH + "<do>{{ c.function.arguments.values() | join(' ') }} to {{ c.function.name }}{% endfor %}")
