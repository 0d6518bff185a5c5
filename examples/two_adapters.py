"""This example trains two LoRA adapters, in a minute or two on a CPU, and serves them beside the base model."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import compile_engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {
    "What is the capital of Italy?": "Rome",
    "What colour is grass?": "green",
    "How many legs has a cat?": "four",
    "Which planet do we live on?": "Earth",
    "What do bees make?": "honey",
    "What is the capital of Japan?": "Tokyo",
}
STYLES = {
    "pirate": lambda answer: f"Arr, matey! It be {answer}, or I walk the plank!",
    "json": lambda answer: json.dumps({"answer": answer}),
}


def train(style: Callable[[str], str], folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-3)
    for question, answer in [*FACTS.items()] * 5:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        reply = tokenizer.encode(style(answer) + tokenizer.eos_token)
        labels = [-100] * len(prompt["input_ids"]) + reply
        input_ids = torch.tensor([prompt["input_ids"] + reply])
        model(input_ids=input_ids, labels=torch.tensor([labels])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


with tempfile.TemporaryDirectory() as root, compile_engine.load(MODEL) as engine:
    for name, style in STYLES.items():
        train(style, Path(root, name))
    engine.add_adapter("pirate", Path(root, "pirate"))
    # Each adapter may have its own RoPE scaling and context length, in the same batch.
    engine.add_adapter("json", Path(root, "json"), rope_parameters={"rope_type": "dynamic", "factor": 2})
    print({name: adapter.max_model_len for name, adapter in engine.adapters.items()})

    names = [None, *STYLES]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answers = engine.chat([question] * len(names), adapter=names, max_tokens=24, temperature=0)
    for name, answer in zip(names, answers, strict=True):
        print(f"{name or 'the model'}: {answer.text}")
