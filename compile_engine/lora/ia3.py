"""IA3: a learned vector scales a linear layer's output, or a feed-forward layer's input."""

import re

from compile_engine.errors import AdapterError
from compile_engine.lora.deltas import LoRADelta, checked_values
from compile_engine.lora.files.checkpoint import LoRACheckpoint
from compile_engine.lora.files.config import PeftConfig
from compile_engine.lora.key_mapping import Saved, add_once, checked_tensor, parse_key
from compile_engine.lora.packing import pack_deltas
from compile_engine.lora.targets import LoRATargets
from compile_engine.lora.tower import ia3_tower
from compile_engine.metadata.lora_weights import PackedAdapter


def pack_ia3(saved: LoRACheckpoint, base: LoRATargets) -> PackedAdapter:
    """A scaled input becomes a whole new matrix, since the kernels scale only outputs."""
    selection = {name: saved.config.get(name) for name in ("target_modules", "exclude_modules")}
    config = PeftConfig({"peft_type": "LORA", **selection}, saved.config_label, max_rank=8)
    vectors = dict[str, Saved]()
    tower: dict[str, Saved] = {}
    for file in saved.files:
        for key, tensor in file.read().items():
            entry = checked_tensor(Saved(tensor, key, file.label))
            found = re.fullmatch(r"(.+)\.ia3_l(?:\.[^.]+)?", key)
            spelled = parse_key(f"{found[1]}.weight" if found else key)[1]
            name = base.names.find(spelled)
            if name and name in base.tower:
                add_once(tower, name, entry)
            if name and (not base.is_used(name) or (not found and _is_the_models(name, entry, base))):
                continue
            if not found or not name or name not in base.parts or base.parts[name][0].kind == "embedding":
                raise entry.error("is no IA3 vector of one of the model's linear layers")
            if not config.targets([path.removesuffix(".weight") for path in (spelled, name)]):
                raise entry.error("is for a module that the config does not target, so PEFT would ignore it")
            add_once(vectors, name, entry)
    deltas = {name: _delta(name, entry, base) for name, entry in vectors.items()}
    if not deltas and not tower:
        raise AdapterError(f"{saved.files[0].label} holds no tensors that text meets.")
    return pack_deltas(deltas, {}, {}, base, tower=ia3_tower(tower, base))


def _is_the_models(name: str, entry: Saved, base: LoRATargets) -> bool:
    """PEFT saves the LM head beside its vector."""
    return tuple(entry.tensor.shape) == base.names.shapes[name] and base.has(name, entry.tensor.float())


def _delta(name: str, entry: Saved, base: LoRATargets) -> LoRADelta:
    part = base.parts[name][0]
    shape = base.names.shapes[name]
    width, depth = shape if part.kind == "linear" else shape[::-1]
    on_input = tuple(entry.tensor.shape) == (1, depth)
    vector = checked_values(entry, (1, depth) if on_input else (width, 1)).float()
    bias_name = f"{name.removesuffix('weight')}bias"
    # The model's bias is added after the adapter, and PEFT scales it with the output.
    bias = base.read(bias_name).float() * (vector[:, 0] - 1) if base.is_used(bias_name) and not on_input else None
    if not on_input and not part.head:
        return LoRADelta(scale=vector[:, 0], bias=bias)
    matrix = base.read(name).float()
    return LoRADelta((matrix if part.kind == "linear" else matrix.t()) * vector, bias=bias)
