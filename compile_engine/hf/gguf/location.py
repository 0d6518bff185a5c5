"""Finds a GGUF file: a path, or `repo:QUANT` as llama.cpp spells it."""

import os
import re
from pathlib import Path

from huggingface_hub import list_repo_files

from compile_engine.errors import CompileEngineError, first_line
from compile_engine.hf.files.hub import cached_repository, find_file, is_gguf, revision_of
from compile_engine.quant.gguf_file import GGUFFile, read_gguf, split_names


def open_gguf(location: str, revision: str | None = None) -> GGUFFile:
    assert is_gguf(location)
    if location.endswith(".gguf") or os.path.exists(location):
        return read_gguf(Path(location))
    revision = revision_of(location, revision)
    repository, _, quant = location.rpartition(":")
    names = [name for name in _files_of(repository, revision) if name.endswith(".gguf") and "mmproj" not in name]
    # Q4_K is not Q4_K_M, and Q4_K_XL is not UD-Q4_K_XL unless there is no other.
    pattern = re.compile(rf"(^|[-._/]){re.escape(quant)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    found = sorted({split_names(name)[0] for name in names if pattern.search(name)}, key=len)
    if not found:
        raise CompileEngineError(f"{repository} has no GGUF file for {quant!r}. It has: {', '.join(names) or 'none'}.")
    parts = [find_file(repository, name, revision) for name in split_names(found[0])]
    if parts[0] is None:
        raise CompileEngineError(f"{repository} lacks {found[0]}.")
    return read_gguf(parts[0])


def _files_of(repository: str, revision: str | None) -> list[str]:
    """In an outage, those that are cached."""
    commit = getattr(revision, "resolved", None)
    try:
        return list_repo_files(repository, revision=commit or revision)
    except Exception as error:  # the Hub's client and its HTTP library raise many kinds
        snapshots = cached_repository(repository) / "snapshots"
        files = snapshots.glob(f"{commit or '*'}/**/*.gguf")
        if cached := [str(Path(*file.relative_to(snapshots).parts[1:])) for file in files]:
            return cached
        raise CompileEngineError(f"Cannot list the files of {repository} on the Hub: {first_line(error)}") from None
