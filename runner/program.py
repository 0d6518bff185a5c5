"""A compiled program runs its calls on named input tensors and the weight store, and gives named output tensors."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from compile_engine.metadata.graph_inputs import Input
from compile_engine.metadata.model_spec import Call, Collective, ProgramSpec, Subgraph
from compile_engine.ops.cpu.chain import Chain, Library, Link
from compile_engine.runner.weight_store import WeightStore

# Up to this many tokens, a fused kernel takes less time than starting threads for it.
SMALL_STEP = 4

SubgraphFunction = Callable[[list[Tensor]], Sequence[Tensor]]
# An observer is given each layer's number, or -1 for what comes before them, and the outputs of its subgraph.
Observer = Callable[[int, Sequence[Tensor]], Any]
# A run yields each collective with its tensors, is sent their replacements, and returns the program's outputs.
Run = Generator[tuple[Collective, list[Tensor]], Sequence[Tensor], dict[str, Tensor]]


def eager(subgraph: Subgraph, device: str) -> SubgraphFunction:
    """Returns a function that runs the subgraph op by op."""
    forward = subgraph.to_graph(device).forward
    return lambda inputs: forward(*inputs)


class _CompiledCall(NamedTuple):
    function: SubgraphFunction
    call: Call
    dead: list[int]  # the values that nothing reads after it


class CompiledProgram:
    """On a CPU, consecutive calls of AOTInductor's libraries run as one chain in C++, with no Python between them."""

    def __init__(self, spec: ProgramSpec, functions: Sequence[SubgraphFunction], weights: WeightStore) -> None:
        """Takes a function for each of the model's subgraphs."""
        self.spec = spec
        self.seconds = 0.0  # spent in it so far
        self._weights = weights
        self._inputs = [(name, port.value, port.tensor.torch_dtype) for name, port in spec.inputs.items()]

        temporaries = {number for call in spec.calls for number in call.outputs}
        temporaries -= {port.value for port in spec.outputs.values()}
        last_reader = {number: call for call in spec.calls for number in call.inputs if number in temporaries}
        self._calls = []
        for call in spec.calls:
            dead = [number for number in call.inputs if last_reader.get(number) is call]
            self._calls.append(_CompiledCall(functions[call.subgraph], call, dead))
        self._route: list[Chain | _CompiledCall] = []
        weights.readers.add(self)

    def __call__(
        self,
        inputs: Mapping[str, Tensor],
        num_tokens: int,
        *,
        observer: Observer | None = None,
        substitutes: Mapping[Input, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Runs a program that has no collectives. The arguments are those of `start`."""
        started = time.perf_counter()
        try:
            next(self.start(inputs, num_tokens, observer=observer, substitutes=substitutes))
        except StopIteration as end:
            self.seconds += time.perf_counter() - started
            return end.value
        raise AssertionError("a program with collectives runs through `start`")

    def start(
        self,
        inputs: Mapping[str, Tensor],
        num_tokens: int,
        *,
        observer: Observer | None = None,
        substitutes: Mapping[Input, Tensor] | None = None,
    ) -> Run:
        """Returns a run that pauses at each collective.

        `inputs` may hold more than the program reads. `substitutes` stand in for tensors of the store, for this run.
        """
        values = {}
        for name, number, dtype in self._inputs:
            values[number] = inputs[name]
            if inputs[name].dtype != dtype:  # compiled code would read its bytes as they are
                raise TypeError(f"The program's input {name} must be {dtype}, and is {inputs[name].dtype}.")
        if substitutes:
            values |= {self._weights.number(source): tensor for source, tensor in substitutes.items()}

        stored = self._weights.by_number
        for stage in self._calls if observer or substitutes else self.route():
            if isinstance(stage, Chain):
                stage.run(values, is_small=num_tokens <= SMALL_STEP)
                continue
            function, call, dead = stage
            outputs = function([values[number] if number in values else stored[number] for number in call.inputs])
            values.update(zip(call.outputs, outputs, strict=True))
            for number in dead:
                del values[number]
            if call.collective:
                exchanged = call.collective.values
                results = yield call.collective, [values[number] for number in exchanged]
                values.update(zip(exchanged, results, strict=True))
            if observer:
                observer(-1 if call.layer is None else call.layer, outputs)
        return {name: values[port.value] for name, port in self.spec.outputs.items()}

    def route(self) -> Sequence[Chain | _CompiledCall]:
        """Returns the calls, with each run of AOTInductor's libraries as one chain."""
        if not self._route:
            route: list[Chain | _CompiledCall] = []
            for is_chainable, calls in groupby(self._calls, _is_chainable):
                if is_chainable:
                    route.append(Chain([_link(call) for call in calls], self._weights.by_number))
                else:
                    route.extend(calls)
            self._route = route
        return self._route

    def forget_tensors(self) -> None:
        self._route = []


def _is_chainable(compiled: _CompiledCall) -> bool:
    return isinstance(compiled.function, Library) and not compiled.call.collective


def _link(compiled: _CompiledCall) -> Link:
    assert isinstance(compiled.function, Library)
    call = compiled.call
    return Link(library=compiled.function, inputs=call.inputs, outputs=call.outputs, dead=compiled.dead)
