"""This module says which draft head the option `speculative` stands for, if any."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from compile_engine.config import AUTO, DRAFT_METHODS, MTP
from compile_engine.errors import UnsupportedModelError, first_line, logger
from compile_engine.files import read_json
from compile_engine.hf.draft_heads import assistant, dflash, eagle, mtp, published
from compile_engine.hf.draft_heads.head import DraftHead
from compile_engine.hf.draft_heads.mtp_weights import has_head
from compile_engine.hf.files.hub import find_file, is_gguf
from compile_engine.hf.source import ModelSource
from compile_engine.metadata.graph_inputs import Task


class FoundHead(NamedTuple):
    feature_paths: list[str]  # the served model's modules whose outputs it reads
    open: Callable[[], DraftHead]


def find_head(served: ModelSource, speculative: Any) -> FoundHead | None:
    """Reads no weights. Raises UnsupportedModelError for a head that was asked for and cannot draft."""
    if served.task != Task.GENERATE:
        return None
    if speculative == AUTO and served.owns_weights and has_head(served):
        try:
            return _mtp_head(served)
        except UnsupportedModelError as error:
            logger.warning("Only n-grams draft. %s", first_line(error))
    if speculative == MTP:
        return _mtp_head(served)
    if not isinstance(speculative, str) or speculative in DRAFT_METHODS:
        return None
    return _published_head(speculative, served)


def find_assistant(served: ModelSource, speculative: Any) -> list[str]:
    """Returns the served model's modules whose outputs an assistant reads, or none if `speculative` names no assistant.

    Raises CompileEngineError for one that does not fit the served model.
    """
    if served.task != Task.GENERATE or not isinstance(speculative, str) or speculative in DRAFT_METHODS:
        return []
    config = _read_config(speculative)
    if not assistant.is_assistant(config):
        return []
    return assistant.feature_paths(speculative, config, served)


def _published_head(source: str, served: ModelSource) -> FoundHead | None:
    draft_config = _read_config(source)
    kind: ModuleType
    if eagle.is_eagle3(draft_config):
        kind = eagle
    elif dflash.is_dflash(draft_config):
        kind = dflash
    else:
        _refuse_other_heads(source, draft_config)
        return None
    settings = kind.read_settings(draft_config, served)
    feature_paths = published.layer_paths(served, settings.served_layers)
    return FoundHead(feature_paths, partial(kind.open_head, source, settings, served))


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
