"""A server's options, checked before it listens."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from compile_engine.errors import RequestError
from compile_engine.server.limits import MAX_QUEUE
from compile_engine.validation import Range, check_bool


@dataclass(frozen=True)
class ServerSettings:
    host: str
    port: int
    api_key: str | None
    adapter_root: Path | None
    allowed_origins: Sequence[str]
    max_queue: int
    adapters_on_demand: bool = False
    adapter_uploads: bool = False

    @classmethod
    def parse(
        cls,
        host: str,
        port: Any,
        api_key: Any,
        adapter_root: Any,
        allowed_origins: Any,
        max_queue: Any,
        adapters_on_demand: Any = False,
        adapter_uploads: Any = False,
    ) -> Self:
        if api_key is not None and not (isinstance(api_key, str) and api_key):
            raise RequestError("api_key must be a non-empty string, or None for no key.")
        root = None if adapter_root is None else Path(adapter_root).expanduser().resolve()
        if root and not (adapter_root and root.is_dir()):
            raise RequestError(f"adapter_root {str(adapter_root)!r} is not a folder.")
        switches = {"adapters_on_demand": adapters_on_demand, "adapter_uploads": adapter_uploads}
        for name, value in switches.items():
            if check_bool(name, value) and root is None:
                raise RequestError(f"{name} needs adapter_root, the folder that holds the adapters.")
        origins = [allowed_origins] if isinstance(allowed_origins, str) else list(allowed_origins or ())
        if not all(isinstance(origin, str) and (origin == "*" or "://" in origin) for origin in origins):
            raise RequestError(f"allowed_origins must be like 'https://example.com', or '*', not {origins}.")
        port = Range(int, 0, 65535).check("port", port)
        queue = MAX_QUEUE if max_queue is None else Range(int, 0).check("max_queue", max_queue)
        return cls(host, port, api_key, root, [origin.rstrip("/") for origin in origins], queue, **switches)
