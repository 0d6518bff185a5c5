"""This module keeps the small files beside a model's weights in memory, since the originals may go away."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from compile_engine.hf.files.hub import is_gguf
from compile_engine.hf.files.listing import settings_files
from compile_engine.hf.files.versions import calling_it


@dataclass(frozen=True)
class SideFiles:
    # The keys are names within the folder.
    contents: Mapping[str, bytes] = field(default_factory=dict)
    hub_id: str = ""  # Files on the Hub are not copied, since a commit can be fetched again.

    @classmethod
    def of(cls, location: str) -> "SideFiles":
        if os.path.isdir(location):
            folder = Path(location)
            return cls(contents={name: (folder / name).read_bytes() for name in settings_files(folder)})
        if is_gguf(location) or location.startswith((".", os.sep)):
            return cls()
        return cls(hub_id=location)

    @contextmanager
    def opened(self, name: str) -> Iterator[str]:
        """Yields a location that has the files, or "" if there are none. Errors call it `name`."""
        if not self.contents:
            yield self.hub_id
            return
        with tempfile.TemporaryDirectory(prefix="compile_engine-files-") as folder, calling_it(name, folder):
            for file, content in self.contents.items():
                Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, file).write_bytes(content)
            yield folder
