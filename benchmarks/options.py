"""What quantization and each 16-bit dtype cost in perplexity, and what `speculative="ngram"` gains or loses."""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

import compile_engine
from benchmarks.inputs.workload import MODEL, THREADS
from benchmarks.running import spread, table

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
    """From Python's language reference, which every installation has."""
    return [each[:2400] for _, each in sorted(topics.items()) if len(each) > 2400][:passages]


def perplexity(engine: Any, texts: list[str]) -> float:
    values = [
        value for each in engine.generate(texts, max_tokens=0, prompt_logprobs=0) for value in each.prompt_logprobs[1:]
    ]
    return math.exp(-sum(values) / len(values))


def perplexities(model: str, texts: list[str]) -> str:
    found = {}
    for name, options in {
        "16 bits": {},
        "bfloat16 matmuls": {"matmul_dtype": "bfloat16"},
        "int8": {"quantization": "int8"},
        "float16 KV": {"kv_cache_dtype": "float16"},
    }.items():
        with compile_engine.load(model, **options) as engine:
            found[name] = perplexity(engine, texts)
    rows = [(name, f"{each:.3f}", f"{each / found['16 bits'] - 1:+.2%}") for name, each in found.items()]
    return table(["", "Perplexity", "Change"], rows)


def speculation(model: str, rounds: int) -> str:
    def timed(engine: Any, prompt: str) -> tuple[float, list[int]]:
        start = time.perf_counter()
        (completion,) = engine.chat([{"role": "user", "content": prompt}], max_tokens=96, temperature=0)
        return time.perf_counter() - start, completion.token_ids

    rows = []
    with (
        compile_engine.load(model, enable_prefix_caching=False) as plain,
        compile_engine.load(model, enable_prefix_caching=False, speculative="ngram") as speculating,
    ):
        for kind, prompts in PROMPTS.items():
            ratios = []
            for _ in range(rounds):
                pairs = [(timed(plain, each), timed(speculating, each)) for each in prompts]
                assert all(slow[1] == fast[1] for slow, fast in pairs), "the same tokens"
                ratios.append(sum(slow[0] for slow, _ in pairs) / sum(fast[0] for _, fast in pairs))
            rows.append((kind, spread(ratios, 2)))
    return table(["Prompts", "Speedup with speculative decoding, prefill included"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.options", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--text", type=Path, help="for the perplexity, in place of Python's reference")
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    own = arguments.text and arguments.text.read_text(encoding="utf-8-sig")
    print(perplexities(arguments.model, [own[at : at + 2400] for at in range(0, len(own), 2400)] if own else prose()))
    print(f"\n{speculation(arguments.model, arguments.rounds)}")


if __name__ == "__main__":
    main()
