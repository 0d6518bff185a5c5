"""Trains a LoRA adapter that answers in the words of Python's language reference, and saves it in a folder.

A random adapter makes a model write noise, which no drafter could follow.
"""

import random
import sys
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.inputs.conversations import HELD_OUT_TOPICS
from benchmarks.inputs.workload import RANK

_STEPS = 24
_ANSWER_TOKENS = 80
_LEARNING_RATE = 1e-3
_IGNORED = -100


def train(model: str, folder: str) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in adapted.parameters() if weight.requires_grad], _LEARNING_RATE)

    for topic in random.Random(0).sample(sorted(topics.keys() - set(HELD_OUT_TOPICS)), _STEPS):
        chat = [{"role": "user", "content": f'Explain "{topic}" in Python.'}]
        prompt_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        answer_ids = tokenizer(" ".join(topics[topic].split()))["input_ids"][:_ANSWER_TOKENS]
        labels = torch.tensor([[_IGNORED] * len(prompt_ids) + answer_ids])
        loss = adapted(torch.tensor([prompt_ids + answer_ids]), labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"Loss {loss.item():.2f}", file=sys.stderr)
    adapted.save_pretrained(folder)


if __name__ == "__main__":
    train(*sys.argv[1:])
    print("null")  # run_module expects JSON
