"""This module passes a request's reasoning effort, or a prefill of reasoning, on to its chat template."""

from collections.abc import Mapping
from typing import Any

from compile_engine.errors import UnsupportedParameterError
from compile_engine.text.chat.conversation import Message
from compile_engine.text.chat.template_learning import LearnedTemplate
from compile_engine.text.parsing.reply_format import ReasoningMarks
from compile_engine.validation import blaming


def with_effort(options: dict[str, Any], effort: str, learned: LearnedTemplate) -> dict[str, Any]:
    """Returns the options with the template's own variables set for an effort, "on" or "none".

    A variable that the options already set keeps its value.
    """
    traits = learned.traits
    effort_option = options.get("reasoning_effort")
    can_reason = traits.takes_effort or traits.reasoning_switches or learned.reply.reasoning
    if effort_option not in (None, "none") and not can_reason:
        with blaming("reasoning_effort"):
            raise UnsupportedParameterError(
                "reasoning_effort is not supported by the model's chat template, unless it is 'none'."
            )
    variables: dict[str, Any] = dict.fromkeys(traits.reasoning_switches, effort != "none")
    if traits.takes_effort and effort not in ("on", "none"):
        variables["reasoning_effort"] = effort
    variables |= options
    if effort == "none" and traits.takes_effort and traits.no_effort != effort_option:
        variables.pop("reasoning_effort", None)
        if traits.no_effort:
            variables["reasoning_effort"] = traits.no_effort
    return variables


def reasoning_prefill(
    messages: list[Message],
    options: Mapping[str, Any],
    marks: ReasoningMarks | None,
) -> str | None:
    """Returns the reasoning that a chat continues, with its opener, or None if it continues no reasoning."""
    last = messages[-1]
    continues_an_answer = options.get("continue_final_message") and last["role"] == "assistant"
    if not continues_an_answer or not marks or len(messages) == 1:
        return None
    if not last["content"] and last.get("reasoning_content"):
        return f"{marks.opener}\n{last['reasoning_content']}"
    text = last["content"].lstrip()
    return text if text.startswith(marks.opener) else None


def without_mentioned_opener(prefill: str, last_message: Message, marks: ReasoningMarks) -> str:
    """Removes the opener from a prefill whose message has it in the middle, where it is only mentioned."""
    text = last_message["content"].strip()
    if not text or text.startswith(marks.opener):
        return prefill
    return prefill.replace(text, text.replace(marks.opener, ""))
