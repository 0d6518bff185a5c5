"""The scheduler's counts, over all ranks. Reading them is safe during a step."""

from typing import NamedTuple

from compile_engine.scheduler.data_parallel import AnyScheduler
from compile_engine.scheduler.scheduler import Scheduler


class Gauges(NamedTuple):
    running: int = 0
    waiting: int = 0
    kv_tokens_in_use: int = 0
    kv_tokens: int = 0
    preemptions: int = 0
    prefix_hit_tokens: int = 0


def gauges_of(scheduler: AnyScheduler) -> Gauges:
    def of_rank(rank: Scheduler) -> Gauges:
        tokens = map(rank.caches.tokens_in, (rank.caches.pool.num_held, rank.caches.pool.num_blocks))
        return Gauges._make((len(rank.running), len(rank.waiting), *tokens, rank.preemptions, rank.prefix_hit_tokens))

    return Gauges._make(map(sum, zip(*map(of_rank, scheduler.ranks), strict=True)))
