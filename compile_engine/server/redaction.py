"""This module keeps the server's paths out of what its clients are told."""

import os
import re
from pathlib import Path

from compile_engine.engine.client import EngineClient
from compile_engine.errors import CompileEngineError, ErrorInfo, ModelNotFoundError

_STARTS_A_WORD = r"(?<![\w./#~-])"
_ENDS_A_NAME = r"(?![\w-]|\.\w)"
_FOLDERS = r"(?:[^\s/'\"`]*/)*"


class PathRedactor:
    """Rewrites a message so that it has public names for models and adapters, and bare file names.

    Errors also quote other libraries and the operating system, so the place that raises one cannot
    know all of its paths.
    """

    def __init__(self, client: EngineClient, adapter_root: Path | None = None) -> None:
        self._client = client
        self._adapter_root = adapter_root
        # Resolving the links of thousands of adapters for each error would stall the event loop.
        self._spellings_by_location: dict[str, set[str]] = {}
        # The folders are listed once. Looking up a client's text would tell the client what exists.
        top_folders = "|".join(re.escape(name) for name in os.listdir(os.sep))
        self._absolute_folder_pattern = f"/(?:{top_folders})/{_FOLDERS}"

    def error(self, error: CompileEngineError) -> CompileEngineError:
        """Returns an error of the same kind, whose message has no path."""
        if isinstance(error, ModelNotFoundError):
            return error  # it quotes only the client's text and public names
        return ErrorInfo(self.text(str(error)), type(error), error.param).exception()

    def text(self, message: str) -> str:
        if os.sep not in message:
            return message
        names = {path: name for path, name in self._public_names().items() if path in message}
        longest_first = sorted(names, key=len, reverse=True)
        patterns = [re.escape(path) + _ENDS_A_NAME for path in longest_first]
        if self._adapter_root:
            patterns.append(re.escape(f"{self._adapter_root}/"))
        patterns.append(self._absolute_folder_pattern)
        pattern = f"{_STARTS_A_WORD}(?:{'|'.join(patterns)})"
        return re.sub(pattern, lambda match: names.get(match[0], ""), message)

    def _public_names(self) -> dict[str, str]:
        """Maps each spelling of a served folder's path to its public name."""
        info = self._client.info
        adapters = self._client.adapters
        names_by_location = {adapter.source: name for name, adapter in adapters.items()}
        names_by_location[info.location] = info.name

        public_names = {}
        spellings_by_location = {}
        for location, name in names_by_location.items():
            if not location:
                continue
            spellings = self._spellings_by_location.get(location) or _path_spellings(location)
            spellings_by_location[location] = spellings
            public_names.update(dict.fromkeys(spellings, name))
        self._spellings_by_location = spellings_by_location

        # A name that is itself a path is public, and stays.
        for name in (*info.names, *adapters):
            public_names[name] = name
        return public_names


def _path_spellings(location: str) -> set[str]:
    spellings = (location.rstrip(os.sep), os.path.abspath(location), os.path.realpath(location))
    return {spelling for spelling in spellings if os.sep in spelling}
