"""In an IA3 adapter, a learned vector scales a linear layer's output, or a feed-forward layer's input."""

import re

from torch import Tensor

from compile_engine.errors import AdapterError
from compile_engine.lora.deltas import NOT_TARGETED, LoRADelta
from compile_engine.lora.files.checkpoint import LoRACheckpoint
from compile_engine.lora.files.config import PeftConfig
from compile_engine.lora.key_mapping import SavedTensor, add_once, bias_name, parse_key
from compile_engine.lora.packing import pack_deltas
from compile_engine.lora.targets import LoRATargets
from compile_engine.lora.tower import ia3_tower
from compile_engine.metadata.lora_weights import PackedAdapter

_NO_VECTOR = "is no IA3 vector of one of the model's linear layers"


def pack_ia3(checkpoint: LoRACheckpoint, base: LoRATargets) -> PackedAdapter:
    # IA3 selects its modules as LoRA does.
    selection = {name: checkpoint.config.get(name) for name in ("target_modules", "exclude_modules")}
    config = PeftConfig({"peft_type": "LORA", **selection}, checkpoint.config_label, max_rank=8)

    vectors: dict[str, SavedTensor] = {}
    tower_vectors: dict[str, SavedTensor] = {}
    for file in checkpoint.files:
        for key, tensor in file.read().items():
            saved = SavedTensor(tensor, key, file.label).checked()
            _sort_tensor(saved, vectors, tower_vectors, config, base)

    deltas = {name: _delta(name, saved, base) for name, saved in vectors.items()}
    if not deltas and not tower_vectors:
        raise AdapterError(f"{checkpoint.files[0].label} holds no tensors that text meets.")
    return pack_deltas(base, deltas=deltas, vectors={}, experts={}, tower=ia3_tower(tower_vectors, base))


def _sort_tensor(
    saved: SavedTensor,
    vectors: dict[str, SavedTensor],
    tower_vectors: dict[str, SavedTensor],
    config: PeftConfig,
    base: LoRATargets,
) -> None:
    """Adds the tensor to the language model's vectors or the vision encoder's, skips it, or refuses it."""
    vector_key = re.fullmatch(r"(.+)\.ia3_l(?:\.[^.]+)?", saved.key)
    weight_key = f"{vector_key[1]}.weight" if vector_key else saved.key
    parameter = parse_key(weight_key).parameter
    name = base.names.find(parameter)
    if not name:
        raise saved.error(_NO_VECTOR)
    if name in base.tower:
        add_once(tower_vectors, name, saved)
    if not base.is_used(name):
        return
    if not vector_key and _is_base_weight(name, saved, base):
        return  # PEFT saves the LM head beside its vector
    if not vector_key or base.kind_of(name) in (None, "embedding"):
        raise saved.error(_NO_VECTOR)
    if not config.targets([parameter.removesuffix(".weight"), name.removesuffix(".weight")]):
        raise saved.error(NOT_TARGETED)
    add_once(vectors, name, saved)


def _is_base_weight(name: str, saved: SavedTensor, base: LoRATargets) -> bool:
    return saved.tensor.shape == base.names.shapes[name] and base.has_values(name, saved.tensor.float())


def _delta(name: str, saved: SavedTensor, base: LoRATargets) -> LoRADelta:
    out_features, in_features = base.features(name)
    if saved.tensor.shape == (1, in_features):
        # The kernels scale only outputs, so a scaled input needs a new matrix.
        input_scale = saved.values((1, in_features)).float()
        return LoRADelta(whole=_base_matrix(name, base) * input_scale)

    output_scale = saved.values((out_features, 1)).float()
    bias = None
    if base.is_used(bias_name(name)):
        # The model's bias is added after the adapter, and PEFT scales it with the output.
        bias = base.read(bias_name(name)).float() * (output_scale[:, 0] - 1)
    if base.parts[name][0].head:  # MLA's absorbed matrix is multiplied transposed
        return LoRADelta(whole=_base_matrix(name, base) * output_scale, bias=bias)
    return LoRADelta(scale=output_scale[:, 0], bias=bias)


def _base_matrix(name: str, base: LoRATargets) -> Tensor:
    """Returns the model's matrix as [out, in] in float32."""
    matrix = base.read(name).float()
    if base.kind_of(name) == "linear":
        return matrix
    return matrix.t()
