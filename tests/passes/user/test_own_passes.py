"""`extra_passes` and `disable_passes`. The reference is the model with the same change made by a hook."""

import pytest
import torch
from torch.fx import subgraph_rewriter

import compile_engine
from compile_engine import AdapterError, CompileEngineError, RequestError, UnsupportedModelError, passes
from compile_engine.passes.pipeline import OPTIONAL
from compile_engine.passes.user import custom_ops
from tests.inside import model_of, ops_by_layer
from tests.models import prompts, tiny
from tests.peft_adapters import assert_serves, save_adapter, with_peft
from tests.reference import SCORED, assert_matches
from tests.zoo.shrinking import tiny_of

aten = torch.ops.aten
DIRECTION = torch.linspace(-1, 1, 64)


def check(reference, source, **options):
    with compile_engine.load(source, **{"compile": False, "max_num_batched_tokens": 32, **options}) as engine:
        assert_matches(reference, *engine.generate(prompts(3, 50, 1), max_tokens=4, **SCORED))
        return engine.stats(), ops_by_layer(engine), len(model_of(engine).spec.subgraphs)


def by_helper(graph):
    return passes.replace(graph, passes.find(graph, aten.silu), torch.relu)


def by_target(graph):
    for node in passes.find(graph, aten.silu.default):
        node.target = aten.relu.default
    return 3


def by_fx(kind, target):
    def run(graph):
        graph.add_submodule("activation", torch.nn.ReLU())
        for node in passes.find(graph, aten.silu):
            with graph.graph.inserting_after(node):
                node.replace_all_uses_with(graph.graph.create_node(kind, target, node.args))
        graph.graph.eliminate_dead_code()
        graph.recompile()
        return 3

    return run


def by_pattern(graph):
    return len(subgraph_rewriter.replace_pattern(graph, lambda x: aten.silu.default(x), lambda x: x.clamp(min=0)))


@pytest.mark.parametrize(
    "edit",
    [
        by_helper,
        by_target,
        by_fx("call_function", torch.nn.functional.relu),
        by_fx("call_method", "relu"),
        by_fx("call_module", "activation"),
        by_pattern,
    ],
)
def test_each_way_to_edit_a_graph(two_layer_folder, edit):
    _, layers, blocks = check(
        tiny("llama", hidden_act="relu", num_hidden_layers=2), two_layer_folder, extra_passes=[edit]
    )
    assert blocks == 3 and not any("silu" in ops for ops in layers)


def steering(strength, module="model.layers.*"):
    return lambda graph: passes.append(graph, passes.find_outputs(graph, module), lambda x: x + strength * DIRECTION)


def steered(strength, *paths, layers=3):
    def add(module, args, output):
        return (
            (output[0] + strength * DIRECTION, *output[1:])
            if isinstance(output, tuple)
            else output + strength * DIRECTION
        )

    model = tiny("llama", num_hidden_layers=layers)
    for path in paths or [f"model.layers.{i}" for i in range(layers)]:
        model.get_submodule(path).register_forward_hook(add)
    return model


@pytest.mark.parametrize("path", ["model.layers.1", "model.layers.0.self_attn", "model.embed_tokens", "model.norm"])
def test_appending_to_a_module(two_layer_folder, path):
    check(steered(0.5, path, layers=2), two_layer_folder, extra_passes=[steering(0.5, path)])


def test_appending_to_attention_sees_the_decodes_too(one_layer_folder):
    def double(graph):
        return passes.append(graph, passes.find(graph, torch.ops.compile_engine.prefill_attention), lambda x: x * 2)

    model = tiny("llama", num_hidden_layers=1)
    for layer in model.model.layers:
        layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: args[0] * 2)
    check(model, one_layer_folder, extra_passes=[double])


@pytest.mark.slow
def test_the_pass_is_part_of_the_cache_key(llama, llama_folder, tmp_path):
    """Compiled. The two passes differ only in a value that they close over."""
    compiles = [
        check(steered(each), llama_folder, compile=True, extra_passes=[steering(each)])[0].compiles
        for each in (0.3, 0.7, 0.3)
    ]
    assert compiles[2] == 0
    check(tiny("llama"), llama_folder, compile=True)
    folder = save_adapter(tiny("llama"), tmp_path)
    with compile_engine.load(llama_folder, extra_passes=[steering(0.3)], adapters={"it": folder}) as engine:
        assert_serves(engine, "it", with_peft(steered(0.3), folder), steered(0.3))


def test_a_buffer_of_the_graph(one_layer_folder):
    def add(graph):
        graph.register_buffer("direction", DIRECTION * 0.5)
        (node,) = passes.find_outputs(graph, "model.norm")
        (head,) = passes.find(graph, aten.linear, "lm_head")
        with graph.graph.inserting_before(head):
            head.replace_input_with(
                node, graph.graph.call_function(aten.add.Tensor, (node, graph.graph.get_attr("direction")))
            )
        return 1

    check(steered(0.5, "model.norm", layers=1), one_layer_folder, extra_passes=[add])


@pytest.mark.parametrize("name", [each.__name__ for each in OPTIONAL])
def test_each_optional_pass_can_be_skipped(one_layer_folder, name):
    with compile_engine.load(one_layer_folder, compile=False, disable_passes=[name]) as engine:
        assert_matches(tiny("llama", num_hidden_layers=1), *engine.generate(prompts(3, 50, 1), max_tokens=4, **SCORED))
        assert name not in str(engine.explain())


def test_without_their_pass_adapters_are_refused(one_layer_folder, tmp_path):
    with pytest.raises(AdapterError, match="no adapter pass"):
        adapters = {"it": save_adapter(tiny("llama", num_hidden_layers=1), tmp_path)}
        compile_engine.load(one_layer_folder, compile=False, disable_passes=["adapt_matrices"], adapters=adapters)


def after_mlp(function):
    return lambda graph: passes.append(graph, passes.find_outputs(graph, "*.mlp"), function)


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"disable_passes": ["paged_attention"]}, RequestError, "optional passes are: rotation"),
        ({"disable_passes": "rotation"}, RequestError, "list of names"),
        ({"extra_passes": by_helper}, RequestError, "list of functions"),
        ({"extra_passes": [lambda graph: None]}, CompileEngineError, "must return the number"),
        ({"extra_passes": [by_helper, lambda graph: 1 // 0]}, CompileEngineError, "<lambda> failed: ZeroDivisionError"),
        ({"extra_passes": [lambda graph: passes.find(graph, torch.relu)]}, CompileEngineError, "one of torch.ops"),
        ({"extra_passes": [by_fx("call_method", "relu_")]}, CompileEngineError, "in place"),
        ({"extra_passes": [after_mlp(lambda x: None)]}, CompileEngineError, "must return tensors"),
        ({"extra_passes": [after_mlp(lambda x: x[..., :3])]}, CompileEngineError, "failed"),
        ({"extra_passes": [after_mlp(lambda x: x - x.mean(1))]}, UnsupportedModelError, "aten.mean.* tokens"),
        ({"extra_passes": [after_mlp(lambda x: -x if x.shape[1] > 99 else x)]}, UnsupportedModelError, "another path"),
    ],
)
def test_a_pass_that_cannot_work(one_layer_folder, options, kind, cause):
    with pytest.raises(kind, match=cause):
        compile_engine.load(one_layer_folder, compile=False, **options)


@torch.library.custom_op("lab::centered", mutates_args=())
def centered(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x - x.mean(dim, keepdim=True)


@torch.library.custom_op("lab::rectified", mutates_args=(), tags=[torch.Tag.pointwise])
def rectified(x: torch.Tensor) -> torch.Tensor:
    return x.relu()


for op in (centered, rectified):
    op.register_fake(lambda x, *_: torch.empty_like(x))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_custom_op_is_declared_checked_by_value_and_run(one_layer_folder, compiled, monkeypatch):
    monkeypatch.setattr(custom_ops, "_declared", set())
    edit, model = after_mlp(lambda x: rectified(centered(x, -1))), tiny("llama", num_hidden_layers=1)
    with pytest.raises(UnsupportedModelError, match=r"lab\.centered.*passes\.tokenwise"):
        check(model, one_layer_folder, extra_passes=[edit])
    passes.tokenwise(centered)
    with pytest.raises(UnsupportedModelError, match="another result beside other tokens"):
        check(model, one_layer_folder, extra_passes=[after_mlp(lambda x: centered(x, 1))])
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda _, args, out: (out - out.mean(-1, keepdim=True)).relu())
    for way in (True, "background") if compiled else (False,):  # the second reads the first's libraries
        check(model, one_layer_folder, extra_passes=[edit], compile=way)
    with pytest.raises(RequestError, match="lab::centered is not supported with ranks"):
        check(model, one_layer_folder, extra_passes=[edit], distributed_executor_backend="mp")


def test_a_composite_op_is_replaced_by_its_body(one_layer_folder):
    library, model = torch.library.Library("composite", "DEF"), tiny("llama", num_hidden_layers=1)
    library.define("squashed(Tensor x) -> Tensor")
    library.impl("squashed", lambda x: x.tanh() / 2, "CompositeImplicitAutograd")
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda _, args, out: out.tanh() / 2)
    check(model, one_layer_folder, extra_passes=[after_mlp(torch.ops.composite.squashed)])


def test_a_typo_beside_a_match_is_marked(two_layer_folder):
    def edit(graph):
        return steering(1, "model.layers.0")(graph) + steering(1, "model.layer.1")(graph)

    with pytest.warns(UserWarning, match=r"matched in part.*'model\.layer\.1'"):
        engine = compile_engine.load(two_layer_folder, compile=False, extra_passes=[edit])
    with engine:
        assert "edit (matched in part)" in str(engine.explain())


@pytest.mark.parametrize(
    ("edit", "near"),
    [
        (steering(1, "model.layer.1"), r"matches 'model\.layer\.1'\. The nearest paths are model\.layers\.1"),
        (lambda graph: len(passes.find(graph, aten.selu, "*.mlp")), r"The nearest ops are aten\.silu"),
        (lambda graph: 3, r"matched nothing\.$"),
    ],
)
def test_a_pass_that_matches_nothing_is_marked(two_layer_folder, edit, near):
    with pytest.warns(UserWarning, match=near):
        engine = compile_engine.load(two_layer_folder, compile=False, extra_passes=[edit])
    with engine:
        assert "<lambda> (matched nothing)" in str(engine.explain()) and "matched nothing." in engine.explain().html()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in ("gpt2", "kimi_linear", "gpt_oss")),
    ],
)
def test_a_changed_pass_reuses_the_trace_and_no_guard(model_type, settings):
    def loaded(function):
        model = tiny_of(model_type, vocab_size=123, **settings)
        with compile_engine.load(model, compile=False, extra_passes=[after_mlp(function)]) as engine:
            return (
                engine.stats().traces,
                [own.identity for own in model_of(engine).spec.subgraphs],
                len(engine.explain().stages),
            )

    (_, *first), (traces, *again), (_, *other) = loaded(torch.relu), loaded(torch.relu), loaded(torch.tanh)
    assert traces == 0 and first == again != other
    for _ in range(2):
        with pytest.raises(UnsupportedModelError, match="another path"):
            loaded(lambda x: -x if x.shape[-2] > 99 else x)
