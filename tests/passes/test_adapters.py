"""The adapter passes, on the graph alone. tests/lora compares their values with PEFT's."""

from compile_engine.ops import add_expert_lora
from compile_engine.passes.adapters import adapt_matrices, sort_by_adapter
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import calls, input_of
from tests.passes.graphs import op_changes


def test_tokens_are_sorted_once_and_the_lm_head_keeps_its_unsorted_rows(graph_before):
    graph = graph_before(sort_by_adapter, triton=True)
    assert op_changes(graph, sort_by_adapter) == (4, {"sort_by_slot": 1, "add_lora": -4, "add_sorted_lora": 4})


def test_a_stack_of_experts_takes_lora_for_each_expert_and_no_replacement(graph_before):
    graph = graph_before(adapt_matrices, "mixtral")
    op_changes(graph, adapt_matrices)
    stacks = [f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")]
    indexes = [input_of(node.args[4]) for node in calls(graph, add_expert_lora)]
    assert [index.names for index in indexes] == [(stack,) * 8 for stack in stacks]
    assert info_of(graph).fixed_weights == set(stacks)
