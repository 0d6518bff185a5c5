"""This module lists the compile cache's entries, and keeps them within the cache's size limit."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from compile_engine.cache.scratch import scratch_folder
from compile_engine.errors import RequestError

LABEL = "label.txt"  # an entry that belongs to one model has the model's name in this file
_LIMIT_VARIABLE = "COMPILE_ENGINE_CACHE_GB"
_DEFAULT_LIMIT_GB = 20
_ENTRY_NAME = re.compile("[a-z]+-[0-9a-f]{32}")


class CacheEntry(NamedTuple):
    folder: Path
    nbytes: int
    last_used: float
    label: str

    @property
    def kind(self) -> str:
        return self.folder.name.partition("-")[0]


def size_limit() -> float:
    """Returns the most bytes that the cache may hold."""
    setting = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    with suppress(ValueError):
        gigabytes = float(setting)
        if gigabytes > 0:
            return gigabytes * 1e9
    raise RequestError(f"{_LIMIT_VARIABLE} must be a positive number of gigabytes, not {setting!r}.")


def list_entries(root: Path) -> list[CacheEntry]:
    """Lists the entries, least recently used first."""
    entries = []
    for folder in root.glob("*-*"):
        if _ENTRY_NAME.fullmatch(folder.name):
            with suppress(OSError):  # another process has just removed it
                entries.append(_entry_at(folder))
    return sorted(entries, key=lambda entry: entry.last_used)


def _entry_at(folder: Path) -> CacheEntry:
    label_file = folder / LABEL
    return CacheEntry(
        folder=folder,
        nbytes=sum(file.stat().st_size for file in folder.rglob("*")),
        last_used=folder.stat().st_mtime,
        label=label_file.read_text(errors="replace") if label_file.exists() else "",
    )


def remove(entry: CacheEntry) -> None:
    """Removes an entry all at once, so that no reader takes it for damaged.

    An engine that uses it has a copy.
    """
    with scratch_folder(entry.folder.parent) as scratch, suppress(FileNotFoundError):
        entry.folder.rename(scratch / "removed")
    Path(f"{entry.folder}.lock").unlink(missing_ok=True)


def evict(root: Path, limit_bytes: float, spared: Path) -> None:
    """Removes entries other than `spared` until the rest are within the limit."""
    entries = list_entries(root)
    total_bytes = sum(entry.nbytes for entry in entries)
    # Weights go first: they are most of the bytes, and the quickest to make again.
    for entry in sorted(entries, key=lambda entry: entry.kind != "weights"):
        if total_bytes > limit_bytes and entry.folder != spared:
            with suppress(OSError):
                remove(entry)
                total_bytes -= entry.nbytes
