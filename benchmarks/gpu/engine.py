"""These rows of the GPU benchmark time the whole engine. They share one model and one engine."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import compile_engine
from benchmarks.gpu.setup import Figures, Row, Setup, seconds

Generate = Callable[[torch.Tensor, Any], Any]


class _Loaded:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @functools.cached_property
    def model(self) -> Any:
        with torch.device(self.setup.device):
            config = AutoConfig.for_model("llama", **self.setup.shape)
            return AutoModelForCausalLM.from_config(config, dtype=self.setup.dtype).eval()

    @functools.cached_property
    def engine(self) -> compile_engine.Engine:
        setup = self.setup
        most = self.setup.batches[-1]
        room = most * (setup.prompt_tokens + 4 * setup.new_tokens + 16)
        options = {"kv_cache_tokens": room, "enable_prefix_caching": False, "max_num_seqs": most}
        return compile_engine.load(self.model, device=setup.device, compile=setup.device == "cuda", **options)

    @functools.cached_property
    def adapters(self) -> list[str]:
        """Loads adapters of rank 16, on all linear layers."""
        state = {}
        for name, module in self.model.model.named_modules(prefix="base_model.model.model"):
            if isinstance(module, torch.nn.Linear):
                state[f"{name}.lora_A.weight"] = torch.randn(16, module.in_features).to(self.setup.dtype) / 100
                state[f"{name}.lora_B.weight"] = torch.randn(module.out_features, 16).to(self.setup.dtype) / 100
        names = [f"adapter {number}" for number in range(self.setup.adapters)]
        for name in names:
            next(iter(state.values())).normal_(std=0.01)  # or they would share a slot
            self.engine.add_adapter(name, state, config={"r": 16, "lora_alpha": 16, "target_modules": "all-linear"})
        return names

    def ours(self, ids: torch.Tensor, count: Any, adapter: Any = None) -> None:
        self.engine.generate(ids, adapter, max_tokens=count, temperature=0, ignore_eos=True)

    def theirs(self, ids: torch.Tensor, count: int) -> None:
        self.model.generate(ids, max_new_tokens=count, do_sample=False, eos_token_id=None, pad_token_id=0)

    def prompts(self, count: int) -> torch.Tensor:
        setup = self.setup
        return torch.randint(1, setup.shape["vocab_size"], (count, setup.prompt_tokens), device=setup.device)

    def step_seconds(self, generate: Generate, batch: int, repeats: int = 2) -> float:
        ids = self.prompts(batch)
        count = self.setup.new_tokens
        all_tokens_s = seconds(self.setup, partial(generate, ids, count), repeats)
        first_token_s = seconds(self.setup, partial(generate, ids, 1), repeats)
        return (all_tokens_s - first_token_s) / (count - 1)


def _decode(loaded: _Loaded, batch: int) -> Figures:
    weight_bytes = sum(weight.nbytes for weight in loaded.model.parameters())
    return Figures(
        seconds=loaded.step_seconds(loaded.ours, batch),
        peer_seconds=loaded.step_seconds(loaded.theirs, batch, repeats=1),
        peer="transformers",
        nbytes=weight_bytes - loaded.model.get_input_embeddings().weight.nbytes,
    )


def _with_adapters(loaded: _Loaded, batch: int) -> Figures:
    names = [loaded.adapters[row % len(loaded.adapters)] for row in range(batch)]
    ours = loaded.step_seconds(partial(loaded.ours, adapter=names), batch)
    return Figures(ours, loaded.step_seconds(loaded.ours, batch), "the base model")


def _mixed(loaded: _Loaded) -> Figures:
    """Requests queue, and end at different times, so new ones are prefilled among the decodes."""
    setup = loaded.setup
    count = 2 * loaded.setup.batches[-1]
    ids = loaded.prompts(count)
    lengths = [1 + row * 37 % (4 * setup.new_tokens) for row in range(count)]
    names = [loaded.adapters[row % len(loaded.adapters)] for row in range(count)]
    ours, base = (seconds(setup, partial(loaded.ours, ids, lengths, adapter), 1) for adapter in (names, None))
    return Figures(ours, base, "the base model")


def engine_rows(setup: Setup) -> Iterator[Row]:
    loaded = _Loaded(setup)
    for batch in setup.batches:
        yield Row(f"Engine: a decode step, batch of {batch}", partial(_decode, loaded, batch))
    for batch in setup.batches:
        count = min(batch, setup.adapters)
        yield Row(
            f"Engine: a decode step, batch of {batch} on {count} adapters", partial(_with_adapters, loaded, batch)
        )
    yield Row(f"Engine: a job of mixed steps on {setup.adapters} adapters", partial(_mixed, loaded))
