"""Marks: the fixed text that a model writes around its reasoning, its answer and its tool calls.

A mark is kept as the template writes it. Its pattern also takes the variations that models write, and is valid both
for Python's `regex` and for llguidance, so that the parser and the grammar cannot disagree.
"""

import re
from itertools import takewhile
from operator import eq

# In a mark: the function's name, the call's id and its index, the brackets of an optional part, and a required space.
NAME, ID, INDEX, MAYBE, END_MAYBE, BREAK = "\ue000\ue001\ue002\ue003\ue004\ue006"
SPACE = r"\s*"  # a grammar bounds it
TAG = re.compile(r"<[^<>\s\ue000-\ue004]+>|\[/?[A-Z][A-Z_ ]+\]")
_ATOM = re.compile(rf'{TAG.pattern}|"[a-z_]+"|\w+|.', re.DOTALL)
_PATTERNS = {
    NAME: NAME,
    ID: "[A-Za-z0-9_.:-]{1,40}",
    INDEX: "[0-9]{1,4}",
    MAYBE: "(?:",
    END_MAYBE: ")?",
    BREAK: r"[ \n]",
    '"name"': rf'(?:"type":{SPACE}"function",{SPACE})?"name"',
    **dict.fromkeys(('"arguments"', '"parameters"'), '"(?:arguments|parameters)"'),
}


def optional(mark: str) -> str:
    return MAYBE + mark + END_MAYBE


def without_placeholders(text: str) -> str:
    """Keeps a template's own text from being read as the syntax of marks."""
    return re.sub(f"[{NAME}{ID}{INDEX}{MAYBE}{END_MAYBE}{BREAK}]", "", text)


def atoms(text: str) -> list[str]:
    """Tags, words and single characters. Marks are cut only between two of them."""
    return _ATOM.findall(text)


def common_prefix(first: str, second: str) -> str:
    ours = atoms(first)
    return "".join(ours[: len(list(takewhile(bool, map(eq, ours, atoms(second)))))])


def common_suffix(first: str, second: str) -> str:
    ours = atoms(first)
    return "".join(ours[len(ours) - len(list(takewhile(bool, map(eq, ours[::-1], atoms(second)[::-1])))) :])


def escape(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def pattern(mark: str) -> str:
    """White space is optional where the mark has some, and inside it next to a tag or to JSON's punctuation."""
    parts: list[str] = []
    previous = ""
    for atom in atoms(mark):
        is_gap = atom.isspace() or (previous and (previous[-1] in ">]{[," or atom[0] in "<[]}") and atom != END_MAYBE)
        if is_gap and parts[-1:] != [SPACE]:
            parts.append(SPACE)
        if not atom.isspace():
            parts.append(_PATTERNS.get(atom) or escape(atom))
        previous = atom
    return "".join(parts)


def without_optional_parts(mark: str) -> str:
    return re.sub(f"{MAYBE}[^{END_MAYBE}]*{END_MAYBE}", "", mark)


def written(mark: str, name: str = "", index: int = 0) -> str:
    """Returns the mark as a model would write it for one call."""
    text = without_optional_parts(mark)
    return text.replace(ID, f"call{index:05}").replace(INDEX, str(index)).replace(NAME, name)
