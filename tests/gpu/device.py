import os

import pytest
import torch

import compile_engine
from tests.inside import load_as_for_a_gpu
from tests.replaying import Replaying

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
# The interpreter's matmul of bfloat16 is garbage.
DTYPES = [torch.float32, torch.float16, *([] if INTERPRETED else [torch.bfloat16])]
needs_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a real GPU")


def load(model, **options):
    """Interpreted, it is a GPU's program on CPU tensors: its passes, its kernels, its compiler and its graphs."""
    if not INTERPRETED:
        return compile_engine.load(model, device="cuda", **options)
    # A tape would keep torch.compile out, so then the function runs again, on the graph's buffers.
    capture = (lambda: lambda function: function) if options.get("compile", True) else Replaying
    return load_as_for_a_gpu(model, capture, triton=True, **options)
