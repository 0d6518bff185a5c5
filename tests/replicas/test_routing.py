"""Requests go where their adapter is, until that replica is busier than the others."""

from contextlib import ExitStack

from compile_engine.config import EngineConfig
from compile_engine.replicas.router import Router
from compile_engine.startup.cache_sizing import cache_sizes


def send(router, stack, adapter, ready=(0, 1)):
    replica = router.choose(ready, adapter)
    stack.enter_context(router.carrying(replica, adapter, 1))
    return replica


def test_by_load_and_by_adapter():
    router = Router(2, slots=1)
    with ExitStack() as stack:
        assert [send(router, stack, None) for _ in range(4)] == [0, 1, 0, 1]
    for _ in range(2):
        with ExitStack() as stack:
            assert [send(router, stack, each) for each in "abbaab"] == [0, 1, 1, 0, 0, 1]
    with ExitStack() as stack:
        chosen = [send(router, stack, "b") for _ in range(20)]
        assert chosen[:4] == [1] * 4 and chosen.count(0) == 10
        assert send(router, stack, "b", ready=[1]) == 1


def test_replicas_on_cpus_divide_the_memory_for_their_pools():
    pools = [
        cache_sizes(kind, 8000, 1, 0, EngineConfig.parse({"data_parallel_size": 4}))[0] for kind in ("cpu", "cuda")
    ]
    assert pools == [1000, 6800]
