"""The kernels build for any vector width, and a build that cannot work says why."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from compile_engine.errors import CompileEngineError, RequestError
from compile_engine.ops.cpu import glue, native, parts
from compile_engine.ops.registry import KERNEL_OPS
from compile_engine.ops.torch_private import libomp_folders, request_amx
from tests.ops.nested import run_nested_suite

KERNEL_TESTS = Path(__file__).parent


def test_every_kernel_is_loaded():
    assert KERNEL_OPS
    assert all(op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU) for op in KERNEL_OPS)


def test_the_digest_follows_a_header_in_a_subfolder_and_the_glue(tmp_path, monkeypatch):
    digest = native.source_digest.__wrapped__
    original = digest()
    monkeypatch.setattr(native, "SOURCES", shutil.copytree(native.SOURCES, tmp_path / "csrc"))
    assert digest() == original
    with (native.SOURCES / "matmul/matmul.h").open("a") as header:
        header.write("\n")
    edited = digest()
    monkeypatch.setattr(glue, "KERNEL_OPS", KERNEL_OPS[::-1])
    assert len({original, edited, digest()}) == 3


def test_no_part_is_built_from_sources_that_changed_after_the_start(tmp_path, monkeypatch):
    native.source_digest()
    monkeypatch.setattr(native, "SOURCES", shutil.copytree(native.SOURCES, tmp_path / "csrc"))
    (native.SOURCES / "matmul/lora.cpp").write_text("")
    with pytest.raises(CompileEngineError, match="Restart it"):
        native.build(parts.Part(parts.LORA), tmp_path)


def test_a_compiler_that_finds_no_openmp_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(CompileEngineError, match=r"need OpenMP.*brew install libomp"):
        native.build(parts.CORE, tmp_path, "-nostdinc")


def test_no_flag_of_the_target_turns_openmp_off():
    command = [native.find_compiler(), *native.build_flags("-fno-openmp"), "-dM", "-E", "-x", "c++", "-"]
    assert "#define _OPENMP" in subprocess.check_output(command, input="", text=True)


def test_libomp_is_looked_for_where_inductor_looks_on_macos(tmp_path, monkeypatch):
    (tmp_path / "include").mkdir()
    (tmp_path / "include/omp.h").touch()
    monkeypatch.setenv("OMP_PREFIX", str(tmp_path))
    monkeypatch.setattr("torch._inductor.cpp_builder._IS_MACOS", True)
    assert libomp_folders(native.find_compiler()) == ([f"{tmp_path}/include"], [f"{tmp_path}/lib"])


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize(
    "flags", ["-march=x86-64 -DCE_WIDE", "-march=x86-64-v3", "-march=x86-64"], ids=["16 lanes", "8 lanes", "4 lanes"]
)
def test_the_kernels_at_other_vector_widths(flags, subtests):
    run_nested_suite(subtests, [KERNEL_TESTS], {native.FLAGS_VARIABLE: flags})


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize("flags", ["-march=native", "-march=x86-64-v3"])
def test_the_amx_kernels_on_a_stand_in_for_the_tiles(flags, subtests):
    run_nested_suite(subtests, [KERNEL_TESTS], {native.FLAGS_VARIABLE: f"{flags} -DCE_AMX_STAND_IN"})


@pytest.mark.slow
@pytest.mark.skipif(not request_amx(), reason="needs AMX")
def test_the_kernels_on_amx(subtests):
    run_nested_suite(subtests, [KERNEL_TESTS], {native.AMX_VARIABLE: "1"})


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("linear-bfloat16", "tdpbf16ps"),
        ("attention-bfloat16", "tdpbf16ps"),
        ("experts", "tdpbf16ps"),
        ("quantized", "tdpbsud"),
    ],
)
def test_the_amx_kernels_assemble(name, instruction, tmp_path):
    (part,) = [part for part in parts.ALL if part.name == name]
    native.build(part, tmp_path, "-march=sapphirerapids -DCE_AMX")
    assert instruction in subprocess.check_output(["objdump", "-d", tmp_path / part.library_name], text=True)


def test_amx_is_off_unless_asked_for_and_refused_where_it_is_not_granted(monkeypatch):
    monkeypatch.delenv(native.AMX_VARIABLE, raising=False)
    monkeypatch.delenv(native.FLAGS_VARIABLE, raising=False)
    assert "-DCE_AMX" not in native.build_flags()
    monkeypatch.setenv(native.AMX_VARIABLE, "yes")
    with pytest.raises(RequestError, match="must be 0 or 1"):
        native.build_flags()
    monkeypatch.setenv(native.AMX_VARIABLE, "1")
    if request_amx():
        assert "-DCE_AMX" in native.build_flags()
    else:
        with pytest.raises(RequestError, match="needs a CPU with AMX"):
            native.build_flags()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize(
    ("arch", "instruction"),
    [("alderlake", r"vpdpbusd.*ymm"), ("skylake-avx512", r"vpmaddubsw.*zmm"), ("cascadelake", r"vpdpbusd.*zmm")],
)
def test_the_integer_tiles_compile_for_other_cpus(arch, instruction):
    includes = [f"-I{Path(torch.__file__).parent / 'include'}", f"-I{native.SOURCES}"]
    source = native.SOURCES / "matmul/quantized.cpp"
    command = [native.find_compiler(), *native.build_flags(f"-march={arch}"), *includes, "-S", source, "-o", "-"]
    assert re.search(instruction, subprocess.check_output(command, text=True))


@pytest.mark.slow
def test_the_kernels_and_the_spin_pool_on_three_threads(subtests):
    # MKL would lower torch's count to that of the cores.
    environment = {"OMP_NUM_THREADS": "3", "MKL_DYNAMIC": "false"}
    run_nested_suite(subtests, [KERNEL_TESTS, KERNEL_TESTS.parent / "runner/test_chain.py"], environment)
