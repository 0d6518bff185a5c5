"""These prompts are real text, since random tokens say nothing of how often a draft is right."""

from pydoc_data.topics import topics

_DOCUMENT_CHARS = 1600

CHAT = [
    "Why is the sky blue, and why are sunsets red?",
    "Give me advice for a first job interview.",
]
CODE = [
    "Write a Python function that merges overlapping intervals, with a docstring and an example.",
    "Write a JavaScript class for a cache that drops its least recently used entry.",
]
SUMMARY = [
    f"Summarize this part of Python's reference.\n\n{topics[topic][:_DOCUMENT_CHARS]}"
    for topic in ("exceptions", "objects")
]
# The trained adapter has seen questions of this form, but none about these topics.
HELD_OUT_TOPICS = ("while", "lambda")
ABOUT_PYTHON = [f'Explain "{topic}" in Python.' for topic in HELD_OUT_TOPICS]
_SUBJECTS = "tides vaccines glaciers inflation lava chess bread rainbows bridges sleep radar bees maps tea dams ink"
MANY = [f"Tell me about {subject}." for subject in _SUBJECTS.split()]
