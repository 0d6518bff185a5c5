"""This module speaks HTTP on plain sockets, since the openai package would take a whole core."""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "config.json")


class Reply(NamedTuple):
    status: int  # 0 if the server closed the connection without one
    body: bytes


def post_request(path: str, body: Any) -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return _request("POST", path, "application/json", data)


def upload_request(name: str, folder: Path, more_files: Mapping[str, bytes] = {}) -> bytes:
    """Returns the request that uploads the adapter in `folder`."""
    files = {file: (folder / file).read_bytes() for file in _ADAPTER_FILES}
    files.update(more_files)
    parts = []
    for file, content in files.items():
        head = f'--cut\r\nContent-Disposition: form-data; name="f"; filename="{file}"\r\n\r\n'
        parts.append(head.encode() + content + b"\r\n")
    data = b"".join(parts) + b"--cut--"
    return _request("PUT", f"/v1/adapters/{name}", "multipart/form-data; boundary=cut", data)


def _request(method: str, path: str, content_type: str, data: bytes) -> bytes:
    headers = f"Content-Type: {content_type}\r\nContent-Length: {len(data)}"
    return f"{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n".encode() + data


async def send(port: int, request: bytes, timeout_s: float = 600) -> Reply:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request)
    try:
        response = await asyncio.wait_for(reader.read(), timeout_s)
    except ConnectionResetError:
        response = b""
    finally:
        writer.transport.abort()
    if not response:
        return Reply(0, b"")
    head, _, body = response.partition(b"\r\n\r\n")
    return Reply(int(head.split()[1]), body)


def events(body: bytes, is_stream: bool) -> list[Any]:
    """Parses a stream's events. A response that is not streamed counts as one event."""
    if not is_stream:
        return [json.loads(body)]
    lines = [line for line in body.split(b"\n\n") if line.startswith(b"data: {")]
    return [json.loads(line.removeprefix(b"data: ")) for line in lines]


def run_coroutine(function: Any, *arguments: Any) -> Any:
    """Runs an async function to its end. A process pool can pickle this call, but no coroutine."""
    return asyncio.run(function(*arguments))
