"""A pass may run any code that treats each token by itself. The reference is the same code in a forward hook."""

import operator

import pytest
import torch

import compile_engine
from compile_engine import CompileEngineError, passes
from tests.executor.threads import load_on_threads
from tests.models import prompts, tiny
from tests.passes.user.per_token_code import ACROSS_TOKENS, PER_TOKEN, VECTOR
from tests.reference import SCORED, TOLERANCE, assert_matches, error_of


def after(path, function):
    return lambda graph: passes.append(graph, passes.find_outputs(graph, path), function)


def all_at_once(h):
    return h + sum(0.1 * function(h.clone()).tanh() for function in PER_TOKEN.values())


def check(model, edit, ranks=1, **options):
    """`model` has the hook, and the engine gets a copy without it."""
    plain = tiny(model.config.model_type, num_hidden_layers=2)
    with load_on_threads(plain, ranks, extra_passes=[edit], max_num_batched_tokens=16, **options) as engine:
        completions = engine.generate(prompts(3, 21, 1), max_tokens=3, **SCORED)
    assert_matches(model, *completions)
    assert error_of(plain, completions[1]) > 10 * TOLERANCE


def hooked(path, function):
    model = tiny("llama", num_hidden_layers=2)
    model.get_submodule(path).register_forward_hook(lambda module, args, output: function(output))
    return model


@pytest.mark.parametrize(
    ("path", "ranks", "compiled"),
    [
        ("model.layers.0", 1, False),
        pytest.param("model.norm", 1, False, marks=pytest.mark.slow),
        pytest.param("model.layers.0.mlp", 2, False, marks=pytest.mark.slow),
        pytest.param("model.layers.0", 1, True, marks=pytest.mark.slow),
    ],
)
def test_per_token_code_equals_a_hook(path, ranks, compiled):
    check(hooked(path, all_at_once), after(path, all_at_once), ranks, compile=compiled)


def test_a_write_in_place_reaches_only_the_users_of_the_result():
    """The norm's input is also the residual, and the hook returns nothing."""

    def add(h):
        h += VECTOR

    def edit(graph):
        squares = passes.find(graph, torch.ops.aten.pow, "model.layers.1.input_layernorm")
        return passes.replace(graph, squares, lambda h, power: h.pow_(power)) + after("model.layers.0", add)(graph)

    check(hooked("model.layers.0", add), edit, compile=False)


def test_several_results_through_fxs_own_tools():
    def edit(graph):
        (node,) = passes.find_outputs(graph, "model.layers.0")
        users = list(node.users)
        with graph.graph.inserting_before(node.next):
            ordered = graph.graph.call_function(getattr, (graph.graph.call_method("sort", (node,)), "values"))
            top = graph.graph.call_function(torch.ops.aten.topk.default, (node, 1))
            result = graph.graph.call_function(
                operator.sub, (ordered, graph.graph.call_function(operator.getitem, (top, 0)))
            )
        for user in users:
            user.replace_input_with(node, result)
        return 1

    check(hooked("model.layers.0", lambda h: h.sort().values - h.topk(1).values), edit, compile=False)


def test_appending_to_an_op_with_several_results():
    """The router's second choice becomes its first again."""

    def edit(graph):
        choices = passes.find(graph, torch.ops.aten.topk)
        return passes.append(graph, choices, lambda top: tuple(each[:, :1].repeat(1, 2) for each in top))

    model = tiny("mixtral", num_hidden_layers=1)
    with compile_engine.load(model, compile=False, extra_passes=[edit]) as engine:
        completions = engine.generate(prompts(9), max_tokens=2, **SCORED)
    assert_matches(tiny("mixtral", num_hidden_layers=1, num_experts_per_tok=1), *completions)


@pytest.mark.parametrize(
    "name", [name if i % 4 == 0 else pytest.param(name, marks=pytest.mark.slow) for i, name in enumerate(ACROSS_TOKENS)]
)
def test_a_look_alike_along_the_tokens_is_refused(llama_folder, name):
    with pytest.raises(CompileEngineError, match=r"share a batch|over the tokens|keep no state"):
        compile_engine.load(llama_folder, compile=False, extra_passes=[after("model.layers.0", ACROSS_TOKENS[name])])
