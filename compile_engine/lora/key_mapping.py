"""This module reads an adapter's tensors as changes to the model's parameters.

Every tensor is used, or the adapter is refused.
"""

import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_engine.errors import AdapterError
from compile_engine.hf.private import key_converter
from compile_engine.lora.files.checkpoint import LoRACheckpoint
from compile_engine.lora.files.config import FUSED, PeftConfig
from compile_engine.ops.lora import STORED_DTYPES

# These leading parts of a path differ between the classes that hold one model.
_WRAPPERS = {"base_model", "model", "module", "language_model", "text_model", "transformer"}
# Trainers add these parts anywhere in a path.
_TRAINER_PARTS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# The keys of a raw state dict also have the adapter's name.
_ADAPTER_NAME = r"(?:\.(?!weight$|bias$)[^.]+)?"
_KEY_ENDINGS = {
    "down": rf"\.lora_A{_ADAPTER_NAME}\.weight",
    "up": rf"\.lora_B{_ADAPTER_NAME}\.weight",
    "up_bias": rf"\.lora_B{_ADAPTER_NAME}\.bias",
    "embedding_down": rf"\.lora_embedding_A{_ADAPTER_NAME}",
    "embedding_up": rf"\.lora_embedding_B{_ADAPTER_NAME}",
    "magnitude": rf"\.lora_magnitude_vector{_ADAPTER_NAME}(?:\.weight)?",
    "tokens": rf"\.token_adapter\.trainable_tokens_delta{_ADAPTER_NAME}",
}
_MAX_KEYS_SHOWN = 3
_FLOAT32_MAX = torch.finfo(torch.float32).max


class SavedTensor(NamedTuple):
    """A SavedTensor is a tensor of an adapter, with its key and its file's label for messages."""

    tensor: Tensor
    key: str
    file: str

    def error(self, problem: str) -> AdapterError:
        return AdapterError(f"{self.file}: {self.key} {problem}.")

    def checked(self) -> "SavedTensor":
        """Returns the tensor detached, and refuses any but a dense one of floats."""
        tensor = self.tensor
        has_values = tensor.layout == torch.strided and not tensor.is_meta
        if not has_values or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise self.error(f"must be a dense tensor of 16 bits or more, with its values, not {tensor.dtype}")
        return self._replace(tensor=tensor.detach())

    def values(self, shape: tuple[int, ...], scaling: float = 1) -> Tensor:
        """Returns the tensor in a dtype that the kernels read.

        It must have this shape, and be finite also when it is multiplied by `scaling`.
        """
        tensor = self.tensor
        if tensor.shape != shape:
            raise self.error(f"has the shape {list(tensor.shape)}, where the model and the config give {list(shape)}")
        if tensor.dtype not in STORED_DTYPES:
            tensor = tensor.float()
        self.check_finite(tensor, scaling)
        return tensor

    def check_finite(self, values: Tensor, scaling: float = 1) -> None:
        """Refuses this tensor if `values`, which come from it, are not finite in float32."""
        if not values.numel():
            return
        factor = max(abs(scaling), 1)
        if not all(abs(float(extreme)) * factor <= _FLOAT32_MAX for extreme in values.aminmax()):
            raise self.error("has or leads to values that are not finite")


class ParsedKey(NamedTuple):
    """A ParsedKey says what a tensor is for.

    Its role is a key of _KEY_ENDINGS or one of these:

    - "copy" replaces the parameter.
    - "in_place" replaces the parameter, and every parameter that is tied to it.
    - "bare" is one of those two, and the config or the file decides which.
    """

    role: str
    parameter: str  # as the adapter spells it


class ModuleNames(NamedTuple):
    in_adapter: str
    in_model: str


@dataclass
class ParameterChange:
    """A ParameterChange holds an adapter's tensors for one parameter, by their roles."""

    module: ModuleNames
    tensors: dict[str, SavedTensor] = field(default_factory=dict)


class ConvertedName(NamedTuple):
    """A ConvertedName is the parameter that holds a weight of older files today."""

    name: str
    pattern: str  # of the transformers rule that fuses the weight, or "" if it is only renamed


class ModelNames:
    """A ModelNames finds the model's parameters and saved buffers, however a file spells them."""

    def __init__(self, meta_model: Any) -> None:
        state = dict(meta_model.state_dict(keep_vars=True))
        self.shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        self._by_unwrapped_name: dict[str, list[str]] = defaultdict(list)
        by_identity: dict[int, list[str]] = defaultdict(list)
        for name, tensor in state.items():
            self._by_unwrapped_name[_unwrapped(name)].append(name)
            by_identity[id(tensor)].append(name)
        self.tied = {name: by_identity[id(tensor)] for name, tensor in state.items()}
        self._converter = cache(partial(key_converter, meta_model))  # few adapters need it

    def find(self, name: str) -> str | None:
        """Returns the model's name for a parameter, also one that transformers renames in older files."""
        if current := self._find_current(name):
            return current
        if renamed := self._find_converted(name, fused=False):
            return renamed.name
        return None

    def fused_into(self, name: str) -> ConvertedName | None:
        """Returns where a weight of older files is now, if it is no longer a parameter of its own."""
        return self._find_converted(name, fused=True)

    def _find_current(self, name: str) -> str | None:
        if name in self.shapes:
            return name
        candidates = self._by_unwrapped_name.get(_unwrapped(name), [])
        if len(candidates) == 1:
            return candidates[0]
        return None

    def _find_converted(self, name: str, fused: bool) -> ConvertedName | None:
        convert = self._converter()
        for spelling in (name, _unwrapped(name), f"model.{_unwrapped(name)}"):
            converted, pattern = convert(spelling)
            if bool(pattern) == fused and (current := self._find_current(converted)):
                return ConvertedName(current, pattern or "")
        return None


def _unwrapped(name: str) -> str:
    parts = name.split(".")
    while len(parts) > 2 and parts[0] in _WRAPPERS:
        parts.pop(0)
    return ".".join(parts)


def module_path(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def bias_name(weight_name: str) -> str:
    return weight_name.removesuffix("weight") + "bias"


def read_changes(checkpoint: LoRACheckpoint, config: PeftConfig, model: ModelNames) -> dict[str, ParameterChange]:
    """Returns the adapter's tensors, by the model's name for the parameter that each changes."""
    changes: dict[str, ParameterChange] = {}
    for file in checkpoint.files:
        unmatched = []
        for key, tensor in file.read().items():
            saved = SavedTensor(tensor, key, file.label)
            role, parameter = parse_key(key)
            name = model.find(parameter)
            if name is None and role == "copy":
                name = model.find(_without_adapter_name(key))
            if name is None:
                if fused := model.fused_into(parameter):
                    raise saved.error(f"is for a weight that transformers now fuses into {fused.name}. {FUSED}")
                unmatched.append(key)
                continue

            module = ModuleNames(in_adapter=module_path(parameter), in_model=module_path(name))
            change = changes.setdefault(name, ParameterChange(module))
            if role == "bare":
                is_copy = file.are_copies or config.copies(change.module)
                role = "copy" if is_copy else "in_place"
            add_once(change.tensors, role, saved.checked())
        if unmatched:
            problem = f"{len(unmatched)} keys match no module of the model: {_first_keys(unmatched)}"
            raise AdapterError(f"{file.label}: {problem}. Was the adapter trained on another model?")
    _check_nothing_is_missing(changes, config, model)
    return changes


def _first_keys(keys: Iterable[str]) -> str:
    keys = sorted(keys)
    shortener = reprlib.Repr()
    shortener.maxstring = 200
    shown = [shortener.repr(key) for key in keys[:_MAX_KEYS_SHOWN]]
    if len(keys) > _MAX_KEYS_SHOWN:
        shown.append("...")
    return ", ".join(shown)


def parse_key(key: str) -> ParsedKey:
    parts = key.removeprefix("base_model.model.").split(".")
    key = ".".join(part for part in parts if part not in _TRAINER_PARTS)
    for role, ending in _KEY_ENDINGS.items():
        if match := re.fullmatch(f"(.+){ending}", key):
            return ParsedKey(role, f"{match[1]}.weight")
    if ".modules_to_save." in key:
        return ParsedKey("copy", key.replace(".modules_to_save.", "."))
    parameter = re.sub(r"\.(base_layer|original_module|token_adapter)(?=\.)", "", key)
    if parameter == key:
        return ParsedKey("bare", parameter)
    return ParsedKey("in_place", parameter)


def _without_adapter_name(key: str) -> str:
    return re.sub(r"\.modules_to_save\.[^.]+\.", ".", key.removeprefix("base_model.model."))


def add_once(tensors: dict[str, SavedTensor], role: str, saved: SavedTensor) -> None:
    """Adds the tensor under this role. A second one for the role must have the same values."""
    first = tensors.setdefault(role, saved)
    if first is not saved and not torch.equal(first.tensor.float(), saved.tensor.float()):
        raise saved.error(f"gives other values than {first.key} to the same weight")


def _check_nothing_is_missing(changes: Mapping[str, ParameterChange], config: PeftConfig, model: ModelNames) -> None:
    for module in config.modules_to_save:
        covered = [name for name in model.shapes if f".{module}." in f".{name}"]
        if covered and not any(name in changes for name in covered):
            raise config.error(f"modules_to_save names {module!r}, and the adapter has no tensor for it")
    if config.token_indices and not any("tokens" in change.tensors for change in changes.values()):
        raise config.error("trainable_token_indices is set, and the adapter has no tensor for them")
