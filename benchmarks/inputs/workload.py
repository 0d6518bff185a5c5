"""This module defines the work that every contender is asked to do."""

import os
import random

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS = 2
# A larger model takes a smaller job, such as BENCH_JOB=16x32.
REQUESTS, NEW_TOKENS = map(int, os.environ.get("BENCH_JOB", "32x64").split("x"))
PROMPT_TOKENS = 128
LONG_TOKENS = 4096
ADAPTERS = 8
RANK = 16
SCALINGS = (None, {"rope_type": "linear", "factor": 2.0}, {"rope_type": "yarn", "factor": 4.0})


def random_prompts(count: int, seed: int, length: int = PROMPT_TOKENS) -> list[list[int]]:
    """Returns prompts of random token ids. Give each job a new seed, so no prefix cache helps."""
    rng = random.Random(seed)
    prompts = []
    for _ in range(count):
        prompts.append([rng.randrange(100, 30000) for _ in range(length)])
    return prompts
