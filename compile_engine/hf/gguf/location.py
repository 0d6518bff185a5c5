"""This module finds a GGUF file, by its path or by `repo:QUANT` as llama.cpp spells it."""

import os
import re
from pathlib import Path

import huggingface_hub

from compile_engine.errors import CompileEngineError, first_line
from compile_engine.hf.files.hub import cached_repository, find_file, is_gguf, revision_of
from compile_engine.quant.gguf_file import GGUFFile, read_gguf, split_names


def model_in_folder(location: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Returns the GGUF model in a folder that has no config.json. Any other location stays as it is."""
    folder = os.path.expanduser(location)
    if not os.path.isdir(folder) or not os.access(folder, os.R_OK) or os.path.lexists(f"{folder}/config.json"):
        return location
    names = sorted({split_names(name)[0] for name in os.listdir(folder) if _is_model_file(name)})
    if len(names) > 1:
        raise CompileEngineError(f"{folder} has several GGUF models. Name one: {', '.join(names)}.")
    return os.path.join(folder, names[0]) if names else location


def _is_model_file(name: str) -> bool:
    # macOS leaves a hidden twin of each file on other systems' disks.
    return name.endswith(".gguf") and "mmproj" not in name and not name.startswith(".")


def open_gguf(location: str, revision: str | None = None) -> GGUFFile:
    assert is_gguf(location)
    if location.endswith(".gguf") or os.path.exists(location):
        return read_gguf(Path(location))
    revision = revision_of(location, revision)
    repository, _, quant = location.rpartition(":")
    name = _file_for_quant(repository, revision, quant)
    # This downloads every part of a split file.
    parts = [find_file(repository, part_name, revision) for part_name in split_names(name)]
    if parts[0] is None:
        raise CompileEngineError(f"{repository} lacks {name}.")
    return read_gguf(parts[0])


def _file_for_quant(repository: str, revision: str | None, quant: str) -> str:
    """Returns the name of the model's file in this quantization, or of its first part."""
    all_names = _list_files(repository, revision)
    names = [name for name in all_names if _is_model_file(name)]
    # The name must end with `quant`, so that Q4_K does not find Q4_K_M.
    pattern = re.compile(rf"(^|[-._/]){re.escape(quant)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    matches = {split_names(name)[0] for name in names if pattern.search(name)}
    if not matches:
        raise CompileEngineError(f"{repository} has no GGUF file for {quant!r}. It has: {', '.join(names) or 'none'}.")
    # The shortest name wins, so that Q4_K_XL finds UD-Q4_K_XL only if there is no other.
    return min(sorted(matches), key=len)


def _list_files(repository: str, revision: str | None) -> list[str]:
    """Lists the repository's files. In an outage, it lists the GGUF files that are cached."""
    commit = getattr(revision, "resolved", None)
    try:
        return huggingface_hub.list_repo_files(repository, revision=commit or revision)
    except Exception as error:  # The Hub's client and its HTTP library raise many kinds.
        snapshots = cached_repository(repository) / "snapshots"
        cached_names = []
        for snapshot in snapshots.glob(commit or "*"):
            cached_names += [str(file.relative_to(snapshot)) for file in snapshot.rglob("*.gguf")]
        if cached_names:
            return cached_names
        raise CompileEngineError(f"Cannot list the files of {repository} on the Hub: {first_line(error)}") from None
