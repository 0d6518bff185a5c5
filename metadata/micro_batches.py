"""Where a large prefill step divides into micro-batches.

The plan depends on the step's lengths alone. Under tensor parallelism every rank has the same ones. Under data-parallel
attention, the engine's loop makes one plan for all ranks.
"""

from collections.abc import Sequence
from itertools import accumulate

# Below this, the micro-batches' matmuls are too small to hide an all-reduce.
MIN_TOKENS = 1024


def plan_split(query_lens: Sequence[int], count: int, along_sequence: bool = True) -> tuple[int, ...]:
    """Each micro-batch's count of tokens. Several prefills split by request, and a lone one along its sequence."""
    total = sum(query_lens)
    if total < MIN_TOKENS or 1 in query_lens or (len(query_lens) == 1 and not along_sequence):
        return (total,)
    if len(query_lens) == 1:
        return near_equal(total, min(count, total // 2))  # a micro-batch of one token would be a decode
    return _by_request(query_lens, min(count, len(query_lens)))


def plan_lockstep(query_lens: Sequence[Sequence[int]], count: int) -> list[tuple[int, ...]]:
    """From each rank's lengths to its micro-batches. All get equally many, with 0 where one has too little."""
    totals = [*map(sum, query_lens)]
    most_requests = max(map(len, query_lens))
    if max(totals) < MIN_TOKENS or any(1 in own for own in query_lens):
        return [(total,) for total in totals]
    if most_requests > 1:
        sizes = [_by_request(own, min(count, len(own))) if own else () for own in query_lens]
    else:
        sizes = [near_equal(total, min(count, total // 2)) if total else () for total in totals]
    return [(*own, *[0] * (max(map(len, sizes)) - len(own))) for own in sizes]


def near_equal(total: int, count: int) -> tuple[int, ...]:
    size, larger = divmod(total, count)
    return tuple(size + (i < larger) for i in range(count))


def _by_request(query_lens: Sequence[int], count: int) -> tuple[int, ...]:
    """Each micro-batch takes the requests that come nearest to an even share of the tokens that are left."""
    if count == 1:
        return (sum(query_lens),)
    if len(set(query_lens)) == 1:
        return tuple(requests * query_lens[0] for requests in near_equal(len(query_lens), count))
    ends = list(accumulate(query_lens[: len(query_lens) - count + 1]))
    share = sum(query_lens) / count
    last = min(range(len(ends)), key=lambda i: abs(ends[i] - share))
    return (ends[last], *_by_request(query_lens[last + 1 :], count - 1))
