"""Builds the C++ kernels for this machine and loads them into the process."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from compile_engine.errors import CompileEngineError
from compile_engine.ops.cpu.glue import glue_source

LIBRARY_NAME = "kernels.so"
FLAGS_VARIABLE = "COMPILE_ENGINE_CPU_FLAGS"
SOURCES = Path(__file__).parents[1] / "csrc"
_TORCH = Path(torch.__file__).parent

# A library cannot be unloaded once its ops are registered, so a process has at most one.
library: ctypes.CDLL | None = None


def find_compiler() -> str | None:
    """The compiler that Inductor would use."""
    return shutil.which(os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++"))


def build_flags(target_flags: str | None = None) -> list[str]:
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    # Apple's compiler ships without OpenMP, so the kernels use csrc/thread_team.h there.
    threads = [] if sys.platform == "darwin" else ["-fopenmp"]
    target = shlex.split(target_flags or os.environ.get(FLAGS_VARIABLE, native))
    return ["-std=c++20", "-O2", "-fPIC", "-ffp-contract=fast", *threads, *target]


def build(folder: Path, target_flags: str | None = None) -> None:
    """Leaves LIBRARY_NAME in `folder`."""
    command = [find_compiler() or "g++", *build_flags(target_flags)]
    glue = folder / "glue.cpp"
    glue.write_text(glue_source())
    objects = {source: folder / f"{source.stem}.o" for source in [*sorted(SOURCES.glob("*.cpp")), glue]}
    includes = [f"-I{_TORCH / 'include'}", f"-I{SOURCES}"]
    failed = threading.Event()

    def compile_source(source: Path) -> None:
        try:
            if not failed.is_set():  # as when a signal has ended the compilers
                _run([*command, *includes, "-c", source, "-o", objects[source]])
        except BaseException:
            failed.set()
            raise

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_source, objects))
    _run([*command, "-shared", *objects.values(), f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-o", folder / LIBRARY_NAME])
    for path in objects.values():
        path.unlink()


def _run(command: list[str | Path]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise CompileEngineError(
            f"{command[0]} could not build the CPU kernels, which need C++20 (g++ 11 or newer). "
            f"Set CXX to another compiler. It said:\n{result.stderr[-2000:]}"
        )


def is_loaded() -> bool:
    return library is not None


def can_load() -> bool:
    return not is_loaded() and find_compiler() is not None


def load(folder: Path) -> None:
    """Globally, so that the libraries that AOTInductor builds find the kernels by name."""
    global library
    if library is None:
        library = ctypes.CDLL(str(folder / LIBRARY_NAME), mode=ctypes.RTLD_GLOBAL)


def instruction_set() -> str:
    """What the loaded kernels were built for."""
    return ctypes.c_char_p.in_dll(library, "compile_engine_instruction_set").value.decode() if library else "none"  # type: ignore[union-attr]


def time_into(totals: ctypes.Array[ctypes.c_double] | None) -> None:
    if library is not None:
        library.compile_engine_time_into(totals)
