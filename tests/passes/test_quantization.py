"""Every matrix but a router's moves to the ops for quantized weights."""

import pytest

from compile_engine.metadata.graph_inputs import Quantized
from compile_engine.passes.graph.nodes import placeholders, weight_of
from compile_engine.passes.quantization import quantize_weights
from tests.passes.graphs import op_changes


def matrices_of(graph):
    weights = filter(None, map(weight_of, placeholders(graph)))
    return {weight.names[0]: weight for weight in weights if not weight.stacked}


@pytest.mark.parametrize(
    ("target", "added"),
    [
        (
            {"quantized": Quantized.INT4},
            {"quantized_linear": 3, "quantized_expert_linear": 2, "quantized_embedding": 1},
        ),
        ({"int8": True}, {"int8_linear": 3, "packed_expert_linear": 2, "int8_embedding": 1}),
    ],
    ids=["in groups", "per channel"],
)
def test_only_the_router_stays_in_floats(graph_before, target, added):
    graph = graph_before(quantize_weights, "mixtral", **target)
    sites, changes = op_changes(graph, quantize_weights)
    assert sites == 6
    assert changes.items() >= (added | {"linear": -3, "expert_linear": -2, "embedding": -1}).items()
    in_floats = [name for name, weight in matrices_of(graph).items() if not weight.quantized and not weight.int8]
    assert in_floats == ["model.layers.0.mlp.gate.weight"]


def test_the_embedding_and_the_head_keep_8_bits(graph_before):
    graph = graph_before(quantize_weights, quantized=Quantized.INT4)
    op_changes(graph, quantize_weights)
    formats = {name: weight.quantized for name, weight in matrices_of(graph).items()}
    assert formats.pop("model.embed_tokens.weight") == formats.pop("lm_head.weight") == Quantized.INT8
    assert set(formats.values()) == {Quantized.INT4}
