"""Every spelling of a linear layer gets one form."""

import pytest

from compile_engine.passes.graph.nodes import aten, calls
from compile_engine.passes.projections import is_router, merge_projections, plain_projections, projections
from tests.passes.graphs import op_changes


@pytest.mark.parametrize(("model_type", "count", "transposed"), [("llama", 8, 0), ("gpt2", 5, 4)])
def test_every_matmul_becomes_a_plain_projection(graph_before, model_type, count, transposed):
    graph = graph_before(plain_projections, model_type)
    sites, _ = op_changes(graph, plain_projections)
    plain = projections(graph)
    assert [node for node, _ in plain] == calls(graph, aten.linear, aten.addmm, aten.matmul, aten.mm)
    assert sites == len(plain) == count
    assert sum(weight.transposed for _, weight in plain) == transposed


def test_only_the_matmul_that_chooses_experts_is_a_router(graph_before):
    graph = graph_before(merge_projections, "mixtral")
    routers = [weight.names for node, weight in projections(graph) if is_router(node)]
    assert routers == [("model.layers.0.mlp.gate.weight",)]
