"""This module gives each rank on a CPU the cores of its own NUMA node.

Linux takes a page from the node of the core that first writes it. A rank packs its own weights and writes its own
caches, so keeping it on a node's cores keeps its memory there too.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CpuSet = frozenset[int]


def cpus_by_node(root: Path = Path("/")) -> list[CpuSet]:
    """Returns, in the order of the nodes, the CPUs of each that this process may use. Only Linux has any."""
    nodes: dict[int, set[int]] = {}
    for link in root.glob("sys/devices/system/cpu/cpu[0-9]*/node[0-9]*"):
        cpu = int(link.parent.name.removeprefix("cpu"))
        node = int(link.name.removeprefix("node"))
        if cpu in os.sched_getaffinity(0):
            nodes.setdefault(node, set()).add(cpu)
    return [frozenset(nodes[node]) for node in sorted(nodes)]


def cpus_by_rank(ranks: int, nodes: list[CpuSet]) -> list[CpuSet | None]:
    """Returns the CPUs that each rank is kept on, or None for a rank that may run anywhere.

    Every step waits for the slowest rank, so ranks are placed only where each gets as many CPUs as the others.
    """
    if ranks > 1 and len(nodes) > 1 and len(set(map(len, nodes))) == 1:
        if ranks % len(nodes) == 0:
            ranks_per_node = ranks // len(nodes)
            return [nodes[rank // ranks_per_node] for rank in range(ranks)]
        if len(nodes) % ranks == 0:
            nodes_per_rank = len(nodes) // ranks
            starts = range(0, len(nodes), nodes_per_rank)
            return [CpuSet().union(*nodes[start : start + nodes_per_rank]) for start in starts]
    return [None] * ranks


@contextmanager
def running_on(cpus: CpuSet | None) -> Iterator[None]:
    """Keeps the calling thread on these CPUs. A process that it starts meanwhile stays there with all its threads."""
    if cpus is None:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
