"""Measures an agent's work: prefix hits in a tool loop, and the speed of constrained decoding."""

import argparse
import json
from typing import Any, NamedTuple

import torch

import compile_engine
from benchmarks.harness.running import spread, table, timed
from benchmarks.inputs.workload import MODEL, THREADS
from benchmarks.options import prose

_TURNS = 20
_REQUESTS = 32
_TOKENS = 96
_TOPICS = ["syntax", "types", "classes", "imports", "errors"]
_PARAMETERS = {
    "type": "object",
    "properties": {"topic": {"enum": _TOPICS}, "page": {"enum": [1, 2, 3]}},
    "required": ["topic"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": f"{name.title()} the manual.", "parameters": _PARAMETERS},
    }
    for name in ("read", "search", "summarize", "quote")
]
# A template puts what comes before each message's content in place of BEFORE.
_MESSAGES = (
    "{% for m in messages %}{% set is_last = not messages[loop.index :] | selectattr('role', 'eq', 'user') | list %}"
    "<|im_start|>{{ m.role }} BEFORE{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)
_LIST_TOOLS = "{{ tools | tojson }}"
_THINK = "<think>{{ m.reasoning }}</think>"


def _messages_with(text: str, condition: str) -> str:
    return _MESSAGES.replace("BEFORE", "{% if " + condition + " %}" + text + "{% endif %}")


# All but the first rewrite earlier turns.
TEMPLATES = {
    "The model's own": None,
    "Drops earlier reasoning, as Qwen3's": _LIST_TOOLS + _messages_with(_THINK, "is_last and m.reasoning"),
    "Keeps only the last turn's reasoning": _LIST_TOOLS + _messages_with(_THINK, "loop.revindex < 3 and m.reasoning"),
    "Moves the tools to the last question, as Mistral's": _messages_with(_LIST_TOOLS, "is_last and m.role == 'user'"),
}
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "city": {"type": "string", "maxLength": 20},
    },
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}
_PEOPLE_FORMAT = {
    "type": "json_schema",
    "json_schema": {"schema": {"type": "array", "items": _PERSON, "minItems": 20}},
}


class HitShares(NamedTuple):
    """These are shares of all prompt tokens."""

    actual: float
    possible: float  # for a cache of single tokens


def run_tool_loop(engine: Any, num_questions: int) -> HitShares:
    texts = prose(_TURNS + 1)
    messages: list[dict[str, Any]] = [{"role": "system", "content": texts[-1]}]
    prompt_tokens = 0
    hit_tokens = 0
    possible_hit_tokens = 0
    earlier_sequences: list[list[int]] = []
    for turn in range(_TURNS):
        if turn % (_TURNS // num_questions) == 0:
            question = f"What does the manual say about {_TOPICS[turn % 4]}?"
            messages.append({"role": "user", "content": question})
        (completion,) = engine.chat(
            messages,
            _TOOLS,
            tool_choice="required",
            parallel_tool_calls=False,
            temperature=0,
            cache_salt=str(num_questions),
        )

        prompt = completion.prompt_token_ids
        prompt_tokens += len(prompt)
        hit_tokens += completion.num_cached_tokens
        shared_lengths = [_common_prefix_length(prompt, earlier) for earlier in earlier_sequences]
        possible_hit_tokens += max(shared_lengths, default=0)
        earlier_sequences.append(prompt + completion.token_ids)

        (call,) = completion.tool_calls
        function = {"name": call.name, "arguments": call.arguments}
        calls = [{"id": call.id, "type": "function", "function": function}]
        messages.append({"role": "assistant", "reasoning": texts[turn][-150:], "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": texts[turn][:500]})
    return HitShares(hit_tokens / prompt_tokens, possible_hit_tokens / prompt_tokens)


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    for index, (first_token, second_token) in enumerate(zip(first, second, strict=False)):
        if first_token != second_token:
            return index
    return min(len(first), len(second))


def prefix_hit_table(model: str) -> str:
    rows = []
    for name, template in TEMPLATES.items():
        with compile_engine.load(model, chat_template=template, speculative="off") as engine:
            loops = [run_tool_loop(engine, num_questions) for num_questions in (1, 4)]
        cells = [f"{shares.actual:.1%} of {shares.possible:.1%}" for shares in loops]
        rows.append((name, *cells))
    return table(["Template", "One question", "A new question every fifth turn"], rows)


def _seconds(engine: Any, prompts: list[str], **options: Any) -> float:
    seconds, outputs = timed(engine.generate, prompts, max_tokens=_TOKENS, seed=0, **options)
    assert all(len(output.token_ids) == _TOKENS for output in outputs)
    return seconds


def constrained_speed_table(model: str, num_rounds: int) -> str:
    prompts = [f"List {i} of people, in JSON:" for i in range(_REQUESTS)]
    people = [{"name": f"Ada {i}", "age": 30 + i, "city": "Leeds"} for i in range(6)]
    copying = [f"{json.dumps(people)}\nThe same again:\n"]
    schema_speeds = []
    draft_speeds = []
    with (
        compile_engine.load(model, speculative="off") as plain,
        compile_engine.load(model, speculative="ngram") as speculating,
    ):
        for _ in range(num_rounds + 1):  # the first round warms up
            free_s = _seconds(plain, prompts, ignore_eos=True)
            constrained_s = _seconds(plain, prompts, response_format=_PEOPLE_FORMAT)
            schema_speeds.append(free_s / constrained_s)
            plain_s = _seconds(plain, copying, response_format=_PEOPLE_FORMAT, temperature=0)
            drafted_s = _seconds(speculating, copying, response_format=_PEOPLE_FORMAT, temperature=0)
            draft_speeds.append(plain_s / drafted_s)
    rows = [
        (f"{_REQUESTS} requests under a schema, over free decoding", spread(schema_speeds[1:], 2)),
        ("Copying JSON under a schema with n-gram drafts, over none", spread(draft_speeds[1:], 2)),
    ]
    return table(["", "Speed"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agent", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    print(prefix_hit_table(arguments.model))
    print("\n" + constrained_speed_table(arguments.model, arguments.rounds))


if __name__ == "__main__":
    main()
