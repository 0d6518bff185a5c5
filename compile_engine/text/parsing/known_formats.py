"""This module lists the tool call formats that cannot be derived from a chat template.

They serve templates that do not show how their model calls, and the variations that models write.
"""

from dataclasses import replace

from compile_engine.text.parsing.marks import ID, INDEX, REQUIRED_SPACE, optional
from compile_engine.text.parsing.tool_formats import Members, Notation, ToolCallFormat


def json_call(opener: str, closer: str = "", glue: str = "\n") -> ToolCallFormat:
    """Returns the format in which each call is a JSON object between two marks."""
    return ToolCallFormat(
        first=opener + '{"name": "',
        after_name='", "arguments": ',
        end="}" + closer,
        glue=glue,
        trigger=opener.strip(),
    )


def json_list(opener: str, closer: str = "") -> ToolCallFormat:
    """Returns the format in which all calls are one JSON list between two marks."""
    end_of_call = optional(f', "id": "{ID}"') + "}"
    return ToolCallFormat(
        first=opener + '[{"name": "',
        after_name='", "arguments": ',
        end=f"{end_of_call}]{closer}",
        between=end_of_call + ', {"name": "',
        trigger=opener.strip(),
    )


def _python_list(opener: str = "", closer: str = "") -> ToolCallFormat:
    return ToolCallFormat(
        first=opener + "[",
        after_name="(",
        end=")]" + closer,
        between="), ",
        members=Members(before_key="", after_key="=", separator=", "),
        notation=Notation(python=True),
        trigger=opener,
    )


def _harmony(first: str, channel: str = "") -> ToolCallFormat:
    # With nothing before it, a content type would be read as the end of the function's name.
    content_types = ""
    for before in ("<|constrain|> ", REQUIRED_SPACE):
        content_types += optional(before + "json") + optional(before + "code")
    after_name = f"{channel} {content_types}<|message|>"
    return ToolCallFormat(first=first, after_name=after_name, trigger=first, is_message=True)


def _deepseek(mark: str) -> str:
    """Spells a mark as DeepSeek does, with a full-width bar and a low block."""
    return mark.replace("|", "\uff5c").replace("_", "\u2581")


HERMES = json_call("<tool_call>\n", "\n</tool_call>")
_HERMES_LIST = json_list("<tool_call>", "</tool_call>")
# A model whose format is not known gets Hermes, which most have seen, and what small models make of
# it.
GENERIC = (HERMES, _HERMES_LIST, json_list(""))
# The template writes the recipient first, and the model mostly writes the channel first.
HARMONY = (
    _harmony("<|channel|>commentary to=functions."),
    _harmony(" to=functions.", channel="<|channel|>commentary"),
    _harmony("<|channel|>analysis to=functions."),
    replace(_harmony("<|channel|>commentary to="), trigger=""),
)
_MISTRAL = ToolCallFormat(
    first="[TOOL_CALLS]",
    after_name=optional(f"[CALL_ID]{ID}") + optional("[ARGS]"),
    trigger="[TOOL_CALLS]",
)
_QWEN_XML = ToolCallFormat(
    first="<tool_call>\n<function=",
    after_name=">\n",
    end="</function>\n</tool_call>",
    glue="\n",
    members=Members(before_key="<parameter=", after_key=">\n", after_value="\n</parameter>\n"),
    notation=Notation(python=True, raw=True),
    trigger="<tool_call>",
)
_GLM = ToolCallFormat(
    first="<tool_call>",
    after_name="\n",
    end="</tool_call>",
    glue="\n",
    members=Members(before_key="<arg_key>", after_key="</arg_key>\n<arg_value>", after_value="</arg_value>\n"),
    notation=Notation(python=True, raw=True),
    trigger="<tool_call>",
)
_LLAMA_JSON = replace(json_call(optional("<|python_tag|>"), glue="; "), trigger="")
_LLAMA = (
    _LLAMA_JSON,
    json_call("<|python_tag|>", glue="; "),
    _python_list(),
    _python_list("<|python_tag|>"),
)
_KIMI = ToolCallFormat(
    first="<|tool_calls_section_begin|><|tool_call_begin|>functions.",
    after_name=f":{INDEX}<|tool_call_argument_begin|>",
    end="<|tool_call_end|><|tool_calls_section_end|>",
    between="<|tool_call_end|><|tool_call_begin|>functions.",
    trigger="<|tool_calls_section_begin|>",
)
_DEEPSEEK = ToolCallFormat(
    first=_deepseek("<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>"),
    after_name="\n```json\n",
    end=_deepseek("\n```<|tool_call_end|><|tool_calls_end|>"),
    between=_deepseek("\n```<|tool_call_end|>\n<|tool_call_begin|>function<|tool_sep|>"),
    trigger=_deepseek("<|tool_calls_begin|>"),
)
_LFM = (
    _python_list("<|tool_call_start|>", "<|tool_call_end|>"),
    json_list("<|tool_call_start|>", "<|tool_call_end|>"),
)

# Each key is a tag that a rendered conversation or the vocabulary has. Forced calls use the first
# format.
KNOWN: dict[str, tuple[ToolCallFormat, ...]] = {
    "[TOOL_CALLS]": (_MISTRAL, json_list("[TOOL_CALLS]")),
    "<parameter=": (_QWEN_XML,),
    "<tool_call><function=": (_QWEN_XML,),
    "<arg_key>": (_GLM,),
    "<tool_call>": (HERMES, _HERMES_LIST),
    "<|tool_calls_section_begin|>": (_KIMI,),
    _DEEPSEEK.trigger: (_DEEPSEEK,),
    "<|tool_call_start|>": _LFM,
    "<|tool_list_start|>": _LFM,
    "<|/tool|>": (json_list("<|tool_call|>", "<|/tool_call|>"), json_list("functools"), json_list("")),
    "<|tool_call|>": (json_list("<|tool_call|>"),),
    "<|header_start|>": (_python_list(), _python_list("<|python_start|>", "<|python_end|>"), _LLAMA_JSON),
    "<|start_header_id|>": _LLAMA,
    "<|python_tag|>": _LLAMA,
}
