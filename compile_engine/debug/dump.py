"""Writes a dump into a folder that may hold the user's files too."""

import hashlib
import itertools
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

# The checksums of what earlier dumps wrote. Only a file that still has its checksum is ours to replace.
_MANIFEST = ".compile_engine_dump.json"


def dump_report(report: Report, folder: Path) -> None:
    files = dict(_graph_files(report.stages))
    for number, subgraph in enumerate(report.subgraphs, len(report.stages)):
        stem = _stem(number, f"block {subgraph.title}")
        files[f"{stem}.py"] = as_python(f"The subgraph for {subgraph.title}", subgraph.lines)
        files |= {f"{stem}.{ending}": code for ending, code in subgraph.code.items()}
    _write(files | {"index.html": report.html()}, folder)


@contextmanager
def dumping_on_failure(folder: Path | None) -> Iterator[None]:
    """If a pass refuses the model, writes the graphs up to that pass."""
    try:
        yield
    except CompileEngineError as error:
        if folder and error.graphs:
            _write(dict(_graph_files(error.graphs)), folder)
        raise


def _stem(number: int, name: str) -> str:
    return f"{number:02}_{re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_')[:60]}"


def _graph_files(stages: Sequence[Stage]) -> Iterator[tuple[str, str]]:
    earlier = None
    for number, stage in enumerate(stages):
        stem = _stem(number, stage.name)
        title = "The traced graph" if stage.sites is None else f"After {stage.name}, which changed {stage.sites} sites"
        text = as_python(title, stage.lines)
        yield f"{stem}.py", text
        if earlier:
            yield f"{stem}.diff", diff(earlier[1], text, (earlier[0], f"{stem}.py"))
        earlier = (f"{stem}.py", text)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _earlier_dump(folder: Path) -> list[Path]:
    try:
        known = dict(json.loads((folder / _MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return []
    files = (file for file in folder.iterdir() if file.name in known and file.is_file() and not file.is_symlink())
    return [file for file in files if _checksum(file.read_bytes()) == known[file.name]]


def _write(files: Mapping[str, str], folder: Path) -> None:
    written = {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in _earlier_dump(folder):
            file.unlink(missing_ok=True)
        try:
            for name, text in files.items():
                stem, _, ending = name.partition(".")
                names = itertools.chain([name], (f"{stem}-{count}.{ending}" for count in itertools.count(2)))
                free = next(candidate for candidate in names if not os.path.lexists(folder / candidate))
                if free != name:
                    message = f"{folder / name} is not from a dump, or was edited. It stays; see {free}."
                    warnings.warn(message, stacklevel=2)
                content = text.encode(errors="backslashreplace")
                (folder / free).write_bytes(content)
                written[free] = _checksum(content)
        finally:
            (folder / _MANIFEST).write_text(json.dumps(written))
    except OSError as error:
        raise CompileEngineError(f"Cannot write the dump to {folder}: {error.strerror}.") from None
