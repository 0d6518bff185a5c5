"""Gives a program spec the layers that its trace left out (`hf/repeats.py`), as calls of their twins' subgraphs."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from compile_engine.hf.repeats import IrregularError
from compile_engine.metadata.graph_inputs import (
    AdapterIndex,
    Constant,
    Input,
    KVCache,
    MetadataInput,
    StateCache,
    Weight,
)
from compile_engine.metadata.program_spec import Call, ProgramSpec, TensorSpec
from compile_engine.metadata.step import of_group
from compile_engine.passes.kv_groups import CacheSlot, group_layers

_OF_A_GROUP = ("slot_mapping", "block_tables")
_HIDDEN = -1  # in the place of the previous call's output


def with_repeats(spec: ProgramSpec, twins: Mapping[str, str]) -> ProgramSpec:
    """Raises IrregularError unless the traced layers of each kind have come out the same."""
    embedding, *body, head = spec.calls
    if [call.layer for call in body] != list(range(len(spec.layers))) or not set(spec.layers) <= twins.keys():
        raise IrregularError("a layer is not one subgraph")
    calls, templates, previous = dict(zip(spec.layers, body, strict=True)), dict[str, list[Any]](), embedding
    for path, call in calls.items():
        hidden = [number for number in call.inputs if number in previous.outputs and previous is not embedding]
        own = [_HIDDEN if number in hidden else _value(spec, number, path, twins[path]) for number in call.inputs]
        known = templates.setdefault(twins[path], own)
        if previous is not embedding and twins[path] == spec.layers[0]:  # the very first layer's is the embedding's
            known = [_HIDDEN if a == _HIDDEN and b in embedding.outputs else b for a, b in zip(own, known, strict=True)]
            templates[twins[path]] = known
        is_twin = call.subgraph == calls[twins[path]].subgraph and _general(spec, known) == _general(spec, own)
        if not is_twin or len(call.outputs) != 1:
            raise IrregularError(f"{path} differs from {twins[path]}")
        previous = call
    later = [*(number for own in templates.values() for number in own), *head.inputs, *spec.pooling_inputs]
    if any(call.outputs[0] in later for call in body[:-1]):
        raise IrregularError("a layer's result goes further than the next")
    return _Builder(spec, twins, calls, templates).build()


def _value(spec: ProgramSpec, number: int, path: str, twin: str) -> Input | int:
    """A program input, with the twin's names, or else the number of an earlier call's output."""
    return number if number >= len(spec.inputs) else _renamed(spec.inputs[number][0], path, twin)


def _renamed(source: Any, old: str, new: str) -> Any:
    if not isinstance(source, Weight | AdapterIndex):
        return source
    return replace(source, names=tuple(_renamed_weight(name, old, new) for name in source.names))


def _renamed_weight(name: str, old: str, new: str) -> str:
    return new + name[len(old) :] if name.startswith(f"{old}.") else name


def _general(spec: ProgramSpec, values: list[Any]) -> list[Any]:
    """Without what differs between equal layers: which caches they have, and the names of their constants."""

    def general(value: Any) -> Any:
        if isinstance(value, Constant):
            return spec.constants[value.name].dtype, spec.constants[value.name].tolist()
        if isinstance(value, MetadataInput):
            return value.field.rstrip("_0123456789")
        return type(value) if isinstance(value, KVCache | StateCache) else value

    return list(map(general, values))


class _Builder:
    def __init__(
        self, spec: ProgramSpec, twins: Mapping[str, str], calls: Mapping[str, Call], templates: Mapping[str, list[Any]]
    ) -> None:
        self._spec, self._twins, self._calls, self._templates = spec, twins, calls, templates
        self._inputs: dict[Input, TensorSpec] = {}
        self._states = itertools.count()

    def build(self) -> ProgramSpec:
        spec, (embedding, *_, last, head) = self._spec, self._spec.calls
        groups, slots = self._cache_slots()
        plan: list[tuple[Call, list[Any], tuple[Any, ...]]] = [
            (embedding, self._taken(embedding.inputs), embedding.outputs)
        ]
        for layer, (path, twin) in enumerate(self._twins.items()):
            call = replace(self._calls[twin], layer=layer)
            pairs = zip(self._templates[twin], call.inputs, strict=True)
            hidden = plan[-1][2][0] if layer else None
            inputs = [(hidden or n) if x == _HIDDEN else self._own(x, n, path, slots.get(path)) for x, n in pairs]
            plan.append((call, inputs, last.outputs if layer == len(self._twins) - 1 else (path,)))
        plan.append((head, self._taken(head.inputs), head.outputs))
        pooling = self._taken(spec.pooling_inputs)
        numbers = {value: i for i, value in enumerate([*self._inputs, *(x for _, _, made in plan for x in made)])}
        calls = [
            replace(call, inputs=tuple(numbers[x] for x in taken), outputs=tuple(numbers[x] for x in made))
            for call, taken, made in plan
        ]
        fixed = {_renamed_weight(name, twin, path) for name in spec.fixed_weights for path, twin in self._twins.items()}
        return replace(
            spec,
            inputs=tuple(self._inputs.items()),
            calls=tuple(calls),
            fixed_weights=tuple(sorted(fixed)),
            layers=tuple(self._twins),
            kv_groups=groups,
            pooling_inputs=tuple(numbers[x] for x in pooling),
        )

    def _cache_slots(self) -> tuple[tuple[Any, ...], dict[str, CacheSlot]]:
        """As `paged_attention` assigns them."""
        groups, masks = self._spec.kv_groups, dict[str, Any]()
        tables = {MetadataInput(of_group("block_tables", group)): mask for group, mask in enumerate(groups)}
        for path, twin in self._twins.items():
            caches = {value.index // 2 for value in self._templates[twin] if isinstance(value, KVCache)}
            if len(caches) > 1 or self._spec.bidirectional:
                raise IrregularError(f"{twin} has several attentions")
            for value in tables.keys() & self._templates[twin]:
                masks[path] = tables[value]
        if len(groups) == 1:
            return groups, {path: CacheSlot(0, number) for number, path in enumerate(masks)}
        found, slots = group_layers(list(masks.values()), [None] * len(masks))
        return tuple(found), dict(zip(masks, slots, strict=True))

    def _taken(self, numbers: tuple[int, ...]) -> list[Any]:
        return [self._own(_value(self._spec, number, "", ""), number, "", None) for number in numbers]

    def _own(self, value: Any, number: int, path: str, slot: CacheSlot | None) -> Any:
        """The layer's version of its twin's input of this number."""
        if isinstance(value, int):
            return value
        if isinstance(value, StateCache):
            value = StateCache(next(self._states))
        elif isinstance(value, KVCache) and slot:
            value = KVCache(2 * slot.cache + value.index % 2)
        elif isinstance(value, MetadataInput) and value.field.startswith(_OF_A_GROUP) and slot:
            value = MetadataInput(of_group(value.field.rstrip("_0123456789"), slot.group))
        elif path:
            value = _renamed(value, self._twins[path], path)
        self._inputs.setdefault(value, self._spec.inputs[number][1])
        return value


def computes_the_same(a: ProgramSpec, b: ProgramSpec) -> bool:
    def computation(spec: ProgramSpec) -> list[Any]:
        inputs = len(spec.inputs)
        values = [[spec.inputs[n][0] if n < inputs else n - inputs for n in call.inputs] for call in spec.calls]
        named = [[_general(spec, [x]) if isinstance(x, Constant) else x for x in own] for own in values]
        return [spec.kv_groups, [spec.subgraphs[call.subgraph].identity for call in spec.calls], named]

    return computation(a) == computation(b)
