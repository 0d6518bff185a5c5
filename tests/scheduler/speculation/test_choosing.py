"""The number of drafts follows the measured costs and acceptance, on a simulated machine with a noisy clock."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest

from compile_engine.metadata.plan import ChunkResult, RopeSlice, TokenLogprob
from compile_engine.scheduler.scheduler import Scheduler
from compile_engine.scheduler.sequence import SequenceUpdate
from compile_engine.scheduler.speculation import draft_model, drafter
from compile_engine.scheduler.speculation.draft import StepCosts
from compile_engine.scheduler.speculation.draft_caches import DrafterResources, OwnCaches
from compile_engine.scheduler.speculation.drafter import Drafter, DraftLimits
from tests.scheduler.stepping import caches_of, sequence

ROPE = RopeSlice(b"", 0, 4096)
VOCAB = 10**6
LIMITS = DraftLimits(step_tokens=12, per_sequence=11)


class Machine:
    """A step takes the larger of 1 and a quarter of its rows. The right token is its own position."""

    def __init__(self, draft_cost, acceptance_by_salt, knee=4):
        self.now = 0.0
        self.draft_passes = 0
        self.draft_cost = draft_cost
        self.acceptance_by_salt = acceptance_by_salt
        self.knee = knee
        self.chance = random.Random(0)
        model = draft_model.DraftModel(
            self.run_draft_pass,
            OwnCaches(DrafterResources(caches_of(2000, False), ROPE, VOCAB, max_loras=1, max_tokens=512)),
            costs=StepCosts(12),
            max_tokens=512,
            served_vocab_size=VOCAB,
            vocab_size=VOCAB,
        )
        caches = caches_of(2000, False)
        self.drafter = Drafter(caches, LIMITS, model)
        self.scheduler = Scheduler(caches, 64, 512, drafter=self.drafter)

    def step_time(self, rows):
        return max(1, rows / self.knee)

    def spend(self, rows, cost=1):
        self.now += cost * self.step_time(rows) * self.chance.uniform(0.85, 1.15)

    def run_draft_pass(self, plan):
        self.draft_passes += 1
        self.spend(plan.num_tokens, self.draft_cost)
        results = []
        for chunk in plan.chunks:
            if not chunk.sample:
                results.append(ChunkResult())
                continue
            is_right = self.chance.random() < self.acceptance_by_salt[chunk.sample.params.cache_salt]
            token_id = len(chunk.sample.token_ids) if is_right else VOCAB - 1
            results.append(ChunkResult([(token_id, TokenLogprob(-0.3, {}))]))
        return results

    def speedup(self, *salts, tokens=1000):
        """Returns the speed of a batch over that of plain decoding."""
        started = self.now
        for salt in salts:
            self.scheduler.add(sequence([0], tokens, (ROPE,), cache_salt=salt))
        clock = SimpleNamespace(perf_counter=lambda: self.now)
        with mock.patch.object(drafter, "time", clock), mock.patch.object(draft_model, "time", clock):
            while self.scheduler.waiting or self.scheduler.running:
                step = self.scheduler.schedule()
                self.spend(step.plan.num_tokens)
                with mock.patch.object(self.drafter, "remember_output"):  # or n-grams would draft all the rest
                    self.scheduler.update(step, [verified(chunk, tokens) for chunk in step.plan.chunks])
        return tokens * self.step_time(len(salts)) / (self.now - started)


def verified(chunk, max_tokens):
    token_ids = [chunk.context_len + 1]
    for draft_id in chunk.token_ids[1:]:
        if draft_id != token_ids[-1]:
            break
        token_ids.append(draft_id + 1)
    return SequenceUpdate(token_ids, finished=token_ids[-1] == max_tokens)


def best_fixed_speedup(machine, acceptance):
    def speedup(depth):
        tokens = sum(acceptance**count for count in range(depth + 1))
        return tokens / (machine.step_time(depth + 1) + depth * machine.draft_cost)

    return max(map(speedup, range(12)))


@pytest.mark.parametrize(
    ("draft_cost", "acceptance", "knee"), [(0.07, 0.7, 4), (0.07, 0.95, 4), (0.4, 0.9, 4), (0.02, 0.9, 10)]
)
def test_it_comes_near_the_best_fixed_number_of_drafts(draft_cost, acceptance, knee):
    machine = Machine(draft_cost, {"a": acceptance}, knee)
    assert machine.speedup("a", tokens=3000) > 0.9 * best_fixed_speedup(machine, acceptance)


@pytest.mark.parametrize(
    ("draft_cost", "acceptance", "knee"),
    [(0.07, 0.0, 4), (1.0, 0.8, 4), (0.07, 0.6, 1)],
    ids=["a wrong drafter", "a slow drafter", "rows that are never free"],
)
def test_it_stops_drafting_where_that_cannot_pay(draft_cost, acceptance, knee):
    assert Machine(draft_cost, {"a": acceptance}, knee).speedup("a", tokens=3000) > 0.95


def test_a_busy_engine_never_runs_the_draft_model():
    machine = Machine(0.07, {"a": 0.9})
    machine.speedup(*"a" * 16, tokens=50)
    assert machine.draft_passes == machine.drafter.draft_tokens == 0


def test_each_scope_has_its_own_acceptance_and_a_drafter_that_improves_is_noticed():
    machine = Machine(0.2, {"good": 0.9, "bad": 0.0})
    assert machine.speedup("bad") < 1
    assert machine.speedup("good", tokens=100) > 1.6
    assert machine.speedup("bad") > 0.95
    machine.acceptance_by_salt["bad"] = 0.9
    assert machine.speedup("bad", tokens=3000) > 1.5
