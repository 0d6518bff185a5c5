"""How many numbers of a GPU's LoRA arena to reserve, before any adapter is packed."""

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
    """For the largest that can share a batch."""
    sizes = []
    for name, source in adapters.items():
        with suppress(CompileEngineError, OSError):  # adding it says what is wrong
            sizes.append(read_adapter(source, partial(_numbers_of, name)))
    return sum(sorted(sizes)[-max_loras:])


def _numbers_of(name: str, source: Any) -> int:
    tensors = (tensor for file in open_any_adapter(source, name).files for tensor in file.read().values())
    return sum(tensor.numel() + ALIGNMENT for tensor in tensors) + _PADDING


def numbers_of_usual(targets: LoRATargets, max_loras: int) -> int:
    """For adapters of the usual rank on all linear layers, as PEFT's "all-linear" makes them."""
    names = [name for name, parts in targets.parts.items() if parts[0].kind != "embedding" and name != targets.head]
    return max_loras * (sum(USUAL_RANK * sum(targets.own_shape(name)) for name in names) + _PADDING)
