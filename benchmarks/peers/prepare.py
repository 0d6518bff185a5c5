"""Saves the workload's adapters, converts the model for each peer, and fills the compile cache."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import peft
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness.running import run_module
from benchmarks.inputs.workload import ADAPTERS, RANK, SCALINGS
from benchmarks.peers.contenders import CONTENDERS, FILE_TYPES, CompileEngine, Entry, LlamaCpp, OpenVino

_MODEL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors"]


def save_adapters(model: str, root: Path) -> None:
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = peft.get_peft_model(base, config)
    for number in range(ADAPTERS):
        torch.manual_seed(number)
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(std=0.01)
        folder = root / f"adapter{number}"
        adapted.save_pretrained(folder, save_embedding_layers=False)
        scaling = SCALINGS[number % len(SCALINGS)]
        (folder / "config.json").write_text(json.dumps({"rope_scaling": scaling}))


def _make(result: Path, command: list[Any]) -> None:
    """Runs the command that writes `result`, unless an earlier run has left it."""
    if not result.exists():
        subprocess.run(command, check=True, stdout=sys.stderr)


def _export_openvino(entry: Entry, source: Path, folder: Path) -> None:
    weights = entry.options.get("weights", "fp16")
    result = folder / f"openvino-{weights}"
    tool = Path(os.environ["OPENVINO_VENV"], "bin/optimum-cli")
    command = [tool, "export", "openvino", "-m", source, "--task", "text-generation-with-past"]
    if weights == "int4":
        command += ["--sym", "--group-size", "64", "--ratio", "1"]
    _make(result, [*command, "--weight-format", weights, result])


def _convert_to_gguf(entry: Entry, source: Path, folder: Path) -> None:
    tree = Path(os.environ["LLAMA_CPP"])
    file_type = entry.options["file_type"]
    float_type = "f16" if file_type in FILE_TYPES else file_type
    float_file = folder / f"{float_type}.gguf"
    command = [sys.executable, tree / "convert_hf_to_gguf.py", source]
    # The converter expects Qwen3.5 to have a draft head, which a random model lacks.
    if AutoConfig.from_pretrained(source).model_type == "qwen3_5_text":
        command.append("--no-mtp")
    _make(float_file, [*command, "--outtype", float_type, "--outfile", float_file])

    file = folder / f"{file_type}.gguf"
    _make(file, [tree / "build/bin/llama-quantize", float_file, file, file_type])

    if entry.engine is not LlamaCpp:
        return
    for adapter in folder.glob("adapters/*"):
        if adapter.is_dir():
            file = adapter.with_suffix(".gguf")
            command = [sys.executable, tree / "convert_lora_to_gguf.py", adapter, "--base", source]
            _make(file, [*command, "--outtype", "f16", "--outfile", file])


def prepare_contender(name: str, model: str, folder: Path) -> None:
    source = Path(model)
    if not source.is_dir():
        source = Path(snapshot_download(model, allow_patterns=_MODEL_FILES))
    entry = CONTENDERS[name]
    if entry.engine is OpenVino:
        _export_openvino(entry, source, folder)
    elif "file_type" in entry.options:
        _convert_to_gguf(entry, source, folder)
    if entry.engine is CompileEngine:
        # This needs a new process, since one that has imported transformers writes no manifest.
        run_module("peers.measure", name, model, folder)


def main(model: str, folder: str, works: str, *names: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    adapters = Path(folder, "adapters")
    if "adapters" in works and not adapters.exists():
        save_adapters(model, adapters)
    for name in names:
        prepare_contender(name, model, Path(folder))
    print("null")  # run_module expects JSON


if __name__ == "__main__":
    main(*sys.argv[1:])
