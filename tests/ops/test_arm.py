"""The kernels, cross-compiled for aarch64, pass their tests under qemu."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.ops.arm.emulated import COMMAND_VARIABLE, COMPILER, OBJDUMP, QEMU, build
from tests.ops.nested import run_nested_suite

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(shutil.which, (COMPILER, OBJDUMP, QEMU))), reason="needs g++-aarch64-linux-gnu and qemu-user"
    ),
]
# Arguments travel by copy: not gigabytes of them, and not addresses of this process.
CANNOT_TRAVEL = "not more_than_2_to_the_31 and not host_places"


@pytest.mark.parametrize(
    ("flags", "cpu"),
    [("-march=armv8.2-a+dotprod", "neoverse-n1"), ("-march=armv8-a", "cortex-a72")],
    ids=["sdot", "baseline"],
)
def test_the_kernels_on_arm(flags, cpu, tmp_path, subtests):
    driver = build(tmp_path, flags)

    def has(source, instruction):
        return bool(
            re.search(instruction, subprocess.check_output([OBJDUMP, "-d", tmp_path / f"{source}.o"], text=True))
        )

    assert has("quantized", r"sdot\s+v\d+\.4s, v\d+\.16b, v\d+\.4b\[3\]") == ("dotprod" in flags)
    assert has("linear", r"fcvtl\s+v\d+\.4s, v\d+\.4h")
    assert has("attention", r"fcvtn\s+v\d+\.4h, v\d+\.4s")
    arguments = ["-x", "-p", build.__module__, "-k", CANNOT_TRAVEL, Path(__file__).parent]
    emulator = {COMMAND_VARIABLE: shlex.join([QEMU, "-cpu", cpu, str(driver)])}
    run_nested_suite(subtests, arguments, emulator)
