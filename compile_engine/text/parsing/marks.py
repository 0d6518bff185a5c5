"""Marks are the fixed text that a model writes around its reasoning, its answer and its tool calls.

A mark is kept as the template writes it. Its pattern also takes the variations that models write.
The pattern is valid both for Python's `regex` and for llguidance, so the parser and the grammar
cannot disagree.
"""

import re
from collections.abc import Iterable

# These private-use characters are placeholders inside a mark.
NAME = "\ue000"  # the function's name
ID = "\ue001"  # the call's id
INDEX = "\ue002"  # the call's index
OPTIONAL_START = "\ue003"
OPTIONAL_END = "\ue004"
REQUIRED_SPACE = "\ue006"

SPACE = r"\s*"  # A grammar replaces this with a pattern of bounded length.
TAG = re.compile(r"<[^<>\s\ue000-\ue004]+>|\[/?[A-Z][A-Z_ ]+\]")
_ATOM = re.compile(rf'{TAG.pattern}|"[a-z_]+"|\w+|.', re.DOTALL)
_PATTERN_OF_ATOM = {
    NAME: NAME,
    ID: "[A-Za-z0-9_.:-]{1,40}",
    INDEX: "[0-9]{1,4}",
    OPTIONAL_START: "(?:",
    OPTIONAL_END: ")?",
    REQUIRED_SPACE: r"[ \n]",
    '"name"': rf'(?:"type":{SPACE}"function",{SPACE})?"name"',
    '"arguments"': '"(?:arguments|parameters)"',
    '"parameters"': '"(?:arguments|parameters)"',
}


def optional(mark: str) -> str:
    return OPTIONAL_START + mark + OPTIONAL_END


def without_optional_parts(mark: str) -> str:
    return re.sub(f"{OPTIONAL_START}[^{OPTIONAL_END}]*{OPTIONAL_END}", "", mark)


def without_placeholders(text: str) -> str:
    """Removes placeholders from a template's own text, so that it is not read as the syntax of marks."""
    return re.sub(f"[{NAME}{ID}{INDEX}{OPTIONAL_START}{OPTIONAL_END}{REQUIRED_SPACE}]", "", text)


def atoms(text: str) -> list[str]:
    """Splits a text into tags, words and single characters.

    Marks are cut only between two of those.
    """
    return _ATOM.findall(text)


def common_length(first: Iterable[object], second: Iterable[object]) -> int:
    """Counts the items that two sequences both begin with."""
    length = 0
    for first_item, second_item in zip(first, second, strict=False):
        if first_item != second_item:
            break
        length += 1
    return length


def common_prefix(first: str, second: str) -> str:
    first_atoms = atoms(first)
    length = common_length(first_atoms, atoms(second))
    return "".join(first_atoms[:length])


def common_suffix(first: str, second: str) -> str:
    first_atoms = atoms(first)
    length = common_length(reversed(first_atoms), reversed(atoms(second)))
    return "".join(first_atoms[len(first_atoms) - length :])


def escape(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def pattern(mark: str) -> str:
    """Returns the regular expression of a mark.

    White space is optional where the mark has some, and inside the mark next to a tag or to JSON's
    punctuation.
    """
    parts: list[str] = []
    previous = ""
    for atom in atoms(mark):
        is_space = atom.isspace()
        is_at_punctuation = previous and (previous[-1] in ">]{[," or atom[0] in "<[]}")
        allows_space = is_space or (is_at_punctuation and atom != OPTIONAL_END)
        if allows_space and parts[-1:] != [SPACE]:
            parts.append(SPACE)
        if not is_space:
            parts.append(_PATTERN_OF_ATOM.get(atom) or escape(atom))
        previous = atom
    return "".join(parts)


def written(mark: str, name: str = "", index: int = 0) -> str:
    """Returns the mark as a model would write it for one call."""
    text = without_optional_parts(mark)
    return text.replace(ID, f"call{index:05}").replace(INDEX, str(index)).replace(NAME, name)
