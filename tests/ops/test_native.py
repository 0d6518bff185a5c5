"""The kernels are written for any vector width."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from compile_engine.ops.cpu import native
from compile_engine.ops.registry import KERNEL_OPS


def test_every_kernel_is_loaded():
    assert KERNEL_OPS
    assert all(op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU) for op in KERNEL_OPS)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize(
    "flags", ["-march=x86-64 -DCE_WIDE", "-march=x86-64-v3", "-march=x86-64"], ids=["16 lanes", "8 lanes", "4 lanes"]
)
def test_the_kernels_at_other_vector_widths(flags):
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).parent)]
    result = subprocess.run(command, env=os.environ | {"COMPILE_ENGINE_CPU_FLAGS": flags}, capture_output=True)
    assert result.returncode == 0, result.stdout.decode()[-3000:]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize(
    ("arch", "instruction"),
    [("alderlake", r"vpdpbusd.*ymm"), ("skylake-avx512", r"vpmaddubsw.*zmm"), ("cascadelake", r"vpdpbusd.*zmm")],
)
def test_the_integer_tiles_compile_for_other_cpus(arch, instruction):
    include, source = Path(torch.__file__).parent / "include", native.SOURCES / "quantized.cpp"
    command = [native.find_compiler(), "-std=c++20", "-O2", f"-march={arch}", f"-I{include}", "-S", source, "-o", "-"]
    assert re.search(instruction, subprocess.run(command, capture_output=True, text=True, check=True).stdout)


@pytest.mark.slow
def test_the_kernels_and_the_spin_pool_without_openmp():
    tests = [Path(__file__).parent, Path(__file__).parents[1] / "runner/test_chain.py"]
    flags = f"{native.build_flags()[-1]} -fno-openmp"
    # MKL would lower torch's count to that of the cores.
    settings = {native.FLAGS_VARIABLE: flags, "OMP_NUM_THREADS": "3", "MKL_DYNAMIC": "false"}
    command = [sys.executable, "-m", "pytest", "-q", *tests]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True)
    assert result.returncode == 0, result.stdout.decode()[-3000:]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-fsanitize=thread"]], ids=["plain", "ThreadSanitizer"])
def test_the_thread_team_with_several_callers(flags, tmp_path):
    includes = [f"-I{Path(torch.__file__).parent / 'include'}", f"-I{native.SOURCES}"]
    sources = [Path(__file__).with_name("thread_team_check.cpp"), native.SOURCES / "thread_team.cpp"]
    command = [native.find_compiler(), "-std=c++20", "-O1", "-pthread", *flags, *includes, *sources]
    subprocess.run([*command, "-o", tmp_path / "check"], check=True)
    subprocess.run([tmp_path / "check"], check=True, timeout=120)
