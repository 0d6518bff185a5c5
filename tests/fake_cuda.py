"""Prints Inductor's module for a Llama layer, made from fake CUDA tensors. It changes torch, so it is a program."""

import ctypes
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
from torch._dynamo.device_interface import CudaInterface

from compile_engine.debug import offline

_GUARD = """#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>);"""
_H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=2**16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=2**36,
    L2_cache_size=2**25,
    gcnArchName="",
)


def on_cuda(subgraph, _, with_fake_inputs=offline.with_fake_inputs):
    graph, inputs = with_fake_inputs(subgraph, "cuda:0")
    at = subgraph.names.index("counts")
    with inputs[at].fake_mode:
        inputs[at] = list(graph.graph.nodes)[at].meta["val"] = torch.empty(inputs[at].shape, dtype=torch.int64)
    return graph, inputs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        root, library = torch.__path__[0], f"{folder}/guard.so"
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-o", library]
        subprocess.run(["g++", "-x", "c++", "-", *flags], input=_GUARD, text=True, check=True)
        ctypes.CDLL(library)
    for owner in (torch.cuda, CudaInterface):
        owner.get_device_properties, owner.is_bf16_supported = lambda *_: _H100, lambda *_, **__: True
    torch.cuda.get_device_capability, offline.with_fake_inputs = lambda *_: (9, 0), on_cuda
    print(offline.explain_for(sys.argv[1], "cuda:90", {}).subgraphs[1].code[offline.MODULE])
