"""This module has the record of what a chat template takes, which `template_probing.py` fills in."""

from dataclasses import dataclass
from typing import Literal

# "named" is an id such as functions.get_time:0.
IdStyle = Literal["any", "nine characters", "named"]


@dataclass(frozen=True)
class Traits:
    """Traits describe what a template does. The defaults describe one that takes anything."""

    # Roles and content
    roles_with_parts: frozenset[str] = frozenset()  # Their content must be a list of parts.
    takes_system: bool = True
    takes_developer: bool = True  # It knows the role, and does not only print its name.
    takes_several_systems: bool = True  # They stand at the start.
    takes_late_system: bool = True
    needs_alternation: bool = False  # The user and the assistant must take turns.

    # Tools, calls and results
    tool_placement: Literal["variable", "system key", "text"] = "variable"
    shows_calls: bool = True
    shows_all_arguments: bool = True  # If this is False, it shows only those that it knows.
    takes_results: bool = True  # It knows the role `tool`.
    shows_result_ids: bool = True  # It shows which call a result answers.
    takes_parallel_calls: bool = True
    needs_string_arguments: bool = False
    omits_empty_text: bool = False  # It shows calls only in a message without content.
    id_style: IdStyle = "any"

    # Reasoning
    needs_reasoning: bool = False  # Each of the assistant's messages must have some, even if it is empty.
    takes_thinking_parts: bool = False  # It takes reasoning as a part of the content.
    reasoning_switches: tuple[str, ...] = ()  # These variables turn reasoning on and off.
    takes_effort: bool = False  # It uses reasoning_effort.
    no_effort: str = ""  # This value of reasoning_effort means no reasoning, if there is one.
