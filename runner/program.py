"""A program spec whose subgraphs are compiled and whose inputs are bound."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate, groupby, zip_longest
from typing import Any

import torch
from torch import Tensor

from compile_engine.metadata.builder import (
    BuildStep,
    MetadataBuilder,
    image_tokens,
    padded_batch,
    steering_slots,
    token_types,
)
from compile_engine.metadata.graph_inputs import (
    ImageTable,
    Input,
    KVCache,
    MetadataInput,
    StateCache,
    SteeringTable,
    Task,
)
from compile_engine.metadata.micro_batches import plan_split
from compile_engine.metadata.padding import dummy_chunk
from compile_engine.metadata.plan import StepPlan
from compile_engine.metadata.program_spec import Collective, CollectiveKind, ProgramSpec, Subgraph
from compile_engine.metadata.step import StepMetadata, upload
from compile_engine.ops.cpu.chain import Chain, Library, Link
from compile_engine.runner.communicator import Communicator
from compile_engine.runner.expert_exchange import ExpertExchange, Pending
from compile_engine.runner.memory import zeros_on

_FIXED_ROWS = 32
_ALONE = Communicator()
# Up to this many tokens, a fused kernel takes less time than starting threads for it.
SMALL_STEP = 4

# Is given each layer's number, or -1 for what comes before them, and the outputs of its subgraph.
Observer = Callable[[int, Sequence[Tensor]], Any]
SubgraphFunction = Callable[[list[Tensor]], Sequence[Tensor]]


def eager(subgraph: Subgraph, device: str) -> SubgraphFunction:
    """Op by op."""
    forward = subgraph.to_graph(device).forward
    return lambda inputs: forward(*inputs)


def rows_at_once(num_logits: int, device: torch.device) -> int:
    """A long prompt's logprobs need rows x vocabulary logits, so the LM head and the sampler take them in slices.

    On a GPU, one slice holds a full batch, which so reads the head once.
    """
    return max((1 << 24 if device.type == "cpu" else 1 << 26) // num_logits, 1)


class CompiledProgram:
    def __init__(
        self,
        spec: ProgramSpec,
        functions: Sequence[SubgraphFunction],
        device: torch.device,
        fixed_shapes: bool = False,
        communicator: Communicator = _ALONE,
        micro_batches: int = 1,
    ) -> None:
        self.spec = spec
        self.device = device
        self.communicator = communicator
        self.num_logits = spec.num_logits
        self.num_groups = len(spec.kv_groups)
        self.micro_batches = micro_batches
        self.seconds = 0.0  # spent in it so far
        self.version = 0
        self.added_tokens_index: Tensor | None = None  # the LoRA pool's; see `ForwardOutput.added_logits`
        self._fixed_shapes = fixed_shapes
        self._numbers = {source: number for number, (source, _) in enumerate(spec.inputs)}
        self._values: list[Any] = [None] * (spec.calls[-1].outputs[-1] + 1)
        self._fields = [(i, source.field) for source, i in self._numbers.items() if isinstance(source, MetadataInput)]
        self._caches = [*self._numbers_of(KVCache), *self._numbers_of(StateCache)]
        self.use(functions)
        self.image_tables(2)

    def use(self, functions: Sequence[SubgraphFunction]) -> None:
        """One for each subgraph."""
        spec = self.spec
        self.functions = functions
        last_use = {number: call for call in spec.calls for number in call.inputs if number >= len(spec.inputs)}
        for hook_point in spec.hook_points:
            last_use.pop(hook_point.value, None)
        dead = [[number for number in call.inputs if last_use.get(number) is call] for call in spec.calls]
        self._calls = [(functions[call.subgraph], call, dead[i]) for i, call in enumerate(spec.calls)]
        self._chained: tuple[Sequence[Tensor], list[Any]] | None = None  # the caches that it holds, and the route
        self._whole: tuple[Sequence[Tensor], Chain] | None = None
        self.is_one_chain = spec.runs_as_one_chain and all(isinstance(function, Library) for function in functions)
        vars(self).pop("_pooling", None)

    @property
    def builder(self) -> MetadataBuilder:
        used: list[BuildStep] = [x for x in (token_types, steering_slots) if MetadataInput(x.__name__) in self._numbers]
        if self.spec.images.tables:
            used.append(partial(image_tokens, self.spec.images.rope_axes))
        return MetadataBuilder(self.device, self.num_groups, [token_types, padded_batch] if self.spec.padded else used)

    def _numbers_of(self, kind: type[KVCache | StateCache]) -> list[int]:
        return [number for source, number in self._numbers.items() if isinstance(source, kind)]

    def entries(self, kind: type[KVCache | StateCache]) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of one block of each KV cache, or of one slot of each state cache."""
        specs = [self.spec.inputs[number][1] for number in self._numbers_of(kind)]
        return [(tuple(map(int, spec.shape[1:])), spec.torch_dtype) for spec in specs]

    def new_caches(self, num_blocks: int, num_slots: int) -> list[Tensor]:
        """What a call takes: the KV caches, and then the state caches."""
        kv = [zeros_on(self.device, (num_blocks, *shape), dtype) for shape, dtype in self.entries(KVCache)]
        slots = max(num_slots, 2)  # torch.compile would compile again for a size of 1
        return kv + [zeros_on(self.device, (slots, *shape), dtype, True) for shape, dtype in self.entries(StateCache)]

    def new_steering_tables(self, slots: int) -> list[Tensor]:
        """One for each hook point, for so many steered sequences."""
        specs = {source: spec for source, spec in self.spec.inputs if isinstance(source, SteeringTable)}
        tables = {key: zeros_on(self.device, (slots + 1, int(x.shape[1])), x.torch_dtype) for key, x in specs.items()}
        self.bind(tables)
        return list(tables.values())

    def image_tables(self, rows: int) -> list[Tensor]:
        """With at least so many rows. They grow with the first images, so text alone takes no memory."""
        sources = [ImageTable(index) for index in range(self.spec.images.tables)]
        for source in sources:
            if self.bound(source) is None or len(self.bound(source)) < rows:
                spec = self.spec.inputs[self.number(source)][1]
                shape = (2 ** (rows - 1).bit_length(), int(spec.shape[1]))
                self.bind({source: zeros_on(self.device, shape, spec.torch_dtype)})
        return [*map(self.bound, sources)]

    def bind(self, tensors: Mapping[Any, Tensor]) -> None:
        """Sets inputs that last from step to step. Those that the program does not have are skipped."""
        for source, tensor in tensors.items():
            if source in self._numbers and self.bound(source) is not tensor:
                self._values[self._numbers[source]] = tensor
                self.version += 1
                self._chained = self._whole = None

    def number(self, source: Input) -> int:
        return self._numbers[source]

    def bound(self, source: Input) -> Tensor:
        return self._values[self._numbers[source]]

    def __call__(
        self,
        metadata: StepMetadata,
        caches: Sequence[Tensor],
        observer: Observer | None = None,
        rank_tokens: Sequence[Sequence[int]] = (),
    ) -> "ForwardOutput":
        """See `StepPlan.rank_tokens`."""
        started = time.perf_counter()
        values = self.inputs(metadata, caches)
        by_rank = rank_tokens or [self._split(metadata)] * self.communicator.world_size
        sizes = [size for size in by_rank[self.communicator.rank] if size]
        batches = [self.inputs(batch, caches) for batch in metadata.split(sizes)] if sizes[1:] else [values]
        dummies = [self.inputs(self._dummy(metadata), caches) for _ in by_rank[0][len(sizes) :]]
        # Micro-batches overlap one batch's collective with the next one's compute. Each is always ahead of the next,
        # which finds the earlier keys and state in the caches.
        route = self._calls[:-1] if observer else self._route(caches)
        parts = zip((*batches, *dummies), zip(*by_rank, strict=True), strict=True)
        for _ in zip_longest(*(self._layers(route, batch, tokens, observer) for batch, tokens in parts)):
            pass
        if batches[1:]:
            self._join(batches, values)
        self.seconds += time.perf_counter() - started
        return ForwardOutput(self, metadata, values)

    def _split(self, metadata: StepMetadata) -> Sequence[int]:
        """Where all ranks have the same step."""
        if self.micro_batches == 1 or self.spec.padded:
            return (metadata.num_tokens,)
        is_causal = not self.spec.bidirectional and not self.spec.images.has_spans
        return plan_split(metadata.query_lens, self.micro_batches, along_sequence=is_causal)

    def _dummy(self, metadata: StepMetadata) -> StepMetadata:
        """Its experts still compute the other ranks' tokens, with their adapters."""
        record = self.builder.build(StepPlan((dummy_chunk(1),)))
        return dataclasses.replace(record, adapter_rank=metadata.adapter_rank, num_adapters=metadata.num_adapters)

    def inputs(self, metadata: StepMetadata, caches: Sequence[Tensor]) -> list[Any]:
        values = self._values.copy()
        for number, field in self._fields:
            values[number] = metadata.tensor(field)
        for number, cache in zip(self._caches, caches, strict=True):
            values[number] = cache
        return values

    def _route(self, caches: Sequence[Tensor]) -> list[Any]:
        """The calls before the LM head, with each run of AOTInductor's as one chain."""
        if self._chained is None or self._chained[0] is not caches:
            route: list[Any] = []
            runs = groupby(self._calls[:-1], lambda item: isinstance(item[0], Library) and not item[1].collective)
            for chainable, calls in runs:
                route += [self._chain(calls, caches)] if chainable else calls
            self._chained = caches, route
        return self._chained[1]

    def whole_chain(self, caches: Sequence[Tensor]) -> Chain:
        """From token ids to logits, if `is_one_chain`. Any `bind` makes a new one."""
        if self._whole is None or self._whole[0] is not caches:
            self._whole = caches, self._chain(self._calls, caches)
        return self._whole[1]

    def _chain(self, calls: Iterable[Any], caches: Sequence[Tensor]) -> Chain:
        lasting = {number: value for number, value in enumerate(self._values) if value is not None}
        lasting |= zip(self._caches, caches, strict=True)
        return Chain([Link(code, call.inputs, call.outputs, dead) for code, call, dead in calls], lasting)

    def _layers(
        self, route: list[Any], values: list[Any], tokens: Sequence[int], observer: Observer | None
    ) -> Iterator[None]:
        """Pauses wherever it would wait for the other ranks. `tokens` has each one's count in this micro-batch."""
        exchange = ExpertExchange(self.communicator, [max(count, 1) for count in tokens])
        for entry in route:
            if isinstance(entry, Chain):
                entry.run(values, max(tokens) <= SMALL_STEP)
                continue
            function, call, dead = entry
            outputs = function([values[number] for number in call.inputs])
            for number, output in zip(call.outputs, outputs, strict=True):
                values[number] = output
            for number in dead:
                values[number] = None
            if call.collective:
                wait = self._start(call.collective, [values[number] for number in call.collective.values], exchange)
                yield
                for number, result in zip(call.collective.values, wait(), strict=True):
                    values[number] = result
            if observer:
                observer(-1 if call.layer is None else call.layer, outputs)

    def _start(self, collective: Collective, tensors: list[Tensor], exchange: ExpertExchange) -> Pending:
        if collective.kind == CollectiveKind.DISPATCH:
            return exchange.dispatch(tensors, collective.experts_per_rank)
        if collective.kind == CollectiveKind.COMBINE:
            return exchange.combine(*tensors)
        wait = self.communicator.all_reduce(*tensors)
        return lambda: (wait(), tensors)[1]

    def _join(self, batches: Sequence[list[Any]], values: list[Any]) -> None:
        """Gives `values` what the layers have left for the LM head."""
        head = self.spec.calls[-1]
        specs = dict(zip(head.inputs, self.spec.subgraphs[head.subgraph].inputs, strict=True))
        specs |= zip(self.spec.pooling_inputs, self.spec.pooling.inputs if self.spec.pooling else (), strict=True)
        for _, number, shape in self.spec.hook_points:
            if number not in specs:
                values[number] = torch.cat([batch[number].reshape(-1, *shape) for batch in batches])
        for number, spec in specs.items():
            if number >= len(self.spec.inputs):
                pieces = [batch[number] for batch in batches]
                values[number] = torch.cat(pieces, spec.shape.index("tokens")) if "tokens" in spec.shape else pieces[0]

    @cached_property
    def _pooling(self) -> tuple[SubgraphFunction, Sequence[int]]:
        """What a decoder does between its last layer and its LM head is a few ops, not worth compiling."""
        if self.spec.pooling is None:
            return self._calls[-1][0], self._calls[-1][1].inputs
        return eager(self.spec.pooling, str(self.device)), self.spec.pooling_inputs

    def run_head(self, values: list[Any], rows: Tensor | None, hidden: bool = False) -> Tensor:
        """What follows the last layer, on these rows."""
        started = time.perf_counter()
        (function, call, _) = self._calls[-1]
        function, inputs = self._pooling if hidden else (function, call.inputs)
        selects = MetadataInput("logit_rows") in self._numbers  # or else select_logit_rows has not run
        if selects:
            values[self._numbers[MetadataInput("logit_rows")]] = rows
        result = function([values[number] for number in inputs])[0]
        if self.spec.is_tensor_parallel and self.spec.task == Task.GENERATE and not hidden:
            result = self.communicator.all_gather(result)[:, : self.num_logits]
        self.seconds += time.perf_counter() - started
        return result if selects or rows is None else result[rows]

    def head_batches(self, values: list[Any], rows: Tensor, tokens: int, hidden: bool) -> Iterator[Tensor]:
        count = min(tokens, _FIXED_ROWS) if self._fixed_shapes else rows_at_once(self.num_logits, self.device)
        for start in range(0, len(rows), count):
            some = rows if len(rows) <= count else rows[start : start + count].clone()
            if self._fixed_shapes:
                yield self.run_head(values, torch.nn.functional.pad(some, (0, count - len(some))), hidden)[: len(some)]
            else:
                yield self.run_head(values, some, hidden)


class ForwardOutput:
    """The state of a step after its last layer."""

    def __init__(self, program: CompiledProgram, metadata: StepMetadata, values: list[Any]) -> None:
        self._program = program
        self._metadata = metadata
        self._values = values

    def logits(self) -> Iterator[Tensor]:
        return self._program.head_batches(
            self._values, self._metadata.logit_rows, self._metadata.num_tokens, hidden=False
        )

    def activations(self) -> list[Tensor]:
        """Each hook point's, with a row for each token."""
        return [self._values[number].reshape(-1, *shape) for _, number, shape in self._program.spec.hook_points]

    def added_logits(self, which: Sequence[int], count: int) -> Tensor:
        """Of the first `count` tokens that adapters add, for some of the rows that `logits` has.

        The LM head runs again, with the added rows in the place of its first. So whatever the model does around its
        matmul, such as scaling or soft-capping, applies to them too.
        """
        program = self._program
        values = self._values.copy()
        assert program.spec.head_site
        values[program.number(program.spec.head_site)] = program.added_tokens_index
        rows = upload([self._metadata.host_logit_rows[i] for i in which], torch.int64, program.device)
        batches = program.head_batches(values, rows, self._metadata.num_tokens, hidden=False)
        return torch.cat([logits[:, :count].clone() for logits in batches])

    def hidden_states(self, pooling_rows: Mapping[int, range]) -> Sequence[Tensor]:
        program = self._program
        scores = self._program.spec.task == Task.SCORE
        if program.spec.padded:
            batch = program.run_head(self._values, None)
            return [batch[i : i + 1] if scores else batch[i, at.start : at.stop] for i, at in pooling_rows.items()]
        starts = [0, *accumulate(self._metadata.query_lens)]
        spans = [range(starts[i] + at.start, starts[i] + at.stop) for i, at in pooling_rows.items()]
        if scores:  # a classifier looks along its sequence, so it gets one at a time
            return [
                program.run_head(self._values, torch.arange(at.start, at.stop, device=program.device)) for at in spans
            ]
        rows = upload([row for span in spans for row in span], torch.int64, program.device)
        hidden = torch.cat(list(program.head_batches(self._values, rows, self._metadata.num_tokens, hidden=True)))
        return hidden.split([len(span) for span in spans])
