"""Embeds texts of mixed length, beside sentence-transformers at its best batch size."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import compile_engine
from benchmarks.harness.running import ratios, table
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
    """Returns texts of 3 to 200 words, spread evenly on a log scale."""
    rng = random.Random(0)
    texts = []
    for _ in range(count):
        num_words = round(3 * (200 / 3) ** rng.random())
        texts.append(" ".join(rng.choices(WORDS, k=num_words)))
    return texts


def seconds_with_release(function: Callable[..., Any], *arguments: Any) -> float:
    started_at = time.perf_counter()
    function(*arguments)
    release_worker_threads()
    return time.perf_counter() - started_at


def compare(model: str, texts: list[str], num_rounds: int) -> list[str]:
    """Returns the model's row of the table."""
    is_reranker = model.startswith("cross-encoder")
    peer_class: Any = CrossEncoder if is_reranker else SentenceTransformer
    peer = peer_class(model, device="cpu")

    def run_peer(batch_size: int) -> Any:
        if is_reranker:
            return peer.predict([(QUERY, text) for text in texts], batch_size=batch_size)
        return peer.encode(texts, batch_size=batch_size)

    with compile_engine.load(model, device="cpu") as engine:

        def run_ours() -> Any:
            return engine.rerank(QUERY, texts) if is_reranker else engine.embed(texts)

        differences = torch.as_tensor(run_ours()) - torch.as_tensor(run_peer(32))
        best_batch_size = min((8, 32), key=lambda size: seconds_with_release(run_peer, size))
        our_seconds = []
        peer_seconds = []
        for _ in range(num_rounds):
            our_seconds.append(seconds_with_release(run_ours))
            peer_seconds.append(seconds_with_release(run_peer, best_batch_size))

    return [
        model.rpartition("/")[2],
        f"{len(texts) / statistics.median(our_seconds):.0f}",
        f"{len(texts) / statistics.median(peer_seconds):.0f} (batches of {best_batch_size})",
        f"{statistics.median(ratios(peer_seconds, our_seconds)):.2f}x",
        f"{float(differences.abs().max()):.0e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embedding", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--texts", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    head = ["Texts a second", "compile_engine", "sentence-transformers", "Ratio", "Largest difference"]
    print(table(head, []))
    for model in arguments.models:
        cells = compare(model, mixed_texts(arguments.texts), arguments.rounds)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
