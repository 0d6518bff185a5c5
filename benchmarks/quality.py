"""Measures what quantized weights and int8 activations cost in perplexity and KL divergence.

It takes the files that `python -m benchmarks --keep DIR` has left, and finds the peers as that does.
"""

import argparse
import json
import math
import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

import compile_engine
from benchmarks.harness.running import run_module, table
from benchmarks.inputs.workload import MODEL
from benchmarks.options import prose
from benchmarks.peers.contenders import CONTENDERS, FILE_TYPES, OPENVINO_TYPES, OURS

NUM_PASSAGES = 4
PASSAGE_TOKENS = 192
NUM_TOP_TOKENS = 256
_OTHER_4_BIT_TYPES = ("q4_k_s", "iq4_nl")  # as large as "int4". Put them in the folder with llama-quantize
Distribution = dict[int, float]  # the log-probabilities of the likeliest next tokens


class Scores(NamedTuple):
    distributions: list[Distribution]
    logprobs: list[float]  # of each token of the passages; empty if a server cannot score a prompt


class Candidate(NamedTuple):
    name: str
    scores: Scores
    float32_scores: Scores | None = None  # of the same file, with float32 arithmetic


def our_scores(model: Any, passages: list[list[int]], **options: Any) -> Scores:
    with compile_engine.load(model, compile=False, **options) as engine:
        completions = engine.generate(passages, max_tokens=0, prompt_logprobs=NUM_TOP_TOKENS)
    scores = Scores(distributions=[], logprobs=[])
    for completion in completions:
        scores.distributions.extend(completion.prompt_top_logprobs[1:])
        scores.logprobs.extend(completion.prompt_logprobs[1:])
    return scores


def llama_cpp_scores(server: Any, passages: list[list[int]]) -> Scores:
    options = {"n_predict": 1, "n_probs": NUM_TOP_TOKENS, "temperature": 0, "cache_prompt": True}
    distributions = []
    for token_ids in passages:
        for end in range(1, len(token_ids)):
            reply = server.complete({"prompt": token_ids[:end], **options})
            positions = reply.get("completion_probabilities") or [{}]
            top = positions[0].get("top_logprobs", ())
            distributions.append({entry["id"]: entry["logprob"] for entry in top})
    server.close()
    return Scores(distributions, logprobs=[])


def openvino_scores(folder: Path, passages: list[list[int]]) -> Scores:
    python = f"{os.environ['OPENVINO_VENV']}/bin/python"
    rows = run_module("peers.openvino_logprobs", folder, json.dumps(passages), NUM_TOP_TOKENS, python=python)
    actual_pairs = [row[-1] for row in rows]
    return Scores([dict(row) for row in rows], [logprob for _, logprob in actual_pairs])


def kl_divergence(reference: Distribution, candidate: Distribution) -> float:
    """Sums over the tokens that both list, with all the rest as one more outcome."""
    tokens = list(reference.keys() & candidate.keys())
    assert tokens, "the two distributions have no token in common"
    reference_probs = _probabilities_with_rest(reference, tokens)
    candidate_probs = _probabilities_with_rest(candidate, tokens)
    return sum(p * math.log(p / q) for p, q in zip(reference_probs, candidate_probs, strict=True))


def _probabilities_with_rest(distribution: Distribution, tokens: list[int]) -> list[float]:
    probabilities = [math.exp(distribution[token]) for token in tokens]
    return [*probabilities, max(1 - sum(probabilities), 1e-6)]


def mean_divergence(reference: Scores, scores: Scores) -> float:
    """Leaves out what follows each passage's first token alone.

    That token's activations are enormous, and at 4 bits its prediction may have no token in common with the reference.
    """
    divergences = []
    for position, (expected, actual) in enumerate(zip(reference.distributions, scores.distributions, strict=True)):
        if actual and position % (PASSAGE_TOKENS - 1):
            divergences.append(kl_divergence(expected, actual))
    return statistics.mean(divergences)


def quantized_candidates(model: str, folder: Path, passages: list[list[int]]) -> Iterator[Candidate]:
    yield Candidate('`kv_cache_dtype="int8"`', our_scores(model, passages, kv_cache_dtype="int8"))
    for quantization in ("int4", "int8"):
        scores = our_scores(model, passages, quantization=quantization, matmul_dtype="int8")
        yield Candidate(f'`quantization="{quantization}"`, int8 activations', scores)

    for file_type in (*FILE_TYPES, *_OTHER_4_BIT_TYPES):
        file = folder / f"{file_type}.gguf"
        if not file.exists():
            continue
        float32_scores = our_scores(file, passages, matmul_dtype="float32")
        scores = our_scores(file, passages, matmul_dtype="int8")
        yield Candidate(f"{OURS}, {file_type}", scores, float32_scores)
        # ik_llama.cpp is left out, since its server gives no token ids with its probabilities.
        if "LLAMA_CPP" in os.environ and file_type in FILE_TYPES:
            name = f"llama.cpp, {file_type}"
            server = CONTENDERS[name].start(model, folder)
            yield Candidate(name, llama_cpp_scores(server, passages), float32_scores)

    if "OPENVINO_VENV" in os.environ:
        for weights in OPENVINO_TYPES:
            scores = openvino_scores(folder / f"openvino-{weights}", passages)
            yield Candidate(f"OpenVINO, {weights}", scores)


def table_row(candidate: Candidate, original: Scores) -> list[str]:
    scores = candidate.scores
    perplexity = ""
    if scores.logprobs:
        perplexity = f"{math.exp(-statistics.mean(scores.logprobs)):.2f}"
    from_float32 = ""
    if candidate.float32_scores:
        from_float32 = f"{mean_divergence(candidate.float32_scores, scores):.5f}"
    return [candidate.name, perplexity, f"{mean_divergence(original, scores):.4f}", from_float32]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("keep", type=Path, metavar="DIR")
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    model = arguments.model
    folder = arguments.keep / Path(model).name
    tokenizer = AutoTokenizer.from_pretrained(model)
    passages = [ids[:PASSAGE_TOKENS] for ids in tokenizer(prose(NUM_PASSAGES))["input_ids"]]

    original = our_scores(model, passages)
    rows = [table_row(Candidate("16 bits", original), original)]
    for candidate in quantized_candidates(model, folder, passages):
        rows.append(table_row(candidate, original))
    print(table(["", "Perplexity", "KL from 16 bits", "KL from the same file in float32"], rows))


if __name__ == "__main__":
    main()
