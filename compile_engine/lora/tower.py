"""An adapter's changes to the vision encoder and the projector, which `all-linear` training makes too."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from compile_engine.errors import AdapterError
from compile_engine.hf.meta_model import takes_lora
from compile_engine.lora.deltas import checked_values
from compile_engine.lora.files.checkpoint import LoRACheckpoint
from compile_engine.lora.files.config import PeftConfig
from compile_engine.lora.key_mapping import Change, Saved
from compile_engine.lora.targets import LoRATargets
from compile_engine.metadata.lora_weights import TowerChanges, TowerDelta


def lora_tower(
    saved: LoRACheckpoint, changes: Mapping[str, Change], config: PeftConfig, base: LoRATargets
) -> TowerChanges:
    names = sorted(changes.keys() & base.tower)
    return _gathered(lambda: [x for name in names for x in _lora(name, changes[name], saved, config, base)])


def ia3_tower(vectors: Mapping[str, Saved], base: LoRATargets) -> TowerChanges:
    return _gathered(lambda: [x for name in sorted(vectors) for x in _ia3(name, vectors[name], base)])


def mixed_tower(weighted: Sequence[tuple[TowerChanges, float]]) -> TowerChanges:
    """Adds the changes of several adapters, each times its weight. It copies and reads no tensor."""
    deltas = []
    for tower, weight in weighted:
        if tower.problem:
            return tower
        for delta in tower.deltas:
            if delta.up is None or delta.magnitude is not None:
                return TowerChanges(problem=f"its changes to {delta.name} are no plain LoRA, and so cannot be mixed")
            deltas.append(delta._replace(mix_weight=weight))
    parts = [(tower.key, weight) for tower, weight in weighted if tower.deltas]
    return TowerChanges(hashlib.sha256(repr(parts).encode()).digest() if parts else b"", deltas)


def _gathered(make: Callable[[], Iterable[TowerDelta]]) -> TowerChanges:
    try:
        deltas = tuple(make())
        digest = hashlib.sha256()
    except AdapterError as error:
        return TowerChanges(problem=str(error).rstrip("."))
    for part in (part for delta in deltas for part in delta):
        digest.update(part.float().contiguous().numpy().data if isinstance(part, Tensor) else repr(part).encode())
    return TowerChanges(digest.digest() if deltas else b"", deltas)


def _lora(
    name: str, change: Change, saved: LoRACheckpoint, config: PeftConfig, base: LoRATargets
) -> Iterator[TowerDelta]:
    tensors = dict(change.tensors)
    shape = base.names.shapes[name]
    path = name.rpartition(".")[0]
    first = next(iter(tensors.values()))
    module = base.modules[path]
    if config.invocation:
        raise first.error("changes the vision encoder, which an activated LoRA cannot do")
    if wholes := [tensors.pop(role) for role in ("copy", "in_place") if role in tensors]:
        yield TowerDelta(name, checked_values(wholes[0], shape).clone())
    if not tensors:
        return
    is_embedding = isinstance(module, nn.Embedding)
    is_conv = type(module) in (nn.Conv2d, nn.Conv3d) and module.groups == 1
    roles = ["embedding_down", "embedding_up"] if is_embedding else ["down", "up"]
    roles += ["magnitude"] * (config.use_dora and not is_embedding) + ["up_bias"] * config.lora_bias
    is_layer = is_conv or (isinstance(module, nn.Linear | nn.Embedding) and takes_lora(module))
    if not is_layer or tensors.keys() != set(roles) or not config.targets(change.names):
        raise first.error("is no LoRA of a targeted linear layer, convolution or embedding of the vision encoder")
    rank = config.rank(change.names)
    scaling = saved.scalings.get(path, config.scaling(change.names))
    if is_embedding:
        up = checked_values(tensors[roles[0]], (rank, shape[0])).t()
        down = checked_values(tensors[roles[1]], (shape[1], rank)).t()
    else:
        down = checked_values(tensors["down"], (rank, *shape[1:])).flatten(1)
        up = checked_values(tensors["up"], (shape[0], rank, *[1] * (len(shape) - 2))).flatten(1)
    magnitude = tensors.get("magnitude")
    if magnitude and math.prod(magnitude.tensor.shape) != shape[0]:
        raise magnitude.error(f"must have {shape[0]} numbers")
    yield TowerDelta(name, None, down.clone(), up.float() * scaling, magnitude.tensor.clone() if magnitude else None)
    if config.lora_bias:
        bias = checked_values(tensors["up_bias"], shape[:1]).float() * scaling
        yield TowerDelta(f"{path}.bias", None, torch.ones(1, 1), bias[:, None])


def _ia3(name: str, entry: Saved, base: LoRATargets) -> Iterator[TowerDelta]:
    shape = base.names.shapes[name]
    module = base.modules[name.rpartition(".")[0]]
    if not isinstance(module, nn.Linear) or ".ia3_l" not in entry.key:
        raise entry.error("is no IA3 vector of one of the vision encoder's linear layers")
    on_input = tuple(entry.tensor.shape) == (1, shape[1])
    vector = checked_values(entry, (1, shape[1]) if on_input else (shape[0], 1)).clone()
    yield TowerDelta(name, factor=vector)
    if module.bias is not None and not on_input:
        yield TowerDelta(f"{name.removesuffix('weight')}bias", factor=vector[:, 0])
