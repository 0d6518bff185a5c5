"""In-place ops that are rewritten without a second export give what eager mode gives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from compile_engine.hf.trace.in_place import is_in_place, rewrite_simple_writes


def check(function):
    """Returns how many in-place ops are left."""
    x = torch.arange(1.0, 25.0).view(4, 6)
    graph = make_fx(function, tracing_mode="fake", pre_dispatch=True)(x)
    rewrite_simple_writes(graph.graph)
    graph.graph.lint()
    graph.recompile()
    given_input = x.clone()
    expected_input = x.clone()
    torch.testing.assert_close(graph(given_input), function(expected_input), rtol=0, atol=0)
    assert torch.equal(given_input, expected_input)
    return sum(map(is_in_place, graph.graph.nodes))


def router(x):
    weights, experts = x.topk(2)
    weights /= weights.sum(-1, keepdim=True)
    return weights, experts


def interleave(x):
    out = torch.empty_like(x)
    out[:, 0::2] = x[:, :3]
    out[:, 1::2] = x[:, 3:]
    return out


def one_row(x):
    out = x * 2
    out[1] = x[0]
    return out


@pytest.mark.parametrize("function", [router, interleave, one_row])
def test_simple_writes_become_functional(function):
    assert check(function) == 0


def into_the_input(x):
    return x[0].add_(1)


def seen_through_an_earlier_view(x):
    y = x * 2
    row = y[0]
    y.add_(1)
    return row


def seen_through_a_cast_that_does_nothing(x):
    y = x * 2
    row = y[0]
    y.type_as(x).add_(1)
    return row


def seen_through_a_split(x):
    y = x * 2
    y.chunk(2)[0].add_(1)
    return y


def of_a_wider_type(x):
    return (x * 2).add_(x.double() / 7)


@pytest.mark.parametrize(
    "function",
    [
        into_the_input,
        seen_through_an_earlier_view,
        seen_through_a_cast_that_does_nothing,
        seen_through_a_split,
        of_a_wider_type,
    ],
)
def test_other_writes_are_left_to_export(function):
    assert check(function) == 1


STEPS = [
    lambda tensor: tensor * 2,
    lambda tensor: tensor[..., :2],
    lambda tensor: tensor[None][0],
    lambda tensor: tensor.t(),
    lambda tensor: tensor.contiguous(),
    lambda tensor: tensor.type_as(tensor),
    lambda tensor: tensor.chunk(2)[-1],
    lambda tensor: tensor.add_(1),
    lambda tensor: tensor.mul_(3),
    lambda tensor: tensor[:1].add_(5),
]


@settings(max_examples=150)
@given(
    steps=st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 3)), min_size=2, max_size=6),
    results=st.lists(st.integers(0, 6), min_size=1, max_size=2),
)
def test_any_mix_of_views_and_writes(steps, results):
    def function(x):
        tensors = [x + 1]
        for step, age in steps:
            tensors.append(step(tensors[-1 - age % len(tensors)]))
        return [tensors[number % len(tensors)] for number in results]

    check(function)
