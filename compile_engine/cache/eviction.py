"""Lists the compile cache's entries, and keeps them within its size limit."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from compile_engine.cache.scratch import scratch_folder
from compile_engine.errors import RequestError

LABEL = "label.txt"  # in an entry that belongs to one model: its name
_VARIABLE = "COMPILE_ENGINE_CACHE_GB"
_DEFAULT_GB = 20


class CacheEntry(NamedTuple):
    folder: Path
    nbytes: int
    last_used: float
    label: str

    @property
    def kind(self) -> str:
        return self.folder.name.partition("-")[0]


def size_limit() -> float:
    """In bytes."""
    with suppress(ValueError):
        if 0 < (gigabytes := float(os.environ.get(_VARIABLE) or _DEFAULT_GB)) <= math.inf:
            return gigabytes * 1e9
    raise RequestError(f"{_VARIABLE} must be a positive number of gigabytes, not {os.environ[_VARIABLE]!r}.")


def list_entries(root: Path) -> list[CacheEntry]:
    """Least recently used first."""
    entries = []
    for folder in root.glob("*-*"):
        with suppress(OSError):  # another process has just removed it
            if re.fullmatch("[a-z]+-[0-9a-f]{32}", folder.name):
                size = sum(file.stat().st_size for file in folder.rglob("*"))
                label = folder / LABEL
                name = label.read_text(errors="replace") if label.exists() else ""
                entries.append(CacheEntry(folder, size, folder.stat().st_mtime, name))
    return sorted(entries, key=lambda entry: entry.last_used)


def remove(entry: CacheEntry) -> None:
    """All at once, so that no reader takes it for damaged. An engine that uses it keeps its own copy."""
    with scratch_folder(entry.folder.parent) as scratch, suppress(FileNotFoundError):
        entry.folder.rename(scratch / "removed")
    Path(f"{entry.folder}.lock").unlink(missing_ok=True)


def evict(root: Path, limit: float, spared: Path) -> None:
    """Weights go first: they are most of the bytes, and the quickest to make again."""
    entries = list_entries(root)
    total = sum(entry.nbytes for entry in entries)
    for entry in sorted(entries, key=lambda entry: entry.kind != "weights"):
        if total > limit and entry.folder != spared:
            with suppress(OSError):
                remove(entry)
                total -= entry.nbytes
