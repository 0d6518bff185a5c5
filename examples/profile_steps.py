"""This example profiles the chunked prefill of a long prompt among short ones, and shows where the time went."""

import compile_engine

with compile_engine.load("HuggingFaceTB/SmolLM2-135M-Instruct", max_num_batched_tokens=128) as engine:
    with engine.profile() as profile:
        engine.generate(["One", "Two", "A long story. " * 80], max_tokens=16, ignore_eos=True)
    print(profile)
