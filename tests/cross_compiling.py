"""Triton's own binder, compiler and autotuner for a GPU that is not there. Nothing is run."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

# The most that one block may have, in bytes. 86 stands for the consumer chips.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


class Launch(NamedTuple):
    name: str
    grid: tuple
    compiled: Any
    constants: dict


class _Driver:
    def __init__(self, capability):
        self._capability = capability

    def get_current_device(self):
        return self._capability  # Triton keeps a binder for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)


@contextlib.contextmanager
def launching_for(capability, timer=None):
    """Yields the launches. `timer` is given each of the autotuner's candidates; without it, the first one wins."""
    launches, run = [], JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **named):
        given = dict(zip(kernel.arg_names, args, strict=False)) | named
        constants = {name: value for name, value in given.items() if name.isupper() or name.startswith("num_w")}
        compiled = run(kernel, *args, grid=grid, warmup=True, **named)
        launches.append(Launch(kernel.__name__, grid(given) if callable(grid) else grid, compiled, constants))

    def bench(launch, quantiles):
        return [timer(launch) if timer else 0.0]

    with (
        mock.patch.object(driver, "_active", _Driver(capability)),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(triton.runtime.Autotuner, "do_bench", staticmethod(bench)),
    ):
        yield launches


def registers_and_stack(compiled):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def assert_fit(launches, capability):
    """In the chip's shared memory, and with no register spilled."""
    faults = [
        (launch.name, launch.constants, stack, launch.compiled.metadata.shared)
        for launch in {id(launch.compiled): launch for launch in launches}.values()
        if (stack := registers_and_stack(launch.compiled)[1])
        or launch.compiled.metadata.shared > SHARED_MEMORY[capability]
    ]
    assert launches and not faults, faults
