"""HTTP on plain sockets, since the openai package would take a core of the two."""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def request(path: str, body: Any) -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return (
        f"POST {path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
    )


def upload(name: str, folder: Path, more_files: Mapping[str, bytes] = {}) -> bytes:
    """Returns the request that uploads the adapter in `folder`."""
    saved = ("adapter_config.json", "adapter_model.safetensors", "config.json")
    files = {file: (folder / file).read_bytes() for file in saved} | dict(more_files)
    head = '--cut\r\nContent-Disposition: form-data; name="f"; filename="{}"\r\n\r\n'
    data = b"".join(head.format(file).encode() + content + b"\r\n" for file, content in files.items()) + b"--cut--"
    headers = f"Content-Type: multipart/form-data; boundary=cut\r\nContent-Length: {len(data)}"
    return f"PUT /v1/adapters/{name} HTTP/1.0\r\n{headers}\r\n\r\n".encode() + data


async def send(port: int, data: bytes, timeout_s: float = 600) -> tuple[int, bytes]:
    """The status and the body. The status is 0 if the server closed the connection without one."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(data)
    try:
        raw = await asyncio.wait_for(reader.read(), timeout_s)
    except ConnectionResetError:
        raw = b""
    finally:
        writer.transport.abort()
    return int(raw.split(maxsplit=2)[1]) if raw else 0, raw.partition(b"\r\n\r\n")[2]


def events(content: bytes, stream: bool) -> list[Any]:
    if not stream:
        return [json.loads(content)]
    return [json.loads(line.removeprefix(b"data: ")) for line in content.split(b"\n\n") if line.startswith(b"data: {")]


def run(function: Any, *arguments: Any) -> Any:
    return asyncio.run(function(*arguments))
