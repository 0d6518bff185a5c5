"""What would be wrong on a flattened batch is refused, with its place."""

import re

import pytest
import torch
from transformers.models.llama import modeling_llama

from compile_engine import UnsupportedModelError
from compile_engine.passes import find_outputs
from compile_engine.passes.checks.flat_check import check_flat_batch
from compile_engine.passes.graph.editing import Builder, remove_dead_nodes, step_input
from compile_engine.passes.pipeline import run_passes
from tests.models import tiny
from tests.passes.graphs import PASSES, traced

MIXERS = {
    "cumsum": lambda x: x.cumsum(1),
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "roll": lambda x: x.roll(1, 1),
    "flip": lambda x: x.flip(-2),
    "softmax": lambda x: x.softmax(1),
    "max": lambda x: x / x.abs().max(),
    "slice": lambda x: x + x[:, :1],
    "select": lambda x: x + x[:, -1],
    "conv2d": lambda x: torch.conv2d(x[None], torch.ones(1, 1, 3, 1), padding=(1, 0))[0],
    "matmul": lambda x: x @ x.mT @ x,
    "reshape": lambda x: x.mT.reshape(x.shape),
    "div": lambda x: x / x.shape[1],
    "index": lambda x: x[:, torch.arange(x.shape[1]) // 2],
    "rand_like": lambda x: x + torch.rand_like(x),
    "group_norm": lambda x: torch.group_norm(x.mT, 4).mT,
}


def rewrite(model):
    return run_passes(traced(model), PASSES)


class Mixer(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return MIXERS[self.op](x)


@pytest.fixture(scope="module")
def refusals():
    """Traces one model with all mixers in a row. Each is cut out of the graph once it has been refused."""
    model = tiny("llama", num_hidden_layers=1)
    layer = model.model.layers[0]
    layer.mlp = torch.nn.Sequential(layer.mlp, *map(Mixer, MIXERS))
    graph = traced(model)
    run_passes(graph, PASSES[: PASSES.index(check_flat_batch)])
    paths = {op: f"model.layers.0.mlp.{number}" for number, op in enumerate(MIXERS, 1)}
    (mlp_output,) = find_outputs(graph, "model.layers.0.mlp.0")
    messages = {}
    for op, path in paths.items():
        with pytest.raises(UnsupportedModelError) as refusal:
            check_flat_batch(graph)
        messages[op] = str(refusal.value)
        (mixer_output,) = find_outputs(graph, path)
        mixer_output.replace_all_uses_with(mlp_output)
        remove_dead_nodes(graph)
    assert check_flat_batch(graph) == 0
    return messages


@pytest.mark.parametrize("op", MIXERS)
def test_an_op_that_mixes_tokens(refusals, op):
    assert re.search(rf"aten\.{op}.* \(in model\.layers\.0", refusals[op])


def test_a_branch_on_the_length_of_the_flattened_batch():
    model = tiny("llama", num_hidden_layers=1)
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, x: x * 2 if x.shape[1] > 100 else x)
    with pytest.raises(UnsupportedModelError, match=r"another path.*test_refusals\.py"):
        rewrite(model)


def test_the_same_ops_along_the_features_are_accepted():
    model = tiny("llama", num_hidden_layers=1)
    hook = lambda module, args, x: x.cumsum(2).roll(1, -1).flip(2).softmax(-1) - x.mean(2, keepdim=True)  # noqa: E731
    model.model.layers[0].mlp.register_forward_hook(hook)
    assert rewrite(model)["paged_attention"] == 1


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda given: {"position_bias": torch.ones(1)}, "LlamaAttention passes 'position_bias'"),
        (lambda given: {"attention_mask": ~given["attention_mask"]}, "edits its attention mask"),
        (lambda given: {"attention_mask": None, "is_causal": False}, "bidirectional"),
    ],
)
def test_attention_that_the_kernels_do_not_implement(edit, cause):
    model = tiny("llama", num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda _, args, given: (args, given | edit(given)), with_kwargs=True)
    with pytest.raises(UnsupportedModelError, match=cause):
        rewrite(model)


def test_a_use_of_the_angles_that_is_no_rotation(monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    with pytest.raises(UnsupportedModelError, match=r"no known rotation.*self_attn"):
        rewrite(tiny("llama", num_hidden_layers=1))


def test_a_branch_on_the_data_ends_in_our_error_and_prints_nothing(capfd):
    model = tiny("llama", num_hidden_layers=1)
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, x: x if x.sum() > 0 else -x)
    with pytest.raises(UnsupportedModelError, match=r"cannot be traced \(in Llama"):
        rewrite(model)
    assert capfd.readouterr() == ("", "")


def test_a_pass_may_not_read_a_field_along_the_sequences():
    """Alone, a request would get its own value, and in a batch that of the first."""
    graph = traced(tiny("llama", num_hidden_layers=1))
    (hidden,) = find_outputs(graph, "model.layers.0")
    readers, emit = list(hidden.users), Builder.after(graph, hidden)
    first_length = emit(torch.ops.aten.select.int, step_input(graph, "seq_lens"), 0, 0)
    scaled = emit(torch.ops.aten.mul.Tensor, hidden, first_length)
    for reader in readers:
        reader.replace_input_with(hidden, scaled)
    with pytest.raises(UnsupportedModelError, match="along the sequences"):
        run_passes(graph, PASSES)
