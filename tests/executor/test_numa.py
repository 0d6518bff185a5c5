"""Ranks keep to the cores of their NUMA nodes. The nodes are made up, since few machines have several."""

import os
from pathlib import Path

import pytest

import compile_engine
from compile_engine.executor import numa
from tests.executor.test_processes import ranks_of
from tests.models import prompts, tiny
from tests.reference import SCORED, assert_matches

FOUR_NODES = [{0, 4}, {1, 5}, {2, 6}, {3, 7}]


def write_topology(root, node_by_cpu):
    for cpu, node in node_by_cpu.items():
        (root / f"sys/devices/system/cpu/cpu{cpu}/node{node}").mkdir(parents=True)


@pytest.mark.skipif(not Path("/sys/devices/system/node").exists(), reason="This system shows no NUMA nodes.")
def test_this_machines_nodes_have_all_its_usable_cpus():
    assert sorted(cpu for node in numa.cpus_by_node() for cpu in node) == sorted(os.sched_getaffinity(0))


def test_cpus_and_nodes_outside_the_affinity_are_left_out(tmp_path, monkeypatch):
    write_topology(tmp_path, {0: 10, 1: 2, 2: 10, 3: 2, 4: 5, 11: 2})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 11})
    assert numa.cpus_by_node(tmp_path) == [{1, 11}, {0, 2}]


@pytest.mark.parametrize(
    ("ranks", "nodes", "expected"),
    [
        (4, FOUR_NODES, FOUR_NODES),
        (4, FOUR_NODES[:2], [{0, 4}, {0, 4}, {1, 5}, {1, 5}]),
        (2, FOUR_NODES, [{0, 1, 4, 5}, {2, 3, 6, 7}]),
        (3, FOUR_NODES, [None] * 3),
        (2, [{0, 1, 2}, {3}], [None] * 2),
        (1, FOUR_NODES, [None]),
        (2, FOUR_NODES[:1], [None] * 2),
        (2, [], [None] * 2),
    ],
)
def test_ranks_get_equal_shares_or_are_left_alone(ranks, nodes, expected):
    assert numa.cpus_by_rank(ranks, nodes) == expected


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="It needs two CPUs.")
def test_every_thread_of_a_rank_keeps_to_its_node(llama_folder, tmp_path, monkeypatch):
    usable = os.sched_getaffinity(0)
    cpus = sorted(usable)[:2]
    write_topology(tmp_path, {cpus[0]: 0, cpus[1]: 1})
    nodes = numa.cpus_by_node(tmp_path)
    monkeypatch.setattr(numa, "cpus_by_node", lambda: nodes)
    with compile_engine.load(llama_folder, tensor_parallel_size=2, compile=False) as engine:
        assert_matches(tiny("llama"), *engine.generate(prompts(20), max_tokens=4, **SCORED))
        for cpu, rank in zip(cpus, ranks_of(engine), strict=True):
            assert all(os.sched_getaffinity(thread.id) == {cpu} for thread in rank.threads())
    assert os.sched_getaffinity(0) == usable
