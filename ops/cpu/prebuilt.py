"""The kernels that a wheel carries: a library for each x86 instruction set, of which a process loads the best."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from compile_engine.errors import CompileEngineError
from compile_engine.ops.cpu import native

FOLDER = Path(__file__).parents[1] / "prebuilt_kernels"
_V3 = {"avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# Best first: the compiler's flags, and the features that Linux must list.
VARIANTS = {
    "avx512-bf16": ("-march=x86-64-v4 -mavx512vnni -mavx512bf16", _V4 | {"avx512_vnni", "avx512_bf16"}),
    "avx512-vnni": ("-march=x86-64-v4 -mavx512vnni", _V4 | {"avx512_vnni"}),
    "avx512": ("-march=x86-64-v4", _V4),
    "avx2-vnni": ("-march=x86-64-v3 -mavxvnni", _V3 | {"avx_vnni"}),
    "avx2": ("-march=x86-64-v3", _V3),
}
# Generic tuning splits each unaligned load of 32 bytes in two.
_TUNING = "-mno-avx256-split-unaligned-load -mno-avx256-split-unaligned-store"


def best_for_this_cpu(source_digest: str, cpuinfo: Path = Path("/proc/cpuinfo")) -> Path | None:
    """The folder of a library that was built from these very sources."""
    if not FOLDER.exists() or not cpuinfo.exists() or native.FLAGS_VARIABLE in os.environ:
        return None
    features = {word for line in cpuinfo.read_text().splitlines() if line.startswith("flags") for word in line.split()}
    folders = (FOLDER / f"{name}-{source_digest[:16]}" for name, (_, needed) in VARIANTS.items() if needed <= features)
    return next((folder for folder in folders if (folder / native.LIBRARY_NAME).exists()), None)


def build_all(source_digest: str, names: Sequence[str] = ()) -> None:
    """Of the variants with these names, or else of all."""
    if unknown := [name for name in names if name not in VARIANTS]:
        raise CompileEngineError(f"There is no variant {unknown[0]!r} of the kernels. Choose from {list(VARIANTS)}.")
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name in names or VARIANTS:
        # Elsewhere, since a glue.cpp that a failed build left in the package would change the next source digest.
        with tempfile.TemporaryDirectory() as scratch:
            native.build(Path(scratch), f"{VARIANTS[name][0]} {_TUNING}")
            (folder := FOLDER / f"{name}-{source_digest[:16]}").mkdir(parents=True)
            shutil.copy(Path(scratch) / native.LIBRARY_NAME, folder)
