"""Random workloads, against a simulated cache in which a slot holds all that its keys would depend on."""

import dataclasses
import random
from collections import Counter
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compile_engine.metadata.builder import MetadataBuilder
from compile_engine.metadata.cache_spec import CacheSpec
from compile_engine.metadata.fields import numbered_name
from compile_engine.metadata.plan import BLOCK_SIZE, NO_BLOCK, RopeSlice, StepPlan
from compile_engine.scheduler.batch import SchedulerOutput
from compile_engine.scheduler.block_pool import blocks_for
from compile_engine.scheduler.cache_coordinator import CacheCoordinator, SequenceCache
from compile_engine.scheduler.scheduler import Scheduler
from compile_engine.scheduler.sequence import SequenceUpdate
from compile_engine.scheduler.speculation.drafter import Drafter, DraftLimits
from tests.scheduler.speculation.drafting import with_free_rows
from tests.scheduler.stepping import GROUPS, IDENTITY, SPANS, caches_of, run_step, sequence

PER_TOKEN = ("token_ids", "positions", "rotary_offsets", "adapter_slots", "slot_mapping")


def random_sequence(chance):
    # Few distinct beginnings, so that prefixes are shared.
    prompt = [chance.randrange(2)] * chance.choice([0, 16, 35, 48]) + [chance.randrange(2)] * chance.randint(1, 30)
    scored = chance.choice([None, None, 0])
    return sequence(
        prompt,
        chance.randint(0, 40),
        chance.choice([SPANS, SPANS[1:]]),
        chance.choice([None, *"abc"]),
        prompt_logprobs=scored,
    )


def snapshot(each):
    """Of a sequence's attributes, only the list of tokens could change in place."""
    return vars(each) | {"token_ids": list(each.token_ids)}


def check_metadata(step, plan):
    starts = step.query_starts.tolist()
    assert (starts[0], starts[-1]) == (0, plan.num_tokens)
    assert step.seq_lens.tolist() == [
        a + b for a, b in zip(step.layout.context_lens, step.layout.query_lens, strict=True)
    ]
    assert step.query_starts.diff().tolist() == list(step.layout.query_lens)
    assert len(set(step.slot_mapping.tolist())) == step.num_tokens
    assert step.logit_rows.tolist() == sorted(set(step.layout.logit_rows))
    for i, chunk in enumerate(plan.chunks):
        rows = slice(starts[i], starts[i + 1])
        assert step.token_ids[rows].tolist() == list(chunk.token_ids)
        assert step.positions[rows].tolist() == list(range(chunk.context_len, step.seq_lens[i]))
        assert (starts[i + 1] - 1 in step.layout.logit_rows) or not chunk.sample
    decode, prefill = step.decode, step.prefill
    assert (decode, prefill) == (step.decode, step.prefill), "the views are cached"
    assert set(decode.layout.query_lens) <= {1} and 1 not in prefill.layout.query_lens
    assert (decode.num_tokens, prefill.num_tokens) == (
        step.layout.num_decodes,
        step.num_tokens - step.layout.num_decodes,
    )
    for name in (*PER_TOKEN, "seq_lens", "block_tables"):
        assert torch.equal(torch.cat((getattr(decode, name), getattr(prefill, name))), getattr(step, name))
    assert torch.equal(torch.cat((decode.logit_rows, prefill.logit_rows + decode.num_tokens)), step.logit_rows)
    assert prefill.query_starts.diff().tolist() == list(prefill.layout.query_lens) and prefill.query_starts[0] == 0


def check_cache(cache, step, sequences, adapters, group, kind):
    """Writes the step's tokens, and then reads all that each sequence sees through its block table."""
    owners = [each for each, count in zip(sequences, step.layout.query_lens, strict=True) for _ in range(count)]
    columns = (
        step.tensors[numbered_name("slot_mapping", group)].tolist(),
        step.positions.tolist(),
        step.rotary_offsets.tolist(),
        owners,
    )
    for slot, position, offset, owner, adapter in zip(*columns, step.adapter_slots.tolist(), strict=True):
        assert position < owner.span.length
        cache[slot] = (group, offset, adapters.get(adapter), owner.token_ids[: position + 1])
    tables = step.tensors[numbered_name("block_tables", group)].tolist()
    for owner, table, context, length in zip(
        sequences, tables, step.layout.context_lens, step.seq_lens.tolist(), strict=True
    ):
        for at in range(kind.first(context), length):
            slot = table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE
            assert cache[slot] == (group, owner.span.offset, owner.variant.adapter, owner.token_ids[: at + 1])


def check_states(states, plan, step, sequences):
    """A slot holds all that its state would depend on."""
    for source, destination in plan.state_copies:
        states[destination] = states[source]
    slots = step.state_slots.tolist()
    assert len(set(slots)) == len(slots) and min(slots) >= 0
    for owner, slot, chunk in zip(sequences, slots, plan.chunks, strict=True):
        variant = (owner.span.offset, owner.variant.adapter)
        if chunk.context_len:
            held_variant, committed, taped = states[slot]
            assert (held_variant, committed + taped[: chunk.num_replayed]) == (
                variant,
                owner.token_ids[: chunk.context_len],
            )
        num_committed = len(owner.token_ids) - chunk.num_uncommitted
        states[slot] = (variant, owner.token_ids[:num_committed], owner.token_ids[num_committed:])


def guessing(scheduler, step):
    """The step's sequences, as they would be if their draft tokens were right."""
    return [
        SimpleNamespace(
            token_ids=each.token_ids[: chunk.context_len] + chunk.token_ids,
            span=scheduler.running[each].rope,
            variant=each.variant,
        )
        for each, chunk in zip(step.sequences, step.plan.chunks, strict=True)
    ]


@settings(max_examples=150)
@given(
    st.integers(0, 2**32),
    st.integers(8, 30),
    st.integers(1, 8),
    st.sampled_from([1, 7, 32, 200]),
    st.booleans(),
    st.sampled_from(GROUPS),
    st.sampled_from([(0, 0), (12, 0), (0, 1), (0, 3), (0, 20), (12, 20)]),
)
def test_no_block_is_lost_and_every_request_finishes(seed, num_blocks, max_sequences, budget, caching, groups, extras):
    num_blocks, (drafts, slots) = num_blocks * len(groups), extras
    chance, caches, states = random.Random(seed), caches_of(num_blocks, caching, groups, budget, slots), {}
    pool = caches.pool
    drafter = with_free_rows(Drafter(caches, DraftLimits(min(drafts, budget), drafts))) if drafts else None
    scheduler, builder = (
        Scheduler(caches, max_sequences, budget, 2, drafter=drafter),
        MetadataBuilder(torch.device("cpu"), len(groups)),
    )
    arriving = [random_sequence(chance) for _ in range(3 if budget == 1 else 10)]
    live, cache, scored = set(), {}, {each: [] for each in arriving}
    for _ in range(5000):
        while arriving and (not live or chance.random() < 0.5):
            live.add(arriving[-1])
            scheduler.add(arriving.pop())
        if not live:
            break
        before = [snapshot(each) for each in live]
        step = scheduler.schedule()
        assert [snapshot(each) for each in live] == before, "only update writes to a sequence"
        assert 0 < step.plan.num_tokens <= budget and len(scheduler.running) <= max_sequences
        metadata = builder.build(step.plan)
        check_metadata(metadata, step.plan)
        for group, kind in enumerate(groups):
            check_cache(cache, metadata, guessing(scheduler, step), step.plan.adapters, group, kind)
        if slots:
            check_states(states, step.plan, metadata, guessing(scheduler, step))
            assert caches.states.pool.num_held == len(scheduler.running) == slots - caches.states.pool.num_free
        assert set(step.plan.adapters) <= {1, 2}
        held = Counter(
            block for each in scheduler.running.values() for block in chain(*each.cache.block_ids) if block != NO_BLOCK
        )
        assert pool.num_held == len(held) == num_blocks - pool.num_free
        updates = []
        for each, chunk in zip(step.sequences, step.plan.chunks, strict=True):
            scored[each] += chunk.prompt_logprobs.token_ids if chunk.prompt_logprobs else []
            new = [chance.randrange(2)] if chunk.sample else []
            for draft in chunk.token_ids[len(chunk.token_ids) - len(chunk.drafts) :]:
                if draft != new[-1]:
                    break
                new.append(chance.randrange(2))
            done = len(each.token_ids) + len(new) - each.prompt_len == each.params.max_tokens
            finished = done and bool(chunk.sample or chunk.context_len + len(chunk.token_ids) == each.prompt_len)
            if finished and each.params.prompt_logprobs is not None:
                assert scored[each] == each.token_ids[1 : each.prompt_len]
            updates.append(SequenceUpdate(new, finished))
        scheduler.update(step, updates)
        for each, update in zip(step.sequences, updates, strict=True):
            if update.finished:
                live.remove(each)
            elif chance.random() < 0.005:
                scheduler.remove(each)
                live.remove(each)
    assert not (live or arriving or scheduler.running or scheduler.waiting)
    assert (pool.num_held, pool.num_free) == (0, num_blocks)


def test_the_newest_request_is_preempted_and_comes_back_first():
    scheduler = Scheduler(caches_of(2, caching=False), 8, 100)
    old, new, queued = (sequence([1] * BLOCK_SIZE, 5) for _ in range(3))
    for each in (old, new, queued):
        scheduler.add(each)
    run_step(scheduler)
    assert scheduler.schedule().sequences == (old,)
    assert (list(scheduler.waiting), scheduler.preemptions) == ([new, queued], 1)


def test_equal_prompts_in_one_step_share_their_blocks():
    scheduler = Scheduler(caches_of(100, caching=True), 8, 1000)
    for _ in range(4):
        scheduler.add(sequence(range(70), 5))
    assert scheduler.schedule().plan.num_tokens == 70 + 3 * 6
    assert scheduler.caches.pool.num_held == blocks_for(70) + 3


def test_crossing_to_the_long_rope_table_restarts_once_even_if_a_chunk_ends_on_the_line():
    scheduler = Scheduler(caches_of(100, caching=False), 8, 20)
    scheduler.add(sequence([1] * 40, 3, SPANS))
    starts = []
    for _ in range(6):
        step = run_step(scheduler)
        starts += [(chunk.context_len, chunk.rotary_offset) for chunk in step.plan.chunks]
    assert starts == [(0, 0), (20, 0), (0, 40), (20, 40), (40, 40), (41, 40)]


def test_busy_adapters_starve_neither_another_nor_the_base():
    scheduler, first_steps = Scheduler(caches_of(1000, caching=False), 64, 100, 2), {}
    for number in range(40):
        for name in ["busy", "also busy", *{5: ["rare", "rarer"], 6: [None]}.get(number, [])]:
            scheduler.add(sequence([1], 10, adapter=name))
        for each in run_step(scheduler).sequences:
            first_steps.setdefault(each.variant.adapter_key, number)
    assert first_steps == {b"busy": 0, b"also busy": 0, b"": 6, b"rare": 15, b"rarer": 15}


def test_requests_that_came_together_are_grouped_by_adapter():
    scheduler = Scheduler(caches_of(1000, caching=False), 64, 100, 2)
    for name in "abcd" * 5:
        scheduler.add(sequence([1], 1, adapter=name))
    assert [len(run_step(scheduler).sequences) for _ in range(2)] == [10, 10]


def test_the_least_recently_used_slot_is_reused():
    scheduler, slots = Scheduler(caches_of(1000, caching=False), 64, 100, 2), []
    for name in "abacab":
        scheduler.add(sequence([1], 1, adapter=name))
        slots += run_step(scheduler).plan.adapters
    assert slots == [1, 2, 1, 2, 1, 2]


def steps_to_first_tokens(first, later):
    """Of prompts of these lengths, with 64 tokens a step. The later ones come after the first step."""
    spans = (RopeSlice(b"", 0, 10**4),)
    scheduler = Scheduler(caches_of(2000, False, GROUPS[0], 64), 16, 64)
    sequences, done = [sequence([i] * length, 1, spans) for i, length in enumerate([first, *later])], {}
    scheduler.add(sequences[0])
    for number in range(1, 1000):
        step = scheduler.schedule()
        assert step.plan.num_tokens <= 64
        done |= {each: number for each, chunk in zip(step.sequences, step.plan.chunks, strict=True) if chunk.sample}
        scheduler.update(step, [SequenceUpdate(finished=each in done) for each in step.sequences])
        for each in sequences[1:] if number == 1 else ():
            scheduler.add(each)
    return [done[each] for each in sequences]


def test_a_short_prompt_overtakes_a_long_prefill_and_an_equal_one_does_not():
    assert steps_to_first_tokens(6400, [10]) == [101, 2]
    assert steps_to_first_tokens(6400, [6400]) == [100, 200]
    assert steps_to_first_tokens(6400, [6400, 10])[2] == 2
    long, *_ = steps_to_first_tokens(640, [100] * 40)
    assert long <= 20


def computed_for(scheduler, *batch):
    """How many tokens it computes until all of these have finished."""
    for each in batch:
        scheduler.add(each)
    total = 0
    while scheduler.running or scheduler.waiting:
        total += run_step(scheduler).plan.num_tokens
    return total


def recurrent_scheduler(slots=50, step_tokens=1000):
    return Scheduler(caches_of(1000, True, GROUPS[0], step_tokens, slots), 16, step_tokens)


def test_equal_prompts_wait_for_the_first_ones_checkpoint():
    assert computed_for(recurrent_scheduler(), *(sequence(range(75), 1) for _ in range(4))) == 75 + 3 * 11


def test_a_shared_prefix_gets_a_checkpoint_where_prompts_branch():
    def prompt(number):
        return sequence([*range(70), *[number] * 60], 1)

    scheduler = recurrent_scheduler()
    assert [computed_for(scheduler, prompt(number)) for number in range(4)] == [130, 130, 66, 66]
    assert computed_for(recurrent_scheduler(), *map(prompt, range(4))) == 2 * 130 + 2 * 66
    scheduler, first = recurrent_scheduler(), prompt(0)
    first.shared_len = 70
    assert [computed_for(scheduler, each) for each in (first, prompt(1))] == [130, 66]
    scheduler = recurrent_scheduler(step_tokens=32)
    assert [computed_for(scheduler, prompt(number)) for number in range(2)] == [130, 66]


def test_the_next_turn_resumes_after_the_answer_or_before_the_prompts_tail():
    scheduler, first = recurrent_scheduler(), sequence(range(66), 60)
    computed_for(scheduler, first)
    assert scheduler.caches.states.pool.num_touched == 4, "its own, two for the prompt, and one for all of the answer"
    assert computed_for(scheduler, sequence([*first.token_ids, 9, 9], 1)) == 128 - 112
    assert computed_for(scheduler, sequence([*range(62), *[9] * 20], 1)) == 82 - 48


def test_short_checkpoints_are_few_and_give_way_to_each_other_but_not_the_long_or_the_shared():
    scheduler = Scheduler(caches_of(1000, True, GROUPS[0], 1000, 200, max_short_checkpoints=4), 16, 1000)
    long_rope = (RopeSlice(b"long", 0, 1000),)
    computed_for(scheduler, sequence(range(604), 1, long_rope))
    for number in range(40):
        chat = sequence([*[7] * 64, *[number + 10] * 28], 1)
        chat.shared_len = 64
        computed_for(scheduler, chat)
    assert scheduler.caches.states.pool.num_touched == 1 + 1 + 4, "the running, the long and the short"
    assert scheduler.prefix_hit_tokens == 39 * 64
    assert computed_for(scheduler, sequence(range(604), 1, long_rope)) == 12

    batch = [sequence([number + 100] * 28, 3) for number in range(10)]
    computed_for(scheduler, *batch)
    assert computed_for(scheduler, *(sequence(each.token_ids[:28], 1) for each in batch)) == 10 * 12


def test_requests_wait_for_a_slot_and_checkpoints_give_way():
    scheduler = recurrent_scheduler(slots=2)
    computed_for(scheduler, sequence(range(40), 1))
    for number in range(3):
        scheduler.add(sequence([number] * 5, 2))
    assert [len(run_step(scheduler).sequences) for _ in range(4)] == [2, 2, 1, 1]


def test_a_request_that_awaits_a_checkpoint_goes_on_when_its_maker_is_cancelled():
    scheduler, (first, second) = recurrent_scheduler(step_tokens=20), (sequence(range(100), 1) for _ in range(2))
    scheduler.add(first)
    scheduler.add(second)
    assert run_step(scheduler).sequences == (first,)
    scheduler.remove(first)
    assert computed_for(scheduler) == 100


def test_a_shared_prefix_keeps_its_checkpoint_when_slots_are_scarce():
    batch = [sequence([*range(100), *[number] * 40], 20 + number % 30) for number in range(80)]
    scheduler = recurrent_scheduler(slots=16, step_tokens=512)
    computed_for(scheduler, *batch)
    assert scheduler.prefix_hit_tokens == 78 * 96


@given(st.integers(0, 2**32), st.integers(8, 20), st.sampled_from([7, 200]), st.sampled_from(GROUPS), st.booleans())
def test_scheduling_ahead_loses_no_block_and_reads_only_its_own(seed, num_blocks, budget, groups, recurrent):
    chance, caches = random.Random(seed), caches_of(num_blocks * len(groups), True, groups, budget, 9 * recurrent)
    scheduler, builder = Scheduler(caches, 6, budget, 2), MetadataBuilder(torch.device("cpu"), len(groups))
    live, cache, states, previous, updates = [random_sequence(chance) for _ in range(8)], {}, {}, None, []
    for each in live:
        scheduler.add(each)
    for _ in range(5000):
        if not live:
            break
        step, sampled = scheduler.schedule(), [token for update in updates for token in update.token_ids]
        chunks = [x._replace(token_ids=[sampled[~t] if t < 0 else t for t in x.token_ids]) for x in step.plan.chunks]
        if chunks:
            plan = dataclasses.replace(step.plan, chunks=tuple(chunks))
            metadata, owners = builder.build(plan), guessing(scheduler, step._replace(plan=plan))
            for group, kind in enumerate(groups):
                check_cache(cache, metadata, owners, plan.adapters, group, kind)
            if recurrent:
                check_states(states, plan, metadata, owners)
        if previous:
            kept = [i for i, each in enumerate(previous.sequences) if each in live]
            own = StepPlan(tuple(previous.plan.chunks[i] for i in kept))
            sequences = tuple(previous.sequences[i] for i in kept)
            scheduler.update(SchedulerOutput(sequences, own), [updates[i] for i in kept], launched=True)
            live = [each for each in live if each in scheduler.running or each in scheduler.waiting]
        scheduler.launched(previous := step)
        updates = []
        for each, chunk in zip(step.sequences, chunks, strict=True):
            length = chunk.context_len + len(chunk.token_ids) + bool(chunk.sample)
            assert length <= each.prompt_len + each.params.max_tokens
            is_last = length == each.prompt_len + each.params.max_tokens and (
                chunk.sample or not each.params.max_tokens
            )
            updates.append(
                SequenceUpdate([chance.randrange(2)] * bool(chunk.sample), is_last or chance.random() < 0.02)
            )
    assert not live and caches.pool.num_held == 0


def test_a_finished_choice_keeps_no_copy_of_its_prompt():
    scheduler, choice = recurrent_scheduler(), sequence(range(66), 2, n=2)
    computed_for(scheduler, choice)
    assert not scheduler.running and not choice.token_ids


def test_each_part_of_the_identity_changes_every_block_hash():
    def hashes(identity):
        cache = SequenceCache(salt=b"")
        caches_of(8, True, identity=identity).lookup(cache, range(48), 48)
        return cache.block_hashes

    others = [dataclasses.replace(IDENTITY, **{part.name: "other"}) for part in dataclasses.fields(IDENTITY)]
    assert hashes(IDENTITY) == hashes(dataclasses.replace(IDENTITY))
    assert len({block_hash for identity in (IDENTITY, *others) for block_hash in hashes(identity)}) == 3 * 6


def test_a_cache_kind_without_a_manager_is_an_error():
    with pytest.raises(NotImplementedError, match="cross-attention"):
        CacheCoordinator([CacheSpec("cross-attention")], 8, True, identity=IDENTITY)
