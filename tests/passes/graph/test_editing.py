"""A pass gets the step's fields as metadata/fields.py declares them."""

import pytest

from compile_engine.passes.experts import sparse_experts
from compile_engine.passes.graph.editing import step_input, token_count
from compile_engine.passes.graph.nodes import shape


def test_a_field_is_added_once_and_an_undeclared_one_is_an_error(graph_before):
    graph = graph_before(sparse_experts)
    slots = step_input(graph, "steering_slots")
    assert shape(slots) == (token_count(graph),)
    assert step_input(graph, "steering_slots") is slots
    with pytest.raises(KeyError, match="no field 'draft_lengths'"):
        step_input(graph, "draft_lengths")
