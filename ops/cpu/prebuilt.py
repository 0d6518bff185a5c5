"""A wheel carries the kernels for each x86 instruction set. This module builds them, and picks the best."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from compile_engine.errors import CompileEngineError
from compile_engine.ops.cpu import native, parts

FOLDER = Path(__file__).parents[1] / "prebuilt_kernels"


class Variant(NamedTuple):
    flags: str
    cpu_features: set[str]  # those that /proc/cpuinfo must list


_V3 = {"avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# The best comes first.
VARIANTS = {
    "avx512-bf16": Variant("-march=x86-64-v4 -mavx512vnni -mavx512bf16", _V4 | {"avx512_vnni", "avx512_bf16"}),
    "avx512-vnni": Variant("-march=x86-64-v4 -mavx512vnni", _V4 | {"avx512_vnni"}),
    "avx512": Variant("-march=x86-64-v4", _V4),
    "avx2-vnni": Variant("-march=x86-64-v3 -mavxvnni", _V3 | {"avx_vnni"}),
    "avx2": Variant("-march=x86-64-v3", _V3),
}
# Generic tuning splits each unaligned load of 32 bytes in two.
_TUNING = "-mno-avx256-split-unaligned-load -mno-avx256-split-unaligned-store"


def best_for_this_cpu(source_digest: str, cpuinfo: Path = Path("/proc/cpuinfo")) -> Path | None:
    """Returns the folder of the best kernels that this CPU can run and that were built from these sources."""
    if not FOLDER.exists() or not cpuinfo.exists() or native.FLAGS_VARIABLE in os.environ or native.wants_amx():
        return None
    cpu_features: set[str] = set()
    for line in cpuinfo.read_text().splitlines():
        if line.startswith("flags"):
            cpu_features.update(line.split())
    for name, variant in VARIANTS.items():
        folder = _variant_folder(name, source_digest)
        if variant.cpu_features <= cpu_features and (folder / parts.CORE.library_name).exists():
            return folder
    return None


def build_all(source_digest: str, names: Sequence[str] = ()) -> None:
    """Builds the variants with these names, or all of them if there are no names."""
    for name in names:
        if name not in VARIANTS:
            raise CompileEngineError(f"There is no variant {name!r} of the kernels. Choose from {list(VARIANTS)}.")
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name in names or VARIANTS:
        # A generated source in the package would change the digest of ops/, so it builds elsewhere.
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
            build = partial(native.build, folder=Path(scratch), target_flags=f"{VARIANTS[name].flags} {_TUNING}")
            list(pool.map(build, parts.ALL))
            shutil.copytree(scratch, _variant_folder(name, source_digest), ignore=shutil.ignore_patterns("*.cpp"))


def _variant_folder(name: str, source_digest: str) -> Path:
    return FOLDER / f"{name}-{source_digest[:16]}"
