"""This example steers the model with a custom pass.

The command line takes the same pass: `compile-engine explain MODEL --extra-passes custom_pass.py:steer`.
"""

import torch
from torch.fx import GraphModule

import compile_engine
from compile_engine import passes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIRECTION = torch.randn(576, generator=torch.Generator().manual_seed(0))


def steer(graph: GraphModule) -> int:
    """Adds a vector to the residual stream after layer 12."""
    outputs = passes.find_outputs(graph, "model.layers.12")
    return passes.append(graph, outputs, lambda hidden: hidden + 4 * DIRECTION)


if __name__ == "__main__":
    for extra_passes in ([], [steer]):
        with compile_engine.load(MODEL, extra_passes=extra_passes) as engine:
            (completion,) = engine.generate("The best thing about Paris is", max_tokens=16, temperature=0)
            print(repr(completion.text))
            if extra_passes:
                print(engine.explain())
