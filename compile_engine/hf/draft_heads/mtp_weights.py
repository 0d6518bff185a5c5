"""This module finds the tensors of an MTP head in the served model's files, and maps them in their stored formats."""

import re
from typing import Any

from compile_engine.hf.checkpoint import files_by_key
from compile_engine.hf.gguf.weights import read_mtp_state
from compile_engine.hf.private import patterns_shared_with_mtp
from compile_engine.hf.quantized_checkpoint import QuantizedCheckpoint
from compile_engine.hf.source import ModelSource
from compile_engine.hf.weight_state import complete_state
from compile_engine.quant.schemes import Tensors
from compile_engine.quant.weight import State

EMBEDDINGS = "embed_tokens.weight"
LM_HEAD = "shared_head.weight"

_UNDER_OWN_NAME = re.compile(r"(^|\.)mtp[._]")
# Some checkpoints repeat the model's embeddings and LM head within the MTP head.
_REPEATED = re.compile(r"\.(embed_tokens|shared_head\.head)\.")


def has_head(served: ModelSource) -> bool:
    """Tells from the tensors' names whether the files have any part of an MTP head."""
    layer = served.config.num_hidden_layers
    if served.gguf_file:
        return any(name.startswith(f"blk.{layer}.") for name in served.gguf_file.tensors)
    keys = files_by_key(served.location, served.revision)
    return any(_UNDER_OWN_NAME.search(key) or _layer_prefix(key, layer) for key in keys)


def _layer_prefix(key: str, layer: int) -> str | None:
    """Returns the prefix of a head that is stored as the layer after the model's last, if `key` is its projection's.

    The layer's number alone would not tell it from a layer of a deeper vision tower.
    """
    prefix, projection, _ = key.partition(f"layers.{layer}.eh_proj.")
    return f"{prefix}layers.{layer}." if projection else None


def map_state(served: ModelSource, mtp_model: Any) -> State:
    """Returns the state of `mtp_model`, and refuses one with a tensor that is missing, left over or of another shape.

    No matrix is read. EMBEDDINGS and LM_HEAD may be left out, and are then the served model's.
    """
    if served.gguf_file:
        state = read_mtp_state(served.gguf_file, mtp_model, served.config.num_hidden_layers)
    else:
        state = _HeadCheckpoint(served, mtp_model).read()
    needed = mtp_model.state_dict().keys() - {EMBEDDINGS, LM_HEAD}
    return complete_state(state, mtp_model, needed | state.keys(), served.name)


class _HeadCheckpoint(QuantizedCheckpoint):
    """A _HeadCheckpoint is the part of a safetensors checkpoint, quantized or plain, that belongs to its MTP head."""

    def __init__(self, served: ModelSource, mtp_model: Any) -> None:
        files = files_by_key(served.location, served.revision)
        layer = served.config.num_hidden_layers
        self._layer_prefix = next(filter(None, (_layer_prefix(key, layer) for key in files)), None)
        self._shared_patterns = patterns_shared_with_mtp(served.meta_model)
        head_files = sorted({file for key, file in files.items() if self._name_in_head(key)})
        super().__init__(served.name, head_files, served.quantization_settings, mtp_model)

    def _name_in_head(self, key: str) -> str | None:
        """Returns a key as transformers' renamings for the head expect it, or None if it is not the head's."""
        if _REPEATED.search(key):
            return None
        if self._layer_prefix and key.startswith(self._layer_prefix):
            # In a multimodal model the prefix is longer than they allow for.
            return "model." + key[self._layer_prefix.rindex("layers.") :]
        if _UNDER_OWN_NAME.search(key) or any(re.search(pattern, key) for pattern in self._shared_patterns):
            return key
        return None

    def _tensors_by_weight(self) -> dict[str, Tensors]:
        weights = {}
        for name, tensors in super()._tensors_by_weight().items():
            if name_in_head := self._name_in_head(name):
                weights[name_in_head] = tensors
        return weights
