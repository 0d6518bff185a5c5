"""The two files of a batch. Neither is ever held in memory.

Row k of the output is for the k-th line of the input that is not blank, and its fingerprint is a hash of that
line and the job. So the output is its own record of progress: a second run checks each row, and goes on after the last
whole one.
"""

import fcntl
import hashlib
import io
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from compile_engine.errors import CompileEngineError, RequestError
from compile_engine.server.limits import MAX_BODY_BYTES

_SYNC_EVERY_S = 5
_HASH_DIGITS = 16
# gzip without its first byte, which counts as white space; zip and xlsx, bzip2, xz, zstd and Parquet.
_BINARY = ("\udc8b", "PK\3\4", "BZh", "\udcfd7zX", "(\udcb5/", "PAR1")


class Line(NamedTuple):
    number: int
    text: str | None  # None if it is too long
    row_id: str
    fingerprint: str
    start: str  # its first characters


def read_lines(file: Path, spelling: str, identity: str = "") -> Iterator[Line]:
    """Bytes that are not valid in the file's encoding become lone surrogates, and so an error for that line alone."""
    with file.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
        raw.seek(0)
        stream = io.TextIOWrapper(raw, encoding, "surrogateescape" if "8" in encoding else "surrogatepass")
        number = count = 0
        while line := _next_line(stream, file, number := number + 1):
            too_long = len(line) > MAX_BODY_BYTES
            rest = line
            while rest and not rest.endswith("\n"):
                rest = _next_line(stream, file, number)
            # Files that were joined have a byte order mark in the middle.
            if text := line.strip().strip("\ufeff\x1a").strip():
                count += 1
                row_id = f"batch_req_{count}_{_hash(spelling, text)}"
                yield Line(number, None if too_long else text, row_id, _hash(identity, text), text[:4])


def _hash(job: str, text: str) -> str:
    return hashlib.sha256(f"{job}\0{text}".encode(errors="surrogatepass")).hexdigest()[:_HASH_DIGITS]


def count_requests(file: Path) -> int:
    """Refuses a file that is not JSON Lines at all, since an error row for each of its lines would hide the cause."""
    count = 0
    objects = 0
    first = None
    second = None
    for count, line in enumerate(read_lines(file, ""), 1):
        first = first or line
        second = line if count == 2 else second
        objects += line.start[0] == "{"
    if first is None:
        return 0
    if first.start.startswith(_BINARY):
        found = "is compressed or binary"
    elif first.start[0] == "[" and (count == 1 or not (first.text or "").endswith("]")):
        found = "is a JSON array"
    elif first.start[0] == "{" and second and second.start[0] in '",' and not (first.text or "}").endswith("}"):
        found = "has JSON objects that span several lines"
    elif not objects:
        found = "has no line with a JSON object"
    else:
        return count
    raise RequestError(f"{file} {found}. A batch file is JSON Lines: one request on each line, and nothing between.")


def _next_line(stream: io.TextIOWrapper, file: Path, number: int) -> str:
    try:
        return stream.readline(MAX_BODY_BYTES + 1)
    except UnicodeDecodeError as error:
        raise CompileEngineError(f"{file} is not whole {error.encoding} near line {number}: {error.reason}.") from None


def _answers(row: bytes, line: Line) -> bool:
    """Tells whether a row, which may be cut off anywhere, is this job's for the line.

    The hash in the id has the model's path in it, so it counts only for a row that was written without a fingerprint.
    """
    before_hash = f'{{"id": "{line.row_id[:-_HASH_DIGITS]}'.encode()
    found_hash = row[len(before_hash) : len(before_hash) + _HASH_DIGITS]
    with_fingerprint = before_hash + found_hash + f'", "fingerprint": "{line.fingerprint}"'.encode()
    without_fingerprint = f'{{"id": "{line.row_id}", "custom_id"'.encode()
    return any(row[: len(start)] == start[: len(row)] for start in (with_fingerprint, without_fingerprint))


def model_names_in(output: Path) -> Iterator[str]:
    """Yields the model or adapter that each successful row names. The rows must be whole."""
    with output.open("rb") as stream:
        for row in map(json.loads, stream):
            if row["error"] is None and (name := row["response"]["body"].get("model")):
                yield name


class Output:
    """Holds a lock on the file while it is open."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._stream = file.open("a+b")
        self._synced = time.monotonic()
        self.rows = self.errors = 0
        try:
            fcntl.flock(self._stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._stream.close()
            raise CompileEngineError(f"Another run is writing {file}.") from None

    def resume(self, lines: Iterator[Line]) -> None:
        """Counts the rows that are done. A file that is not from these lines is refused, and left as it is."""
        self._stream.seek(0)
        end = 0
        for row in self._stream:
            line = next(lines, None)
            if not line or not _answers(row, line):
                raise CompileEngineError(
                    f"Line {self.rows + 1} of {self._file} is not from this input, model and options, or the files of "
                    "the model or an adapter have changed since. Choose another output, or delete it to start again."
                )
            if not row.endswith(b"\n"):  # the kill came in the middle of it
                self._stream.truncate(end)
                return
            try:
                self._count(json.loads(row))
            except ValueError:
                raise CompileEngineError(f"Line {self.rows + 1} of {self._file} is damaged.") from None
            end += len(row)

    def _count(self, row: dict[str, Any]) -> None:
        self.rows += 1
        self.errors += row.get("error") is not None

    def write(self, row: dict[str, Any]) -> None:
        self._stream.write(json.dumps(row, allow_nan=False).encode() + b"\n")
        self._stream.flush()
        self._count(row)
        if time.monotonic() - self._synced > _SYNC_EVERY_S:
            os.fsync(self._stream.fileno())
            self._synced = time.monotonic()

    def close(self) -> None:
        self._stream.close()
