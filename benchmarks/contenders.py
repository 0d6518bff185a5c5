"""Each engine behind one call. Imports happen inside, since they count towards the start."""

from collections.abc import Callable

Prompts = list[list[int]]
# Decodes so many tokens for each prompt, greedily and ignoring the end token.
Generate = Callable[[Prompts, int], list[list[int]]]


def compile_engine(model: str) -> Generate:
    from compile_engine import load

    engine = load(model)

    def generate(prompts: Prompts, count: int) -> list[list[int]]:
        completions = engine.generate(prompts, max_tokens=count, temperature=0, ignore_eos=True)
        assert not any(each.num_cached_tokens for each in completions)
        return [each.token_ids for each in completions]

    return generate


def transformers(model: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def generate(prompts: Prompts, count: int) -> list[list[int]]:
        ids = torch.tensor(prompts)
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return network.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, ids.shape[1] :].tolist()

    return generate


CONTENDERS = {each.__name__: each for each in (compile_engine, transformers)}
