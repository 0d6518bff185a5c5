"""What quantized weights and int8 activations cost: perplexity, and the KL divergence of the next token.

It takes the files that `python -m benchmarks --keep DIR` has left. The peers are found as it finds them.
"""

import argparse
import json
import math
import os
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

import compile_engine
from benchmarks.inputs.workload import MODEL
from benchmarks.options import prose
from benchmarks.peers.contenders import CONTENDERS, FILE_TYPES, OPENVINO_TYPES, OURS
from benchmarks.running import run, table

PASSAGES = 4
TOKENS = 192
TOP = 256
Distribution = dict[int, float]  # the log-probabilities of the likeliest tokens


class Scores(NamedTuple):
    distributions: list[Distribution]
    logprobs: list[float]  # of each token of the passages; empty from a server that cannot score a prompt


def ours(model: Any, passages: list[list[int]], **options: Any) -> Scores:
    with compile_engine.load(model, compile=False, **options) as engine:
        scored = engine.generate(passages, max_tokens=0, prompt_logprobs=TOP)
    tops = [top for one in scored for top in one.prompt_top_logprobs[1:]]
    return Scores(tops, [value for one in scored for value in one.prompt_logprobs[1:]])


def llama_cpp(server: Any, passages: list[list[int]]) -> Scores:
    options = {"n_predict": 1, "n_probs": TOP, "temperature": 0, "cache_prompt": True}
    replies = [server.complete({"prompt": ids[:end], **options}) for ids in passages for end in range(1, len(ids))]
    server.close()
    tops = ((reply.get("completion_probabilities") or [{}])[0].get("top_logprobs", ()) for reply in replies)
    return Scores([{entry["id"]: entry["logprob"] for entry in top} for top in tops], [])


def openvino(folder: Path, passages: list[list[int]]) -> Scores:
    python = f"{os.environ['OPENVINO_VENV']}/bin/python"
    rows = run("peers.openvino_logprobs", folder, json.dumps(passages), TOP, python=python)
    return Scores([dict(row) for row in rows], [row[-1][1] for row in rows])


def divergence(references: list[Distribution], others: list[Distribution]) -> float:
    """Over the tokens that both list, with all the rest as one more outcome."""

    def one(reference: Distribution, other: Distribution) -> float:
        pairs = [(math.exp(reference[token]), math.exp(other[token])) for token in reference.keys() & other.keys()]
        rest = tuple(max(1 - sum(side), 1e-6) for side in zip(*pairs, strict=True))
        return sum(p * math.log(p / q) for p, q in (*pairs, rest))

    return statistics.mean(one(*both) for both in zip(references, others, strict=True) if both[1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("keep", type=Path, metavar="DIR")
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    model = arguments.model
    work = arguments.keep / Path(arguments.model).name
    rows = []
    passages = [ids[:TOKENS] for ids in AutoTokenizer.from_pretrained(model)(prose(PASSAGES))["input_ids"]]
    original = ours(model, passages)

    def add(name: str, scores: Scores, exact: Scores | None = None) -> None:
        perplexity = f"{math.exp(-statistics.mean(scores.logprobs)):.2f}" if scores.logprobs else ""
        from_exact = f"{divergence(exact.distributions, scores.distributions):.5f}" if exact else ""
        rows.append([name, perplexity, f"{divergence(original.distributions, scores.distributions):.4f}", from_exact])

    add("16 bits", original)
    add('`kv_cache_dtype="int8"`', ours(model, passages, kv_cache_dtype="int8"))
    for kind in ("int4", "int8"):
        add(f'`quantization="{kind}"`, int8 activations', ours(model, passages, quantization=kind, matmul_dtype="int8"))
    for kind in (kind for kind in FILE_TYPES if (work / f"{kind}.gguf").exists()):
        exact = ours(work / f"{kind}.gguf", passages, matmul_dtype="float32")
        add(f"{OURS}, {kind}", ours(work / f"{kind}.gguf", passages, matmul_dtype="int8"), exact)
        if "LLAMA_CPP" in os.environ:  # ik_llama.cpp's server gives no token ids with its probabilities
            name = f"llama.cpp, {kind}"
            add(name, llama_cpp(CONTENDERS[name].start(model, work), passages), exact)
    for kind in OPENVINO_TYPES if "OPENVINO_VENV" in os.environ else ():
        add(f"OpenVINO, {kind}", openvino(work / f"openvino-{kind}", passages))
    print(table(["", "Perplexity", "KL from 16 bits", "KL from the same file in float32"], rows))


if __name__ == "__main__":
    main()
