"""The model, the tokenizer and the chat template that `load` was given, each pinned to one version."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from compile_engine.config import EngineConfig
from compile_engine.hf.files.versions import FileVersions, pin_files


class OpenedModel(NamedTuple):
    """The arguments of `load`, with the locations to read the pinned versions from."""

    model: Any
    config: EngineConfig
    files: FileVersions | None = None  # the model's


@dataclass(frozen=True)
class PinnedModel:
    """A part is None if it is not given, is in memory, or was not found."""

    given: Any  # the model, as the user passed it
    model: FileVersions | None
    tokenizer: FileVersions | None
    template: FileVersions | None

    @property
    def parts(self) -> dict[str, FileVersions]:
        parts = {"model": self.model, "tokenizer": self.tokenizer, "template": self.template}
        return {name: files for name, files in parts.items() if files}

    @contextmanager
    def opened(self, config: EngineConfig) -> Iterator[OpenedModel]:
        """Raises FilesChangedError at the end, unless all that was read within it is of these versions."""
        with ExitStack() as stack:
            model = stack.enter_context(self.model.opened()) if self.model else self.given
            if self.tokenizer:
                config = config.replace(tokenizer=stack.enter_context(self.tokenizer.opened()))
            if self.template:
                config = config.replace(chat_template=stack.enter_context(self.template.opened()))
            yield OpenedModel(model, config, self.model)

    def check_unchanged(self) -> None:
        for files in self.parts.values():
            files.check_unchanged()

    def restamped(self) -> "PinnedModel":
        return self._with_each(FileVersions.restamped)

    def with_downloads(self) -> "PinnedModel":
        """Returns the same versions, with stamps for what has come from the Hub since they were pinned."""
        return self._with_each(lambda files: files.restamped() if files.commit else files)

    def on_this_machine(self) -> "PinnedModel":
        return self._with_each(FileVersions.on_this_machine)

    def _with_each(self, change: Callable[[FileVersions], FileVersions]) -> "PinnedModel":
        return dataclasses.replace(self, **{name: change(files) for name, files in self.parts.items()})


def pin_model(model: Any, config: EngineConfig) -> PinnedModel:
    """A model that is pinned already stays as it is."""
    if isinstance(model, PinnedModel):
        return model
    tokenizer = config.model.tokenizer
    template = config.model.chat_template
    return PinnedModel(
        given=model,
        model=pin_files(model, config.model.revision) if is_location(model) else None,
        tokenizer=pin_files(tokenizer, with_weights=False) if tokenizer and is_location(tokenizer) else None,
        template=pin_files(template) if template and os.path.isfile(os.path.expanduser(template)) else None,
    )


def is_location(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)
