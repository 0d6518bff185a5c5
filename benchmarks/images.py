"""Requests with an image each, beside transformers and, if LLAMA_CPP names a built tree, llama.cpp."""

import argparse
import base64
import io
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import compile_engine
from benchmarks.inputs.workload import THREADS
from benchmarks.running import table

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEW_TOKENS = 32
_GREEDY: dict[str, Any] = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
Chats = list[list[dict[str, Any]]]


def _chat(seed: int, size: tuple[int, int], question: str = "Describe the image.") -> list[dict[str, Any]]:
    chance = random.Random(seed)
    image = Image.new("RGB", size, "white")
    file = io.BytesIO()
    draw = ImageDraw.Draw(image)
    side = min(size)
    draw.ellipse((side / 8, side / 8, side * 7 / 8, side * 7 / 8), fill=chance.choice(["red", "green", "blue"]))
    draw.text((side, side / 3), f"Total: {chance.randrange(10**4)}", fill="black", font_size=side / 3)
    image.save(file, "PNG")
    url = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    return [{"role": "user", "content": [{"type": "image_url", "image_url": url}, {"type": "text", "text": question}]}]


def _timed(job: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = job()
    return time.perf_counter() - started, result


def _transformers() -> Callable[[Chats], list[list[int]]]:
    """In float32 and one batch."""
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(MODEL)

    def run(chats: Chats) -> list[list[int]]:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(chats, **options)
        output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None)
        return output[:, inputs["input_ids"].shape[1] :].tolist()

    return run


@contextmanager
def _llama_cpp(tree: Path, requests: int) -> Iterator[Callable[[Chats], list[int]]]:
    """Its job returns the prompts' lengths, since it tiles images by code of its own."""
    source = snapshot_download(MODEL, ignore_patterns=["onnx/*"])
    send = build_opener(ProxyHandler({})).open
    with tempfile.TemporaryDirectory() as work, socket.create_server(("127.0.0.1", 0)) as probe:
        files = [f"{work}/text.gguf", f"{work}/mmproj.gguf"]
        port = probe.getsockname()[1]
        for file, flags in zip(files, ([], ["--mmproj"]), strict=True):
            command = [
                sys.executable,
                str(tree / "convert_hf_to_gguf.py"),
                source,
                "--outtype",
                "f16",
                "--outfile",
                file,
            ]
            subprocess.run([*command, *flags], check=True, capture_output=True)
        probe.close()
        settings = f"--host 127.0.0.1 --port {port} -t {THREADS} -np {requests} -c {requests * 1280} --offline"
        settings += f" --cache-ram 0 --threads-http {requests + 2} {os.environ.get('LLAMA_CPP_FLAGS', '-fa on')}"
        command = [str(tree / "build/bin/llama-server"), "-m", files[0], "--mmproj", files[1], *settings.split()]

        def ask(chat: Any) -> int:
            body = json.dumps({"messages": chat, **_GREEDY}).encode()
            with send(Request(f"http://127.0.0.1:{port}/v1/chat/completions", body)) as response:
                return json.load(response)["usage"]["prompt_tokens"]

        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                while server.poll() is None:
                    with suppress(OSError), send(f"http://127.0.0.1:{port}/health"):
                        break
                    time.sleep(0.05)
                with ThreadPoolExecutor(requests) as pool:
                    yield lambda chats: list(pool.map(ask, chats))
            finally:
                server.kill()


def _pauses(engine: Any, chat: Any) -> tuple[float, float]:
    """The time to the image's first token, and the longest wait of a stream that runs meanwhile."""
    times: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        stream = engine.stream("Count: 1, 2, 3,", max_tokens=4000, temperature=0, ignore_eos=True, logprobs=0)
        next(stream)
        job = pool.submit(_timed, lambda: engine.chat(chat, max_tokens=1))
        for _ in stream:
            times.append(time.perf_counter())
            if job.done():
                break
    return job.result()[0], max(b - a for a, b in pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--size", type=int, nargs=2, default=(2048, 512), help="of an image; this one makes 5 tiles")
    arguments = parser.parse_args()
    size = tuple(arguments.size)
    warm_up = [_chat(-1, tuple(arguments.size))]
    chats = [_chat(seed, size) for seed in range(10, 10 + arguments.requests)]
    with compile_engine.load(MODEL) as engine:
        engine.chat(warm_up, max_tokens=2)
        ours, completions = _timed(lambda: engine.chat(chats, **_GREEDY))
        first, second = (_timed(partial(engine.chat, _chat(2, size, x), max_tokens=1))[0] for x in ("What?", "Why?"))
        print(f"First token: {first:.2f} s, and {second:.3f} s for a second question ({first / second:.0f}x sooner).")
        print("An image of {:.1f} s held up a stream for at most {:.2f} s.".format(*_pauses(engine, _chat(3, size))))
    rows = [("compile_engine", f"{ours:.1f}", "", f"{len(completions[0].prompt_token_ids)} prompt tokens")]
    print(*rows[0], flush=True)
    (run := _transformers())(warm_up)
    seconds, answers = _timed(lambda: run(chats))
    equal = sum(own.token_ids == other for own, other in zip(completions, answers, strict=True))
    rows.append(
        ("transformers", f"{seconds:.1f}", f"{seconds / ours:.2f}", f"{equal} of {len(chats)} answers equal ours")
    )
    if tree := os.environ.get("LLAMA_CPP"):
        with _llama_cpp(Path(tree), len(chats)) as job:
            job(warm_up)
            seconds, lengths = _timed(lambda: job(chats))
        rows.append(("llama.cpp", f"{seconds:.1f}", f"{seconds / ours:.2f}", f"{lengths[0]} prompt tokens"))
    print(table(["", "Seconds", "Our speedup", ""], rows))


if __name__ == "__main__":
    main()
