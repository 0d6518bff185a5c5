"""LoRA on a stack of MoE experts, as PEFT saves it now, and as it did when each expert was a module."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from compile_engine.hf.private import concatenated_with
from compile_engine.lora.deltas import LoRADelta, checked_values
from compile_engine.lora.files.checkpoint import LoRACheckpoint
from compile_engine.lora.files.config import FUSED, PeftConfig
from compile_engine.lora.key_mapping import Saved, add_once, checked_tensor, parse_key
from compile_engine.lora.targets import LoRATargets

ExpertDeltas = dict[str, dict[int, LoRADelta]]  # by the stack's name and the expert
_Pair = dict[str, Saved]  # "down" and "up"


def split_experts(saved: LoRACheckpoint, config: PeftConfig, base: LoRATargets) -> tuple[LoRACheckpoint, ExpertDeltas]:
    """The adapter without its matrices for experts, and those."""
    file = saved.files[0]
    rest = dict[str, Tensor]()
    wrapped: dict[str, str] = {}  # the adapter's name for the module that holds each stack's matrices
    stacked: dict[str, _Pair] = defaultdict(dict)
    single: dict[tuple[str, int], dict[tuple[str, str], _Pair]] = defaultdict(lambda: defaultdict(dict))
    for key, tensor in file.read().items() if base.expert_parts else ():
        (role, spelled) = parse_key(key)
        entry = Saved(tensor, key, file.label)
        module = spelled.removesuffix(".weight")
        if role not in ("down", "up") or base.names.find(spelled):
            rest[key] = tensor
        elif name := _stack_of(module, config, base):
            add_once(stacked[name], role, checked_tensor(entry))
            wrapped[name] = module
        elif (number := re.search(r"\.(\d+)\.\w+$", module)) and (fused := base.names.fused_into(spelled)):
            add_once(single[fused[0], int(number[1])][fused[1], module], role, checked_tensor(entry))
        else:
            rest[key] = tensor
    deltas = {name: _from_stack(name, pair, wrapped[name], saved, config, base) for name, pair in stacked.items()}
    order = cache(partial(concatenated_with, base.meta_model))
    for (name, expert), pairs in single.items():
        patterns = order(next(iter(pairs))[0])
        if not patterns or name in stacked or name not in base.expert_parts or expert >= base.names.shapes[name][0]:
            raise next(iter(next(iter(pairs.values())).values())).error(f"is for no expert of {name}. {FUSED}")
        deltas.setdefault(name, {})[expert] = _from_modules(name, pairs, patterns, config, base)
    config.check_parameters(deltas)
    return replace(
        saved, files=(replace(file, read=rest.copy), *saved.files[1:])
    ) if base.expert_parts else saved, deltas


def _stack_of(module: str, config: PeftConfig, base: LoRATargets) -> str | None:
    """PEFT wraps a module once for each targeted parameter, the first innermost, and keys tell only the depth."""
    owner = re.sub(r"(\.base_layer)+$", "", module)
    leaves = dict.fromkeys(name.rpartition(".")[2] for name in base.expert_parts)
    found = next(filter(None, (base.names.find(f"{owner}.{leaf}") for leaf in leaves)), "")
    path = found.rpartition(".")[0]
    depth = module[len(owner) :].count(".")
    own = base.meta_model.get_submodule(path).named_parameters(recurse=False) if found else ()
    targeted = [f"{path}.{leaf}" for leaf, _ in own if config.targets_parameter(f"{path}.{leaf}")]
    return targeted[-1 - depth] if depth < len(targeted) and targeted[-1 - depth] in base.expert_parts else None


def _matrices(pair: _Pair, down: tuple[int, int], up: tuple[int, int]) -> tuple[Tensor, Tensor]:
    if len(pair) < 2:
        raise next(iter(pair.values())).error("lacks its other matrix")
    return checked_values(pair["down"], down), checked_values(pair["up"], up)


def _from_stack(
    name: str, pair: _Pair, module: str, saved: LoRACheckpoint, config: PeftConfig, base: LoRATargets
) -> dict[int, LoRADelta]:
    experts, rows, columns = base.names.shapes[name]
    # PEFT goes by this attribute, and so takes a module that lacks it for one that stores [out, in].
    is_told = getattr(base.meta_model.get_submodule(name.rpartition(".")[0]), "is_transposed", False)
    width, depth = (columns, rows) if is_told else (rows, columns)
    # PEFT's patterns may spell the stack as the adapter does, with another prefix than the model's.
    names = [f"{module.replace('.base_layer', '')}.{name.rpartition('.')[2]}", name]
    rank = config.rank(names)
    a, b = _matrices(pair, (experts * rank, depth), (width, rank * experts))
    scaling = saved.scalings.get(module, config.scaling(names))
    downs = a.reshape(experts, rank, depth)
    ups = b.reshape(width, rank, experts).permute(2, 1, 0)
    if is_told != (base.expert_parts[name][0].kind == "transposed experts"):
        downs, ups = ups, downs
    pairs = enumerate(zip(downs, ups, strict=True))
    return {expert: LoRADelta(None, down, up, scaling=scaling) for expert, (down, up) in pairs}


def _from_modules(
    name: str, pairs: Mapping[tuple[str, str], _Pair], patterns: list[str], config: PeftConfig, base: LoRATargets
) -> LoRADelta:
    """The matrices that are now joined, such as gate and up, each add to their own columns."""
    _, rows, depth = base.names.shapes[name]
    width = rows // len(patterns)
    downs = []
    ups = []
    scalings = {config.scaling([module]) for _, module in pairs}
    common = scalings.pop() if len(scalings) == 1 else None
    for (pattern, module), pair in sorted(pairs.items()):
        if config.use_dora or config.lora_bias or not config.targets([module]):
            raise next(iter(pair.values())).error(
                "is for an expert, which takes only plain LoRA that the config targets"
            )
        rank = config.rank([module])
        start = patterns.index(pattern) * width
        down, up = _matrices(pair, (rank, depth), (width, rank))
        downs.append(down)
        up = up.float() * config.scaling([module]) if common is None else up
        ups.append(torch.nn.functional.pad(up.t(), (start, rows - start - width)))
    return LoRADelta(None, torch.cat(downs), torch.cat(ups), scaling=1 if common is None else common)
