"""This module puts each engine behind the same calls.

A contender is made from the model's name and the folder that `prepare.py` has filled. It imports
its engine only then, since imports count towards its start.
"""

import atexit
import json
import math
import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from benchmarks.inputs.workload import LONG_TOKENS, NEW_TOKENS, PROMPT_TOKENS, THREADS

Prompts = list[list[int]]


class Contender(Protocol):
    def prepare(self, num_requests: int, adapters: list[Path]) -> None:
        """Gets ready for batches of this size. An adapter has the name of its folder."""

    def generate(self, prompts: Prompts, num_tokens: int, adapters: list[str] | None) -> list[int]:
        """Decodes greedily and past the end token, and returns how many tokens each prompt got."""


class CompileEngine:
    def __init__(self, model: str, folder: Path, file_type: str = "", **options: Any) -> None:
        """Loads the model, or else llama.cpp's file of `file_type`."""
        from compile_engine import load

        source = folder / f"{file_type}.gguf" if file_type else model
        self._engine = load(source, speculative="off", **options)  # the peers do not draft either

    def prepare(self, num_requests: int, adapters: list[Path]) -> None:
        for folder in adapters:
            self._engine.add_adapter(folder.name, folder)

    def generate(self, prompts: Prompts, num_tokens: int, adapters: list[str] | None) -> list[int]:
        completions = self._engine.generate(prompts, adapters, max_tokens=num_tokens, temperature=0, ignore_eos=True)
        assert not any(completion.num_cached_tokens for completion in completions)
        return [len(completion.token_ids) for completion in completions]


class Transformers:
    """Runs in float32, with PEFT's mixed batches. Their one RoPE table for all saves it work."""

    def __init__(self, model: str, folder: Path) -> None:
        import torch
        from transformers import pipeline

        self._network: Any = pipeline("text-generation", model, dtype=torch.float32).model

    def prepare(self, num_requests: int, adapters: list[Path]) -> None:
        if not adapters:
            return
        from peft import PeftModel

        first, *others = adapters
        self._network = PeftModel.from_pretrained(self._network, first, first.name)
        for folder in others:
            self._network.load_adapter(folder, folder.name)
        self._network.eval()

    def generate(self, prompts: Prompts, num_tokens: int, adapters: list[str] | None) -> list[int]:
        import torch

        input_ids = torch.tensor(prompts)
        adapter_options = {"adapter_names": adapters} if adapters else {}
        output = self._network.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=num_tokens,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
            **adapter_options,
        )
        return [output.shape[1] - input_ids.shape[1]] * len(output)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class LlamaCpp:
    """Starts llama.cpp's server again for each batch size. All adapters share one RoPE table."""

    def __init__(
        self,
        model: str,
        folder: Path,
        file_type: str,
        flags: str = "-fa on --offline",
        tree_variable: str = "LLAMA_CPP",
        more_flags: str = "",
    ) -> None:
        """Uses the build that `tree_variable` names, of llama.cpp or of its fork ik_llama.cpp."""
        self._executable = Path(os.environ[tree_variable], "build/bin/llama-server")
        extra_flags = os.environ.get(f"{tree_variable}_FLAGS", "")
        self._flags = f"{flags} {more_flags} {extra_flags}"
        self._file = folder / f"{file_type}.gguf"
        self._process = None
        self._open = build_opener(ProxyHandler({})).open
        self._prepared_for: Any = None
        atexit.register(self.close)
        self.prepare(1, [])

    def prepare(self, num_requests: int, adapters: list[Path]) -> None:
        if self._prepared_for == (num_requests, adapters):
            return
        self.close()
        self._prepared_for = (num_requests, adapters)
        self._adapter_names = [folder.name for folder in adapters]
        self._port = free_port()
        command = self._command(num_requests, adapters)
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while self._process.poll() is None:
            try:
                self._open(f"http://127.0.0.1:{self._port}/health").close()
                return
            except OSError:
                time.sleep(0.01)
        raise RuntimeError(f"{command} failed.")

    def _command(self, num_requests: int, adapters: list[Path]) -> list[Any]:
        longest_sequence = PROMPT_TOKENS + NEW_TOKENS + 1
        if num_requests == 1:  # the long prompt runs alone, and decodes four times as many tokens
            longest_sequence = LONG_TOKENS + 4 * NEW_TOKENS + 1
        context_tokens = num_requests * 256 * math.ceil(longest_sequence / 256)
        flags = (
            f"--host 127.0.0.1 --port {self._port} -t {THREADS} -np {num_requests} "
            f"-c {context_tokens} --cache-ram 0 --threads-http {num_requests + 2} {self._flags}"
        )
        command = [self._executable, "-m", self._file, *flags.split()]
        if adapters:
            command += ["--lora", ",".join(f"{folder}.gguf" for folder in adapters)]
        return command

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def complete(self, body: dict[str, Any]) -> Any:
        request = Request(f"http://127.0.0.1:{self._port}/completion", json.dumps(body).encode())
        try:
            with self._open(request) as response:
                return json.load(response)
        except HTTPError as error:
            if b"UTF-8" not in error.read():
                raise
            # ik_llama.cpp has done the work, but cannot write a text that ends inside a character.
            return {"tokens_predicted": body["n_predict"]}

    def generate(self, prompts: Prompts, num_tokens: int, adapters: list[str] | None) -> list[int]:
        def ask(prompt: list[int], adapter: str | None) -> int:
            body = {
                "prompt": prompt,
                "n_predict": num_tokens,
                "ignore_eos": True,
                "cache_prompt": False,
                "samplers": ["top_k"],
                "top_k": 1,
                "temperature": 0,
            }
            if adapter:
                body["lora"] = [{"id": self._adapter_names.index(adapter), "scale": 1}]
            return self.complete(body)["tokens_predicted"]

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(ask, prompts, adapters or [None] * len(prompts)))


class OpenVino:
    """Uses OpenVINO GenAI's continuous batching. A batch has one adapter, so adapters take turns."""

    def __init__(self, model: str, folder: Path, arithmetic: str, weights: str = "fp16") -> None:
        import openvino_genai

        self._genai = openvino_genai
        self._folder = folder / f"openvino-{weights}"
        self._adapters = {}
        self._precisions = {"INFERENCE_PRECISION_HINT": arithmetic}
        if weights == "fp16":  # quantized weights keep its default, a KV cache in 8 bits
            self._precisions["KV_CACHE_PRECISION"] = arithmetic.replace("32", "16")
        self._start()

    def _start(self, **properties: Any) -> None:
        scheduler = self._genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = 512
        scheduler.enable_prefix_caching = False
        properties |= {"INFERENCE_NUM_THREADS": THREADS, **self._precisions}
        self._pipeline = self._genai.ContinuousBatchingPipeline(self._folder, scheduler, "CPU", properties)

    def prepare(self, num_requests: int, adapters: list[Path]) -> None:
        if not adapters:
            return
        self._adapters = {}
        for folder in adapters:
            self._adapters[folder.name] = self._genai.Adapter(folder / "adapter_model.safetensors")
        self._start(adapters=self._genai.AdapterConfig(list(self._adapters.values())))

    def generate(self, prompts: Prompts, num_tokens: int, adapters: list[str] | None) -> list[int]:
        import numpy
        from openvino import Tensor

        prompts_by_adapter: dict[str | None, Prompts] = {}
        for prompt, adapter in zip(prompts, adapters or [None] * len(prompts), strict=True):
            prompts_by_adapter.setdefault(adapter, []).append(prompt)

        lengths = []
        for adapter, batch in prompts_by_adapter.items():
            config = self._genai.GenerationConfig(max_new_tokens=num_tokens, ignore_eos=True)
            if adapter:
                config.adapters = self._genai.AdapterConfig(self._adapters[adapter], 1.0)
            inputs = [Tensor(numpy.array([prompt])) for prompt in batch]
            results = self._pipeline.generate(inputs, [config] * len(inputs))
            lengths += [len(result.m_generation_ids[0]) for result in results]
        return lengths


class Entry(NamedTuple):
    """An entry says how to start a contender, and what it needs."""

    engine: Any
    options: dict[str, Any]
    location_variable: str = ""  # the environment variable that says where a peer is installed
    skipped_works: tuple[str, ...] = ()  # these take minutes, and no comparison needs them
    needs_bfloat16: bool = False  # units in the CPU

    @property
    def is_installed(self) -> bool:
        return not self.location_variable or self.location_variable in os.environ

    def start(self, model: str, folder: Path) -> Contender:
        return self.engine(model, folder, **self.options)


OURS = "compile_engine"
OURS_BFLOAT16 = "compile_engine, bfloat16"
OURS_INT8 = "compile_engine, int8"
OURS_16_BITS = "compile_engine, 16 bits held"
# llama.cpp writes these files, and all three engines that read GGUF get the same ones.
FILE_TYPES = ("q4_k_m", "q4_0", "q8_0")
OPENVINO_TYPES = ("int4", "int8")


_IK_OPTIONS = {"flags": "-fa on -rtr --log-disable", "tree_variable": "IK_LLAMA_CPP"}


def _quantized_contenders() -> dict[str, Entry]:
    entries = {}
    for file_type in FILE_TYPES:
        options = {"file_type": file_type}
        entries[f"{OURS}, {file_type}"] = Entry(CompileEngine, options, "LLAMA_CPP")
        entries[f"llama.cpp, {file_type}"] = Entry(LlamaCpp, options, "LLAMA_CPP")
        entries[f"ik_llama.cpp, {file_type}"] = Entry(
            LlamaCpp,
            options | _IK_OPTIONS,
            location_variable="IK_LLAMA_CPP",
            skipped_works=("adapters",),
        )
    for weights in OPENVINO_TYPES:
        # OpenVINO multiplies integers only under the hint "f32".
        options = {"arithmetic": "f32", "weights": weights}
        entries[f"OpenVINO, {weights}"] = Entry(OpenVino, options, "OPENVINO_VENV")
    return entries


CONTENDERS = {
    OURS: Entry(CompileEngine, {}),
    OURS_16_BITS: Entry(CompileEngine, {"compress_weights": False}, skipped_works=("long", "adapters")),
    "llama.cpp": Entry(LlamaCpp, {"file_type": "f16"}, "LLAMA_CPP"),
    # This is slower over a long prompt, and faster after it.
    "llama.cpp, -fa off": Entry(
        LlamaCpp,
        {"file_type": "f16", "flags": "-fa off --offline"},
        location_variable="LLAMA_CPP",
        skipped_works=("many", "adapters"),
    ),
    "ik_llama.cpp": Entry(LlamaCpp, {"file_type": "f16"} | _IK_OPTIONS, "IK_LLAMA_CPP", skipped_works=("adapters",)),
    "OpenVINO": Entry(OpenVino, {"arithmetic": "f32"}, "OPENVINO_VENV"),
    "transformers": Entry(Transformers, {}, skipped_works=("long",)),
    OURS_BFLOAT16: Entry(CompileEngine, {"matmul_dtype": "bfloat16"}, needs_bfloat16=True),
    "llama.cpp, bfloat16": Entry(LlamaCpp, {"file_type": "bf16"}, "LLAMA_CPP", needs_bfloat16=True),
    "OpenVINO, bfloat16": Entry(OpenVino, {"arithmetic": "bf16"}, "OPENVINO_VENV", needs_bfloat16=True),
    OURS_INT8: Entry(CompileEngine, {"quantization": "int8"}, skipped_works=("long", "adapters")),
    **_quantized_contenders(),
}
