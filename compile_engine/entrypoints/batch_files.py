"""This module reads a batch's input file and writes its output file.

Neither is ever held in memory. Row k of the output is for the k-th line of the input that is not
blank, and its fingerprint is a hash of that line and the job. So the output is its own record of
progress: a second run checks each row, and goes on after the last whole one.
"""

import fcntl
import hashlib
import io
import itertools
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compile_engine.errors import CompileEngineError, RequestError
from compile_engine.server.limits import MAX_BODY_BYTES

_SYNC_EVERY_S = 5
_HASH_DIGITS = 16
# These begin gzip (without its first byte, which counts as white space), zip and xlsx, bzip2, xz,
# zstd and Parquet.
_BINARY_STARTS = ("\udc8b", "PK\3\4", "BZh", "\udcfd7zX", "(\udcb5/", "PAR1")


class Line(NamedTuple):
    """A line is one request of the input, with the id and the fingerprint that its row gets."""

    number: int  # in the file, counting blank lines too
    text: str | None  # None if it is too long
    row_id: str
    fingerprint: str
    start: str  # its first characters


def read_lines(file: Path, spelling: str, identity: str = "") -> Iterator[Line]:
    """Yields the lines that are not blank.

    The job's `spelling` goes into their ids, its `identity` into fingerprints. Bytes that are not
    valid in the file's encoding become lone surrogates, and so an error for that line alone.
    """
    with file.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
        raw.seek(0)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        stream = io.TextIOWrapper(raw, encoding, errors)
        num_requests = 0
        for number in itertools.count(1):
            line = _read_line(stream, file, number)
            if not line:
                return
            rest = line
            while rest and not rest.endswith("\n"):  # the rest of a line that is too long is skipped
                rest = _read_line(stream, file, number)
            # Files that were joined have a byte order mark in the middle.
            text = line.strip().strip("\ufeff\x1a").strip()
            if not text:
                continue
            num_requests += 1
            yield Line(
                number=number,
                text=None if len(line) > MAX_BODY_BYTES else text,
                row_id=f"batch_req_{num_requests}_{_hash(spelling, text)}",
                fingerprint=_hash(identity, text),
                start=text[:4],
            )


def _hash(job: str, text: str) -> str:
    return hashlib.sha256(f"{job}\0{text}".encode(errors="surrogatepass")).hexdigest()[:_HASH_DIGITS]


def count_requests(file: Path) -> int:
    """Returns the number of lines that are not blank.

    It refuses a file that is not JSON Lines at all, since an error row for each of its lines would
    hide the cause.
    """
    num_lines = 0
    has_object = False
    first_lines: list[Line] = []
    for line in read_lines(file, ""):
        num_lines += 1
        has_object |= line.start.startswith("{")
        if len(first_lines) < 2:
            first_lines.append(line)
    if first_lines and (problem := _why_not_json_lines(first_lines, has_object)):
        raise RequestError(
            f"{file} {problem}. A batch file is JSON Lines: one request on each line, and nothing between."
        )
    return num_lines


def _why_not_json_lines(first_lines: Sequence[Line], has_object: bool) -> str | None:
    """Judges a file by its first two lines, and by whether any of its lines begins an object."""
    first = first_lines[0]
    second = first_lines[1] if len(first_lines) > 1 else None
    if first.start.startswith(_BINARY_STARTS):
        return "is compressed or binary"
    closes_array = first.text is not None and first.text.endswith("]")
    if first.start.startswith("[") and (second is None or not closes_array):
        return "is a JSON array"
    leaves_object_open = first.start.startswith("{") and first.text is not None and not first.text.endswith("}")
    if leaves_object_open and second and second.start.startswith(('"', ",")):
        return "has JSON objects that span several lines"
    if not has_object:
        return "has no line with a JSON object"
    return None


def _read_line(stream: io.TextIOWrapper, file: Path, number: int) -> str:
    try:
        return stream.readline(MAX_BODY_BYTES + 1)
    except UnicodeDecodeError as error:
        raise CompileEngineError(f"{file} is not whole {error.encoding} near line {number}: {error.reason}.") from None


def _is_row_for(row: bytes, line: Line) -> bool:
    """Returns whether a row, which may be cut off anywhere, is this job's for the line.

    The hash in the id has the model's path in it, so it counts only for a row that was written
    without a fingerprint.
    """
    before_hash = f'{{"id": "{line.row_id[:-_HASH_DIGITS]}'.encode()
    stored_hash = row[len(before_hash) : len(before_hash) + _HASH_DIGITS]
    with_fingerprint = before_hash + stored_hash + f'", "fingerprint": "{line.fingerprint}"'.encode()
    without_fingerprint = f'{{"id": "{line.row_id}", "custom_id"'.encode()
    return any(row[: len(start)] == start[: len(row)] for start in (with_fingerprint, without_fingerprint))


def model_names_in(output: Path) -> Iterator[str]:
    """Yields the model or adapter that each successful row names. The rows must be whole."""
    with output.open("rb") as stream:
        for row in map(json.loads, stream):
            if row["error"] is None and (name := row["response"]["body"].get("model")):
                yield name


class OutputFile:
    """This class appends rows to a batch's output, and holds a lock on the file while it is open."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._stream = file.open("a+b")
        self._last_sync = time.monotonic()
        self.num_rows = 0
        self.num_errors = 0
        try:
            fcntl.flock(self._stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._stream.close()
            raise CompileEngineError(f"Another run is writing {file}.") from None

    def resume(self, lines: Iterator[Line]) -> None:
        """Counts the rows that are done.

        A file that is not from these lines is refused, and left as it is.
        """
        self._stream.seek(0)
        whole_bytes = 0
        for row in self._stream:
            line = next(lines, None)
            if not line or not _is_row_for(row, line):
                raise CompileEngineError(
                    f"Line {self.num_rows + 1} of {self._file} is not from this input, model and options, or the "
                    "files of the model or an adapter have changed since. Choose another output, or delete it to "
                    "start again."
                )
            if not row.endswith(b"\n"):  # the earlier run was killed in the middle of this row
                self._stream.truncate(whole_bytes)
                return
            try:
                self._count(json.loads(row))
            except ValueError:
                raise CompileEngineError(f"Line {self.num_rows + 1} of {self._file} is damaged.") from None
            whole_bytes += len(row)

    def _count(self, row: dict[str, Any]) -> None:
        self.num_rows += 1
        if row.get("error") is not None:
            self.num_errors += 1

    def write(self, row: dict[str, Any]) -> None:
        self._stream.write(json.dumps(row, allow_nan=False).encode() + b"\n")
        self._stream.flush()
        self._count(row)
        if time.monotonic() - self._last_sync > _SYNC_EVERY_S:
            os.fsync(self._stream.fileno())
            self._last_sync = time.monotonic()

    def close(self) -> None:
        self._stream.close()
