"""Each engine behind the same two calls. Imports happen inside, since they count towards the start."""

from pathlib import Path
from typing import Any, Protocol

Prompts = list[list[int]]


class Contender(Protocol):
    def add_adapters(self, folders: list[Path]) -> None:
        """Each under the name of its folder."""

    def generate(self, prompts: Prompts, count: int, adapters: list[str] | None) -> list[list[int]]:
        """Decodes `count` tokens for each prompt, greedily and ignoring the end token."""


class CompileEngine:
    def __init__(self, model: str) -> None:
        from compile_engine import load

        self._engine = load(model)

    def add_adapters(self, folders: list[Path]) -> None:
        for folder in folders:
            self._engine.add_adapter(folder.name, folder)

    def generate(self, prompts: Prompts, count: int, adapters: list[str] | None) -> list[list[int]]:
        completions = self._engine.generate(prompts, adapters, max_tokens=count, temperature=0, ignore_eos=True)
        assert not any(each.num_cached_tokens for each in completions)
        return [each.token_ids for each in completions]


class Transformers:
    """In float32, with PEFT's mixed batch for adapters. That has one rotary table for all, which saves it work."""

    def __init__(self, model: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        self._network: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def add_adapters(self, folders: list[Path]) -> None:
        from peft import PeftModel

        self._network = PeftModel.from_pretrained(self._network, folders[0], folders[0].name)
        for folder in folders[1:]:
            self._network.load_adapter(folder, folder.name)
        self._network.eval()

    def generate(self, prompts: Prompts, count: int, adapters: list[str] | None) -> list[list[int]]:
        import torch

        ids = torch.tensor(prompts)
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        options |= {"adapter_names": adapters} if adapters else {}
        return self._network.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, ids.shape[1] :].tolist()


CONTENDERS = {"compile_engine": CompileEngine, "transformers": Transformers}
