"""The layers run as one chain in C++, and small steps with a spin thread pool."""

import pytest
import torch

import compile_engine
from compile_engine.metadata.model_spec import ProgramName
from compile_engine.ops.cpu.chain import Chain
from tests.inside import model_of, worker_of
from tests.models import prompts, tiny
from tests.peft_adapters import trained
from tests.reference import SCORED, assert_matches


def test_all_layers_are_one_chain(llama):
    llama.generate(prompts(3), max_tokens=1)
    route = model_of(llama).programs[ProgramName.BACKBONE].route()
    assert [isinstance(each, Chain) for each in route] == [True]


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_a_spin_thread_pool_of_any_size_gives_the_same_values(llama, llama_folder, threads):
    """Also with more threads than cores. The adapter comes between two steps, and moves inputs that the chain holds."""
    batch, before = prompts(2, 200), torch.get_num_threads()
    adapted = trained(tiny("llama"))
    torch.set_num_threads(threads)
    try:
        with compile_engine.load(llama_folder) as engine:
            plain = engine.generate(batch, max_tokens=24, **SCORED)
            engine.add_adapter("tuned", adapted)
            tuned = engine.generate(batch, "tuned", max_tokens=24, **SCORED)
    finally:
        torch.set_num_threads(before)
    assert [each.logprobs for each in plain] == [
        each.logprobs for each in llama.generate(batch, max_tokens=24, **SCORED)
    ]
    assert_matches(adapted, *tuned)


def test_a_kernels_failure_fails_only_its_step(llama_folder, capfd):
    with compile_engine.load(llama_folder, kv_cache_tokens=64) as engine:
        expected = engine.generate([5], max_tokens=3, temperature=0)
        store = worker_of(engine).lora_pool
        engine.add_adapter("tuned", trained(tiny("llama")))
        engine.generate([5], "tuned", max_tokens=1)
        store._index[1, :, 1] += 10**6  # the width of one part of a layer
        with pytest.raises(compile_engine.CompileEngineError, match="a compiled layer failed"):
            engine.generate([5], "tuned", max_tokens=1)
        assert "out of range" in capfd.readouterr().err
        assert engine.generate([5], max_tokens=3, temperature=0) == expected
