"""A pytest plugin that sends each call of a kernel to driver.cpp under qemu, so the kernels' own tests check Arm."""

import ctypes
import os
import shlex
import struct
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch

from compile_engine.ops.cpu import native
from compile_engine.ops.cpu.glue import glue_source, op_name
from compile_engine.ops.registry import KERNEL_OPS, NAMESPACE

COMPILER, OBJDUMP, QEMU = "aarch64-linux-gnu-g++", "aarch64-linux-gnu-objdump", "qemu-aarch64"
COMMAND_VARIABLE = "EMULATED_KERNELS"
DTYPES = (torch.uint8, torch.int8, torch.bfloat16, torch.half, torch.float, torch.int32, torch.double, torch.int64)
_TENSOR = ("Tensor", "AtenTensorHandle")
# A parameter's type in the kernel, and the type of its bits in a request.
_TYPES = {"Tensor": _TENSOR, "Optional[Tensor]": _TENSOR, "int": ("int64_t",) * 2, "float": ("double",) * 2}


def _calls_source():
    declarations, cases = [], []
    for number, op in enumerate(KERNEL_OPS):
        types, returns = [_TYPES[str(argument.type)] for argument in op._schema.arguments], op._schema.returns
        parameters = ", ".join(parameter for parameter, _ in types)
        arguments = ", ".join(f"load_as<{bits}>(arguments + {i})" for i, (_, bits) in enumerate(types))
        declarations.append(f"{'AtenTensorHandle' if returns else 'void'} {op_name(op)}({parameters});")
        cases.append(f"case {number}: return {op_name(op)}({arguments}){'' if returns else ', nullptr'};")
    return f"""#include "tensor.h"
        namespace ce {{ {" ".join(declarations)} }}
        using namespace ce;
        AtenTensorHandle call(int64_t op, const int64_t* arguments) {{ switch (op) {{ {" ".join(cases)} }} abort(); }}
    """


def build(folder, flags):
    """Leaves an object for each source in `folder`, and returns the driver. The glue needs libtorch to be linked."""
    (folder / "calls.cpp").write_text(_calls_source())
    (folder / "glue.cpp").write_text(glue_source())
    includes = [f"-I{Path(torch.__file__).parent / 'include'}", f"-I{native.SOURCES}"]
    command = [COMPILER, *native.build_flags(flags), *includes]
    linked = [*native.source_files(".cpp"), Path(__file__).with_name("driver.cpp"), folder / "calls.cpp"]
    subprocess.run([*command, "-c", *linked, "glue.cpp"], cwd=folder, check=True)
    objects = [f"{source.stem}.o" for source in linked]
    subprocess.run([*command, "-static", *objects, "-o", "driver"], cwd=folder, check=True)
    return folder / "driver"


class Driver:
    def __init__(self, process):
        self.process, self.called = process, set()

    def call(self, op, *arguments):
        self.called.add(op)
        arguments = [*arguments, *(argument.default_value for argument in op._schema.arguments[len(arguments) :])]
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
        self._send(KERNEL_OPS.index(op), len(storages))
        for address, size in storages.items():
            self._send(size)
            self.process.stdin.write(ctypes.string_at(address, size))
        self._send(len(arguments))
        for argument in arguments:
            self._send_argument(argument, list(storages))
        self.process.stdin.flush()
        error = self._bytes().decode()
        for address, size in storages.items():
            ctypes.memmove(address, self._bytes(), size)
        result = self._tensor() if self._number() else None
        if error:
            raise RuntimeError(error)
        return result

    def _send(self, *numbers):
        self.process.stdin.write(struct.pack(f"{len(numbers)}q", *numbers))

    def _send_argument(self, value, addresses):
        if isinstance(value, torch.Tensor):
            storage = addresses.index(value.untyped_storage().data_ptr())
            layout = [number for pair in zip(value.shape, value.stride(), strict=True) for number in pair]
            self._send(1, storage, value.storage_offset(), DTYPES.index(value.dtype), value.dim(), *layout)
        elif isinstance(value, float):
            self._send(0, *struct.unpack("q", struct.pack("d", value)))
        else:
            self._send(0, value or 0)

    def _number(self):
        data = self.process.stdout.read(8)
        assert data, f"the driver ended with status {self.process.wait()}"
        return struct.unpack("q", data)[0]

    def _bytes(self):
        return self.process.stdout.read(self._number())

    def _tensor(self):
        dtype = DTYPES[self._number()]
        tensor = torch.empty([self._number() for _ in range(self._number())], dtype=dtype)
        ctypes.memmove(tensor.data_ptr(), self._bytes(), tensor.nbytes)
        return tensor


@pytest.fixture(scope="session", autouse=True)
def emulated_kernels(compile_cache):
    """After this machine's kernels are loaded, whose place they take."""
    command, library = shlex.split(os.environ[COMMAND_VARIABLE]), torch.library.Library(NAMESPACE, "IMPL")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        driver = Driver(process)
        for op in KERNEL_OPS:
            library.impl(op, partial(driver.call, op), "CPU", allow_override=True)
        yield
    assert driver.called == set(KERNEL_OPS), "some kernels never ran under qemu"
