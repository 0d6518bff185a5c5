"""Measures what quantization and 16-bit dtypes cost in perplexity, what sampling options cost, and what drafts gain."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

import compile_engine
from benchmarks.harness.running import seconds_of, spread, table, timed
from benchmarks.inputs.workload import MODEL, THREADS

_PASSAGE_CHARS = 2400
_BASELINE = "16 bits"
_PRECISIONS: dict[str, dict[str, Any]] = {
    _BASELINE: {},
    "bfloat16 matmuls": {"matmul_dtype": "bfloat16"},
    "int8": {"quantization": "int8"},
    "float16 KV": {"kv_cache_dtype": "float16"},
}
_SAMPLING_OPTIONS: dict[str, dict[str, Any]] = {
    "Top-p": {"temperature": 0.7, "top_p": 0.9, "seed": 0},
    "A repetition penalty": {"repetition_penalty": 1.1},
    "Five log-probabilities": {"logprobs": 5},
    "A regex": {"response_format": {"type": "regex", "regex": "[A-Za-z ,]{2000,}"}},
}
_CODE = """def mean_price(orders, currency):
    prices = [order.price for order in orders if order.currency == currency]
    if not prices:
        raise ValueError("there are no orders in this currency")
    total = sum(prices)
    return total / len(prices)
"""
_NOTE = (
    "The harbour office opens at eight on weekdays and at ten on Saturdays. Ships that arrive at night must wait at "
    "the outer buoy until a pilot comes aboard. Fees are paid at the office before any cargo is unloaded, and the "
    "recieved papers must stay on the bridge until the ship has left the river."
)
_RECORD = '{"name": "Ada", "city": "Leeds", "role": "engineer", "team": "storage", "skills": ["python", "sql", "rust"]}'
PROMPTS = {
    "Copy and edit": [
        f"Rename the function to average_price, and repeat the whole code.\n\n```python\n{_CODE}```",
        f"Repeat this text exactly, but correct the spelling.\n\n{_NOTE}",
        f"Repeat this JSON with the city changed to York.\n\n{_RECORD}",
    ],
    "Others": [
        "Tell me a story about a lighthouse.",
        "Why is the sky blue?",
        "Give me advice for a first job interview.",
    ],
}


def prose(passages: int = 16) -> list[str]:
    """Returns passages from Python's language reference, which every installation has."""
    texts = [topics[name] for name in sorted(topics)]
    return [text[:_PASSAGE_CHARS] for text in texts if len(text) > _PASSAGE_CHARS][:passages]


def _passages_of(file: Path | None) -> list[str]:
    text = file.read_text(encoding="utf-8-sig") if file else ""
    if not text:
        return prose()
    return [text[start : start + _PASSAGE_CHARS] for start in range(0, len(text), _PASSAGE_CHARS)]


def perplexity(engine: Any, texts: list[str]) -> float:
    logprobs = []
    for completion in engine.generate(texts, max_tokens=0, prompt_logprobs=0):
        logprobs += completion.prompt_logprobs[1:]
    return math.exp(-sum(logprobs) / len(logprobs))


def perplexity_table(model: str, texts: list[str]) -> str:
    perplexities = {}
    for name, options in _PRECISIONS.items():
        with compile_engine.load(model, **options) as engine:
            perplexities[name] = perplexity(engine, texts)
    rows = []
    for name, value in perplexities.items():
        change = value / perplexities[_BASELINE] - 1
        rows.append((name, f"{value:.3f}", f"{change:+.2%}"))
    return table(["", "Perplexity", "Change"], rows)


def _speedup(plain: Any, speculating: Any, prompts: list[str]) -> float:
    total_plain_s = 0.0
    total_drafted_s = 0.0
    for prompt in prompts:
        chat = [{"role": "user", "content": prompt}]
        plain_s, (expected,) = timed(plain.chat, chat, max_tokens=96, temperature=0)
        drafted_s, (drafted,) = timed(speculating.chat, chat, max_tokens=96, temperature=0)
        assert drafted.token_ids == expected.token_ids, "the same tokens"
        total_plain_s += plain_s
        total_drafted_s += drafted_s
    return total_plain_s / total_drafted_s


def speculation_table(model: str, num_rounds: int) -> str:
    rows = []
    with (
        compile_engine.load(model, enable_prefix_caching=False, speculative="off") as plain,
        compile_engine.load(model, enable_prefix_caching=False, speculative="ngram") as speculating,
    ):
        for kind, prompts in PROMPTS.items():
            speedups = [_speedup(plain, speculating, prompts) for _ in range(num_rounds)]
            rows.append((kind, spread(speedups, 2)))
    return table(["Prompts", "Speedup with speculative decoding, prefill included"], rows)


def _seconds_a_token(engine: Any, options: dict[str, Any]) -> float:
    """Takes a short request's time from a long one's, which leaves out what a request does only once."""
    options = {"temperature": 0, "ignore_eos": True} | options
    short_s = seconds_of(engine.generate, PROMPTS["Others"][0], max_tokens=2, **options)
    long_s, (completion,) = timed(engine.generate, PROMPTS["Others"][0], max_tokens=66, **options)
    return (long_s - short_s) / (len(completion.token_ids) - 2)


def sampling_table(model: str, num_rounds: int) -> str:
    rows = []
    with compile_engine.load(model, compile=True, quantization="int4", speculative="off") as engine:
        for name, options in _SAMPLING_OPTIONS.items():
            _seconds_a_token(engine, options)
            speeds = [_seconds_a_token(engine, {}) / _seconds_a_token(engine, options) for _ in range(5 * num_rounds)]
            rows.append((name, spread(speeds, 2)))
    return table(["One request, at 4 bits", "Speed over greedy decoding"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.options", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--text", type=Path, help="for the perplexity, in place of Python's reference")
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    print(perplexity_table(arguments.model, _passages_of(arguments.text)))
    print(f"\n{sampling_table(arguments.model, arguments.rounds)}")
    print(f"\n{speculation_table(arguments.model, arguments.rounds)}")


if __name__ == "__main__":
    main()
