"""A model that runs every expert on zeroed inputs is rewritten to run only the routed ones."""

from compile_engine.passes.experts import sparse_experts
from compile_engine.passes.graph.nodes import placeholders, weight_of
from compile_engine.passes.pipeline import run_passes
from compile_engine.passes.tidy import tidy
from tests.models import tiny
from tests.passes.graphs import op_changes, traced


def test_dense_experts_become_routed_ones():
    graph = traced(tiny("llama4_text", num_hidden_layers=1, head_dim=16, intermediate_size_mlp=64))
    run_passes(graph, [tidy])
    sites, changes = op_changes(graph, sparse_experts)
    assert sites == 1
    assert changes.items() >= {"bmm": -2, "repeat": -1, "expert_linear": 2}.items()
    weights = filter(None, map(weight_of, placeholders(graph)))
    transposed = {weight.names[0].rpartition(".")[2] for weight in weights if weight.transposed}
    assert transposed == {"gate_up_proj", "down_proj"}
