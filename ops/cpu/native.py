"""This module builds the parts of the C++ kernels for this machine, and loads them into the process."""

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
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from compile_engine.errors import CompileEngineError, RequestError, logger
from compile_engine.ops.cpu import parts
from compile_engine.ops.cpu.glue import exported_name, glue_source, op_name, part_source
from compile_engine.ops.cpu.parts import CORE, Part
from compile_engine.ops.registry import KERNEL_OPS
from compile_engine.ops.torch_private import libomp_folders, request_amx

FLAGS_VARIABLE = "COMPILE_ENGINE_CPU_FLAGS"
AMX_VARIABLE = "COMPILE_ENGINE_AMX"
SOURCES = Path(__file__).parents[1] / "csrc"
_TORCH = Path(torch.__file__).parent
_IS_MACOS = sys.platform == "darwin"

PartFinder = Callable[[Part], AbstractContextManager[Path]]  # yields a folder that has the part's library

# The core cannot be unloaded once its ops are registered, so a process has at most one.
library: ctypes.CDLL | None = None
_loaded: dict[Part, ctypes.CDLL] = {}
_find_part: PartFinder | None = None
_LOADING = threading.RLock()


def find_compiler() -> str | None:
    """Returns the path of the compiler that Inductor would use, if it is installed."""
    default = "clang++" if _IS_MACOS else "g++"
    return shutil.which(os.environ.get("CXX") or default)


def source_files(*suffixes: str) -> list[Path]:
    return sorted(path for path in SOURCES.rglob("*") if path.suffix in suffixes)


@functools.cache
def source_digest() -> str:
    """Returns a hash of all that the libraries are made from, apart from `build_flags`.

    That is the C++ sources, the generated glue, and this package, which has the commands.
    """
    files = [*source_files(".cpp", ".h"), *sorted(Path(__file__).parent.glob("*.py"))]
    contents = [path.read_bytes() for path in files]
    contents.append(glue_source().encode())
    return hashlib.sha256(b"\0".join(contents)).hexdigest()


def wants_amx() -> bool:
    """Reads AMX_VARIABLE. Raises if it asks for AMX and this process cannot have it."""
    setting = os.environ.get(AMX_VARIABLE) or "0"
    if setting not in ("0", "1"):
        raise RequestError(f"{AMX_VARIABLE} must be 0 or 1, not {setting!r}.")
    if setting == "1" and not request_amx():
        raise RequestError(f"{AMX_VARIABLE}=1 needs a CPU with AMX, and Linux 5.16 or newer to grant it. Unset it.")
    return setting == "1"


def build_flags(target_flags: str | None = None) -> list[str]:
    """Returns the compiler's flags. Without `target_flags`, the target is FLAGS_VARIABLE's or this CPU."""
    is_arm = platform.machine() in ("arm64", "aarch64")
    this_cpu = "-mcpu=native" if is_arm else "-march=native"
    target = shlex.split(target_flags or os.environ.get(FLAGS_VARIABLE, this_cpu))
    if not target_flags and wants_amx():
        target.append("-DCE_AMX")
    # Apple's clang refuses -fopenmp, but its front end takes it.
    openmp = ["-Xclang", "-fopenmp"] if _IS_MACOS else ["-fopenmp"]
    # The kernels cannot do without OpenMP, so it comes last, where no flag of the target turns it
    # off.
    return ["-std=c++20", "-O2", "-fPIC", "-ffp-contract=fast", *target, *openmp]


def build(part: Part, folder: Path, target_flags: str | None = None) -> None:
    """Compiles a part, and leaves its library and its generated source in `folder`."""
    compiler = find_compiler()
    if compiler is None:
        raise CompileEngineError(
            f"The CPU kernels {part.name!r} are not in the compile cache, and no C++ compiler was found. Install "
            "g++, or fill the cache with `compile-engine compile` where there is one."
        )
    if source_digest.__wrapped__() != source_digest():  # the part would not fit those that are loaded
        raise CompileEngineError("The CPU kernels' sources have changed since this process started. Restart it.")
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

    source = folder / f"part-{part.name}.cpp"  # by its bare name, it could include itself
    source.write_text(_source_text(part))
    _run([*command, *include_flags, "-shared", source, *link_flags, "-o", folder / part.library_name])


def _source_text(part: Part) -> str:
    if part.source:
        return part_source(part.source, part.dtype)
    in_parts = {source.file for source in parts.SOURCES}
    files = [path.relative_to(SOURCES).as_posix() for path in source_files(".cpp")]
    includes = [f'#include "{file}"\n' for file in files if file not in in_parts]
    return glue_source() + "".join(includes)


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


def _run(command: Sequence[str | Path]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise CompileEngineError(
            f"{command[0]} could not build the CPU kernels, which need C++20 (g++ 11 or newer). "
            f"Set CXX to another compiler. It said:\n{result.stderr[-2000:]}"
        )


def is_loaded() -> bool:
    return library is not None


def missing(wanted: Sequence[Part]) -> list[Part]:
    return [part for part in wanted if part not in _loaded]


def load(wanted: Sequence[Part], find_part: PartFinder) -> None:
    """Loads the core and these parts. Until the next call, `find_part` also serves the parts that ops ask for."""
    global library, _find_part
    with _LOADING:
        _find_part = find_part
        library = _load_part(CORE)
        library.compile_engine_find_kernels_with(_find_kernel)
        for part in wanted:
            _load_part(part)


def _load_part(part: Part) -> ctypes.CDLL:
    with _LOADING:
        if part not in _loaded:
            assert _find_part
            # The libraries of AOTInductor find the core's entry points by name. The parts of one
            # source have the same names, and must not see each other.
            mode = ctypes.RTLD_GLOBAL if part == CORE else ctypes.RTLD_LOCAL
            with _find_part(part) as folder:
                _loaded[part] = ctypes.CDLL(str(folder / part.library_name), mode=mode)
        return _loaded[part]


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
def _find_kernel(op_number: int, stored_type: int) -> int | None:
    """Serves `find_kernel` in csrc/parts.h, to which no exception can be passed."""
    name = op_name(KERNEL_OPS[op_number])
    part = parts.part_of(parts.SOURCE_OF_OP[name], list(parts.STORED_TYPES)[stored_type])
    try:
        return ctypes.c_void_p.in_dll(_load_part(part), exported_name(name)).value
    except BaseException as error:
        logger.error("The CPU kernels %r could not be loaded: %s", part.name, error)
        return None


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
