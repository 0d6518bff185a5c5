"""How shards are cut and joined, without a model."""

import torch

from compile_engine.passes.parallel.shard_rules import ShardSpec, even_shard, union


def shard(dim, *indices_by_rank):
    return ShardSpec(dim, torch.tensor(indices_by_rank))


def test_an_uneven_size_is_padded_with_indices_that_are_held_already():
    assert even_shard(1, 6, 2) == shard(1, [0, 1, 2], [3, 4, 5])
    assert even_shard(0, 7, 3) == shard(0, [0, 1, 2], [3, 4, 5], [6, 5, 6])


def test_a_union_covers_each_ranks_part_of_a_fused_projection():
    gate = shard(1, [0, 1], [2, 3])
    up = shard(1, [4, 5], [6, 7])
    assert union([gate, up], (3, 8)) == shard(1, [0, 1, 4, 5], [2, 3, 6, 7])


def test_a_union_that_is_no_shard_is_the_entire_tensor():
    halves = shard(1, [0, 1], [2, 3])
    assert union([halves, None], (4, 4)) is None
    assert union([halves, halves.along(0)], (4, 4)) is None
    assert union([halves, shard(1, [2, 3], [0, 1])], (4, 4)) is None
    assert union([halves, shard(1, [0, 1], [1, 2])], (4, 4)) is None  # the ranks would hold unequally many
