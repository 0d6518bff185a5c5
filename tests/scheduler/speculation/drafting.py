"""A tiny model's steps are all overhead, and the machine is busy, so most tests set the costs themselves."""

from unittest import mock

from compile_engine.scheduler.speculation.draft import StepCosts
from compile_engine.startup import drafters


class FixedCosts(StepCosts):
    is_measured = True

    def __init__(self, memory_s, knee):
        super().__init__(max_knee=knee)
        self.knee = knee
        self._recent_memory_s.append(memory_s)

    def observe(self, sequences, rows, seconds):
        pass


def with_free_rows(drafter):
    """Every draft that could be right is then worth its row and its pass."""
    drafter.costs = FixedCosts(memory_s=1, knee=1000)
    if drafter.model:
        drafter.model.costs = FixedCosts(memory_s=0.01, knee=1000)
    return drafter


def drafting_freely(engine):
    for rank in engine._client.thread.loop.scheduler.ranks:
        if rank.drafter:
            with_free_rows(rank.drafter)
    return engine


def with_an_exact_head(load, *args, **options):
    """Loads a head without quantizing its weights or activations, so that its drafts are its reference's."""
    usual_config = drafters.config_of_head

    def exact_config(*args):
        return usual_config(*args).replace(quantization=None, matmul_dtype="float32")

    with mock.patch.object(drafters, "config_of_head", exact_config):
        return drafting_freely(load(*args, **options))
