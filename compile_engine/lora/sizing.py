"""This module estimates how many numbers a GPU's LoRA arena needs, before any adapter is packed."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from compile_engine.errors import CompileEngineError
from compile_engine.lora.files.gguf import open_any_adapter
from compile_engine.lora.files.pinning import read_adapter
from compile_engine.lora.targets import LoRATargets
from compile_engine.metadata.lora_weights import ALIGNMENT, USUAL_RANK

_PADDING = 3 * ALIGNMENT  # before the matrices of each dtype


def numbers_of_given(adapters: Mapping[str, Any], max_loras: int) -> int:
    """Returns the total size of the `max_loras` largest of these adapters, which may share a batch."""
    sizes = []
    for name, source in adapters.items():
        with suppress(CompileEngineError, OSError):  # adding the adapter will say what is wrong
            sizes.append(read_adapter(source, partial(_adapter_size, name)))
    return sum(sorted(sizes)[-max_loras:])


def _adapter_size(name: str, source: Any) -> int:
    size = _PADDING
    for file in open_any_adapter(source, name).files:
        size += sum(tensor.numel() + ALIGNMENT for tensor in file.read().values())
    return size


def numbers_of_usual(targets: LoRATargets, max_loras: int) -> int:
    """Returns the total size of `max_loras` adapters of the usual rank on PEFT's "all-linear" layers."""
    size = _PADDING
    for name in targets.parts:
        if targets.kind_of(name) != "embedding" and name != targets.head:
            size += USUAL_RANK * sum(targets.local_shape(name))
    return max_loras * size
