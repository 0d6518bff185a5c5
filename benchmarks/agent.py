"""An agent's work: prefix hits in a tool loop, and the speed of constrained decoding, with and without drafts."""

import argparse
import json
import time
from typing import Any

import torch

import compile_engine
from benchmarks.inputs.workload import MODEL, THREADS
from benchmarks.options import prose
from benchmarks.running import spread, table

_TURNS = 20
_REQUESTS = 32
_TOKENS = 96
_TOPICS = ["syntax", "types", "classes", "imports", "errors"]
_READ = {
    "type": "object",
    "properties": {"topic": {"enum": _TOPICS}, "page": {"enum": [1, 2, 3]}},
    "required": ["topic"],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"{name.title()} the manual.", "parameters": _READ}}
    for name in ("read", "search", "summarize", "quote")
]
_TURN = (
    "{% for m in messages %}{% set is_last = not messages[loop.index :] | selectattr('role', 'eq', 'user') | list %}"
    "<|im_start|>{{ m.role }} BEFORE{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)
# All but the first rewrite earlier turns.
TEMPLATES = {
    "The model's own": None,
    "Drops earlier reasoning, as Qwen3's": "{{ tools | tojson }}"
    + _TURN.replace("BEFORE", "{% if is_last and m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"),
    "Keeps only the last turn's reasoning": "{{ tools | tojson }}"
    + _TURN.replace("BEFORE", "{% if loop.revindex < 3 and m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"),
    "Moves the tools to the last question, as Mistral's": _TURN.replace(
        "BEFORE", "{% if is_last and m.role == 'user' %}{{ tools | tojson }}{% endif %}"
    ),
}
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string", "maxLength": 20}},
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}
_PEOPLE = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": _PERSON, "minItems": 20}}}


def tool_loop(engine: Any, questions: int) -> tuple[float, float]:
    """The share of prompt tokens that were hits, and the share that a cache of single tokens could have served."""
    texts = prose(_TURNS + 1)
    messages: list[dict[str, Any]] = [{"role": "system", "content": texts[-1]}]
    total = hits = possible = 0
    earlier: list[list[int]] = []
    for turn in range(_TURNS):
        if turn % (_TURNS // questions) == 0:
            messages.append({"role": "user", "content": f"What does the manual say about {_TOPICS[turn % 4]}?"})
        options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
        (out,) = engine.chat(messages, _TOOLS, **options, cache_salt=str(questions))
        (call,) = out.tool_calls
        prompt = out.prompt_token_ids
        total = total + len(prompt)
        hits = hits + out.num_cached_tokens
        possible += max((_common(prompt, other) for other in earlier), default=0)
        earlier.append(prompt + out.token_ids)
        calls = [{"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}]
        messages.append({"role": "assistant", "reasoning": texts[turn][-150:], "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": texts[turn][:500]})
    return hits / total, possible / total


def _common(first: list[int], second: list[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def _seconds(engine: Any, prompts: list[str], **options: Any) -> float:
    start = time.perf_counter()
    outputs = engine.generate(prompts, max_tokens=_TOKENS, **options)
    assert all(len(output.token_ids) == _TOKENS for output in outputs)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agent", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    rows = []
    for name, template in TEMPLATES.items():
        with compile_engine.load(arguments.model, chat_template=template) as engine:
            rows.append((name, *("{:.1%} of {:.1%}".format(*tool_loop(engine, count)) for count in (1, 4))))
    print(table(["Template", "One question", "A new question every fifth turn"], rows))
    prompts = [f"List {i} of people, in JSON:" for i in range(_REQUESTS)]
    people = [{"name": f"Ada {i}", "age": 30 + i, "city": "Leeds"} for i in range(20)]
    copying = [f"{json.dumps(people[:6])}\nThe same again:\n"]
    free = {"ignore_eos": True, "seed": 0}
    held = {"response_format": _PEOPLE, "seed": 0}
    with (
        compile_engine.load(arguments.model) as plain,
        compile_engine.load(arguments.model, speculative="ngram") as speculating,
    ):
        batch = []
        drafts = []
        for _ in range(arguments.rounds + 1):  # the first warms up
            batch.append(_seconds(plain, prompts, **free) / _seconds(plain, prompts, **held))
            slow, fast = (_seconds(engine, copying, **held, temperature=0) for engine in (plain, speculating))
            drafts.append(slow / fast)
    rows = [
        (f"{_REQUESTS} requests under a schema, over free decoding", spread(batch[1:], 2)),
        ("Copying JSON under a schema with n-gram drafts, over none", spread(drafts[1:], 2)),
    ]
    print("\n" + table(["", "Speed"], rows))


if __name__ == "__main__":
    main()
