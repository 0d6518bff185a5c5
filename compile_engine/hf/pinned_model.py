"""This module pins the model, the tokenizer and the chat template that `load` was given, each to one version."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

from compile_engine.config import EngineConfig, ModelConfig
from compile_engine.hf.files.versions import FileVersions, pin_files, read_one_version
from compile_engine.hf.gguf.location import model_in_folder

T = TypeVar("T")


class OpenedModel(NamedTuple):
    """An OpenedModel holds the arguments of `load`, with the locations to read the pinned versions from."""

    model: Any
    options: ModelConfig
    files: FileVersions | None = None  # These are the model's files.


@dataclass(frozen=True)
class PinnedModel:
    """A PinnedModel holds one version of each part.

    A part is None if it is not given, in memory, or not found.
    """

    given: Any  # This is the model as the user passed it.
    model: FileVersions | None
    tokenizer: FileVersions | None
    template: FileVersions | None

    @property
    def parts(self) -> dict[str, FileVersions]:
        parts = {"model": self.model, "tokenizer": self.tokenizer, "template": self.template}
        return {name: files for name, files in parts.items() if files}

    @property
    def weights_key(self) -> str:
        """Spells whatever the weights depend on, besides the files of `model`."""
        return ""

    @contextmanager
    def opened(self, config: EngineConfig) -> Iterator[OpenedModel]:
        """Yields the locations to read.

        Raises FilesChangedError at the end if any file has changed meanwhile.
        """
        with ExitStack() as stack:
            model = self.given
            if self.model:
                model = stack.enter_context(self.model.opened())
            if self.tokenizer:
                config = config.replace(tokenizer=stack.enter_context(self.tokenizer.opened()))
            if self.template:
                config = config.replace(chat_template=stack.enter_context(self.template.opened()))
            yield OpenedModel(model=model, options=config.model, files=self.model)

    def check_unchanged(self) -> None:
        for files in self.parts.values():
            files.check_unchanged()

    def restamped(self) -> Self:
        return self._map_parts(FileVersions.restamped)

    def with_downloads(self) -> Self:
        """Returns the same versions, with stamps for what has come from the Hub since they were pinned."""
        return self._map_parts(lambda files: files.restamped() if files.commit else files)

    def on_this_machine(self) -> Self:
        return self._map_parts(FileVersions.on_this_machine)

    def _map_parts(self, change: Callable[[FileVersions], FileVersions]) -> Self:
        changed = {name: change(files) for name, files in self.parts.items()}
        return dataclasses.replace(self, **changed)


def pin_model(model: Any, config: EngineConfig) -> PinnedModel:
    """Pins the files of the model, its tokenizer and its template.

    A model that is pinned already stays as it is.
    """
    if isinstance(model, PinnedModel):
        return model
    model_files = None
    if is_location(model):
        model = model_in_folder(model)
        model_files = pin_files(model, config.model.revision)

    tokenizer = config.model.tokenizer
    tokenizer_files = None
    if tokenizer and is_location(tokenizer):
        tokenizer_files = pin_files(tokenizer, with_weights=False)

    template = config.model.chat_template
    template_file = None
    if template and os.path.isfile(os.path.expanduser(template)):
        template_file = pin_files(template)
    return PinnedModel(given=model, model=model_files, tokenizer=tokenizer_files, template=template_file)


def read_pinned(model: Any, config: EngineConfig, read: Callable[[PinnedModel], T]) -> T:
    """Pins the model's files and calls `read`, and calls it again if the files were only touched meanwhile.

    A caller that has pinned `model` itself also tries again itself.
    """
    if isinstance(model, PinnedModel):
        return read(model)
    return read_one_version(pin_model(model, config), read)


def is_location(source: Any) -> bool:
    """Tells a path or a Hub id from an object in memory."""
    return isinstance(source, str | os.PathLike)
