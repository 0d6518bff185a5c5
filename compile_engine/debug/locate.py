"""Finds the first stage, and in it the first layer, at which the engine diverges from the reference."""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple, cast

import torch
from torch import Tensor

from compile_engine.compiler.backends import NoCompiler
from compile_engine.compiler.build import ModelBundle
from compile_engine.compiler.loader import bound_program
from compile_engine.compiler.partition import partition
from compile_engine.config import EngineConfig
from compile_engine.executor.worker import Worker, on_device
from compile_engine.frontend.local import LocalClient
from compile_engine.hf.reference import Values
from compile_engine.metadata.graph_inputs import AdapterIndex, RopeCacheInput, Weight
from compile_engine.metadata.lora_weights import PackedAdapter
from compile_engine.metadata.plan import Chunk, PromptLogprobsSpec, StepPlan
from compile_engine.metadata.program_spec import ProgramSpec
from compile_engine.ops.markers import MIXER_MARKERS
from compile_engine.passes.pipeline import run_passes
from compile_engine.runner.lora_pool import LoRAPool
from compile_engine.runner.program import CompiledProgram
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
    """None if every stage is right."""
    tables = client.core.collective_rpc(Worker.rope_tensors)[0]
    usual: Sequence[float] = [0.0] * len(expected[0].hidden)
    with on_device(torch.device(bundle.target.device)):
        for stage, program in _programs(bundle, config, client, variant):
            program.bind({RopeCacheInput(index): table for index, table in enumerate(tables)})
            LoRAPool(program, 1, in_place=False).hold({1: variant.adapter} if variant.adapter else {})
            errors = replay(program, sequences, expected, variant)
            if errors.logprobs > tolerance:
                return Culprit(stage, _place(errors, usual, program.spec))
            usual = errors.hidden
            del program  # with its copy of the weights, before the next stage has one
    return None


def _place(errors: Errors, usual: Sequence[float], spec: ProgramSpec) -> str:
    places = ["before the first layer", *(f"in layer {i} ({path})" for i, path in enumerate(spec.layers))]
    for place, error, before in zip(places, errors.hidden, usual, strict=True):
        if error > _GROWTH * max(before, _NOISE):
            return place
    return "in the head"


def _programs(
    bundle: ModelBundle, config: EngineConfig, client: LocalClient, variant: ModelVariant
) -> Iterator[tuple[str, CompiledProgram]]:
    """Each stage that can run the variant: the graphs op by op, and last the engine's own compiled subgraphs."""
    bundle = dataclasses.replace(bundle, target=dataclasses.replace(bundle.target, ranks=1))
    graph = bundle.trace()
    specs_by_stage = {"the trace": partition(graph)}
    for graph_pass in bundle.passes:
        run_passes(graph, [graph_pass])
        specs_by_stage[f"the pass {graph_pass.__name__}"] = partition(graph)
    compiler = NoCompiler(bundle.target.device)
    last = None
    for stage, spec in specs_by_stage.items():
        if _can_run(spec, variant) and _computation(spec) != last:
            last = _computation(spec)
            functions = [compiler.compile(subgraph) for subgraph in spec.subgraphs]
            yield stage, bound_program(worker_config(bundle, spec, config), functions)
    if config.parallel.executor is None:
        ((culprit, own),) = client.core.collective_rpc(lambda worker: (worker.compiler.culprit, worker.program))
        yield culprit, bound_program(worker_config(bundle, own.spec, config), own.functions)


def _computation(spec: ProgramSpec) -> object:
    constants = {name: tensor.tolist() for name, tensor in spec.constants.items()}
    return spec.inputs, [subgraph.identity for subgraph in spec.subgraphs], spec.calls, constants


def _can_run(spec: ProgramSpec, variant: ModelVariant) -> bool:
    sources = [source for source, _ in spec.inputs]
    if variant.ropes[0].offset and not any(isinstance(source, RopeCacheInput) for source in sources):
        return False
    if variant.adapter is None:
        return True
    has_stacks = any(isinstance(source, Weight) and source.stacked for source in sources)
    has_sites = any(isinstance(source, AdapterIndex) for source in sources)
    return has_sites and (has_stacks or not cast(PackedAdapter, variant.adapter).shards[0].vectors)


def _has_markers(spec: ProgramSpec) -> bool:
    markers = {f"torch.ops.{op}" for op in MIXER_MARKERS}
    return any(target in markers for subgraph in spec.subgraphs for target, *_ in subgraph.ops)


def _chunks(length: int) -> list[range]:
    prefill = max(length - _DECODES, 1)
    bounds = [*range(0, prefill, _CHUNK_TOKENS), *range(prefill, length + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def _steps(lengths: Sequence[int], paged: bool) -> Iterator[list[tuple[int, range]]]:
    """For each step, the tokens of each sequence in it. A graph that is not yet paged takes one whole sequence."""
    if not paged:
        yield from ([(i, range(length))] for i, length in enumerate(lengths))
        return
    for step in zip_longest(*map(_chunks, lengths)):
        yield sorted(((i, span) for i, span in enumerate(step) if span is not None), key=lambda item: len(item[1]))


@torch.no_grad()
def replay(
    program: CompiledProgram, sequences: Sequence[Sequence[int]], expected: Sequence[Values], variant: ModelVariant
) -> Errors:
    """Runs the sequences in mixed, chunked and decode steps. The variant's adapter must be in slot 1."""
    offset = variant.ropes[0].offset
    adapters = {1: variant.adapter} if variant.adapter else {}
    slot = len(adapters)
    width = blocks_for(max(map(len, sequences)))
    groups = program.num_groups
    tables = torch.arange(len(sequences) * groups * width).view(len(sequences), groups, width)
    caches = program.new_caches(tables.numel(), len(sequences))
    hidden = [0.0] * len(expected[0].hidden)
    worst = 0.0
    for step in _steps(
        [len(sequence) for sequence in sequences], paged=bool(caches) and not _has_markers(program.spec)
    ):
        chunks = []
        for i, at in step:
            block_ids = tables[i].tolist()
            logprobs = PromptLogprobsSpec(0, at, 0)
            token_ids = sequences[i][at.start : at.stop]
            chunks.append(Chunk(token_ids, at.start, block_ids, offset, slot, prompt_logprobs=logprobs, state_slot=i))
        outputs: dict[int, Sequence[Tensor]] = {}
        metadata = program.builder.build(StepPlan(tuple(chunks), adapters))
        logits = torch.cat(list(program(metadata, caches, outputs.__setitem__).logits()))
        for layer, values in outputs.items():
            wanted = torch.cat([expected[i].hidden[layer + 1][at.start : at.stop] for i, at in step])
            # Of a subgraph's outputs, the nearest is taken for the hidden state.
            errors = [_relative_error(value, wanted) for value in values if value.numel() == wanted.numel()]
            hidden[layer + 1] = max(hidden[layer + 1], min(errors, default=0))
        wanted = torch.cat([expected[i].logprobs[at.start : at.stop] for i, at in step])
        worst = max(worst, largest(logits.cpu().log_softmax(-1, dtype=torch.float32), wanted))
    return Errors(hidden, worst)


def largest(actual: Tensor, expected: Tensor) -> float:
    """The largest difference. NaN counts as infinite."""
    return float((actual - expected).abs().where(actual != expected, 0).nan_to_num(torch.inf, torch.inf).max())


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    scale = expected.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return largest(actual.cpu().float().reshape(expected.shape) / scale, expected / scale)
