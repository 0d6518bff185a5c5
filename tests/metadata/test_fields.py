"""A field that is declared is built, split, padded, staged and advanced. One that is not is an error."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compile_engine.metadata import builder, fields
from compile_engine.metadata.builder import MetadataBuilder, PersistentBatch
from compile_engine.metadata.fields import Advance, Axis, StepField
from compile_engine.metadata.graph_inputs import MetadataInput
from compile_engine.metadata.padding import FixedShapes, GraphShape
from compile_engine.metadata.plan import BLOCK_SIZE, SAMPLED_LATER, Chunk, StepPlan
from compile_engine.metadata.step import DeviceBuffer

CPU = torch.device("cpu")


@pytest.fixture
def declare(monkeypatch):
    """Adds a float field for each sequence, which borrows the chunks' `rope_shift` as its source."""

    def add(**changes):
        settings = {"advance": Advance.KEEP, "dtype": np.float32, "pad": 0.5, "source": "rope_shift"} | changes
        declared = (*fields.FIELDS, StepField("weights", Axis.SEQUENCES, **settings))
        monkeypatch.setattr(fields, "FIELDS", declared)
        monkeypatch.setattr(builder, "FIELDS", declared)
        return MetadataBuilder(CPU, wanted=["weights"])

    yield add
    fields.field_named.cache_clear()


def plan_of(lengths, weights, context_len=0):
    chunks = [
        Chunk([7] * length, context_len, [range(8)], sample=SAMPLED_LATER, rope_shift=weight, allocation_id=number)
        for number, (length, weight) in enumerate(zip(lengths, weights, strict=True), 1)
    ]
    return StepPlan(tuple(chunks))


def test_a_new_field_splits_by_sequence(declare):
    parts = declare().build(plan_of([4, 6], [100, 200])).split([4, 3, 3])
    assert [part.weights.tolist() for part in parts] == [[100], [200], [200]]


def test_a_new_field_keeps_its_dtype_and_gets_its_own_padding(declare):
    step = declare().arrays(plan_of([1, 1], [0.75, 0.25]))
    for_a_graph = GraphShape(tokens=4, sequences=4, rows=4, mixed=False, adapter_rank=0, adapters=0).pad(step)
    staged = DeviceBuffer(for_a_graph.arrays, CPU).tensors["weights"]
    assert (staged.dtype, staged.tolist()) == (torch.float32, [0.75, 0.25, 0.5, 0.5])
    fixed = FixedShapes(sizes=[8], max_sequences=2, max_length=128).pad(step)
    assert fixed.arrays["weights"].tolist() == [0.75, 0.25, 0.5]


@pytest.mark.parametrize("advance", [Advance.KEEP, Advance.REFILL])
def test_a_new_field_never_goes_stale(declare, advance):
    plan = plan_of([1, 1], [1, 2], context_len=5)
    arrays = declare(advance=advance).arrays(plan).arrays
    batch = PersistentBatch(plan, arrays, table_width=8)
    assert batch.advance(plan_of([1, 1], [1, 2], context_len=6)) is not None
    new_blocks = batch.advance(plan_of([1, 1], [1, 3], context_len=7))
    if advance == Advance.KEEP:
        assert new_blocks is None
    else:
        assert new_blocks is not None and arrays["weights"].tolist() == [1, 3]


def test_a_field_that_is_not_declared_or_not_built_is_an_error(declare):
    for use in (MetadataInput, lambda name: MetadataBuilder(CPU, wanted=[name])):
        for name in ("temperatures", "seq_lens_1"):
            with pytest.raises(KeyError, match=r"Declare it in FIELDS"):
                use(name)
    with pytest.raises(KeyError, match="weights has no source"):
        declare(source=None).build(plan_of([1], [0]))


@pytest.mark.parametrize(
    ("axis", "settings", "message"),
    [
        (Axis.SEQUENCES, {"advance": Advance.POSITION}, "cannot advance"),
        (Axis.SEQUENCES, {"advance": Advance.REFILL}, "needs a source"),
        (Axis.SEQUENCES, {"advance": Advance.KEEP, "source": "absent"}, "no attribute of Chunk"),
        (Axis.SEQUENCES, {"advance": Advance.KEEP, "source": "context_len"}, "changes at every step"),
        (Axis.BOUNDS, {"advance": Advance.KEEP, "source": "rope_shift"}, "per token or sequence"),
    ],
)
def test_a_declaration_that_contradicts_itself_is_an_error(axis, settings, message):
    with pytest.raises(ValueError, match=message):
        StepField("new", axis, **settings)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.integers(0, 99))
def test_an_advanced_batch_equals_one_that_is_built(context_lens, seed):
    chance, width = random.Random(seed), 5
    two_groups = MetadataBuilder(CPU, 2, ["steering_slots", "image_rows", "rope_shifts", "rope_shifts_1"])
    blocks = [[chance.sample(range(999), width) for _ in range(2)] for _ in context_lens]

    def plan_after(steps):
        chunks = []
        for row, context_len in enumerate(context_lens):
            position = context_len + steps
            held = [group[: position // BLOCK_SIZE + 1] for group in blocks[row]]
            constants = {"rotary_offset": row, "steering_slot": row, "rope_shift": -row, "allocation_id": row + 1}
            chunks.append(Chunk([chance.randrange(99)], position, held, sample=SAMPLED_LATER, **constants))
        return StepPlan(tuple(chunks))

    shapes = FixedShapes(sizes=[8], max_sequences=5, max_length=width * BLOCK_SIZE)
    first = plan_after(0)
    arrays = shapes.pad(two_groups.arrays(first)).arrays
    batch = PersistentBatch(first, arrays, width)
    for steps in range(1, 20):
        plan = plan_after(steps)
        assert batch.advance(plan) is not None
        for name, expected in shapes.pad(two_groups.arrays(plan)).arrays.items():
            assert arrays[name].tolist() == expected.tolist(), name
    readmitted = plan_after(20).chunks
    assert batch.advance(StepPlan((readmitted[0]._replace(allocation_id=99), *readmitted[1:]))) is None
    assert batch.advance(plan_after(21)) is None
