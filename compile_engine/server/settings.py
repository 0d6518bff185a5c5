"""This module checks a server's options before the server listens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from compile_engine.errors import RequestError
from compile_engine.server.limits import MAX_QUEUE
from compile_engine.validation import Range, check_bool, check_texts

_ORIGIN = r"\*|file://|[a-z][a-z0-9+.-]*://[^\s/,\"]+"  # Electron's pages send "file://"
_HOST_NAME = r"\*|[\w.-]+|\[[0-9a-f:.]+\]"


@dataclass(frozen=True)
class ServerSettings:
    host: str
    port: int
    api_key: Sequence[str]  # any of them opens the server; empty if it needs none
    adapter_root: Path | None
    allowed_origins: Sequence[str]
    allowed_hosts: Sequence[str]
    max_queue: int
    adapters_on_demand: bool
    adapter_uploads: bool

    @classmethod
    def parse(
        cls,
        *,
        host: str,
        port: Any,
        api_key: Any,
        adapter_root: Any,
        allowed_origins: Any,
        allowed_hosts: Any,
        max_queue: Any,
        adapters_on_demand: Any,
        adapter_uploads: Any,
    ) -> Self:
        root = _checked_root(adapter_root)
        switches = {"adapters_on_demand": adapters_on_demand, "adapter_uploads": adapter_uploads}
        for name, value in switches.items():
            if check_bool(name, value) and root is None:
                raise RequestError(f"{name} needs adapter_root, the folder that holds the adapters.")
        hosts = _checked_addresses(
            "allowed_hosts",
            allowed_hosts,
            pattern=_HOST_NAME,
            example="'llm.example.com', with no scheme or port",
        )
        port = Range(int, 0, 65535).check("port", port)
        api_keys = () if api_key is None else check_texts("api_key", api_key)
        origins = _checked_addresses(
            "allowed_origins",
            allowed_origins,
            pattern=_ORIGIN,
            example="'https://example.com'",
        )
        if max_queue is None:
            max_queue = MAX_QUEUE
        return cls(
            host=host,
            port=port,
            api_key=api_keys,
            adapter_root=root,
            allowed_origins=origins,
            allowed_hosts=[name.strip("[]") for name in hosts],
            max_queue=Range(int, 0).check("max_queue", max_queue),
            adapters_on_demand=adapters_on_demand,
            adapter_uploads=adapter_uploads,
        )


def _checked_root(adapter_root: Any) -> Path | None:
    if adapter_root is None:
        return None
    root = Path(adapter_root).expanduser().resolve()
    if not adapter_root or not root.is_dir():  # an empty string resolves to the working folder
        raise RequestError(f"adapter_root {str(adapter_root)!r} is not a folder.")
    return root


def _checked_addresses(option: str, value: Any, pattern: str, example: str) -> list[str]:
    """Returns the option's addresses as a browser spells them: in lower case, with no final slash."""
    if not value:
        return []
    addresses = []
    for text in check_texts(option, value):
        address = re.sub(r"(?<=[^:/])/+$", "", text.lower())
        if not re.fullmatch(pattern, address):
            raise RequestError(f"{option} must be like {example}, or '*', not {address!r}.")
        addresses.append(address)
    return addresses
