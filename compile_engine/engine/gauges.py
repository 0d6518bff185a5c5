"""The gauges are the scheduler's counts, over all ranks. Reading them is safe during a step."""

from typing import NamedTuple

from compile_engine.scheduler.data_parallel import AnyScheduler


class Gauges(NamedTuple):
    running: int = 0
    waiting: int = 0
    kv_tokens_in_use: int = 0
    kv_tokens: int = 0
    preemptions: int = 0
    prefix_hit_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0


def gauges_of(scheduler: AnyScheduler) -> Gauges:
    ranks = scheduler.ranks
    drafters = [rank.drafter for rank in ranks if rank.drafter]
    return Gauges(
        running=sum(len(rank.running) for rank in ranks),
        waiting=sum(len(rank.waiting) for rank in ranks),
        kv_tokens_in_use=sum(rank.caches.tokens_in(rank.caches.pool.num_held) for rank in ranks),
        kv_tokens=sum(rank.caches.tokens_in(rank.caches.pool.num_blocks) for rank in ranks),
        preemptions=sum(rank.preemptions for rank in ranks),
        prefix_hit_tokens=sum(rank.prefix_hit_tokens for rank in ranks),
        draft_tokens=sum(drafter.draft_tokens for drafter in drafters),
        accepted_draft_tokens=sum(drafter.accepted_draft_tokens for drafter in drafters),
    )
