"""The kernels, cross-compiled for aarch64, pass their tests under qemu."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ops.arm.emulated import COMMAND_VARIABLE, COMPILER, OBJDUMP, QEMU, build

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
    [("-march=armv8.2-a+dotprod -fno-openmp", "neoverse-n1"), ("-march=armv8-a", "cortex-a72")],
    ids=["sdot and std::thread", "baseline and OpenMP"],
)
def test_the_kernels_on_arm(flags, cpu, tmp_path):
    driver = build(tmp_path, flags)

    def has(source, instruction):
        return bool(
            re.search(instruction, subprocess.check_output([OBJDUMP, "-d", tmp_path / f"{source}.o"], text=True))
        )

    assert has("quantized", r"sdot\s+v\d+\.4s, v\d+\.16b, v\d+\.4b\[3\]") == ("dotprod" in flags)
    assert has("linear", r"fcvtl\s+v\d+\.4s, v\d+\.4h")
    assert has("attention", r"fcvtn\s+v\d+\.4h, v\d+\.4s")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-p",
        build.__module__,
        "-k",
        CANNOT_TRAVEL,
        Path(__file__).parent,
    ]
    emulator = {COMMAND_VARIABLE: shlex.join([QEMU, "-cpu", cpu, str(driver)])}
    result = subprocess.run(command, env=os.environ | emulator, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
