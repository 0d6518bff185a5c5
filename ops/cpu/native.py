"""This module builds the C++ kernels for this machine and loads them into the process."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from compile_engine.errors import CompileEngineError
from compile_engine.ops.cpu.glue import glue_source
from compile_engine.ops.torch_private import libomp_folders

LIBRARY_NAME = "kernels.so"
FLAGS_VARIABLE = "COMPILE_ENGINE_CPU_FLAGS"
SOURCES = Path(__file__).parents[1] / "csrc"
_TORCH = Path(torch.__file__).parent
_IS_MACOS = sys.platform == "darwin"

# A library cannot be unloaded once its ops are registered, so a process has at most one.
library: ctypes.CDLL | None = None


def find_compiler() -> str | None:
    """Returns the path of the compiler that Inductor would use, if it is installed."""
    default = "clang++" if _IS_MACOS else "g++"
    return shutil.which(os.environ.get("CXX") or default)


def source_files(*suffixes: str) -> list[Path]:
    return sorted(path for path in SOURCES.rglob("*") if path.suffix in suffixes)


@functools.cache
def source_digest() -> str:
    """Returns a hash of all that the library is made from, apart from `build_flags`.

    That is the C++ sources, the generated glue, and this file, which has the commands.
    """
    files = [*source_files(".cpp", ".h"), Path(__file__)]
    contents = [path.read_bytes() for path in files]
    contents.append(glue_source().encode())
    return hashlib.sha256(b"\0".join(contents)).hexdigest()


def build_flags(target_flags: str | None = None) -> list[str]:
    """Returns the compiler's flags. Without `target_flags`, the target is FLAGS_VARIABLE's or this CPU."""
    is_arm = platform.machine() in ("arm64", "aarch64")
    this_cpu = "-mcpu=native" if is_arm else "-march=native"
    target = shlex.split(target_flags or os.environ.get(FLAGS_VARIABLE, this_cpu))
    # Apple's clang refuses -fopenmp, but its front end takes it.
    openmp = ["-Xclang", "-fopenmp"] if _IS_MACOS else ["-fopenmp"]
    # The kernels cannot do without OpenMP, so it comes last, where no flag of the target turns it
    # off.
    return ["-std=c++20", "-O2", "-fPIC", "-ffp-contract=fast", *target, *openmp]


def build(folder: Path, target_flags: str | None = None) -> None:
    """Compiles and links the kernels, and leaves the library in `folder` as LIBRARY_NAME."""
    compiler = find_compiler() or "g++"
    command = [compiler, *build_flags(target_flags)]
    include_flags = [f"-I{_TORCH / 'include'}", f"-I{SOURCES}"]
    link_flags = [f"-L{_TORCH / 'lib'}", "-ltorch_cpu"]
    if _IS_MACOS:
        # Torch's folder stays first, so that a libomp which torch ships is the only one in the
        # process.
        include_folders, library_folders = libomp_folders(compiler)
        include_flags += [f"-I{path}" for path in include_folders]
        link_flags += [f"-L{path}" for path in library_folders]
        link_flags.append("-lomp")
    _check_openmp([*command, *include_flags])

    glue = folder / "glue.cpp"
    glue.write_text(glue_source())
    objects = _compile([*command, *include_flags], [*source_files(".cpp"), glue], folder)
    _run([*command, "-shared", *objects, *link_flags, "-o", folder / LIBRARY_NAME])
    for path in objects:
        path.unlink()


def _check_openmp(command: list[str]) -> None:
    """Raises if the compiler finds no omp.h. Any other failure is left to the build, which reports it."""
    preprocess = [*command, "-E", "-x", "c++", "-"]
    result = subprocess.run(preprocess, input="#include <omp.h>\n", capture_output=True, text=True, check=False)
    if result.returncode and "omp.h" in result.stderr:
        raise CompileEngineError(
            f"{command[0]} could not build the CPU kernels, which need OpenMP: it finds no omp.h. "
            "On macOS, run `brew install libomp` or `conda install llvm-openmp`, or set OMP_PREFIX to the folder "
            "that has include/omp.h. Elsewhere, install the compiler's OpenMP package, or set CXX to g++."
        )


def _compile(command: list[str], sources: list[Path], folder: Path) -> list[Path]:
    """Compiles the sources in parallel, and returns their object files, which are in `folder`."""
    failed = threading.Event()

    def compile_source(source: Path) -> Path:
        object_file = folder / f"{source.stem}.o"
        try:
            # No compiler starts after one has failed, as when a signal has ended those that ran.
            if not failed.is_set():
                _run([*command, "-c", source, "-o", object_file])
        except BaseException:
            failed.set()
            raise
        return object_file

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_source, sources))


def _run(command: Sequence[str | Path]) -> None:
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
    """Loads the library with global symbols, so that the libraries of AOTInductor find the kernels by name."""
    global library
    if library is None:
        library = ctypes.CDLL(str(folder / LIBRARY_NAME), mode=ctypes.RTLD_GLOBAL)


def instruction_set() -> str:
    """Returns the instruction set that the loaded kernels were built for."""
    if library is None:
        return "none"
    name = ctypes.c_char_p.in_dll(library, "compile_engine_instruction_set").value
    assert name is not None
    return name.decode()


def time_into(totals: ctypes.Array[ctypes.c_double] | None) -> None:
    """Has this thread's kernel calls add their seconds and their count to `totals`. None stops that."""
    if library is not None:
        library.compile_engine_time_into(totals)
