"""Measures a decoded token's time in attention and in recurrent layers, by its context's length."""

import argparse
from typing import Any

import torch

import compile_engine
from benchmarks.harness.running import spread, table
from benchmarks.inputs.workload import THREADS, random_prompts

_TOKENS = 48
_BLOCK_TOKENS = 16
_OPS_BY_COLUMN = {
    "Attention": ("write_kv", "decode_attention"),
    "Recurrent layers": ("causal_conv", "state_scan"),
}


def _generate(engine: Any, prompts: list[list[int]]) -> Any:
    """Generates from the prompts, and returns the profile."""
    with engine.profile() as profile:
        engine.generate(prompts, max_tokens=_TOKENS, temperature=0, ignore_eos=True)
    return profile


def _ms_per_token(profile: Any) -> list[float]:
    """Returns the time in each column's ops, and then in the whole step."""
    assert not any(step.prefill_tokens for step in profile.steps)
    totals_s = []
    for ops in _OPS_BY_COLUMN.values():
        totals_s.append(sum(profile.ops.get(op, 0) for op in ops))
    totals_s.append(sum(profile.ops.values()))
    return [1e3 * seconds / _TOKENS for seconds in totals_s]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.context", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 2048, 8192])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--disable-passes", nargs="+", default=[])
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)

    # A prompt ends one token past a block, so once it is cached, nothing but decodes is left.
    prompts_by_length = {
        length: random_prompts(1, 0, length // _BLOCK_TOKENS * _BLOCK_TOKENS + 1) for length in arguments.lengths
    }
    rounds_by_length: dict[int, list[list[float]]] = {length: [] for length in prompts_by_length}
    with compile_engine.load(arguments.model, disable_passes=arguments.disable_passes, speculative="off") as engine:
        for prompts in prompts_by_length.values():
            _generate(engine, prompts)  # this fills the prefix cache
        for _ in range(arguments.rounds):
            for length, prompts in prompts_by_length.items():
                rounds_by_length[length].append(_ms_per_token(_generate(engine, prompts)))

    rows = []
    for length, rounds in rounds_by_length.items():
        cells = [spread(column, 2) for column in zip(*rounds, strict=True)]
        rows.append((length, *cells))
    titles = [f"{title} (ms)" for title in (*_OPS_BY_COLUMN, "The whole step")]
    print(table(["Context", *titles], rows))


if __name__ == "__main__":
    main()
