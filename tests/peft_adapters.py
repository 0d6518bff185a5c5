"""Adapters as PEFT makes them, and PEFT as their reference."""

import json
import warnings
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file

from tests.models import prompts
from tests.reference import SCORED, TOLERANCE, assert_matches, error_of

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def trained(model, seed=0, spread=0.1, **settings):
    """A PEFT model whose every trainable value has moved, so that an ignored one shows."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **settings})
    with torch.random.fork_rng(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(model, config)
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * spread)
    return adapted.eval()


def save_adapter(model, folder, seed=0, save_embedding_layers="auto", **settings):
    with warnings.catch_warnings(action="ignore"):
        trained(model, seed, **settings).save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return Path(folder)


def with_peft(model, folder):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(model, folder).eval()


def edit_config(folder, name=CONFIG, **changes):
    file = Path(folder, name)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def edit_tensors(folder, edit):
    tensors = {key: each.clone() for key, each in load_file(Path(folder, WEIGHTS)).items()}
    save_file(edit(tensors), Path(folder, WEIGHTS))


def assert_serves(engine, name, reference, base):
    """Beside the base in one batch: each equals its own reference, and the two differ."""
    batch = prompts(21, 21, 1, 40)
    first, plain, *rest = engine.generate(batch, adapter=[name, None, name, name], max_tokens=4, **SCORED)
    assert_matches(reference, first, *rest)
    assert_matches(base, plain)
    assert error_of(base, first) > 10 * TOLERANCE
