"""Passes that are wrong on purpose."""

import torch

from compile_engine import passes

ours = torch.ops.compile_engine


def wrong_activation(graph):
    return passes.replace(graph, passes.find(graph, torch.ops.aten.silu, "*.layers.1"), torch.nn.functional.gelu)


def wrong_in_decode_steps(graph):
    (node,) = passes.find(graph, ours.decode_attention, "*.layers.2")
    node.update_arg(10, node.args[10] * 2)  # the scale
    return 1


def wrong_head(graph):
    return passes.append(graph, passes.find_outputs(graph, "lm_head"), lambda logits: logits * 1.01)


def loses_the_scaling(graph):
    nodes = passes.find(graph, ours.batched_rotary, "*.layers.1")
    return passes.replace(
        graph, nodes, lambda x, table, at, offsets, kind: ours.batched_rotary(x, table, at, offsets * 0, kind)
    )


def harmless(graph):
    return passes.replace(graph, passes.find(graph, torch.ops.aten.rsqrt), lambda x: 1 / x.sqrt())
