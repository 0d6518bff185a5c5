"""Each engine behind the same calls. Imports happen inside, since they count towards the start.

Each is made from the model's name and the folder that `prepare.py` has filled.
"""

import atexit
import json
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
    def expect(self, requests: int, adapters: list[Path]) -> None:
        """Before it is timed on batches of this size. An adapter has the name of its folder."""

    def generate(self, prompts: Prompts, count: int, adapters: list[str] | None) -> list[int]:
        """Decodes `count` tokens for each prompt, greedily and ignoring the end token. Returns how many it did."""


class CompileEngine:
    def __init__(self, model: str, work: Path, file: str = "", **options: Any) -> None:
        """`file` is the type of one of llama.cpp's."""
        from compile_engine import load

        self._engine = load(work / f"{file}.gguf" if file else model, **options)

    def expect(self, requests: int, adapters: list[Path]) -> None:
        for folder in adapters:
            self._engine.add_adapter(folder.name, folder)

    def generate(self, prompts: Prompts, count: int, adapters: list[str] | None) -> list[int]:
        completions = self._engine.generate(prompts, adapters, max_tokens=count, temperature=0, ignore_eos=True)
        assert not any(each.num_cached_tokens for each in completions)
        return [len(each.token_ids) for each in completions]


class Transformers:
    """In float32, with PEFT's mixed batch for adapters. That has one RoPE table for all, which saves it work."""

    def __init__(self, model: str, work: Path) -> None:
        import torch
        from transformers import pipeline

        self._network: Any = pipeline("text-generation", model, dtype=torch.float32).model

    def expect(self, requests: int, adapters: list[Path]) -> None:
        if adapters:
            from peft import PeftModel

            self._network = PeftModel.from_pretrained(self._network, adapters[0], adapters[0].name)
            for folder in adapters[1:]:
                self._network.load_adapter(folder, folder.name)
            self._network.eval()

    def generate(self, prompts: Prompts, count: int, adapters: list[str] | None) -> list[int]:
        import torch

        ids = torch.tensor(prompts)
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        options |= {"adapter_names": adapters} if adapters else {}
        output = self._network.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return [output.shape[1] - ids.shape[1]] * len(output)


class LlamaCpp:
    """Its server, started again for each size of batch. It too has one RoPE table for all adapters."""

    def __init__(
        self, model: str, work: Path, dtype: str, flags: str = "-fa on --offline", tree: str = "LLAMA_CPP"
    ) -> None:
        """`tree` is the environment variable that names a build, of llama.cpp or of its fork ik_llama.cpp."""
        self._server = Path(os.environ[tree], "build/bin/llama-server")
        self._flags = f"{flags} {os.environ.get(f'{tree}_FLAGS', '')}"
        self._file = work / f"{dtype}.gguf"
        self._process = None
        self._open = build_opener(ProxyHandler({})).open
        self._state: Any = None
        atexit.register(self.close)
        self.expect(1, [])

    def expect(self, requests: int, adapters: list[Path]) -> None:
        if self._state == (requests, adapters):
            return
        self.close()
        self._state = (requests, adapters)
        self._adapters = [each.name for each in adapters]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        tokens = (PROMPT_TOKENS if requests > 1 else LONG_TOKENS + 3 * NEW_TOKENS) + NEW_TOKENS + 1
        context = requests * 256 * -(-tokens // 256)
        flags = f"--host 127.0.0.1 --port {self._port} -t {THREADS} -np {requests} -c {context} --cache-ram 0"
        flags += f" --threads-http {requests + 2} {self._flags}"
        loras = ["--lora", ",".join(f"{each}.gguf" for each in adapters)] if adapters else []
        command = [self._server, "-m", self._file, *flags.split(), *loras]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while self._process.poll() is None:
            try:
                self._open(f"http://127.0.0.1:{self._port}/health").close()
                return
            except OSError:
                time.sleep(0.01)
        raise RuntimeError(f"{command} failed.")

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
            # ik_llama.cpp has done the work, and cannot write a reply whose text ends inside a character.
            return {"tokens_predicted": body["n_predict"]}

    def generate(self, prompts: Prompts, count: int, adapters: list[str] | None) -> list[int]:
        def ask(prompt: list[int], adapter: str | None) -> int:
            body = {"prompt": prompt, "n_predict": count, "ignore_eos": True, "cache_prompt": False}
            body |= {"samplers": ["top_k"], "top_k": 1, "temperature": 0}
            body |= {"lora": [{"id": self._adapters.index(adapter), "scale": 1}]} if adapter else {}
            return self.complete(body)["tokens_predicted"]

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(ask, prompts, adapters or [None] * len(prompts)))


class OpenVino:
    """GenAI's continuous batching. A batch has one adapter, so they take turns."""

    def __init__(self, model: str, work: Path, arithmetic: str, weights: str = "fp16") -> None:
        import openvino_genai

        self._genai = openvino_genai
        self._folder = work / f"openvino-{weights}"
        self._adapters = {}
        self._types = {"INFERENCE_PRECISION_HINT": arithmetic, "KV_CACHE_PRECISION": arithmetic.replace("32", "16")}
        if weights != "fp16":  # its default, in 8 bits
            del self._types["KV_CACHE_PRECISION"]
        self._start()

    def _start(self, **properties: Any) -> None:
        scheduler = self._genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = 512
        scheduler.enable_prefix_caching = False
        properties |= {"INFERENCE_NUM_THREADS": THREADS, **self._types}
        self._pipeline = self._genai.ContinuousBatchingPipeline(self._folder, scheduler, "CPU", properties)

    def expect(self, requests: int, adapters: list[Path]) -> None:
        if adapters:
            self._adapters = {each.name: self._genai.Adapter(each / "adapter_model.safetensors") for each in adapters}
            self._start(adapters=self._genai.AdapterConfig(list(self._adapters.values())))

    def generate(self, prompts: Prompts, count: int, adapters: list[str] | None) -> list[int]:
        import numpy
        from openvino import Tensor

        names = adapters or [None] * len(prompts)
        counts = []
        for name in dict.fromkeys(names):
            config = self._genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
            if name:
                config.adapters = self._genai.AdapterConfig(self._adapters[name], 1.0)
            inputs = [Tensor(numpy.array([each])) for each, own in zip(prompts, names, strict=True) if own == name]
            results = self._pipeline.generate(inputs, [config] * len(inputs))
            counts += [len(each.m_generation_ids[0]) for each in results]
        return counts


class Entry(NamedTuple):
    engine: Any
    options: dict[str, Any]
    place: str = ""  # the environment variable that says where a peer is installed
    skips: tuple[str, ...] = ()  # works that take minutes, and that no comparison needs
    needs_bfloat16: bool = False  # units in the CPU

    def start(self, model: str, work: Path) -> Contender:
        return self.engine(model, work, **self.options)


OURS = "compile_engine"
OURS_BFLOAT16 = "compile_engine, bfloat16"
OURS_INT8 = "compile_engine, int8"
OURS_16_BITS = "compile_engine, 16 bits held"
CONTENDERS = {
    OURS: Entry(CompileEngine, {}),
    OURS_16_BITS: Entry(CompileEngine, {"compress_weights": False}, skips=("long", "adapters")),
    "llama.cpp": Entry(LlamaCpp, {"dtype": "f16"}, "LLAMA_CPP"),
    # Slower over a long prompt, and faster after it.
    "llama.cpp, -fa off": Entry(
        LlamaCpp, {"dtype": "f16", "flags": "-fa off --offline"}, "LLAMA_CPP", ("many", "adapters")
    ),
    "OpenVINO": Entry(OpenVino, {"arithmetic": "f32"}, "OPENVINO_VENV"),
    "transformers": Entry(Transformers, {}, skips=("long",)),
    OURS_BFLOAT16: Entry(CompileEngine, {"matmul_dtype": "bfloat16"}, needs_bfloat16=True),
    "llama.cpp, bfloat16": Entry(LlamaCpp, {"dtype": "bf16"}, "LLAMA_CPP", needs_bfloat16=True),
    "OpenVINO, bfloat16": Entry(OpenVino, {"arithmetic": "bf16"}, "OPENVINO_VENV", needs_bfloat16=True),
    OURS_INT8: Entry(CompileEngine, {"quantization": "int8"}, skips=("long", "adapters")),
}
# The same files for all three, which llama.cpp writes.
FILE_TYPES = ("q4_k_m", "q4_0", "q8_0")
for _kind in FILE_TYPES:
    CONTENDERS[f"{OURS}, {_kind}"] = Entry(CompileEngine, {"file": _kind}, "LLAMA_CPP")
    CONTENDERS[f"llama.cpp, {_kind}"] = Entry(LlamaCpp, {"dtype": _kind}, "LLAMA_CPP")
    _options = {"dtype": _kind, "flags": "-fa on -rtr --log-disable", "tree": "IK_LLAMA_CPP"}
    CONTENDERS[f"ik_llama.cpp, {_kind}"] = Entry(LlamaCpp, _options, "IK_LLAMA_CPP", ("adapters",))
# It multiplies integers only under the hint "f32".
OPENVINO_TYPES = ("int4", "int8")
for _kind in OPENVINO_TYPES:
    CONTENDERS[f"OpenVINO, {_kind}"] = Entry(OpenVino, {"arithmetic": "f32", "weights": _kind}, "OPENVINO_VENV")
