"""This module reads LoRA on a stack of MoE experts.

PEFT now saves one pair of matrices for the entire stack. Older files, from when each expert was a
module, have a pair for each expert.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from compile_engine.errors import AdapterError
from compile_engine.hf.private import concatenated_with
from compile_engine.lora.deltas import LoRADelta
from compile_engine.lora.files.checkpoint import LoRACheckpoint
from compile_engine.lora.files.config import FUSED, PeftConfig
from compile_engine.lora.key_mapping import SavedTensor, add_once, module_path, parse_key
from compile_engine.lora.targets import LoRATargets

ExpertDeltas = dict[str, dict[int, LoRADelta]]  # by the stack's name and the expert's number


@dataclass
class _Pair:
    """A _Pair collects LoRA's A and B for one module, which `module` names as the adapter does."""

    module: str = ""
    tensors: dict[str, SavedTensor] = field(default_factory=dict)  # under "down" and "up"

    def error(self, problem: str) -> AdapterError:
        return next(iter(self.tensors.values())).error(problem)

    def matrices(self, down_shape: tuple[int, int], up_shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
        if len(self.tensors) < 2:
            raise self.error("lacks its other matrix")
        return self.tensors["down"].values(down_shape), self.tensors["up"].values(up_shape)


class _OldModule(NamedTuple):
    """An _OldModule is a linear layer of one expert, which transformers now joins into a stack."""

    pattern: str  # of the transformers rule that joins it
    path: str


def split_experts(
    checkpoint: LoRACheckpoint, config: PeftConfig, base: LoRATargets
) -> tuple[LoRACheckpoint, ExpertDeltas]:
    """Returns the adapter without its matrices for experts, and the deltas that those make."""
    if not base.expert_parts:
        config.check_parameters([])
        return checkpoint, {}

    file = checkpoint.files[0]
    other_tensors: dict[str, Tensor] = {}
    by_stack: dict[str, _Pair] = defaultdict(_Pair)
    by_expert: dict[tuple[str, int], dict[_OldModule, _Pair]] = defaultdict(lambda: defaultdict(_Pair))
    for key, tensor in file.read().items():
        role, parameter = parse_key(key)
        module = parameter.removesuffix(".weight")
        expert_number = re.search(r"\.(\d+)\.\w+$", module)
        if role not in ("down", "up") or base.names.find(parameter):
            pair = None
        elif stack := _stack_of(module, config, base):
            pair = by_stack[stack]
        elif expert_number and (fused := base.names.fused_into(parameter)):
            pair = by_expert[fused.name, int(expert_number[1])][_OldModule(fused.pattern, module)]
        else:
            pair = None

        if pair is None:
            other_tensors[key] = tensor
        else:
            pair.module = module
            add_once(pair.tensors, role, SavedTensor(tensor, key, file.label).checked())

    deltas = {stack: _from_stack(stack, pair, checkpoint, config, base) for stack, pair in by_stack.items()}
    joined_patterns = cache(partial(concatenated_with, base.meta_model))
    for (stack, expert), pairs in by_expert.items():
        first_module, first_pair = next(iter(pairs.items()))
        patterns = joined_patterns(first_module.pattern)
        exists = stack in base.expert_parts and expert < base.names.shapes[stack][0]
        if not patterns or not exists or stack in by_stack:
            raise first_pair.error(f"is for no expert of {stack}. {FUSED}")
        deltas.setdefault(stack, {})[expert] = _from_modules(stack, pairs, patterns, config, base)
    config.check_parameters(deltas)
    return checkpoint.with_tensors(other_tensors), deltas


def _stack_of(module: str, config: PeftConfig, base: LoRATargets) -> str | None:
    """Returns the name of the stack that this module of the adapter adapts, or None.

    PEFT wraps a module once for each targeted parameter, the first innermost, and a key tells only
    the depth of its wrapper.
    """
    wrapped = re.sub(r"(\.base_layer)+$", "", module)
    depth = module.removeprefix(wrapped).count(".")
    leaves = dict.fromkeys(name.rpartition(".")[2] for name in base.expert_parts)
    any_stack = next(filter(None, (base.names.find(f"{wrapped}.{leaf}") for leaf in leaves)), None)
    if any_stack is None:
        return None

    path = module_path(any_stack)
    parameters = base.meta_model.get_submodule(path).named_parameters(prefix=path, recurse=False)
    outermost_first = [name for name, _ in parameters if config.targets_parameter(name)][::-1]
    if depth < len(outermost_first) and outermost_first[depth] in base.expert_parts:
        return outermost_first[depth]
    return None


def _from_stack(
    stack: str, pair: _Pair, checkpoint: LoRACheckpoint, config: PeftConfig, base: LoRATargets
) -> dict[int, LoRADelta]:
    """Splits one pair of matrices for an entire stack into a delta for each expert."""
    path, _, leaf = stack.rpartition(".")
    # PEFT goes by this attribute, and so takes a module that lacks it for one that stores [out, in].
    peft_transposes = getattr(base.meta_model.get_submodule(path), "is_transposed", False)
    if peft_transposes:
        num_experts, in_features, out_features = base.names.shapes[stack]
    else:
        num_experts, out_features, in_features = base.names.shapes[stack]

    # PEFT's patterns may spell the stack as the adapter does, with another prefix than the model's.
    names = [f"{pair.module.replace('.base_layer', '')}.{leaf}", stack]
    rank = config.rank(names)
    lora_a, lora_b = pair.matrices((num_experts * rank, in_features), (out_features, rank * num_experts))
    scaling = checkpoint.scalings.get(pair.module, config.scaling(names))
    downs = lora_a.reshape(num_experts, rank, in_features)
    ups = lora_b.reshape(out_features, rank, num_experts).permute(2, 1, 0)

    model_transposes = base.expert_parts[stack][0].kind == "transposed experts"
    if peft_transposes != model_transposes:
        downs, ups = ups, downs
    return {expert: LoRADelta(down=downs[expert], up=ups[expert], scaling=scaling) for expert in range(num_experts)}


def _from_modules(
    stack: str, pairs: Mapping[_OldModule, _Pair], patterns: list[str], config: PeftConfig, base: LoRATargets
) -> LoRADelta:
    """Joins the pairs of one expert's modules, such as gate and up. Each adds to its own columns."""
    _, joined_width, in_features = base.names.shapes[stack]
    width = joined_width // len(patterns)
    scalings = {config.scaling([module.path]) for module in pairs}
    has_one_scaling = len(scalings) == 1
    downs = []
    ups = []
    for module in sorted(pairs):
        pair = pairs[module]
        if config.use_dora or config.lora_bias or not config.targets([module.path]):
            raise pair.error("is for an expert, which takes only plain LoRA that the config targets")
        rank = config.rank([module.path])
        start = patterns.index(module.pattern) * width
        down, up = pair.matrices((rank, in_features), (width, rank))
        if not has_one_scaling:
            up = up.float() * config.scaling([module.path])
        downs.append(down)
        ups.append(torch.nn.functional.pad(up.t(), (start, joined_width - start - width)))
    scaling = scalings.pop() if has_one_scaling else 1
    return LoRADelta(down=torch.cat(downs), up=torch.cat(ups), scaling=scaling)
