"""`compile-engine batch`: a file of requests in OpenAI's batch format, through the same code as the routes."""

import asyncio
import json
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from compile_engine.console import progress
from compile_engine.engine.client import EngineClient
from compile_engine.entrypoints.api import client_of
from compile_engine.entrypoints.batch_files import Line, Output, count_requests, read_lines
from compile_engine.errors import CompileEngineError, NotFiniteError, RequestError, first_line
from compile_engine.server.api import protocol
from compile_engine.server.api.errors import body_for, status_of
from compile_engine.server.api.responses_api import ResponsesRequest
from compile_engine.server.limits import MAX_BODY_BYTES
from compile_engine.server.serving import submit, whole_response
from compile_engine.text.json_limits import check_json_size

_ROUTES: dict[str, type[protocol.InferenceBody]] = {
    "/v1/chat/completions": protocol.ChatRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/completions": protocol.CompletionRequest,
    "/v1/embeddings": protocol.EmbeddingRequest,
    "/v1/rerank": protocol.RerankRequest,
}
# Rows are written in order, so a long completion holds up those behind it. So many batches' worth may wait.
_BATCHES_AHEAD = 8
_CHARS_AHEAD = 64 << 20


def run_batch(
    source: Path,
    target: Path,
    spelling: str,
    load: Callable[[], AbstractContextManager[Any]],
    identify: Callable[[], str] = str,
) -> None:
    """The files are checked first, and the model is loaded only if rows are left.

    The rows' ids are made from the job's `spelling`, and their fingerprints from what `identify` returns.
    """
    try:
        if not source.is_file() or (target.exists() and (not target.is_file() or target.samefile(source))):
            raise RequestError(f"{source} must be a file, and {target} another file, or new.")
        total = count_requests(source)
        job = (spelling, identify())
        with closing(Output(target)) as output:
            output.resume(read_lines(source, *job))
            done = output.rows
            if done < total:
                lines = islice(read_lines(source, *job), done, None)
                with load() as engine, progress(None, "Batch", logged=False, total=total, initial=done) as bar:
                    asyncio.run(_run(client_of(engine), lines, output, bar))
    except OSError as error:
        raise CompileEngineError(f"{error.filename or target}: {error.strerror}.") from None
    earlier = f", {done} from an earlier run" if done else ""
    print(f"{target} has {output.rows} rows{earlier}; {output.errors} are errors.", file=sys.stderr)


async def _run(client: EngineClient, lines: Iterator[Line], output: Output, bar: Any) -> None:
    pending: deque[tuple[asyncio.Task[dict[str, Any]], int, int]] = deque()
    sequences = chars = 0

    async def write_oldest() -> None:
        nonlocal sequences, chars
        task, count, length = pending.popleft()
        output.write(await task)
        sequences = sequences - count
        chars = chars - length
        bar.update()

    try:
        for line in lines:
            row = _Row(line)
            pending.append((asyncio.create_task(row.run(client)), row.count, len(line.text or "")))
            sequences = sequences + row.count
            chars = chars + len(line.text or "")
            await asyncio.sleep(0)
            most = _BATCHES_AHEAD * client.info.max_num_seqs
            while pending and (pending[0][0].done() or sequences > most or chars > _CHARS_AHEAD):
                await write_oldest()
        while pending:
            await write_oldest()
    finally:
        for task, _, _ in pending:
            task.cancel()
        await asyncio.gather(*(task for task, _, _ in pending), return_exceptions=True)


class _Row:
    def __init__(self, line: Line) -> None:
        self._line = line
        self.count = 1
        self._fields = {"id": line.row_id, "fingerprint": line.fingerprint, "custom_id": None}
        self._body: Any = None
        try:
            self._body = self._parse()
            self.count = self._body.num_sequences()
        except RequestError as error:
            self._fields |= self._failure("invalid_request", str(error), None)

    def _parse(self) -> Any:
        try:
            if self._line.text is None or len(raw := self._line.text.encode()) > MAX_BODY_BYTES:
                raise RequestError(f"It is longer than {MAX_BODY_BYTES} bytes.")
        except UnicodeEncodeError:
            raise RequestError("It is not valid Unicode. Save the file as UTF-8.") from None
        check_json_size(raw)
        try:
            request = json.loads(raw)
        except ValueError as error:
            raise RequestError(f"It is not valid JSON: {getattr(error, 'msg', first_line(error))}.") from None
        if not isinstance(request, dict) or type(request.get("custom_id")) not in (str, int):
            raise RequestError("It must be an object with a custom_id, a url and a body.")
        self._fields["custom_id"], url = request["custom_id"], request.get("url")
        if not isinstance(url, str) or url not in _ROUTES or request.get("method", "POST") != "POST":
            raise RequestError(f"method must be POST, and url one of {', '.join(_ROUTES)}.")
        try:
            body = _ROUTES[url].model_validate(request.get("body"))
        except ValidationError as error:
            raise protocol.validation_error(error.errors()) from None
        if getattr(body, "stream", None):
            raise RequestError("stream is not supported in a batch.")
        return body

    def _failure(self, code: str, message: str, response: Any) -> dict[str, Any]:
        number = self._line.number
        return {"response": response, "error": {"code": code, "message": f"Line {number}: {message}", "line": number}}

    async def run(self, client: EngineClient) -> dict[str, Any]:
        if "error" in self._fields:
            return self._fields
        try:
            body = json.loads(await whole_response(await submit(client, self._body)))
        except CompileEngineError as error:
            if (status := status_of(error)) == 500 and not isinstance(error, NotFiniteError):
                # It is not this line's fault, and an error row would count as done.
                message = f"Stopped at line {self._line.number}; the same command goes on from there. {error}"
                raise CompileEngineError(message) from None
            body = body_for(error, status, self._body)
            return self._fields | self._failure(body["error"]["type"], str(error), self._response(status, body))
        return self._fields | {"response": self._response(200, body), "error": None}

    def _response(self, status: int, body: Any) -> dict[str, Any]:
        return {"status_code": status, "request_id": self._line.row_id, "body": body}
