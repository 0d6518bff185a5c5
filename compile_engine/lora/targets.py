"""This module tells an adapter which of the model's weights it may change, and what they are now."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_engine.hf.vision_tower import tower_names
from compile_engine.lora.key_mapping import ModelNames, bias_name
from compile_engine.metadata.graph_inputs import AdapterIndex, HeadRows, Task, Weight
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.ops.linear import unpack
from compile_engine.ops.quantization.int8 import scales_of
from compile_engine.ops.quantization.layout import dequantize

FIXED_WEIGHT = "changes a weight that cannot differ from token to token: no adapter pass has rewritten its use"


class Head(NamedTuple):
    """A Head is the key rows or the value rows of one head, in the matrix that MLA absorbs."""

    side: HeadRows
    rows: slice  # in a rank's shard of the matrix


class Part(NamedTuple):
    """A Part is one matrix at one site. A site of merged projections, experts or heads has several."""

    row: int  # its number among the parts of all sites, in the order of the program spec's inputs
    start: int  # its first column in a rank's output of the site
    width: int
    kind: str  # that of the site's AdapterIndex
    head: Head | None = None


def _input_embedding(model: Any) -> str | None:
    with contextlib.suppress(NotImplementedError, AttributeError):
        table = model.get_input_embeddings().weight
        return next((name for name, weight in model.named_parameters() if weight is table), None)
    return None


class LoRATargets:
    """A LoRATargets describes the base model to the code that reads adapters.

    It holds no weights. `fetch` gets each rank's shard of one from the engine's thread.
    """

    def __init__(self, meta_model: Any, spec: ModelSpec, fetch: Callable[[Weight], Sequence[Tensor]]) -> None:
        self.meta_model = meta_model
        self.names = ModelNames(meta_model)
        self.modules = dict(meta_model.named_modules(remove_duplicate=False))
        self.ranks = spec.ranks
        self.shards = spec.shards
        self.is_tensor_parallel = spec.is_tensor_parallel
        self._fetch = fetch
        self._tied: dict[str, list[str]] = {}
        self._unresized: LoRATargets | None = None  # set in the copy that `resized` returns

        # The graph input that holds each weight.
        self._inputs: dict[str, Weight] = {}
        for weight in spec.weights:
            if weight.int8 != "scales":
                self._inputs |= dict.fromkeys(weight.names, weight)
        self._absorbed_inputs = [weight for weight in spec.weights if weight.heads]

        # These sets hold the names of weights: the vision encoder's, those that no adapter can
        # change, and the vectors that one can replace.
        self.tower = tower_names(meta_model) if spec.images.tables else set()
        self.fixed = set(spec.fixed_weights)
        self.vectors = {name for name, weight in self._inputs.items() if weight.stacked} - self.fixed

        sites = [source for source, _ in spec.inputs if isinstance(source, AdapterIndex)]
        self.token_embeddings = [site.names[0] for site in sites if site.by_token_id]
        self.input_embedding = next(iter(self.token_embeddings), None) or _input_embedding(meta_model)
        self.head: str | None = None  # the LM head's weight
        if spec.head_site and spec.task == Task.GENERATE:
            self.head = spec.head_site.names[0]

        # A matrix has a part for each of its uses, and a stack has one for each of a rank's experts.
        self.parts: dict[str, list[Part]] = {}
        self.expert_parts: dict[str, list[Part]] = {}
        self.num_parts = 0
        for site in sites:
            if site.of_experts:
                self._add_expert_parts(site)
            else:
                self._add_matrix_parts(site)
            self.num_parts += len(site.names)

    def _add_expert_parts(self, site: AdapterIndex) -> None:
        stack = site.names[0]
        output_dim = 1 if site.kind == "experts" else 2
        width = self.local_shape(stack)[output_dim]
        rows = range(self.num_parts, self.num_parts + len(site.names))
        self.expert_parts[stack] = [Part(row=row, start=0, width=width, kind=site.kind) for row in rows]

    def _add_matrix_parts(self, site: AdapterIndex) -> None:
        output_dim = 0 if site.kind == "linear" else 1
        start = 0
        for number, name in enumerate(site.names):
            row = self.num_parts + number
            width = self.local_shape(name)[output_dim]
            if side := site.heads:
                head = Head(side, rows=side.of_head(number, width))
                part = Part(row=row, start=0, width=self._head_width(name, side), kind=site.kind, head=head)
            else:
                part = Part(row=row, start=start, width=width, kind=site.kind)
            if name in self.names.shapes and name not in self.fixed:
                self.parts.setdefault(name, []).append(part)
            start += width

    def _head_width(self, name: str, side: HeadRows) -> int:
        """Returns how many outputs one head of an absorbed matrix has. The key rows multiply transposed."""
        if side.of_keys:
            return self._full_shape(name)[1]
        return side.stop - side.start

    def is_used(self, name: str) -> bool:
        """Returns whether the program reads the weight.

        A multimodal checkpoint has weights that text never meets.
        """
        return name in self._inputs

    def kind_of(self, name: str) -> str | None:
        """Returns "linear", "transposed" or "embedding" for a matrix that an adapter can change, or else None."""
        if name not in self.parts:
            return None
        return self.parts[name][0].kind

    def features(self, name: str) -> tuple[int, int]:
        """Returns a matrix's output size and its input size. An embedding's input is the vocabulary."""
        rows, columns = self.names.shapes[name]
        if self.kind_of(name) == "linear":
            return rows, columns
        return columns, rows

    def _full_shape(self, name: str) -> torch.Size:
        path, _, leaf = name.rpartition(".")
        return getattr(self.meta_model.get_submodule(path), leaf).shape

    def local_shape(self, name: str) -> list[int]:
        """Returns the shape of each rank's shard of a weight."""
        shape = list(self._full_shape(name))
        if shard := self.shards.get(name):
            shape[shard.dim] = shard.count
        return shape

    @property
    def vocabulary_weights(self) -> list[str]:
        """Returns the weights that have a row for each token: the embedding, the LM head and its bias."""
        names = self.token_embeddings[:1]
        if self.head:
            names += [self.head, bias_name(self.head)]
        return [name for name in names if self.is_used(name)]

    def resized(self, vocab_size: int) -> "LoRATargets":
        """Returns the model as it is after `resize_token_embeddings`, with NaN in any new rows.

        A `vocab_size` of 0 leaves it as it is.
        """
        if not vocab_size:
            return self
        shapes = dict(self.names.shapes)
        for name in self.vocabulary_weights:
            shapes[name] = (vocab_size, *shapes[name][1:])
        resized = copy.copy(self)
        resized._unresized = self
        resized.names = copy.copy(self.names)
        resized.names.shapes = shapes
        return resized

    def tied(self, name: str) -> list[str]:
        """Returns the weights that share this one's values, itself included.

        transformers unties those that have different values in the checkpoint.
        """
        if self._unresized:
            return self._unresized.tied(name)
        if name not in self._tied:
            group = self.names.tied[name]
            used = [member for member in group if self.is_used(member)]
            are_equal = all(torch.equal(self.read(used[0]), self.read(member)) for member in used[1:])
            for member in group:
                self._tied[member] = group if are_equal else [member]
        return self._tied[name]

    def read(self, name: str) -> Tensor:
        """Returns the model's values of a weight.

        They are on the host, in the checkpoint's shape and in the program's dtype.
        """
        if self._unresized:
            num_rows, *row_shape = self.names.shapes[name]
            kept = self._unresized.read(name)[:num_rows]
            new_rows = kept.new_full((num_rows - len(kept), *row_shape), torch.nan)
            return torch.cat((kept, new_rows))

        source = self._inputs[name]
        if source.heads:
            shards = self._read_absorbed(name)
        else:
            scales: Sequence[Tensor] = ()
            if source.int8:
                scales = self._fetch(dataclasses.replace(source, int8="scales", packed=False))
            shards = [self._decode(name, *stored) for stored in zip_longest(self._fetch(source), scales)]
        if name in self.shards:
            return self.shards[name].join(shards, self._full_shape(name))
        return shards[0]

    def _read_absorbed(self, name: str) -> list[Tensor]:
        """Rebuilds each rank's matrix from the two stacks that MLA has made of it."""
        by_side = {source.transposed: source for source in self._absorbed_inputs if source.names == (name,)}
        key_stacks = self._read_stacks(name, by_side[True])
        value_stacks = self._read_stacks(name, by_side[False])
        pairs = zip(key_stacks, value_stacks, strict=True)
        return [torch.cat((keys.mT, values), 1).flatten(0, 1) for keys, values in pairs]

    def _read_stacks(self, name: str, source: Weight) -> list[Tensor]:
        assert source.heads
        stacks = self._fetch(source)
        if source.packed:
            stacks = [unpack(stack, self._head_width(name, source.heads)) for stack in stacks]
        return [stack.cpu() for stack in stacks]

    def _decode(self, name: str, tensor: Tensor, scales: Tensor | None) -> Tensor:
        """Undoes whatever the passes did to one rank's shard: stacking, quantizing, packing and merging."""
        source = self._inputs[name]
        if source.stacked:
            return tensor[0].cpu()
        if source.quantized:
            tensor = dequantize(tensor.cpu())
        if not (source.packed or source.transposed or source.int8) and len(source.names) == 1:
            return tensor.cpu()

        stored_output_dim = -1 if source.transposed else -2
        widths = [self.local_shape(member)[stored_output_dim] for member in source.names]
        if source.packed:
            tensor = unpack(tensor, sum(widths))
        if scales is not None:
            tensor = tensor * scales[..., None]
        matrix = tensor.split(widths, -2)[source.names.index(name)]
        if source.transposed:
            matrix = matrix.mT
        return matrix.cpu()

    def has_values(self, name: str, values: Tensor) -> bool:
        """Returns whether the model's weight is `values`, or what per-channel int8 made of them.

        `values` may lack the weight's last rows.
        """
        weight = self.read(name)[: len(values)].float()
        source = self._inputs[name]
        if not source.int8:
            return torch.equal(values, weight)
        if source.transposed:
            values = values.mT
            weight = weight.mT
        half_steps = scales_of(values)[..., None] * 0.501
        return bool(((values - weight).abs() <= half_steps).all())
