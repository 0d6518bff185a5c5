"""Any split of a step, joined again, is the whole step."""

import random
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compile_engine.metadata.builder import MetadataBuilder
from compile_engine.metadata.micro_batches import near_equal, plan_split
from compile_engine.metadata.plan import Chunk, PromptLogprobsSpec, SampleSpec, StepPlan
from compile_engine.sampling_params import SamplingParams
from compile_engine.scheduler.block_pool import blocks_for

PER_TOKEN = ("token_ids", "positions", "rotary_offsets", "adapter_slots", "slot_mapping")
BUILDER = MetadataBuilder(torch.device("cpu"), 2, ["token_types"])
PREFILLS = st.lists(st.integers(2, 900), min_size=1, max_size=12) | st.integers(1000, 3000).map(lambda each: [each])


def random_step(lengths, seed):
    chance, chunks = random.Random(seed), []
    for length in lengths:
        context, first = chance.choice([0, 16, 37]), chance.randrange(length)
        blocks = chance.sample(range(10**5), 2 * blocks_for(context + length))
        prompt_logprobs = chance.choice([None, PromptLogprobsSpec(first, [0] * chance.randrange(length - first), 0)])
        sample_spec = chance.choice([None, SampleSpec(SamplingParams(), 0, [0], 1)])
        ids, types = (chance.choices(range(size), k=length) for size in (99, 2))
        variant = (chance.randrange(999), chance.randrange(4))
        chunks.append(
            Chunk(
                ids,
                context,
                [blocks[::2], blocks[1::2]],
                *variant,
                len(chunks),
                sample_spec,
                prompt_logprobs,
                token_types=types,
            )
        )
    return BUILDER.build(StepPlan(tuple(chunks)))


def by_token(step, name):
    return step.tensors[name].repeat_interleave(torch.tensor(step.layout.query_lens), 0)


@given(PREFILLS, st.integers(1, 8), st.integers(0, 99), st.booleans())
def test_the_micro_batches_join_to_the_whole(lengths, count, seed, planned):
    whole, total = random_step(lengths, seed), sum(lengths)
    cuts = sorted({0, total, *random.Random(seed).choices(range(total), k=count)})
    sizes = plan_split(lengths, count) if planned else torch.tensor(cuts).diff().tolist()
    parts, starts = whole.split(sizes), list(accumulate(sizes, initial=0))
    for name in (*PER_TOKEN, "slot_mapping_1", "token_types"):
        assert torch.equal(torch.cat([each.tensors[name] for each in parts]), whole.tensors[name])
    for name in ("block_tables", "block_tables_1"):
        assert torch.equal(torch.cat([by_token(each, name) for each in parts]), by_token(whole, name))
    rows = [each.logit_rows + start for each, start in zip(parts, starts, strict=False)]
    assert torch.equal(torch.cat(rows), whole.logit_rows)
    for part in parts:
        assert part.query_starts.tolist() == list(accumulate(part.layout.query_lens, initial=0))
        assert part.logit_rows.tolist() == list(part.layout.logit_rows)
        # Each sequence ends at its last token of this micro-batch, and all before its first is context.
        assert torch.equal(part.seq_lens, part.positions[part.query_starts[1:] - 1] + 1)
        assert part.positions[part.query_starts[:-1]].tolist() == list(part.layout.context_lens)


@given(PREFILLS, st.integers(1, 8))
def test_a_plan_splits_by_request_or_along_one_sequence(lengths, count):
    sizes = plan_split(lengths, count)
    assert sum(sizes) == sum(lengths)
    if sum(lengths) < 1024:
        assert len(sizes) == 1
    elif len(lengths) == 1:
        assert len(sizes) == count and max(sizes) - min(sizes) <= 1
    else:
        assert len(sizes) == min(count, len(lengths)) and set(accumulate(sizes)) <= set(accumulate(lengths))
    assert plan_split([1, *lengths], count) == (sum(lengths) + 1,), "a step with a decode stays whole"


@pytest.mark.parametrize(
    ("lengths", "count", "sizes"),
    [
        ([100] * 11, 4, (300, 300, 300, 200)),
        ([1023], 4, (1023,)),
        ([1024], 3, (342, 341, 341)),
        ([5000, 2], 4, (5000, 2)),
        ([900, 300, 300, 300], 2, (900, 900)),
    ],
)
def test_plans(lengths, count, sizes):
    assert plan_split(lengths, count) == sizes
    assert near_equal(11, 4) == (3, 3, 3, 2)


def test_an_encoders_text_stays_whole():
    assert plan_split([2000], 2, along_sequence=False) == (2000,)


def test_splitting_waits_for_no_device():
    """The meta device has no values to wait for."""
    plan = StepPlan((Chunk([0] * 1100, 32, [range(71)], sample=SampleSpec(SamplingParams(), 0, [0], 1)),))
    first, second = MetadataBuilder(torch.device("meta")).build(plan).split((550, 550))
    assert (first.layout.context_lens, second.layout.context_lens, second.layout.logit_rows) == ((32,), (582,), (549,))
    assert second.seq_lens.is_meta and second.counts.tolist() == [0, 550, 0, 0]
