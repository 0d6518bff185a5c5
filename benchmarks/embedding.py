"""Texts of mixed length, beside sentence-transformers at its best batch size. Prints a Markdown table."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import compile_engine
from benchmarks.inputs.workload import THREADS
from compile_engine.ops.cpu.chain import release_worker_threads

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "FacebookAI/roberta-base",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
WORDS = [
    "the",
    "of",
    "a",
    "in",
    "river",
    "city",
    "old",
    "market",
    "light",
    "was",
    "were",
    "north",
    "people",
    "winter",
    "bridge",
    "harbour",
    "ship",
    "night",
    "small",
]
QUERY = "where is the old bridge"


def mixed_texts(count: int) -> list[str]:
    """From 3 to 200 words, evenly on a log scale."""
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS, k=round(3 * (200 / 3) ** chance.random()))) for _ in range(count)]


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    release_worker_threads()
    return time.perf_counter() - start


def row(name: str, texts: list[str], rounds: int) -> str:
    scores = name.startswith("cross-encoder")
    peer: Any = (CrossEncoder if scores else SentenceTransformer)(name, device="cpu")

    def theirs(size: int) -> Any:
        return (
            peer.predict([(QUERY, each) for each in texts], batch_size=size)
            if scores
            else peer.encode(texts, batch_size=size)
        )

    with compile_engine.load(name, device="cpu") as engine:

        def ours() -> Any:
            return engine.rerank(QUERY, texts) if scores else engine.embed(texts)

        error = float((torch.as_tensor(ours()) - torch.as_tensor(theirs(32))).abs().max())
        size = min((8, 32), key=lambda each: seconds(theirs, each))
        times = [(seconds(ours), seconds(theirs, size)) for _ in range(rounds)]
    rates = [len(texts) / statistics.median(each) for each in zip(*times, strict=True)]
    ratio = statistics.median(b / a for a, b in times)
    figures = f"{rates[0]:.0f} | {rates[1]:.0f} (batches of {size}) | {ratio:.2f}x | {error:.0e}"
    return f"| {name.rpartition('/')[2]} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embedding", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--texts", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    print(
        "| Texts a second | compile_engine | sentence-transformers | Ratio | Largest difference |\n" + "|---" * 5 + "|"
    )
    for name in arguments.models:
        print(row(name, mixed_texts(arguments.texts), arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
