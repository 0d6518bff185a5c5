"""`load`: puts the parts together."""

import math
from typing import Any

import torch

from compile_engine.compiling.build import build_program
from compile_engine.compiling.program import CompiledProgram
from compile_engine.engine import Engine
from compile_engine.errors import CompileEngineError, RequestError
from compile_engine.intake import Intake, end_tokens, sampling_defaults
from compile_engine.loop import EngineLoop
from compile_engine.metadata.plan import BLOCK_SIZE, Chunk, Score, StepPlan
from compile_engine.models.lengths import own_stage_lengths
from compile_engine.models.rotary import find_rotary_sites
from compile_engine.models.rotary_tables import RotaryTables, stage_rows
from compile_engine.models.source import ModelSource, open_model
from compile_engine.options import Options
from compile_engine.passes.inputs import RotaryTable, Target
from compile_engine.runner.memory import free_host_bytes
from compile_engine.runner.runner import Runner
from compile_engine.scheduling.block_pool import BlockPool, blocks_for
from compile_engine.scheduling.scheduler import Scheduler
from compile_engine.service import Service
from compile_engine.text.tokenizer import open_tokenizer

# Longer steps are no faster on a CPU, and keep the decoding requests waiting.
_CPU_STEP_TOKENS = 512
_SHARE_OF_FREE_MEMORY = 0.5

# Steps that write to a block that nobody holds yet. `torch.compile` compiles at the first call, and some back ends
# again where a size is 1.
_SCORE = Score(0, [0], 0)
_WARM_UP = (
    StepPlan((Chunk([0], 0, [0] * 6), Chunk([0, 0], 0, [0]), *[Chunk([0, 0], 0, [0], score=_SCORE)] * 2)),
    StepPlan((Chunk([0, 0], 0, [0], score=_SCORE),)),
    StepPlan((Chunk([0], 0, [0], score=_SCORE),)),
)


def load(model: Any, **options: Any) -> Engine:
    """Loads a Hub id, a folder or a transformers model, which is left as it was.

    When it returns, nothing is left to trace or compile. The options are listed in docs/python.md.
    """
    settings = Options.parse(options)
    device = _device(settings)
    source = open_model(model, settings.revision, settings.trust_remote_code)
    tokenizer = open_tokenizer(settings.tokenizer, source.location, settings.revision, settings.trust_remote_code)
    sites = find_rotary_sites(source.skeleton)
    lengths = _lengths(own_stage_lengths(source.config, sites), settings)
    build = build_program(source, sites, _target(source, settings, device), settings)
    num_blocks = _num_blocks(build.program, lengths[-1], settings)

    tables = RotaryTables()
    stages = stage_rows(sites, lengths, num_blocks * BLOCK_SIZE)
    spans = tuple(tables.add(rows, length) for rows, length in zip(stages, lengths, strict=True))
    build.program.bind({RotaryTable(index): table for index, table in enumerate(tables.tables)})

    intake = Intake(
        tokenizer=tokenizer,
        vocab_size=source.vocab_size,
        spans=spans,
        kv_tokens=num_blocks * BLOCK_SIZE,
        defaults=sampling_defaults(source.generation_config),
        end_tokens=end_tokens(source.generation_config, tokenizer and tokenizer.inner) or end_tokens(source.config),
    )
    pool = BlockPool(num_blocks, settings.enable_prefix_caching)
    scheduler = Scheduler(pool, settings.max_num_seqs, settings.max_num_batched_tokens or _CPU_STEP_TOKENS)
    runner = Runner(build.program, num_blocks, device)
    for plan in _WARM_UP:
        runner.run(plan)
    return Engine(Service(source.name, intake, EngineLoop(scheduler, runner), build.compiler, build.traces))


def _device(settings: Options) -> torch.device:
    if settings.device not in ("auto", "cpu"):
        raise RequestError(f"device must be 'auto' or 'cpu', not {settings.device!r}.")
    return torch.device("cpu")


def _target(source: ModelSource, settings: Options, device: torch.device) -> Target:
    weights = source.weight_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    kv = torch.float32 if settings.kv_cache_dtype == "auto" else getattr(torch, settings.kv_cache_dtype)
    return Target(device.type, torch.float32, weights, kv)


def _lengths(own: tuple[int, ...], settings: Options) -> tuple[int, ...]:
    limit = settings.max_model_len or own[-1]
    if limit > own[-1]:
        raise RequestError(f"max_model_len={limit} is more than the model's own limit of {own[-1]} tokens.")
    return (*(length for length in own if length < limit), limit)


def _num_blocks(program: CompiledProgram, length: int, settings: Options) -> int:
    block_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in program.kv_blocks)
    fitting = free_host_bytes() // block_bytes
    if settings.kv_cache_tokens is not None:
        if settings.kv_cache_tokens // BLOCK_SIZE > fitting:
            raise RequestError(
                f"kv_cache_tokens={settings.kv_cache_tokens} does not fit: free memory holds {fitting * BLOCK_SIZE}."
            )
        return blocks_for(settings.kv_cache_tokens)
    count = min(int(fitting * _SHARE_OF_FREE_MEMORY), settings.max_num_seqs * blocks_for(length))
    if not count:
        raise CompileEngineError("No memory is left for the KV pool after loading the weights.")
    return count
