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

from benchmarks.inputs.workload import ADAPTERS, RANK, SCALINGS
from benchmarks.peers.contenders import CONTENDERS, FILE_TYPES, CompileEngine, LlamaCpp, OpenVino
from benchmarks.running import run

_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors"]


def save_adapters(model: str, root: Path) -> None:
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), config)
    for number in range(ADAPTERS):
        torch.manual_seed(number)
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(std=0.01)
        folder = root / f"adapter{number}"
        adapted.save_pretrained(folder, save_embedding_layers=False)
        (folder / "config.json").write_text(json.dumps({"rope_scaling": SCALINGS[number % len(SCALINGS)]}))


def convert(name: str, model: str, work: Path) -> None:
    """What an earlier run has left in `work` is kept."""
    source = Path(model) if Path(model).is_dir() else Path(snapshot_download(model, allow_patterns=_FILES))

    def make(result: Path, *command: Any) -> None:
        if not result.exists():
            subprocess.run(command, check=True, stdout=sys.stderr)

    entry = CONTENDERS[name]
    if entry.engine is OpenVino:
        tool = Path(os.environ["OPENVINO_VENV"], "bin/optimum-cli")
        options = ["--task", "text-generation-with-past"]
        weights = entry.options.get("weights", "fp16")
        options += ["--sym", "--group-size", "64", "--ratio", "1"] if weights == "int4" else []
        folder = work / f"openvino-{weights}"
        make(folder, tool, "export", "openvino", "-m", source, *options, "--weight-format", weights, folder)
    elif entry.place.endswith("LLAMA_CPP"):
        tree = Path(os.environ["LLAMA_CPP"])
        kind = entry.options.get("file") or entry.options["dtype"]
        dtype = "f16" if kind in FILE_TYPES else kind
        whole = work / f"{dtype}.gguf"
        file = work / f"{kind}.gguf"
        # Its converter expects Qwen3.5 to have a draft head, which a random model lacks.
        flags = ["--no-mtp"] * (AutoConfig.from_pretrained(source).model_type == "qwen3_5_text")
        make(
            whole,
            sys.executable,
            tree / "convert_hf_to_gguf.py",
            source,
            *flags,
            "--outtype",
            dtype,
            "--outfile",
            whole,
        )
        make(file, tree / "build/bin/llama-quantize", whole, file, kind)
        for folder in (each for each in work.glob("adapters/*") if each.is_dir() and entry.engine is LlamaCpp):
            file = folder.with_suffix(".gguf")
            script = tree / "convert_lora_to_gguf.py"
            make(file, sys.executable, script, folder, "--base", source, "--outtype", "f16", "--outfile", file)
    if entry.engine is CompileEngine:
        run("peers.measure", name, model, work)  # a process that has imported transformers writes no manifest


def main(model: str, work: str, works: str, *names: str) -> None:
    Path(work).mkdir(parents=True, exist_ok=True)
    if "adapters" in works and not Path(work, "adapters").exists():
        save_adapters(model, Path(work, "adapters"))
    for name in names:
        convert(name, model, Path(work))
    print("null")


if __name__ == "__main__":
    main(*sys.argv[1:])
