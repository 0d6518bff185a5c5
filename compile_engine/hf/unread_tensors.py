"""This module refuses weights that would be served without something that belongs to them, such as their scales."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.private import ignored_key_patterns, key_converter
from compile_engine.quant.weight import State, holds_plain_values

# Activations and the KV cache have their own dtypes here.
_ACTIVATION_SCALES = (
    r"(\w+_proj_)?((input|output)_(global_scale|scale|zero_point)|activation_scale)"
    r"|(q|k|v|kv|prob)_(scale|zero_point)|weight_shape|(k_proj\.k|v_proj\.v)_bias"
)
# Older versions of transformers, and some trainers, saved tables that the model computes or has
# a copy of.
_COMPUTED = (
    r"\w*inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|num_batches_tracked|_float_tensor"
    r"|_extra_state|rope\.freqs|\w+_embeddings\._weight"
)
_HARMLESS = re.compile(rf"(.*\.)?({_ACTIVATION_SCALES}|{_COMPUTED})")
# Text never meets these modules of a model's body: draft layers, heads, poolers and
# other modalities' towers.
_SEPARATE_PART = re.compile(
    r"mtp|nextn|draft|medusa|eagle|head|pooler|classifier|score|vis(ion|ual)|vit|image|img|video|audio|speech|sound"
    r"|projector|connector|resampler|perceiver|tower|^mm_|embed_tokens_extend|separator|seperator"
)
_WRAPPERS = re.compile(r"^(base_model\.model\.|module\.|_orig_mod\.)+")
_PLAIN_LAYERS = (nn.Linear, nn.Embedding, Conv1D)
_PART_OF_A_MATRIX = re.compile(r"scale|zero|offset|absmax|g_idx|qweight|lora", re.IGNORECASE)


def is_harmless(key: str) -> bool:
    """Tells whether a tensor of this name changes no result, wherever it stands."""
    return bool(_HARMLESS.fullmatch(key))


class CheckpointKeys:
    """CheckpointKeys tells which of the model's tensors a file's key is loaded into, or which module it lies in."""

    def __init__(self, meta_model: Any) -> None:
        self._saved_names = meta_model.state_dict().keys()
        # A tensor under a module without weights, such as an activation, belongs to the module around that.
        with_weights = {"", *(path for name in self._saved_names for path in _enclosing_paths(name))}
        modules = meta_model.named_modules(remove_duplicate=False)
        self._modules = {path: module for path, module in modules if path in with_weights}
        self._buffer_names = dict(meta_model.named_buffers(remove_duplicate=False)).keys()
        self._prefix = f"{meta_model.base_model_prefix}."
        self._convert = key_converter(meta_model)
        self._ignored_patterns = ignored_key_patterns(meta_model)

    def target(self, key: str) -> str | None:
        """Returns the model's name for the tensor that this key is loaded into, or None if there is none."""
        return next((name for name in self._spellings(key) if name in self._saved_names), None)

    def first_unread(self, keys: Iterable[str], used: Collection[str], read: Callable[[str], Tensor]) -> str | None:
        """Returns a key that has no place in the model, though it lies in a module that has a weight in `used`."""
        used_modules = {path for name in used for path in _enclosing_paths(name)}
        for key in sorted(keys):
            if self.target(key) is not None or is_harmless(key):
                continue
            spellings = self._spellings(_WRAPPERS.sub("", key))
            if any(name in self._buffer_names or self._is_ignored(name) for name in spellings):
                continue
            # The right spelling is the one that leads deepest into the model.
            name = max(spellings, key=lambda spelling: len(self._owner(spelling)))
            owner = self._owner(name)
            # A head may lie beside the model's body under any name.
            is_beside_body = f"{owner}." == self._prefix and not key.startswith(self._prefix)
            if owner not in used_modules or is_beside_body or self._is_separate_part(name):
                continue
            if name.endswith(".bias") and _is_idle_bias(read(key)):
                continue
            return key
        return None

    def _spellings(self, key: str) -> list[str]:
        """Lists the names that transformers tries: renamed or not, and with or without the prefix of the body."""
        renamed, _ = self._convert(key)
        spellings = []
        for name in (renamed, key):
            spellings += [name, self._prefix + name, name.removeprefix(self._prefix)]
        return spellings

    def _is_ignored(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self._ignored_patterns)

    def _owner(self, name: str) -> str:
        """Returns the path of the innermost module with weights that the name lies in.

        The model's own is empty.
        """
        return next((path for path in _enclosing_paths(name) if path in self._modules), "")

    def _is_separate_part(self, name: str) -> bool:
        """Tells whether the name is that of a part which the model lacks, and which the others do not depend on."""
        owner = self._owner(name)
        child = name.removeprefix(f"{owner}.").partition(".")[0]
        module = self._modules[owner]
        if isinstance(module, nn.ModuleList):
            # Layers for multi-token prediction follow the last one.
            return child.isdecimal()
        return isinstance(module, PreTrainedModel) and bool(_SEPARATE_PART.search(child))


def _enclosing_paths(name: str) -> list[str]:
    """Returns the paths of the modules around a tensor, from the innermost on, without the model's own."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1)]


def _is_idle_bias(tensor: Tensor) -> bool:
    # GPT-2 and its kin saved their causal mask as a `bias`, and GPTQ writes biases of zero.
    return tensor.dim() > 1 or not tensor.float().any()


def state_in_memory(model: Any, needed: set[str]) -> State:
    """Returns the state of a model in memory, unless a plain layer of it holds codes, or scales that nothing reads."""
    state = dict(model.state_dict())
    for path, module in model.named_modules():
        name = f"{path}.weight"
        if name not in needed or name not in state:
            continue
        # A layer with code of its own may well decode its weight, and that code is in the trace.
        is_library_code = type(module).__module__.startswith(("torch.", "transformers."))
        if not holds_plain_values(state[name]) and is_library_code and "forward" not in vars(module):
            raise UnsupportedModelError(
                f"{name} is {state[name].dtype}. A model that is quantized in memory is not supported. "
                "Pass its folder or Hub id."
            )
        if not isinstance(module, _PLAIN_LAYERS):
            continue
        for leaf in module.state_dict():
            if _PART_OF_A_MATRIX.search(leaf) and f"{path}.{leaf}" not in needed and not is_harmless(leaf):
                raise UnsupportedModelError(f"The model has {path}.{leaf}, which the code of that layer never reads.")
    return state
