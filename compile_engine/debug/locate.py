"""`locate` finds the first stage, and in it the first layer, at which the engine diverges from the reference."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple, cast

import torch
from torch import Tensor

from compile_engine.compiler.backends import NoCompiler
from compile_engine.compiler.build import ModelBundle
from compile_engine.compiler.loader import bind_model
from compile_engine.compiler.partition import partition
from compile_engine.config import EngineConfig
from compile_engine.executor.worker import Worker, on_device
from compile_engine.frontend.local import LocalClient
from compile_engine.hf.reference import Values
from compile_engine.metadata.graph_inputs import AdapterIndex, RopeCacheInput, Weight
from compile_engine.metadata.lora_weights import PackedAdapter
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.metadata.plan import Chunk, PromptLogprobsSpec, StepPlan
from compile_engine.ops.markers import MIXER_MARKERS
from compile_engine.passes.pipeline import run_passes
from compile_engine.runner.forward import forward
from compile_engine.runner.lora_pool import LoRAPool
from compile_engine.runner.model import CompiledModel
from compile_engine.scheduler.block_pool import blocks_for
from compile_engine.scheduler.sequence import ModelVariant
from compile_engine.startup.cold_start import worker_config

# A layer has diverged once its error is this many times what it was in the last stage that was right.
_GROWTH = 20
_NOISE = 1e-6
_CHUNK_TOKENS = 40
_DECODES = 6


class Errors(NamedTuple):
    hidden: list[float]  # for each of Values.hidden, relative to the size of the token's row
    logprobs: float


class Culprit(NamedTuple):
    stage: str
    place: str


def locate(
    bundle: ModelBundle,
    config: EngineConfig,
    client: LocalClient,
    variant: ModelVariant,
    sequences: Sequence[Sequence[int]],
    expected: Sequence[Values],
    tolerance: float,
) -> Culprit | None:
    """Returns where the engine first diverges, or None if every stage is right."""
    rope_tables = client.thread.collective_rpc(Worker.rope_tensors)[0]
    usual_errors: Sequence[float] = [0.0] * len(expected[0].hidden)
    with on_device(torch.device(bundle.target.device)):
        for stage, model in _models(bundle, config, client, variant):
            model.bind_rope_tables(rope_tables)
            LoRAPool(model, 1, in_place=False).hold({1: variant.adapter} if variant.adapter else {})
            errors = replay(model, sequences, expected, variant)
            if errors.logprobs > tolerance:
                return Culprit(stage, _place(errors, usual_errors, model.spec))
            usual_errors = errors.hidden
            del model  # with its copy of the weights, before the next stage has one
    return None


def _place(errors: Errors, usual: Sequence[float], spec: ModelSpec) -> str:
    places = ["before the first layer", *(f"in layer {i} ({path})" for i, path in enumerate(spec.layers))]
    for place, error, before in zip(places, errors.hidden, usual, strict=True):
        if error > _GROWTH * max(before, _NOISE):
            return place
    return "in the head"


def _models(
    bundle: ModelBundle, config: EngineConfig, client: LocalClient, variant: ModelVariant
) -> Iterator[tuple[str, CompiledModel]]:
    """Yields each stage that can run the variant: the graphs op by op, and last the engine's compiled subgraphs."""
    bundle = dataclasses.replace(bundle, target=dataclasses.replace(bundle.target, ranks=1))
    graph = bundle.trace()
    specs_by_stage = {"the trace": partition(graph)}
    for graph_pass in bundle.passes:
        run_passes(graph, [graph_pass])
        specs_by_stage[f"the pass {graph_pass.__name__}"] = partition(graph)
    compiler = NoCompiler(bundle.target.device)
    last_computation = None
    for stage, spec in specs_by_stage.items():
        if _can_run(spec, variant) and _computation(spec) != last_computation:
            last_computation = _computation(spec)
            functions = [compiler.compile(subgraph) for subgraph in spec.subgraphs]
            yield stage, bind_model(worker_config(bundle, spec, config), functions)
    if config.parallel.executor is None:
        ((stage, served),) = client.thread.collective_rpc(lambda worker: (worker.compiler.culprit, worker.model))
        yield stage, bind_model(worker_config(bundle, served.spec, config), served.functions)


def _computation(spec: ModelSpec) -> object:
    constants = {name: tensor.tolist() for name, tensor in spec.constants.items()}
    return spec.inputs, [subgraph.identity for subgraph in spec.subgraphs], spec.calls, constants


def _can_run(spec: ModelSpec, variant: ModelVariant) -> bool:
    sources = [source for source, _ in spec.inputs]
    if variant.ropes[0].offset and not any(isinstance(source, RopeCacheInput) for source in sources):
        return False
    if variant.adapter is None:
        return True
    has_stacks = any(isinstance(source, Weight) and source.stacked for source in sources)
    has_sites = any(isinstance(source, AdapterIndex) for source in sources)
    return has_sites and (has_stacks or not cast(PackedAdapter, variant.adapter).shards[0].vectors)


def _has_markers(spec: ModelSpec) -> bool:
    markers = {f"torch.ops.{op}" for op in MIXER_MARKERS}
    return any(target in markers for subgraph in spec.subgraphs for target, *_ in subgraph.ops)


def _chunks(length: int) -> list[range]:
    """Divides a sequence into some prefill chunks, and then some decodes."""
    prefill_len = max(length - _DECODES, 1)
    bounds = [*range(0, prefill_len, _CHUNK_TOKENS), *range(prefill_len, length + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def _steps(lengths: Sequence[int], paged: bool) -> Iterator[dict[int, range]]:
    """Yields each step's tokens, by sequence. A graph that is not yet paged takes one whole sequence at a time."""
    if not paged:
        for index, length in enumerate(lengths):
            yield {index: range(length)}
        return
    for spans in zip_longest(*map(_chunks, lengths)):
        present = [(index, span) for index, span in enumerate(spans) if span is not None]
        yield dict(sorted(present, key=lambda item: len(item[1])))


@torch.no_grad()
def replay(
    model: CompiledModel, sequences: Sequence[Sequence[int]], expected: Sequence[Values], variant: ModelVariant
) -> Errors:
    """Runs the sequences in mixed, chunked and decode steps. The variant's adapter must be in slot 1."""
    adapters = {1: variant.adapter} if variant.adapter else {}
    lengths = [len(sequence) for sequence in sequences]
    tables_shape = (len(sequences), len(model.spec.kv_groups), blocks_for(max(lengths)))
    tables = torch.arange(math.prod(tables_shape)).view(tables_shape)
    kv_caches, states, _ = model.bind_new_caches(tables.numel(), len(sequences))
    caches = [*kv_caches, *states]

    hidden_errors = [0.0] * len(expected[0].hidden)
    logprob_error = 0.0
    for spans in _steps(lengths, paged=bool(caches) and not _has_markers(model.spec)):
        chunks = tuple(
            Chunk(
                token_ids=sequences[index][span.start : span.stop],
                context_len=span.start,
                block_ids=tables[index].tolist(),
                rotary_offset=variant.ropes[0].offset,
                adapter_slot=1 if adapters else 0,
                state_slot=index,
                prompt_logprobs=PromptLogprobsSpec(first_row=0, token_ids=span, num_top=0),
            )
            for index, span in spans.items()
        )
        outputs_by_layer: dict[int, Sequence[Tensor]] = {}
        step = model.builder.build(StepPlan(chunks, adapters))
        logits = torch.cat(list(forward(model, step, observer=outputs_by_layer.__setitem__).logits()))
        for layer, outputs in outputs_by_layer.items():
            wanted = _rows([values.hidden[layer + 1] for values in expected], spans)
            # Of a subgraph's outputs, the nearest is taken for the hidden state.
            errors = [_relative_error(output, wanted) for output in outputs if output.numel() == wanted.numel()]
            hidden_errors[layer + 1] = max(hidden_errors[layer + 1], min(errors, default=0))
        logprobs = logits.cpu().log_softmax(-1, dtype=torch.float32)
        wanted = _rows([values.logprobs for values in expected], spans)
        logprob_error = max(logprob_error, largest(logprobs, wanted))
    return Errors(hidden_errors, logprob_error)


def _rows(by_sequence: Sequence[Tensor], spans: Mapping[int, range]) -> Tensor:
    return torch.cat([by_sequence[index][span.start : span.stop] for index, span in spans.items()])


def largest(actual: Tensor, expected: Tensor) -> float:
    """Returns the largest difference. NaN counts as infinite."""
    differences = (actual - expected).abs().where(actual != expected, 0)
    return float(differences.nan_to_num(torch.inf, torch.inf).max())


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    scale = expected.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return largest(actual.cpu().float().reshape(expected.shape) / scale, expected / scale)
