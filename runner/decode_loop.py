"""Decode steps that run in C++ from token ids to sampled tokens, several in a call, on a persistent batch."""

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from compile_engine.metadata.plan import BLOCK_SIZE, Chunk, ChunkResult, StepPlan
from compile_engine.metadata.step import of_group
from compile_engine.ops.cpu.chain import Chain, DecodeBatch
from compile_engine.runner.program import SMALL_STEP, CompiledProgram, rows_at_once
from compile_engine.runner.sampler import sampler_settings


class DecodeLoop:
    """The step's record is advanced in place, and built again only for a plan that does not follow from the last."""

    def __init__(self, program: CompiledProgram, caches: Sequence[Tensor], interrupt: ctypes.c_int64) -> None:
        self._program = program
        self._caches = caches
        self._interrupt = interrupt
        self._builder = program.builder
        self._most_rows = rows_at_once(program.num_logits, program.device)
        self._batch: DecodeBatch | None = None
        self._described: list[Any] = []  # what the batch's record now stands for

    def run(self, plan: StepPlan) -> list[ChunkResult] | None:
        """Up to `plan.steps` of them. None if the plan needs more than the chain and the sampler's kernel."""
        program = self._program
        chunks = plan.chunks
        rows = len(plan.chunks)
        specs = [spec for chunk in chunks if (spec := chunk.sample) and _is_plain_decode(chunk)]
        if not program.is_one_chain or not len(specs) == rows <= self._most_rows:
            return None
        chain = program.whole_chain(self._caches)
        described = self._described
        self._described = []
        if self._batch is None or described != [chain.given, plan.adapter_rank, *map(_description, chunks)]:
            self._batch = self._new_batch(plan, chain)
        settings = [x for ahead in range(plan.steps) for spec in specs for x in sampler_settings(spec, ahead)]
        stops = [*{token for spec in specs for token in spec.params.stop_token_ids}] if plan.steps > 1 else []
        tokens, seconds = chain.decode(self._batch, settings, stops, self._interrupt)
        program.seconds += seconds
        following = (_description(c, len(tokens) // rows, t) for c, t in zip(chunks, tokens[-rows:], strict=True))
        self._described = [chain.given, plan.adapter_rank, *following]
        return [ChunkResult([(token, None) for token in tokens[row::rows]]) for row in range(rows)]

    def _new_batch(self, plan: StepPlan, chain: Chain) -> DecodeBatch:
        record = self._builder.build(plan)
        values = self._program.inputs(record, self._caches)
        names = ["token_ids", "positions", "seq_lens"]
        for group in range(self._program.num_groups):
            names += of_group("slot_mapping", group), of_group("block_tables", group)
        given = [values[number] for number in chain.given]
        return DecodeBatch(given, [*map(record.tensor, names)], BLOCK_SIZE, len(plan.chunks) <= SMALL_STEP)


def _is_plain_decode(chunk: Chunk) -> bool:
    assert chunk.sample
    if len(chunk.token_ids) != 1 or chunk.prompt_logprobs or chunk.sample.token_mask or not chunk.block_ids:
        return False
    return chunk.sample.params.is_plain and not chunk.captures and not chunk.images


def _description(chunk: Chunk, steps: int = 0, token_id: int | None = None) -> tuple[Any, ...]:
    """All of a chunk that enters the record, as it will be after so many steps, the last of which sampled this."""
    blocks = [*map(list, chunk.block_ids)]
    token_id = chunk.token_ids[0] if token_id is None else token_id
    slots = (chunk.adapter_slot, chunk.state_slot, chunk.steering_slot)
    return token_id, chunk.context_len + steps, blocks, chunk.rotary_offset, chunk.rope_shift, slots
