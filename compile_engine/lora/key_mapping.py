"""Reads an adapter's tensors as changes to the model's parameters. Every tensor is used, or the adapter is refused."""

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

# Parts of a path that differ between the classes that hold one model, and that trainers add.
_WRAPPERS = {"base_model", "model", "module", "language_model", "text_model", "transformer"}
_ANYWHERE = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_NAME = r"(?:\.(?!weight$|bias$)[^.]+)?"  # of the adapter, in a raw state dict
_ROLES = {
    "down": rf"\.lora_A{_NAME}\.weight",
    "up": rf"\.lora_B{_NAME}\.weight",
    "up_bias": rf"\.lora_B{_NAME}\.bias",
    "embedding_down": rf"\.lora_embedding_A{_NAME}",
    "embedding_up": rf"\.lora_embedding_B{_NAME}",
    "magnitude": rf"\.lora_magnitude_vector{_NAME}(?:\.weight)?",
    "tokens": rf"\.token_adapter\.trainable_tokens_delta{_NAME}",
}
_SHOWN_KEYS = 3


class Saved(NamedTuple):
    tensor: Tensor
    key: str
    file: str

    def error(self, problem: str) -> AdapterError:
        return AdapterError(f"{self.file}: {self.key} {problem}.")


@dataclass
class Change:
    """The tensors that bear on one parameter, by role: those of _ROLES, "copy" and "in_place".

    A copy replaces the parameter. A tensor that is loaded in place does too, and all that is tied to it.
    """

    names: tuple[str, str]  # the module's, in the adapter and in the model
    tensors: dict[str, Saved] = field(default_factory=dict)


class ModelNames:
    """The model's parameters and saved buffers, however a file spells them."""

    def __init__(self, meta_model: Any) -> None:
        state = dict(meta_model.state_dict(keep_vars=True))
        self.shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        self._by_core: dict[str, list[str]] = defaultdict(list)
        by_identity: dict[int, list[str]] = defaultdict(list)
        for name, tensor in state.items():
            self._by_core[_core(name)].append(name)
            by_identity[id(tensor)].append(name)
        self.tied = {name: group for group in by_identity.values() for name in group}
        self._converter = cache(partial(key_converter, meta_model))  # few adapters need it

    def find(self, name: str) -> str | None:
        """By today's name, or by one that transformers renames when it reads older files."""
        return self._find(name) or (self._find_older(name, fused=False) or (None,))[0]

    def fused_into(self, name: str) -> tuple[str, str] | None:
        """For a weight of older files that is no longer a parameter of its own: the one that holds it, and the rule."""
        return self._find_older(name, fused=True)

    def _find(self, name: str) -> str | None:
        candidates = [name] if name in self.shapes else self._by_core.get(_core(name), [])
        return candidates[0] if len(candidates) == 1 else None

    def _find_older(self, name: str, fused: bool) -> tuple[str, str] | None:
        converted = map(self._converter(), (name, _core(name), f"model.{_core(name)}"))
        found = ((self._find(new), pattern or "") for new, pattern in converted if bool(pattern) == fused)
        return next(((new, pattern) for new, pattern in found if new), None)


def _core(name: str) -> str:
    parts = name.split(".")
    while len(parts) > 2 and parts[0] in _WRAPPERS:
        parts.pop(0)
    return ".".join(parts)


def read_changes(saved: LoRACheckpoint, config: PeftConfig, model: ModelNames) -> dict[str, Change]:
    """By the name of the parameter in the model."""
    changes: dict[str, Change] = {}
    for file in saved.files:
        unmatched = []
        for key, tensor in file.read().items():
            role, spelled = parse_key(key)
            name = model.find(spelled) or (model.find(_without_adapter_name(key)) if role == "copy" else None)
            if name is None and (fused := model.fused_into(spelled)):
                problem = f"is for a weight that transformers now fuses into {fused[0]}"
                raise Saved(tensor, key, file.label).error(f"{problem}. {FUSED}")
            if name is None:
                unmatched.append(key)
                continue
            change = changes.setdefault(name, Change((spelled.rpartition(".")[0], name.rpartition(".")[0])))
            if role == "bare":
                role = "copy" if file.are_copies or config.copies(change.names) else "in_place"
            add_once(change.tensors, role, checked_tensor(Saved(tensor, key, file.label)))
        if unmatched:
            problem = f"{len(unmatched)} keys match no module of the model: {_some(unmatched)}"
            raise AdapterError(f"{file.label}: {problem}. Was the adapter trained on another model?")
    _check_nothing_is_missing(changes, config, model)
    return changes


def _some(keys: Iterable[str]) -> str:
    keys = sorted(keys)
    shown = reprlib.Repr()
    shown.maxstring = 200
    return ", ".join(map(shown.repr, keys[:_SHOWN_KEYS])) + (", ..." if len(keys) > _SHOWN_KEYS else "")


def parse_key(key: str) -> tuple[str, str]:
    """The tensor's role, and the name of the parameter that it bears on."""
    key = ".".join(part for part in key.removeprefix("base_model.model.").split(".") if part not in _ANYWHERE)
    for role, ending in _ROLES.items():
        if match := re.fullmatch(f"(.+){ending}", key):
            return role, f"{match[1]}.weight"
    if ".modules_to_save." in key:
        return "copy", key.replace(".modules_to_save.", ".")
    plain = re.sub(r"\.(base_layer|original_module|token_adapter)(?=\.)", "", key)
    return "bare" if plain == key else "in_place", plain


def _without_adapter_name(key: str) -> str:
    return re.sub(r"\.modules_to_save\.[^.]+\.", ".", key.removeprefix("base_model.model."))


def checked_tensor(saved: Saved) -> Saved:
    tensor = saved.tensor
    if tensor.layout != torch.strided or tensor.is_meta or not tensor.is_floating_point() or tensor.itemsize < 2:
        raise saved.error(f"must be a dense tensor of 16 bits or more, with its values, not {tensor.dtype}")
    return saved._replace(tensor=tensor.detach())


def add_once(tensors: dict[str, Saved], role: str, saved: Saved) -> None:
    first = tensors.setdefault(role, saved)
    if first is not saved and not torch.equal(first.tensor.float(), saved.tensor.float()):
        raise saved.error(f"gives other values than {first.key} to the same weight")


def _check_nothing_is_missing(changes: Mapping[str, Change], config: PeftConfig, model: ModelNames) -> None:
    for wanted in config.modules_to_save:
        covered = [name for name in model.shapes if f".{wanted}." in f".{name}"]
        if covered and not any(name in changes for name in covered):
            raise config.error(f"modules_to_save names {wanted!r}, and the adapter has no tensor for it")
    if config.token_indices and not any("tokens" in change.tensors for change in changes.values()):
        raise config.error("trainable_token_indices is set, and the adapter has no tensor for them")
