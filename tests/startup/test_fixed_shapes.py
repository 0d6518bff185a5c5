"""`warmup_shapes`."""

import pytest
import torch

import compile_engine
from tests.models import prompts, tiny
from tests.peft_adapters import trained
from tests.reference import SCORED, assert_matches

BATCHES = [prompts(1), prompts(3, 1, 70, 2), prompts(*[2] * 9, seed=1), prompts(31, seed=2)]


def test_a_back_end_sees_only_the_declared_static_shapes():
    counts = []

    def static(graph, inputs):
        assert all(isinstance(each, torch.Tensor) for each in inputs), "a dynamic size would be an input"
        counts.append({each.shape[1] for each in inputs if each.shape[::2] == (1, 64)})
        return graph.forward

    model = tiny("gemma2", num_hidden_layers=2)  # one with a window, and one without
    with compile_engine.load(model, backend=static, warmup_shapes=[32, 4], max_num_seqs=6) as engine:
        compiled = len(counts)
        for batch in BATCHES:
            assert_matches(model, *engine.generate(batch, max_tokens=5, **SCORED))
        assert len(counts) == compiled == engine.stats().compiles
    assert set().union(*counts) == {4, 32}


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [[40], [1, 8, 300]], ids=str)
def test_with_inductor_adapters_still_compile_nothing(llama_folder, shapes):
    adapted = trained(tiny("llama", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}))
    with compile_engine.load(llama_folder, warmup_shapes=shapes) as engine:
        compiles = engine.stats().compiles
        engine.add_adapter("it", adapted)
        for batch in BATCHES:
            assert_matches(adapted, *engine.generate(batch, "it", max_tokens=5, **SCORED))
        assert engine.stats().compiles == compiles


@pytest.mark.parametrize("shapes", [8, [0], ["a"]], ids=str)
def test_bad_shapes(llama_folder, shapes):
    with pytest.raises(compile_engine.RequestError, match="warmup_shapes"):
        compile_engine.load(llama_folder, warmup_shapes=shapes)
