"""Fills the compile cache, and saves the workload's adapters in a folder."""

import json
import sys
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM

import compile_engine
from benchmarks.workload import ADAPTERS, RANK, SCALINGS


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


if __name__ == "__main__":
    compile_engine.load(sys.argv[1]).close()
    save_adapters(sys.argv[1], Path(sys.argv[2]))
