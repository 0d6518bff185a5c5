"""Keeps the server's paths out of what its clients are told."""

import os
import re
from pathlib import Path

from compile_engine.engine.client import EngineClient
from compile_engine.errors import CompileEngineError, ErrorInfo, ModelNotFoundError

_STARTS_A_WORD = r"(?<![\w./#~-])"
_ENDS_A_NAME = r"(?![\w-]|\.\w)"
_FOLDERS = r"(?:[^\s/'\"`]*/)*"


class PathRedactor:
    """Rewrites a message so that it calls the model and its adapters by their public names, and files by their own.

    Errors also quote other libraries and the operating system, so the place that raises one cannot know all its paths.
    """

    def __init__(self, client: EngineClient, adapter_root: Path | None = None) -> None:
        self._client = client
        self._adapter_root = adapter_root
        # Of each served location. Resolving the links of thousands for each error would stall the event loop.
        self._spellings: dict[str, set[str]] = {}
        # Listed once, and never looked up by a client's text, which would tell the client what exists.
        top_folders = "|".join(re.escape(name) for name in os.listdir(os.sep))
        self._absolute_folder = f"/(?:{top_folders})/{_FOLDERS}"

    def error(self, error: CompileEngineError) -> CompileEngineError:
        """Returns an error of the same kind, whose message has no path."""
        if isinstance(error, ModelNotFoundError):  # it quotes only the client's text and public names
            return error
        return ErrorInfo(self.text(str(error)), type(error), error.param).exception()

    def text(self, message: str) -> str:
        if os.sep not in message:
            return message
        names = {path: name for path, name in self._public_names().items() if path in message}
        known = [re.escape(path) + _ENDS_A_NAME for path in sorted(names, key=len, reverse=True)]
        if self._adapter_root:
            known.append(re.escape(f"{self._adapter_root}/"))
        pattern = f"{_STARTS_A_WORD}(?:{'|'.join([*known, self._absolute_folder])})"
        return re.sub(pattern, lambda found: names.get(found[0], ""), message)

    def _public_names(self) -> dict[str, str]:
        """Maps each spelling of a served folder to its name. A name that is itself a path is public, and stays."""
        info = self._client.info
        adapters = self._client.adapters
        sources = {adapter.source: name for name, adapter in adapters.items() if adapter.source}
        sources[info.location] = info.name
        known = self._spellings
        self._spellings = {location: known.get(location) or _spellings(location) for location in sources if location}
        names = {spelling: sources[location] for location, found in self._spellings.items() for spelling in found}
        return names | {name: name for name in (*info.names, *adapters)}


def _spellings(location: str) -> set[str]:
    spellings = (location.rstrip(os.sep), os.path.abspath(location), os.path.realpath(location))
    return {spelling for spelling in spellings if os.sep in spelling}
