"""This module runs a file of requests in OpenAI's batch format, through the same code as the server's routes."""

import asyncio
import json
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from compile_engine.console import progress
from compile_engine.engine.client import EngineClient
from compile_engine.entrypoints.api import client_of
from compile_engine.entrypoints.batch_files import Line, OutputFile, count_requests, read_lines
from compile_engine.errors import CompileEngineError, NotFiniteError, RequestError, first_line
from compile_engine.server.api import protocol
from compile_engine.server.api.errors import body_for, status_of
from compile_engine.server.api.pooling_api import EmbeddingRequest, RerankRequest
from compile_engine.server.api.responses_api import ResponsesRequest
from compile_engine.server.limits import MAX_BODY_BYTES
from compile_engine.server.serving import response_json, submit
from compile_engine.text.json_limits import check_json_size

_ROUTES: dict[str, type[protocol.InferenceBody]] = {
    "/v1/chat/completions": protocol.ChatRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/completions": protocol.CompletionRequest,
    "/v1/embeddings": EmbeddingRequest,
    "/v1/rerank": RerankRequest,
}
# Rows are written in order, so a long completion holds up those behind it. These two bound the rows
# that wait: by their sequences, in batches of max_num_seqs, and by the length of their lines.
_BATCHES_AHEAD = 8
_CHARS_AHEAD = 64 << 20


def run_batch(
    source: Path,
    target: Path,
    spelling: str,
    load: Callable[[], AbstractContextManager[Any]],
    identify: Callable[[], str] = str,
) -> None:
    """Writes a row to `target` for each line of `source` that has none yet.

    It calls `load` only if there is one. The rows' ids are made from the job's `spelling`, and
    their fingerprints from what `identify` returns.
    """
    try:
        _check_paths(source, target)
        total = count_requests(source)
        identity = identify()
        with closing(OutputFile(target)) as output:
            output.resume(read_lines(source, spelling, identity))
            done = output.num_rows
            if done < total:
                lines = islice(read_lines(source, spelling, identity), done, None)
                with load() as engine, progress(None, "Batch", logged=False, total=total, initial=done) as bar:
                    asyncio.run(_run(client_of(engine), lines, output, bar))
    except OSError as error:
        raise CompileEngineError(f"{error.filename or target}: {error.strerror}.") from None
    earlier = f", {done} from an earlier run" if done else ""
    print(f"{target} has {output.num_rows} rows{earlier}; {output.num_errors} are errors.", file=sys.stderr)


def _check_paths(source: Path, target: Path) -> None:
    is_valid = source.is_file()
    if is_valid and target.exists():
        is_valid = target.is_file() and not target.samefile(source)
    if not is_valid:
        raise RequestError(f"{source} must be a file, and {target} another file, or new.")


class _Pending(NamedTuple):
    """A pending row has been started, and not yet written."""

    task: asyncio.Task[dict[str, Any]]
    num_sequences: int
    num_chars: int


async def _run(client: EngineClient, lines: Iterator[Line], output: OutputFile, bar: Any) -> None:
    max_sequences = _BATCHES_AHEAD * client.info.max_num_seqs
    pending: deque[_Pending] = deque()
    num_sequences = 0
    num_chars = 0

    async def write_oldest() -> None:
        nonlocal num_sequences, num_chars
        oldest = pending.popleft()
        output.write(await oldest.task)
        num_sequences -= oldest.num_sequences
        num_chars -= oldest.num_chars
        bar.update()

    try:
        for line in lines:
            row = _Row(line)
            newest = _Pending(asyncio.create_task(row.run(client)), row.num_sequences, len(line.text or ""))
            pending.append(newest)
            num_sequences += newest.num_sequences
            num_chars += newest.num_chars
            await asyncio.sleep(0)
            while pending and (pending[0].task.done() or num_sequences > max_sequences or num_chars > _CHARS_AHEAD):
                await write_oldest()
        while pending:
            await write_oldest()
    finally:
        tasks = [unwritten.task for unwritten in pending]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _Row:
    """This class makes the output's row for one line of the input.

    A line that is not valid gets an error row.
    """

    def __init__(self, line: Line) -> None:
        self._line = line
        self.num_sequences = 1
        # A second run recognizes its rows by their start, so these keys must keep their order.
        self._fields = {"id": line.row_id, "fingerprint": line.fingerprint, "custom_id": None}
        self._body: Any = None
        try:
            request = _parse_line(line.text)
            self._fields["custom_id"] = request["custom_id"]
            self._body = _parse_body(request)
            self.num_sequences = self._body.num_sequences()
        except RequestError as error:
            self._fields |= self._failure("invalid_request", str(error), response=None)

    async def run(self, client: EngineClient) -> dict[str, Any]:
        if "error" in self._fields:
            return self._fields
        try:
            prepared = await submit(client, self._body)
            body = json.loads(await response_json(prepared))
        except CompileEngineError as error:
            status = status_of(error)
            if status == 500 and not isinstance(error, NotFiniteError):
                # It is not this line's fault, and an error row would count as done.
                message = f"Stopped at line {self._line.number}; the same command goes on from there. {error}"
                raise CompileEngineError(message) from None
            body = body_for(error, status, self._body)
            return self._fields | self._failure(body["error"]["type"], str(error), self._response(status, body))
        return self._fields | {"response": self._response(200, body), "error": None}

    def _failure(self, code: str, message: str, response: Any) -> dict[str, Any]:
        number = self._line.number
        error = {"code": code, "message": f"Line {number}: {message}", "line": number}
        return {"response": response, "error": error}

    def _response(self, status: int, body: Any) -> dict[str, Any]:
        return {"status_code": status, "request_id": self._line.row_id, "body": body}


def _parse_line(text: str | None) -> dict[str, Any]:
    """Returns a line's JSON object, which has a custom_id.

    `text` is None for a line that was too long to read.
    """
    try:
        raw = None if text is None else text.encode()
    except UnicodeEncodeError:
        raise RequestError("It is not valid Unicode. Save the file as UTF-8.") from None
    if raw is None or len(raw) > MAX_BODY_BYTES:
        raise RequestError(f"It is longer than {MAX_BODY_BYTES} bytes.")
    check_json_size(raw)
    try:
        request = json.loads(raw)
    except ValueError as error:
        reason = getattr(error, "msg", first_line(error))
        raise RequestError(f"It is not valid JSON: {reason}.") from None
    if not isinstance(request, dict) or type(request.get("custom_id")) not in (str, int):
        raise RequestError("It must be an object with a custom_id, a url and a body.")
    return request


def _parse_body(request: dict[str, Any]) -> protocol.InferenceBody:
    url = request.get("url")
    if not isinstance(url, str) or url not in _ROUTES or request.get("method", "POST") != "POST":
        raise RequestError(f"method must be POST, and url one of {', '.join(_ROUTES)}.")
    try:
        body = _ROUTES[url].model_validate(request.get("body"))
    except ValidationError as error:
        raise protocol.validation_error(error.errors()) from None
    if getattr(body, "stream", None):
        raise RequestError("stream is not supported in a batch.")
    return body
