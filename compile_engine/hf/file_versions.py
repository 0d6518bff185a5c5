"""Tells, without reading them, whether a checkpoint's files are still the same."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from compile_engine.hf.hub import is_gguf

_MAX_FILES = 10_000


class FileVersions(NamedTuple):
    commit: str | None  # on the Hub
    files: dict[str, tuple[object, ...]]

    def grew_into(self, later: "FileVersions") -> bool:
        """Whether nothing has changed since, but for downloads."""
        return self == later or (
            bool(self.commit) and self.commit == later.commit and self.files.items() <= later.files.items()
        )


def file_versions(location: str, revision: str | None = None) -> FileVersions | None:
    """Of a file, a folder or a Hub id. None if that cannot be told."""
    with suppress(OSError):
        if os.path.isdir(location):
            return FileVersions(None, {str(file): _version(file) for file in _files_in(Path(location))})
        if os.path.isfile(location):  # a GGUF file may be the first of several
            path = Path(location)
            others = path.parent.glob(f"*-of-{path.name.rpartition('-of-')[2]}") if "-of-" in path.name else ()
            return FileVersions(None, {str(file): _version(file) for file in (path, *others)})
        if not location.startswith((".", os.sep)) and not location.endswith(".gguf"):
            return _on_the_hub(location.rpartition(":")[0] if is_gguf(location) else location, revision)
    return None


def _files_in(folder: Path) -> list[Path]:
    """And in its subfolders, where some templates are. A trainer's checkpoints there are not part of it."""
    inner = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "checkpoint-"))]
    files = [path for place in (folder, *inner) for path in place.iterdir() if path.is_file()]
    if len(files) > _MAX_FILES:
        raise OSError("too many files")
    return files


def _version(file: Path) -> tuple[int, ...]:
    """A copy can keep the size and the time of modification. Nothing keeps the time of change."""
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _on_the_hub(repository: str, revision: str | None) -> FileVersions | None:
    """The commit names the content. So these versions leave out what changes when a container's image is unpacked."""
    from huggingface_hub import HfApi, constants, is_offline_mode

    try:
        commit = HfApi().resolve_revision(repository, revision=revision, local_files_only=is_offline_mode()).resolved
    except Exception:  # the Hub's client and its HTTP library raise many kinds, and a cold start will say which
        return None
    snapshot = Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]), "snapshots", commit)
    files = {file: file.stat() for file in snapshot.rglob("*") if file.is_file()}
    return FileVersions(
        commit, {str(file.relative_to(snapshot)): (s.st_size, int(s.st_mtime)) for file, s in files.items()}
    )
