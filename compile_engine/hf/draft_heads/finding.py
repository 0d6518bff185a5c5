"""This module says which draft head the option `speculative` stands for, if any."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from compile_engine.config import MTP, SELF, EngineConfig
from compile_engine.errors import UnsupportedModelError
from compile_engine.files import read_json
from compile_engine.hf.draft_heads import eagle, mtp
from compile_engine.hf.draft_heads.head import DraftHead
from compile_engine.hf.files.hub import find_file, is_gguf
from compile_engine.hf.source import ModelSource
from compile_engine.metadata.graph_inputs import Task


class FoundHead(NamedTuple):
    feature_paths: list[str]  # the served model's modules whose outputs it reads
    open: Callable[[], DraftHead]


def find_head(served: ModelSource, config: EngineConfig) -> FoundHead | None:
    """Reads no weights. Raises UnsupportedModelError for a head that was asked for and cannot draft."""
    if served.task != Task.GENERATE:
        return None
    if config.speculation.speculative == "auto" and not (config.compile.debug or config.compile.warmup_shapes):
        with suppress(UnsupportedModelError):
            return _mtp_head(served)
    source = config.speculation.draft_model
    if source == MTP:
        return _mtp_head(served)
    if source == SELF or not isinstance(source, str):
        return None
    draft_config = _read_config(source)
    if eagle.is_eagle3(draft_config):
        settings = eagle.read_settings(draft_config, served)
        return FoundHead(eagle.feature_paths(settings, served), partial(eagle.open_head, source, settings, served))
    _refuse_other_heads(source, draft_config)
    return None


def _mtp_head(served: ModelSource) -> FoundHead:
    return FoundHead(mtp.feature_paths(served), partial(mtp.open_head, served))


def _read_config(location: str) -> Mapping[str, Any]:
    """Returns nothing for a config that cannot be read. Opening it as a model then says why."""
    with suppress(OSError, ValueError):
        if not is_gguf(location) and (file := find_file(location, "config.json")):
            config = read_json(file)
            return config if isinstance(config, Mapping) else {}
    return {}


def _refuse_other_heads(location: str, config: Mapping[str, Any]) -> None:
    """Refuses a checkpoint that needs the served model's states or keys in another way, and is no model by itself."""
    names = [config.get("speculators_model_type"), *(config.get("architectures") or ()), config.get("model_type")]
    for name in map(str, filter(None, names)):
        is_head = any(word in name.lower() for word in ("eagle", "dflash", "dspark", "medusa", "assistant"))
        if is_head or "speculators_model_type" in config:
            raise UnsupportedModelError(f"{location} is a drafter of the kind {name}, which is not supported.")
