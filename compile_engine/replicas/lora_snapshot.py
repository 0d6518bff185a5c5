"""This module keeps an adapter as it was when it was added.

So a replica on another machine, or one that restarts later, gets the same adapter as the others.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from compile_engine.errors import AdapterError, HubUnavailableError, first_line
from compile_engine.hf.files.side_files import SideFiles
from compile_engine.lora.files.checkpoint import LoRACheckpoint, TensorFile
from compile_engine.lora.files.gguf import open_any_adapter
from compile_engine.lora.files.pinning import read_adapter, source_name


@dataclass(frozen=True)
class LoRASnapshot:
    saved: LoRACheckpoint  # with its tensors in memory
    rope_parameters: Mapping[str, Any] | None
    side_files: SideFiles

    @classmethod
    def of(cls, source: Any, name: str, rope_parameters: Mapping[str, Any] | None) -> "LoRASnapshot":
        def read(pinned_source: Any) -> LoRASnapshot:
            saved = open_any_adapter(pinned_source, name)
            files = tuple(map(_in_memory, saved.files))
            named = dataclasses.replace(saved, location=source_name(source) or saved.location, files=files)
            return cls(named, rope_parameters, SideFiles.of(saved.location))

        try:
            return read_adapter(source, read)
        except (OSError, HubUnavailableError) as error:
            raise AdapterError(f"Cannot read the adapter {name!r}: {first_line(error)}") from None

    @contextmanager
    def opened(self) -> Iterator[LoRACheckpoint]:
        """Yields the checkpoint, at a location that has its side files until the context closes."""
        with self.side_files.opened(self.saved.location) as location:
            yield dataclasses.replace(self.saved, location=location or self.saved.location)


def _in_memory(file: TensorFile) -> TensorFile:
    tensors = {key: tensor.detach().clone() for key, tensor in file.read().items()}
    return dataclasses.replace(file, read=partial(dict, tensors))
