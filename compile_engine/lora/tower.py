"""This module reads an adapter's changes to the vision encoder and the projector.

Training with `all-linear` makes such changes too. An adapter whose changes there cannot be applied
still serves text, so a problem here is recorded and not raised.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compile_engine.errors import AdapterError
from compile_engine.hf.meta_model import takes_lora
from compile_engine.lora.deltas import lora_roles
from compile_engine.lora.files.checkpoint import LoRACheckpoint
from compile_engine.lora.files.config import PeftConfig
from compile_engine.lora.key_mapping import ParameterChange, SavedTensor, bias_name, module_path
from compile_engine.lora.targets import LoRATargets
from compile_engine.metadata.lora_weights import TowerChanges, TowerDelta

_REPLACING_ROLES = ("copy", "in_place")


def lora_tower(
    checkpoint: LoRACheckpoint, changes: Mapping[str, ParameterChange], config: PeftConfig, base: LoRATargets
) -> TowerChanges:
    deltas: list[TowerDelta] = []
    try:
        for name in sorted(changes.keys() & base.tower):
            deltas += _lora_deltas(name, changes[name], checkpoint, config, base)
    except AdapterError as error:
        return _refused(error)
    return _with_key(deltas)


def ia3_tower(vectors: Mapping[str, SavedTensor], base: LoRATargets) -> TowerChanges:
    deltas: list[TowerDelta] = []
    try:
        for name in sorted(vectors):
            deltas += _ia3_deltas(name, vectors[name], base)
    except AdapterError as error:
        return _refused(error)
    return _with_key(deltas)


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
    if not deltas:
        return TowerChanges()
    recipe = [(tower.key, weight) for tower, weight in weighted if tower.deltas]
    return TowerChanges(key=hashlib.sha256(repr(recipe).encode()).digest(), deltas=deltas)


def _refused(error: AdapterError) -> TowerChanges:
    return TowerChanges(problem=str(error).rstrip("."))


def _with_key(deltas: Sequence[TowerDelta]) -> TowerChanges:
    if not deltas:
        return TowerChanges()
    digest = hashlib.sha256()
    for delta in deltas:
        for field in delta:
            if isinstance(field, Tensor):
                digest.update(field.float().contiguous().numpy().data)
            else:
                digest.update(repr(field).encode())
    return TowerChanges(key=digest.digest(), deltas=tuple(deltas))


def _lora_deltas(
    name: str, change: ParameterChange, checkpoint: LoRACheckpoint, config: PeftConfig, base: LoRATargets
) -> Iterator[TowerDelta]:
    shape = base.names.shapes[name]
    path = module_path(name)
    module = base.modules[path]
    first = next(iter(change.tensors.values()))
    if config.invocation:
        raise first.error("changes the vision encoder, which an activated LoRA cannot do")
    if replacement := change.tensors.get("copy") or change.tensors.get("in_place"):
        yield TowerDelta(name, whole=replacement.values(shape).clone())
    tensors = {role: saved for role, saved in change.tensors.items() if role not in _REPLACING_ROLES}
    if not tensors:
        return

    is_embedding = isinstance(module, nn.Embedding)
    roles = lora_roles(is_embedding, has_magnitude=config.use_dora and not is_embedding, has_bias=config.lora_bias)
    if not _takes_lora(module) or tensors.keys() != set(roles) or not config.targets(change.module):
        raise first.error("is no LoRA of a targeted linear layer, convolution or embedding of the vision encoder")

    rank = config.rank(change.module)
    scaling = checkpoint.scalings.get(path, config.scaling(change.module))
    num_rows, *row_shape = shape
    if is_embedding:
        up = tensors["embedding_down"].values((rank, num_rows)).t()
        down = tensors["embedding_up"].values((*row_shape, rank)).t()
    else:
        kernel_ones = [1] * (len(shape) - 2)  # a convolution's B has a kernel of size 1
        down = tensors["down"].values((rank, *row_shape)).flatten(1)
        up = tensors["up"].values((num_rows, rank, *kernel_ones)).flatten(1)

    magnitude = None
    if saved_magnitude := tensors.get("magnitude"):
        if saved_magnitude.tensor.numel() != num_rows:
            raise saved_magnitude.error(f"must have {num_rows} numbers")
        magnitude = saved_magnitude.tensor.clone()
    yield TowerDelta(name, down=down.clone(), up=up.float() * scaling, magnitude=magnitude)
    if config.lora_bias:
        bias = tensors["up_bias"].values((num_rows,)).float() * scaling
        yield TowerDelta(f"{path}.bias", down=torch.ones(1, 1), up=bias[:, None])


def _takes_lora(module: Any) -> bool:
    if type(module) in (nn.Conv2d, nn.Conv3d):
        return module.groups == 1
    return isinstance(module, nn.Linear | nn.Embedding) and takes_lora(module)


def _ia3_deltas(name: str, saved: SavedTensor, base: LoRATargets) -> Iterator[TowerDelta]:
    module = base.modules[module_path(name)]
    if not isinstance(module, nn.Linear) or ".ia3_l" not in saved.key:
        raise saved.error("is no IA3 vector of one of the vision encoder's linear layers")
    shape = base.names.shapes[name]
    if saved.tensor.shape == (1, shape[1]):  # it scales the input
        yield TowerDelta(name, factor=saved.values((1, shape[1])).clone())
        return
    output_scale = saved.values((shape[0], 1)).clone()
    yield TowerDelta(name, factor=output_scale)
    if module.bias is not None:
        yield TowerDelta(bias_name(name), factor=output_scale[:, 0])
