"""Measures how a request's CPU time and memory grow with each of its lists and dicts.

Each field has its usual size, and then ten times that. The command exits with 1 if either cost
grows more than 15-fold. The models are tiny and random, so that the server's own work shows. The
memory is Python's and NumPy's, as tracemalloc counts it.
"""

import argparse
import gc
import http.client
import json
import logging
import sys
import time
import tracemalloc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import peft
import torch
import transformers

import compile_engine
from benchmarks.harness.running import table
from benchmarks.inputs.field_cases import BASES, CASES, CLASSIFIER_ROUTES, STORED_ITEM, Case
from benchmarks.inputs.workload import MODEL

GROWTH = 10
MAX_GROWTH = 15
CONTEXT_TOKENS = 1 << 17
_ROUNDS = 3
_ADAPTERS = 10
_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


class Cost(NamedTuple):
    cpu_ms: float
    peak_kib: float


@contextmanager
def generator_port(chat_template: str | None) -> Iterator[int]:
    """Serves a model that generates and embeds. Its sliding window keeps attention linear."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, model_max_length=CONTEXT_TOKENS)
    config = transformers.MistralConfig(
        vocab_size=len(tokenizer),
        num_key_value_heads=1,
        max_position_embeddings=CONTEXT_TOKENS,
        sliding_window=16,
        **_SIZES,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    engine = compile_engine.load(
        model,
        tokenizer=tokenizer,
        compile=False,
        chat_template=chat_template,
        pooling="last",
        kv_cache_tokens=2 * CONTEXT_TOKENS,
    )
    with engine:
        for number in range(_ADAPTERS):
            lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
            adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(config), lora)
            engine.add_adapter(f"adapter{number}", adapted)
        with engine.serve(port=0, block=False) as server:
            yield server.port


@contextmanager
def classifier_port() -> Iterator[int]:
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    config = transformers.BertConfig(vocab_size=len(tokenizer), num_labels=1, **_SIZES)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    with (
        compile_engine.load(model, tokenizer=tokenizer, compile=False) as engine,
        engine.serve(port=0, block=False) as server,
    ):
        yield server.port


@contextmanager
def posted(port: int, route: str, data: bytes) -> Iterator[http.client.HTTPResponse]:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", route, data, {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        sys.exit(f"{route} gave {response.status}: {response.read().decode()}")
    yield response
    connection.close()


def stored_item_id(port: int) -> str:
    """Stores a response that is much larger than its one item, and returns that item's id."""
    body = BASES["/v1/responses"] | {"store": True, "metadata": {"notes": "a" * 100_000}}
    with posted(port, "/v1/responses", json.dumps(body).encode()) as response:
        return json.load(response)["output"][0]["id"]


def cost_of(port: int, route: str, data: bytes) -> Cost:
    """Returns the least cost of a few rounds.

    After the first round, a prompt is in the prefix cache, unless it is scored.
    """

    def request() -> None:
        with posted(port, route, data) as response:
            while response.read(1 << 16):
                pass

    seconds = []
    for _ in range(_ROUNDS):
        start = time.process_time()
        request()
        seconds.append(time.process_time() - start)
    gc.collect()
    tracemalloc.start()
    request()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return Cost(cpu_ms=min(seconds) * 1e3, peak_kib=peak_bytes / 1024)


def cost_at_size(port: int, case: Case, size: int) -> Cost:
    text = json.dumps(BASES[case.route] | case.body(size))
    if STORED_ITEM in text:
        text = text.replace(STORED_ITEM, stored_item_id(port))
    return cost_of(port, case.route, text.encode())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fields", description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="only the rows whose route and field have this")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the usual sizes")
    parser.add_argument("--chat-template", metavar="FILE")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    rows = []
    growths = []
    with generator_port(arguments.chat_template) as generator, classifier_port() as classifier:
        logging.getLogger("compile_engine.server").setLevel(logging.WARNING)
        # A blocking server does this too. Without it, a collection of torch's objects would count.
        gc.freeze()
        for case in CASES:
            if arguments.only not in f"{case.route} {case.field}":
                continue
            port = classifier if case.route in CLASSIFIER_ROUTES else generator
            size = max(round(case.size * arguments.scale), 1)
            usual = cost_at_size(port, case, size)
            large = cost_at_size(port, case, GROWTH * size)
            cells = []
            for before, after in zip(usual, large, strict=True):
                growths.append(after / before)
                cells += [f"{before:,.0f} to {after:,.0f}", f"{after / before:.1f}"]
            rows.append((case.route, case.field, size, *cells))
            print(*rows[-1], sep=" | ", file=sys.stderr)
    print(table(("Route", "Field", "Usual size", "CPU ms", "Times", "Peak KiB", "Times"), rows))
    if max(growths) > MAX_GROWTH:
        sys.exit(1)


if __name__ == "__main__":
    main()
