"""What an adapter needs to know of the model: which weights it may change, and what they are now."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_engine.hf.vision_tower import tower_names
from compile_engine.lora.key_mapping import ModelNames
from compile_engine.metadata.graph_inputs import AdapterIndex, HeadRows, Task, Weight
from compile_engine.metadata.program_spec import ProgramSpec
from compile_engine.ops.linear import unpack
from compile_engine.ops.quantization.int8 import scales_of
from compile_engine.ops.quantization.layout import dequantize


class Part(NamedTuple):
    """One matrix at one site. `row` counts the parts of all sites, in the order of the program spec's inputs."""

    row: int
    start: int  # its first column in a rank's output of the site
    width: int
    kind: str
    head: tuple[HeadRows, slice] | None = None  # under MLA: its side, and its rows of a rank's matrix


def _input_embedding(model: Any) -> str | None:
    with contextlib.suppress(NotImplementedError, AttributeError):
        own = model.get_input_embeddings().weight
        return next((name for name, weight in model.named_parameters() if weight is own), None)
    return None


class LoRATargets:
    """Holds no weights. `fetch` gets each rank's from the engine's thread."""

    def __init__(self, meta_model: Any, spec: ProgramSpec, fetch: Callable[[Weight], Sequence[Tensor]]) -> None:
        self.meta_model = meta_model
        self.names = ModelNames(meta_model)
        self._fetch = fetch
        self.modules = dict(meta_model.named_modules(remove_duplicate=False))
        self.ranks = spec.ranks
        self.shards = spec.shards
        self.is_tensor_parallel = spec.is_tensor_parallel
        self._weights = {name: weight for weight in spec.weights if weight.int8 != "scales" for name in weight.names}
        self.tower = tower_names(meta_model) if spec.images.tables else set()
        self._absorbed = [weight for weight in spec.weights if weight.heads]
        self.fixed = set(spec.fixed_weights)
        self.vectors = {name for name, weight in self._weights.items() if weight.stacked} - self.fixed
        self.parts: dict[str, list[Part]] = {}
        self.expert_parts: dict[str, list[Part]] = {}  # one for each of a rank's experts
        self.num_parts = 0
        self._tied: dict[str, list[str]] = {}
        sites = [source for source, _ in spec.inputs if isinstance(source, AdapterIndex)]
        self.token_embeddings = [site.names[0] for site in sites if site.by_token_id]
        self.input_embedding = next(iter(self.token_embeddings), None) or _input_embedding(meta_model)
        self.head = spec.head_site.names[0] if spec.head_site and spec.task == Task.GENERATE else None
        self._own: LoRATargets | None = None  # what this is a resized view of
        for site in sites:
            if site.of_experts:
                width = self.own_shape(site.names[0])[1 if site.kind == "experts" else 2]
                first = self.num_parts
                self.num_parts += len(site.names)
                self.expert_parts[site.names[0]] = [
                    Part(row, 0, width, site.kind) for row in range(first, self.num_parts)
                ]
                continue
            start = 0
            for number, name in enumerate(site.names):
                width = self.own_shape(name)[0 if site.kind == "linear" else 1]
                part = Part(self.num_parts, start, width, site.kind)
                if heads := site.heads:
                    columns = self._shape(name)[1] if heads.of_keys else heads.stop - heads.start
                    part = Part(self.num_parts, 0, columns, site.kind, (heads, heads.of_head(number, width)))
                if name in self.names.shapes and name not in self.fixed:
                    self.parts.setdefault(name, []).append(part)
                start += width
                self.num_parts += 1

    @property
    def vocabulary_weights(self) -> list[str]:
        """Those that have a row for each token."""
        head = (self.head, f"{self.head.removesuffix('weight')}bias") if self.head else ()
        return [name for name in (*self.token_embeddings[:1], *head) if self.is_used(name)]

    def resized(self, vocab_size: int) -> "LoRATargets":
        """As after `resize_token_embeddings`, with NaN in any new rows."""
        if not vocab_size:
            return self
        other = copy.copy(self)
        other.names, other._own, shapes = copy.copy(self.names), self, self.names.shapes
        other.names.shapes = shapes | {name: (vocab_size, *shapes[name][1:]) for name in self.vocabulary_weights}
        return other

    def _shape(self, name: str) -> torch.Size:
        module, _, leaf = name.rpartition(".")
        return getattr(self.meta_model.get_submodule(module), leaf).shape

    def own_shape(self, name: str) -> list[int]:
        """On each rank."""
        shard = self.shards.get(name)
        return [shard.count if shard and dim == shard.dim else size for dim, size in enumerate(self._shape(name))]

    def is_used(self, name: str) -> bool:
        """A multimodal checkpoint has weights that text never meets."""
        return name in self._weights

    def tied(self, name: str) -> list[str]:
        """The weights that are one with it. transformers unties those that have different values in the checkpoint."""
        if self._own:
            return self._own.tied(name)
        group = self.names.tied[name]
        if name not in self._tied:
            used = [member for member in group if self.is_used(member)]
            same = all(torch.equal(self.read(used[0]), self.read(member)) for member in used[1:])
            self._tied |= {member: group if same else [member] for member in group}
        return self._tied[name]

    def read(self, name: str) -> Tensor:
        """The model's own values, in the checkpoint's shape and in the program's dtype, on the host."""
        if self._own:
            own = self._own.read(name)
            shape = self.names.shapes[name]
            return torch.cat((own[: shape[0]], own.new_full((max(shape[0] - len(own), 0), *shape[1:]), torch.nan)))
        source = self._weights[name]
        scales = self._fetch(dataclasses.replace(source, int8="scales", packed=False)) if source.int8 else ()
        if source.heads:
            parts = self._unabsorbed(name)
        else:
            parts = [self._unpacked(name, *shard) for shard in zip_longest(self._fetch(source), scales)]
        return self.shards[name].join(parts, self._shape(name)) if name in self.shards else parts[0]

    def _unabsorbed(self, name: str) -> list[Tensor]:
        """Each rank's matrix, from the two stacks that MLA has made of it."""
        sides = []
        for source in sorted((w for w in self._absorbed if w.names == (name,)), key=lambda w: not w.transposed):
            assert source.heads
            width = self._shape(name)[1] if source.transposed else source.heads.stop - source.heads.start
            stacks = [unpack(stack, width) if source.packed else stack for stack in self._fetch(source)]
            sides.append([(stack.mT if source.transposed else stack).cpu() for stack in stacks])
        return [torch.cat(pair, 1).flatten(0, 1) for pair in zip(*sides, strict=True)]

    def _unpacked(self, name: str, tensor: Tensor, scales: Tensor | None) -> Tensor:
        source = self._weights[name]
        if source.stacked:
            return tensor[0].cpu()
        if source.quantized:
            tensor = dequantize(tensor.cpu())
        if not source.packed and not source.transposed and not source.int8 and len(source.names) == 1:
            return tensor.cpu()
        widths = [self.own_shape(member)[source.transposed - 2] for member in source.names]
        rows = unpack(tensor, sum(widths)) if source.packed else tensor
        rows = (rows if scales is None else rows * scales[..., None]).split(widths, -2)[source.names.index(name)]
        return (rows.mT if source.transposed else rows).cpu()

    def has(self, name: str, values: Tensor) -> bool:
        """Whether the model's weight is these values, or what quantization made of them. They may lack last rows."""
        own = self.read(name)[: len(values)].float()
        source = self._weights[name]
        if not source.int8:
            return torch.equal(values, own)
        half_steps = scales_of(values.mT if source.transposed else values)[..., None] * 0.501
        return bool(((values - own).abs() <= (half_steps.mT if source.transposed else half_steps)).all())
