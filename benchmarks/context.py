"""A decoded token's time in attention and in recurrent layers, by the length of its context."""

import argparse

import torch

import compile_engine
from benchmarks.inputs.workload import THREADS, random_prompts
from benchmarks.running import spread, table

_TOKENS = 48
_COLUMNS = {"Attention": ("write_kv", "decode_attention"), "Recurrent layers": ("causal_conv", "state_scan")}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.context", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 2048, 8192])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--disable-passes", nargs="+", default=[])
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    found: dict[int, list[list[float]]] = {length: [] for length in arguments.lengths}
    with compile_engine.load(arguments.model, disable_passes=arguments.disable_passes) as engine:
        # One past a block's end, so that after the first round the prefix cache leaves nothing but decodes.
        prompts = {length: random_prompts(1, 0, length // 16 * 16 + 1) for length in found}
        for number in range(arguments.rounds + 1):
            for length, prompt in prompts.items():
                with engine.profile() as profile:
                    engine.generate(prompt, max_tokens=_TOKENS, temperature=0, ignore_eos=True)
                if number:
                    assert not any(step.prefill_tokens for step in profile.steps)
                    parts = [sum(profile.ops.get(op, 0) for op in ops) for ops in _COLUMNS.values()]
                    found[length].append([1e3 * part / _TOKENS for part in (*parts, sum(profile.ops.values()))])
    rows = [(length, *(spread(column, 2) for column in zip(*own, strict=True))) for length, own in found.items()]
    print(table(["Context", *(f"{title} (ms)" for title in (*_COLUMNS, "The whole step"))], rows))


if __name__ == "__main__":
    main()
