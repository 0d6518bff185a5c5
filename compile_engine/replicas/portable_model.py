"""This module describes a model in the form in which it is sent to a replica.

A replica on another machine, or one that restarts later, must load the same version as the others.
"""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from compile_engine.compiler.content_digests import model_digests
from compile_engine.config import EngineConfig
from compile_engine.frontend.local import LocalClient
from compile_engine.hf.files.versions import FilesChangedError, read_one_version
from compile_engine.hf.pinned_model import PinnedModel, is_location, read_pinned
from compile_engine.hf.tokenizer import load_tokenizer, template_from
from compile_engine.startup.start import start_engine
from compile_engine.text.tokenizer import Tokenizer


class PortableModel(NamedTuple):
    pinned: PinnedModel
    digests: Mapping[str, str]  # of each part's content, since a copy on another machine has other stamps

    def start(self, config: EngineConfig) -> LocalClient:
        """Starts a replica's engine.

        Raises FilesChangedError if this version is no longer there.
        """

        def start_if_same(pinned: PinnedModel) -> LocalClient:
            digests = model_digests(pinned, config.model.trust_remote_code)
            for part, files in pinned.parts.items():
                if digests[part] != self.digests[part]:
                    raise FilesChangedError(
                        f"{files.name} no longer has the files that the engine was started with, or has others on "
                        "this replica's machine. Put them back, or start the engine again."
                    )
            return start_engine(pinned, config)

        return read_one_version(self.pinned.on_this_machine(), start_if_same)


class PreparedModel(NamedTuple):
    """This record holds what the client of the replicas reads of a model, all from one version of its files."""

    portable: PortableModel
    config: EngineConfig  # with the text of the chat template in place of its file
    tokenizer: Tokenizer | None


def prepare_model(model: Any, config: EngineConfig) -> PreparedModel:
    return read_pinned(model, config, partial(_prepare, config=config))


def _prepare(pinned: PinnedModel, config: EngineConfig) -> PreparedModel:
    with pinned.opened(config) as opened:
        options = opened.options
        in_memory = not is_location(opened.model)
        location = opened.model
        if in_memory:
            location = getattr(opened.model, "name_or_path", "")
        tokenizer = load_tokenizer(options, location, options.revision, in_memory)
        if options.chat_template:
            config = config.replace(chat_template=template_from(options.chat_template))
        sent = dataclasses.replace(pinned, template=None)
        portable = PortableModel(sent, model_digests(sent, options.trust_remote_code))
        return PreparedModel(portable, config, tokenizer)
