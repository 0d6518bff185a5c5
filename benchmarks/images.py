"""Times requests with an image each, beside transformers and, if LLAMA_CPP names a build, llama.cpp."""

import argparse
import base64
import io
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import compile_engine
from benchmarks.harness.running import seconds_of, table, timed
from benchmarks.inputs.workload import THREADS
from benchmarks.peers.contenders import free_port

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEW_TOKENS = 32
_GREEDY: dict[str, Any] = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}

Chat = list[dict[str, Any]]


def _image_url(seed: int, size: tuple[int, int]) -> str:
    rng = random.Random(seed)
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    side = min(size)
    box = (side / 8, side / 8, side * 7 / 8, side * 7 / 8)
    draw.ellipse(box, fill=rng.choice(["red", "green", "blue"]))
    draw.text((side, side / 3), f"Total: {rng.randrange(10**4)}", fill="black", font_size=side / 3)
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _chat(seed: int, size: tuple[int, int], question: str = "Describe the image.") -> Chat:
    content = [
        {"type": "image_url", "image_url": {"url": _image_url(seed, size)}},
        {"type": "text", "text": question},
    ]
    return [{"role": "user", "content": content}]


def _transformers_job() -> Callable[[list[Chat]], list[list[int]]]:
    """Returns a function that answers chats with transformers, in float32 and in one batch."""
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(MODEL)

    def answer(chats: list[Chat]) -> list[list[int]]:
        inputs = processor.apply_chat_template(
            chats,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None)
        prompt_tokens = inputs["input_ids"].shape[1]
        return output[:, prompt_tokens:].tolist()

    return answer


def _convert_for_llama_cpp(tree: Path, folder: str) -> list[str]:
    """Writes the model and its vision projector as GGUF, and returns the flags that load them."""
    source = snapshot_download(MODEL, ignore_patterns=["onnx/*"])
    text_file = f"{folder}/text.gguf"
    projector_file = f"{folder}/mmproj.gguf"
    convert = [sys.executable, str(tree / "convert_hf_to_gguf.py"), source, "--outtype", "f16"]
    for flags in (["--outfile", text_file], ["--outfile", projector_file, "--mmproj"]):
        subprocess.run([*convert, *flags], check=True, capture_output=True)
    return ["-m", text_file, "--mmproj", projector_file]


@contextmanager
def _llama_cpp_job(tree: Path, num_requests: int) -> Iterator[Callable[[list[Chat]], list[int]]]:
    """Yields a function that answers chats with llama.cpp's server.

    The function returns the prompts' lengths, since llama.cpp tiles images by code of its own.
    """
    open_url = build_opener(ProxyHandler({})).open
    with tempfile.TemporaryDirectory() as folder:
        model_flags = _convert_for_llama_cpp(tree, folder)
        port = free_port()
        flags = (
            f"--host 127.0.0.1 --port {port} -t {THREADS} -np {num_requests} "
            f"-c {num_requests * 1280} --offline --cache-ram 0 --threads-http {num_requests + 2} "
            + os.environ.get("LLAMA_CPP_FLAGS", "-fa on")
        )
        command = [str(tree / "build/bin/llama-server"), *model_flags, *flags.split()]

        def ask(chat: Chat) -> int:
            body = json.dumps({"messages": chat, **_GREEDY}).encode()
            with open_url(Request(f"http://127.0.0.1:{port}/v1/chat/completions", body)) as response:
                return json.load(response)["usage"]["prompt_tokens"]

        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                while server.poll() is None:
                    with suppress(OSError), open_url(f"http://127.0.0.1:{port}/health"):
                        break
                    time.sleep(0.05)
                with ThreadPoolExecutor(num_requests) as pool:
                    yield lambda chats: list(pool.map(ask, chats))
            finally:
                server.kill()


def _print_first_token_times(engine: Any, size: tuple[int, int]) -> None:
    first_s = seconds_of(engine.chat, _chat(2, size, "What?"), max_tokens=1)
    second_s = seconds_of(engine.chat, _chat(2, size, "Why?"), max_tokens=1)
    speedup = first_s / second_s
    print(f"First token: {first_s:.2f} s, and {second_s:.3f} s for a second question ({speedup:.0f}x sooner).")


def _print_longest_pause(engine: Any, chat: Chat) -> None:
    """Prints the time to an image's first token, and the longest wait of a stream meanwhile."""
    token_times: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        stream = engine.stream("Count: 1, 2, 3,", max_tokens=4000, temperature=0, ignore_eos=True, logprobs=0)
        next(stream)
        image_seconds = pool.submit(seconds_of, engine.chat, chat, max_tokens=1)
        for _ in stream:
            token_times.append(time.perf_counter())
            if image_seconds.done():
                break
    pause_s = max(later - earlier for earlier, later in pairwise(token_times))
    print(f"An image of {image_seconds.result():.1f} s held up a stream for at most {pause_s:.2f} s.")


def _logprob_drift(exact: list[Any], approximate: list[Any]) -> float:
    """Returns the mean change of the chosen tokens' log-probabilities, for as long as both answers agree."""
    changes = []
    for first, second in zip(exact, approximate, strict=True):
        for index, token_id in enumerate(first.token_ids):
            if token_id != second.token_ids[index]:
                break
            changes.append(abs(first.logprobs[index] - second.logprobs[index]))
    return statistics.mean(changes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--size", type=int, nargs=2, default=(2048, 512), help="of an image; this one makes 5 tiles")
    arguments = parser.parse_args()
    size = tuple(arguments.size)
    warm_up = [_chat(-1, size)]
    chats = [_chat(seed, size) for seed in range(10, 10 + arguments.requests)]

    with compile_engine.load(MODEL, speculative="off") as engine:
        engine.chat(warm_up, max_tokens=2)
        our_seconds, completions = timed(engine.chat, chats, **_GREEDY, logprobs=0)
        _print_first_token_times(engine, size)
        _print_longest_pause(engine, _chat(3, size))
    note = f"{len(completions[0].prompt_token_ids)} prompt tokens"
    rows = [("compile_engine", f"{our_seconds:.1f}", "", note)]
    print(*rows[0], flush=True)

    with compile_engine.load(MODEL, speculative="off", quantization="int8", matmul_dtype="int8") as engine:
        engine.chat(warm_up, max_tokens=2)
        seconds, int8_completions = timed(engine.chat, chats, **_GREEDY, logprobs=0)
    drift = _logprob_drift(completions, int8_completions)
    note = f"log-probabilities move by {drift:.3f} on average"
    rows.append(("compile_engine, int8", f"{seconds:.1f}", f"{seconds / our_seconds:.2f}", note))

    job = _transformers_job()
    job(warm_up)
    seconds, answers = timed(job, chats)
    pairs = zip(completions, answers, strict=True)
    num_equal = sum(completion.token_ids == answer for completion, answer in pairs)
    note = f"{num_equal} of {len(chats)} answers equal ours"
    rows.append(("transformers", f"{seconds:.1f}", f"{seconds / our_seconds:.2f}", note))

    if tree := os.environ.get("LLAMA_CPP"):
        with _llama_cpp_job(Path(tree), len(chats)) as llama_cpp_job:
            llama_cpp_job(warm_up)
            seconds, prompt_lengths = timed(llama_cpp_job, chats)
        note = f"{prompt_lengths[0]} prompt tokens"
        rows.append(("llama.cpp", f"{seconds:.1f}", f"{seconds / our_seconds:.2f}", note))
    print(table(["", "Seconds", "Our default's speedup", ""], rows))


if __name__ == "__main__":
    main()
