"""These functions decide where a large prefill step divides into micro-batches.

That depends on the step's lengths alone. Under tensor parallelism every rank has the same ones. Under data-parallel
attention, the scheduler makes one plan for all ranks.
"""

from collections.abc import Sequence
from itertools import accumulate

# Below this, the micro-batches' matmuls are too small to hide an all-reduce.
MIN_TOKENS = 1024


def plan_split(query_lens: Sequence[int], count: int, along_sequence: bool = True) -> tuple[int, ...]:
    """Returns each micro-batch's token count. Several prefills split by request, and a lone one along its sequence."""
    total = sum(query_lens)
    if total < MIN_TOKENS or 1 in query_lens:
        return (total,)
    if len(query_lens) > 1:
        return _by_request(query_lens, count)
    if along_sequence:
        return _along_sequence(total, count)
    return (total,)


def plan_lockstep(query_lens_by_rank: Sequence[Sequence[int]], count: int) -> list[tuple[int, ...]]:
    """Returns each rank's micro-batches. All get equally many, with a size of 0 where a rank has too little."""
    totals = [sum(query_lens) for query_lens in query_lens_by_rank]
    if max(totals) < MIN_TOKENS or any(1 in query_lens for query_lens in query_lens_by_rank):
        return [(total,) for total in totals]
    splits_by_request = max(map(len, query_lens_by_rank)) > 1
    sizes_by_rank: list[tuple[int, ...]] = []
    for query_lens in query_lens_by_rank:
        if not query_lens:
            sizes_by_rank.append(())
        elif splits_by_request:
            sizes_by_rank.append(_by_request(query_lens, count))
        else:
            sizes_by_rank.append(_along_sequence(query_lens[0], count))
    most_batches = max(map(len, sizes_by_rank))
    return [sizes + (0,) * (most_batches - len(sizes)) for sizes in sizes_by_rank]


def near_equal(total: int, count: int) -> tuple[int, ...]:
    """Returns `count` sizes that add up to `total`, and differ by at most one."""
    size, num_larger = divmod(total, count)
    return (size + 1,) * num_larger + (size,) * (count - num_larger)


def _along_sequence(tokens: int, count: int) -> tuple[int, ...]:
    return near_equal(tokens, min(count, tokens // 2))  # a micro-batch of one token would be a decode


def _by_request(query_lens: Sequence[int], count: int) -> tuple[int, ...]:
    """Each micro-batch takes the requests that come nearest to an even share of the tokens that are left."""
    count = min(count, len(query_lens))
    if count == 1:
        return (sum(query_lens),)
    if len(set(query_lens)) == 1:
        return tuple(requests * query_lens[0] for requests in near_equal(len(query_lens), count))
    possible_ends = list(accumulate(query_lens[: len(query_lens) - count + 1]))
    share = sum(query_lens) / count
    last = min(range(len(possible_ends)), key=lambda index: abs(possible_ends[index] - share))
    return (possible_ends[last], *_by_request(query_lens[last + 1 :], count - 1))
