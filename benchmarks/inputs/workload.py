"""What every contender is asked to do."""

import os
import random

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS = 2
# A larger model takes a smaller job: BENCH_JOB=16x32.
REQUESTS, NEW_TOKENS = map(int, os.environ.get("BENCH_JOB", "32x64").split("x"))
PROMPT_TOKENS = 128
LONG_TOKENS = 4096
ADAPTERS = 8
RANK = 16
SCALINGS = (None, {"rope_type": "linear", "factor": 2.0}, {"rope_type": "yarn", "factor": 4.0})


def random_prompts(count: int, seed: int, length: int = PROMPT_TOKENS) -> list[list[int]]:
    """A new seed for each job, so that no prefix cache helps."""
    chance = random.Random(seed)
    return [[chance.randrange(100, 30000) for _ in range(length)] for _ in range(count)]
