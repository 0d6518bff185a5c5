"""Each pass removes its pattern and keeps the values."""

import pytest
import torch

import compile_engine
from compile_engine.hf.rope import find_rope_modules
from tests.inside import ops_by_layer
from tests.models import prompts, tiny
from tests.passes.graphs import around_each_pass
from tests.reference import SCORED, assert_matches
from tests.zoo.shrinking import tiny_of


@pytest.fixture(scope="module")
def seen():
    return around_each_pass(tiny("llama"))


def served(model):
    """Checks the values, and returns the ops of each layer."""
    with compile_engine.load(model, compile=False, max_num_batched_tokens=32) as engine:
        assert_matches(model, *engine.generate(prompts(3, 70, 1, 20), max_tokens=6, **SCORED))
        return ops_by_layer(engine)


@pytest.mark.parametrize(
    ("name", "sites", "gone", "added"),
    [
        ("rotary_table", 1, ["cos", "sin", "rotary_marker"], {"rotary_lookup": 1}),
        ("rotation", 6, ["neg", "cat", "rotary_lookup"], {"batched_rotary": 6}),
        ("paged_attention", 3, ["attention_marker", "mask_marker"], {"prefill_attention": 3, "decode_attention": 3}),
        ("adapt_matrices", 14, [], {"add_lora": 13, "add_embedding_lora": 1}),
        ("adapt_vectors", 7, [], {"select_by_slot": 7}),
        ("pack_weights", 14, ["linear", "embedding"], {"packed_linear": 13, "packed_embedding": 1}),
        ("select_logit_rows", 2, [], {"index_select": 2}),
    ],
)
def test_the_old_pattern_is_gone_and_the_new_op_is_there(seen, name, sites, gone, added):
    before, changed, after = seen[name]
    assert changed == sites
    assert all(before[op] and not after[op] for op in gone)
    assert {op: after[op] - before[op] for op in added} == added


def test_projections_of_one_input_are_merged(seen):
    before, changed, after = seen["merge_projections"]
    assert (before["linear"], changed, after["linear"]) == (3 * 7 + 1, 3 * 2, 3 * 4 + 1)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("cohere", {}),  # interleaved
        ("gpt_neox", {}),  # partial rotary
        ("glm", {"head_dim": 16}),  # both
        ("gemma2", {"num_hidden_layers": 2}),  # a sliding window in every other layer, and logit soft-capping
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
    ],
)
def test_other_spellings_of_rotary_and_attention(model_type, settings):
    model = tiny(model_type, **{"num_hidden_layers": 1, **settings})
    assert [ops.count("batched_rotary") for ops in served(model)] == [2] * model.config.num_hidden_layers


@pytest.fixture(scope="module")
def hooked_layers():
    """The ops of each layer, in a model that has a squeeze and an arange in layer 0, and a swirl in layer 1."""

    def swirl(module, args, x):
        return x * 0.8 + torch.cat((-x[..., 32:], x[..., :32]), -1) * 0.6

    model = tiny("llama")
    first, second, _ = model.model.layers
    first.mlp.register_forward_hook(lambda _, args, x: x.squeeze().reshape(-1, 64).softmax(1)[None])
    first.mlp.register_forward_hook(lambda _, args, x: x + torch.arange(x.shape[1])[:, None] / 20)
    second.mlp.register_forward_hook(swirl)
    return served(model)


def test_a_look_alike_of_the_rotation_is_left_alone(hooked_layers):
    assert [(ops.count("batched_rotary"), ops.count("neg")) for ops in hooked_layers] == [(2, 0), (2, 1), (2, 0)]


def test_a_squeeze_keeps_the_dimension_of_a_lone_token(hooked_layers):
    assert "squeeze" not in hooked_layers[0]


def test_an_arange_over_the_flattened_batch_becomes_the_positions(hooked_layers):
    assert "arange" not in hooked_layers[0]


@pytest.mark.parametrize(
    ("model_type", "count"), [("modernbert-decoder", 2), ("mistral3", 1), ("opt", 0), ("qwen3_vl", 1)]
)
def test_the_text_models_rope_modules_are_found_and_no_towers(model_type, count):
    assert len(find_rope_modules(tiny_of(model_type))) == count
