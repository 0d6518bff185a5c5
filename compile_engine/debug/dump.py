"""This module writes a dump into a folder that may hold the user's files too."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from compile_engine.debug.listing import as_python, diff
from compile_engine.debug.report import Report
from compile_engine.errors import CompileEngineError
from compile_engine.passes.graph.history import Stage

# The marker has the checksums of what the last dump wrote. Only a file that still has its checksum
# is ours to replace.
_MARKER = ".compile_engine_dump.json"
_MAX_STEM_CHARS = 60


def dump_report(report: Report, folder: Path) -> None:
    files = _graph_files(report.stages)
    for number, subgraph in enumerate(report.subgraphs, start=len(report.stages)):
        stem = _stem(number, f"block {subgraph.title}")
        files[f"{stem}.py"] = as_python(f"The subgraph for {subgraph.title}", subgraph.lines)
        for ending, code in subgraph.code.items():
            files[f"{stem}.{ending}"] = code
    files["index.html"] = report.html()
    _write_dump(files, folder)


@contextmanager
def dumping_on_failure(folder: Path | None) -> Iterator[None]:
    """Writes the graphs up to a pass that refuses the model, if one does."""
    try:
        yield
    except CompileEngineError as error:
        if folder and error.graphs:
            _write_dump(_graph_files(error.graphs), folder)
        raise


def _stem(number: int, title: str) -> str:
    words = re.sub(r"[^A-Za-z0-9]+", "_", title).strip("_")
    return f"{number:02}_{words[:_MAX_STEM_CHARS]}"


def _graph_files(stages: Sequence[Stage]) -> dict[str, str]:
    """Returns the text of each stage's graph, and of its diff from the stage before, by file name."""
    files: dict[str, str] = {}
    previous_name = None
    for number, stage in enumerate(stages):
        title = "The traced graph"
        if stage.sites is not None:
            title = f"After {stage.name}, which changed {stage.sites} sites"
        stem = _stem(number, stage.name)
        name = f"{stem}.py"
        files[name] = as_python(title, stage.lines)
        if previous_name:
            files[f"{stem}.diff"] = diff(files[previous_name], files[name], previous_name, name)
        previous_name = name
    return files


def _write_dump(files: Mapping[str, str], folder: Path) -> None:
    """Writes the files in the place of any earlier dump."""
    checksums = {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in _earlier_dump(folder):
            file.unlink(missing_ok=True)
        try:
            for name, text in files.items():
                free_name = _free_name(folder, name)
                content = text.encode(errors="backslashreplace")
                (folder / free_name).write_bytes(content)
                checksums[free_name] = _checksum(content)
        finally:
            (folder / _MARKER).write_text(json.dumps(checksums))
    except OSError as error:
        raise CompileEngineError(f"Cannot write the dump to {folder}: {error.strerror}.") from None


def _earlier_dump(folder: Path) -> list[Path]:
    """Lists the files that an earlier dump wrote, and that nobody has changed since."""
    try:
        checksums = dict(json.loads((folder / _MARKER).read_bytes()))
    except (OSError, ValueError, TypeError):
        return []
    listed = [file for file in folder.iterdir() if file.name in checksums and file.is_file() and not file.is_symlink()]
    return [file for file in listed if _checksum(file.read_bytes()) == checksums[file.name]]


def _free_name(folder: Path, name: str) -> str:
    """Returns `name`, or if the user has a file of that name, warns and returns one like "index-2.html"."""
    stem, _, ending = name.partition(".")
    free_name = name
    count = 1
    while os.path.lexists(folder / free_name):
        count += 1
        free_name = f"{stem}-{count}.{ending}"
    if free_name != name:
        warnings.warn(f"{folder / name} is not from a dump, or was edited. It stays; see {free_name}.", stacklevel=3)
    return free_name


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
