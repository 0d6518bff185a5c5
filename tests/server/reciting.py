"""A real model whose position embeddings make it say a script, since no small one calls tools of its own accord."""

import contextlib

import torch
from transformers import AutoModelForCausalLM, GPT2Config

import compile_engine
from tests.models import SMOL


@contextlib.contextmanager
def serving(tokenizer, scripts, api_key=None, **options):
    """`scripts` are by the length of the prompt that each follows."""
    sizes = {"vocab_size": len(tokenizer), "n_embd": 256, "n_layer": 1, "n_head": 2, "n_positions": 2048}
    ends = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": 0}
    with torch.device("meta"):  # every weight is set below, and random ones take long to draw
        model = AutoModelForCausalLM.from_config(GPT2Config(**sizes, **ends, tie_word_embeddings=False))
    model.to_empty(device="cpu")
    columns = {tokenizer.eos_token_id: 0}
    with torch.no_grad():
        for name, each in model.named_parameters():
            each.fill_(name.endswith("ln_f.weight"))
        for length, script in scripts.items():
            for place, token_id in enumerate([*tokenizer.encode(script), tokenizer.eos_token_id], length - 1):
                column = columns.setdefault(token_id, len(columns))
                model.transformer.wpe.weight[place, column] = 1
                model.lm_head.weight[token_id, column] = 4
    engine = compile_engine.load(model, tokenizer=tokenizer, served_model_name=SMOL, compile=False, **options)
    with engine, engine.serve(port=0, block=False, api_key=api_key) as server:
        server.engine = engine
        yield server
