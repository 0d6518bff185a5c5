"""This example samples from the engine, trains an adapter on the shortest answers, and swaps it in, in a loop."""

import peft
import torch
from transformers import AutoModelForCausalLM

import compile_engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of Italy?", "What colour is grass?", "What do bees make?"]
ROUNDS = 4
SAMPLES = 6


def logprobs(policy: peft.PeftModel, completion: compile_engine.Completion) -> torch.Tensor:
    tokens = torch.tensor(completion.prompt_token_ids + completion.token_ids)
    table = policy(input_ids=tokens[None]).logits[0, :-1].log_softmax(-1)
    return table.gather(1, tokens[1:, None])[-len(completion.token_ids) :, 0]


def main() -> None:
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    policy = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-3)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with compile_engine.load(MODEL) as engine:
        for step in range(ROUNDS):
            engine.add_adapter("policy", peft.get_peft_model_state_dict(policy), config=config)
            options = {"n": SAMPLES, "seed": step, "temperature": 1, "max_tokens": 40, "logprobs": 0}
            samples = engine.chat(chats, adapter="policy", **options)
            gap = 0.0
            for start in range(0, len(samples), SAMPLES):
                best = min(samples[start : start + SAMPLES], key=lambda sample: len(sample.token_ids))
                trainer_logprobs = logprobs(policy, best)
                differences = trainer_logprobs.detach() - torch.tensor(best.logprobs)
                gap = max(gap, float(differences.abs().max()))
                (-trainer_logprobs.mean()).backward()
            assert gap < 1e-3, "the engine samples from the policy that is being trained"
            optimizer.step()
            optimizer.zero_grad()
            length = sum(len(sample.token_ids) for sample in samples) / len(samples)
            print(f"Round {step}: {length:.1f} tokens an answer; log-probabilities differ by {gap:.1e}")


if __name__ == "__main__":
    main()
