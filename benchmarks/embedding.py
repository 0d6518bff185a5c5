"""Embeds texts beside sentence-transformers, and ONNX Runtime if it is installed, each at its best batch size."""

import argparse
import importlib.util
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import compile_engine
from benchmarks.harness.running import ratios, spread, table
from benchmarks.inputs.workload import THREADS
from benchmarks.peers import onnx_embedder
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
# For each precision: our options, and ONNX Runtime's file.
_PRECISIONS: dict[str, tuple[dict[str, Any], str]] = {
    "float32": ({}, "model.onnx"),
    "int8": ({"quantization": "int8", "matmul_dtype": "int8"}, "model_quantized.onnx"),
}
_SETTLING_S = 0.2  # for which an engine's idle threads may still spin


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


def paragraphs() -> list[str]:
    """Returns the paragraphs of Python's language reference that have 10 to 120 words, shuffled."""
    word_lists = (paragraph.split() for text in topics.values() for paragraph in text.split("\n\n"))
    texts = sorted({" ".join(words) for words in word_lists if 10 <= len(words) <= 120})
    random.Random(0).shuffle(texts)
    return texts


def milliseconds_a_call(embed: Callable[[list[str]], Any], calls: list[list[str]]) -> float:
    time.sleep(_SETTLING_S)
    started_at = time.perf_counter()
    for texts in calls:
        embed(texts)
    return 1000 * (time.perf_counter() - started_at) / len(calls)


def least_cosine(embeddings: Any, exact: torch.Tensor) -> str:
    return f"{torch.cosine_similarity(torch.as_tensor(embeddings), exact).min():.4f}"


def onnx_table(num_rounds: int) -> str:
    texts = paragraphs()
    works = {
        "One query": [[" ".join(text.split()[:8])] for text in texts[:100]],
        "192 passages": [texts[:192]],
    }
    exact = SentenceTransformer(onnx_embedder.MODEL, device="cpu").encode(texts[:192], convert_to_tensor=True)
    release_worker_threads()
    rows = []
    for precision, (options, file_name) in _PRECISIONS.items():
        peer = onnx_embedder.OnnxEmbedder(file_name)
        with compile_engine.load(onnx_embedder.MODEL, device="cpu", **options) as engine:
            cosines = [least_cosine(engine.embed(texts[:192]), exact), least_cosine(peer.embed(texts[:192], 8), exact)]
            for work, calls in works.items():
                choices = [partial(peer.embed, batch_size=size) for size in (1, 2, 4, 8, 16)]
                run_peer = min(choices, key=partial(milliseconds_a_call, calls=calls))
                our_ms = []
                peer_ms = []
                for _ in range(num_rounds):
                    our_ms.append(milliseconds_a_call(engine.embed, calls))
                    peer_ms.append(milliseconds_a_call(run_peer, calls))
                speedup = spread(ratios(peer_ms, our_ms), 2)
                rows.append([f"{work}, {precision}", spread(our_ms), spread(peer_ms), speedup, ", ".join(cosines)])
    return table(["Milliseconds", "compile_engine", "ONNX Runtime", "Our speed over its", "Least cosines"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embedding", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--texts", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    if importlib.util.find_spec("onnxruntime"):
        print(onnx_table(arguments.rounds), end="\n\n")
    head = ["Texts a second", "compile_engine", "sentence-transformers", "Ratio", "Largest difference"]
    print(table(head, []))
    for model in arguments.models:
        cells = compare(model, mixed_texts(arguments.texts), arguments.rounds)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
