"""The padding and the fixed buffers of CUDA graphs, and a step's way to a device, on a machine without one."""

import dataclasses

import pytest
import torch

import compile_engine
from compile_engine.compiler.build import build_spec
from compile_engine.compiler.cache import Cache
from compile_engine.config import EngineConfig
from compile_engine.engine.cold_start import open_bundle, worker_config
from compile_engine.executor.dummy_steps import largest_step
from compile_engine.executor.worker import Worker
from compile_engine.executor.worker_process import WorkerProcess
from compile_engine.hf.rope import build_rope_table
from compile_engine.metadata.builder import MetadataBuilder, arrays_in
from compile_engine.metadata.graph_inputs import CompileTarget
from compile_engine.metadata.padding import with_decodes
from compile_engine.metadata.plan import Chunk, PromptLogprobsSpec, SampleSpec, StepPlan
from compile_engine.metadata.step import StepBuffer
from compile_engine.runner.sampler import fetch
from compile_engine.sampling_params import LogitBias, SamplingParams
from tests.inside import load_as_for_a_gpu, worker_of
from tests.lora import trained
from tests.models import LENGTH, prompts, tiny
from tests.reference import SCORED, assert_matches
from tests.replaying import Replaying

UNCOMPILED = EngineConfig.parse({"compile": False})
LONG = {"max_position_embeddings": 2048}


@pytest.fixture
def engine():
    options = {"compile": False, "max_num_seqs": 7, "max_num_batched_tokens": 64}
    with load_as_for_a_gpu(tiny("llama", **LONG), Replaying, **options) as each:
        worker_of(each).lora_pool._in_place = False  # a GPU copies adapters into an arena
        yield each


def test_replayed_steps_give_the_same_values(engine):
    graphs = worker_of(engine).runner.graphs
    assert (graphs.sizes, graphs.captures) == ([1, 2, 4, 8], 4)
    # The first holds block 0, which padding would overwrite.
    # The prompt of 65 ends in a decode that samples nothing else.
    for batch in (prompts(3, 9, 20), prompts(1, 2, 3, 4, 5, seed=1), prompts(65, seed=2)):
        assert_matches(tiny("llama", **LONG), *engine.generate(batch, max_tokens=20, **SCORED))
    assert graphs.captures == 4
    assert_matches(tiny("llama", **LONG), *engine.generate(prompts(1020), max_tokens=9, **SCORED))
    assert graphs.captures == 5, "for a wider block table"


def test_a_graph_is_captured_again_only_if_memory_has_moved(engine):
    graphs, scaled = worker_of(engine).runner.graphs, {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}

    def captures_for(name, reference):
        before = graphs.captures
        assert_matches(reference, *engine.generate(prompts(5), name, max_tokens=4, **SCORED))
        return graphs.captures - before

    for name, settings, options, expected in [
        ("first", {}, {}, 1),
        ("fits the arena", {}, {"target_modules": ["q_proj"]}, 0),
        ("a larger arena", {}, {"r": 16}, 1),
        ("a larger rank", {}, {"target_modules": ["v_proj"], "r": 17}, 1),
        ("a longer table", {"rope_parameters": scaled}, {"target_modules": ["k_proj"]}, 1),
        ("its own norm", {}, {"target_modules": ["k_proj"], "modules_to_save": ["model.norm"]}, 1),
    ]:
        reference = trained(tiny("llama", **LONG, **settings), len(name), **options)
        engine.add_adapter(name, reference)
        assert (name, captures_for(name, reference)) == (name, expected)
    assert [captures_for(None, tiny("llama", **LONG)) for _ in range(2)] == [1, 0]


def test_after_a_failed_capture_steps_run_without_a_graph(caplog):
    tries = []

    class FailsAtTheSecond(Replaying):
        def __call__(self, function):
            tries.append(super().__call__(function))
            if len(tries) == 2:
                raise RuntimeError("operation not permitted when stream is capturing")
            return tries[-1]

    with load_as_for_a_gpu(tiny("llama"), FailsAtTheSecond, compile=False, max_num_seqs=4) as engine:
        for batch in (prompts(3, 9, 20), prompts(5, seed=1)):  # the first size has its graph
            assert_matches(tiny("llama"), *engine.generate(batch, max_tokens=5, **SCORED))
    assert len(tries) == 2
    assert caplog.text.count("could not be captured") == 1 and "stream is capturing" in caplog.text


def test_a_rank_copies_a_weight_to_the_host_before_it_sends_it():
    process = WorkerProcess()
    process.worker = None
    with pytest.raises(NotImplementedError, match="copy out of meta"):
        process.call(lambda worker: torch.empty(2, device="meta"), (), {})


def test_padding_writes_nowhere_and_buffers_stay_in_place():
    builder = MetadataBuilder(torch.device("cpu"))
    first, second = (
        arrays_in(builder.fields(with_decodes(StepPlan(chunks, table_width=4), 4)))
        for chunks in ((Chunk([7], 17, [[0, 5]]),), (Chunk([8], 0, [[0]]), Chunk([9], 1, [[2]])))
    )
    buffer = StepBuffer(first, torch.device("cpu"))
    addresses = [each.data_ptr() for each in buffer.tensors.values() if each.numel()]
    assert buffer.tensors["slot_mapping"].tolist() == [81, -1, -1, -1]
    buffer.fill(second)
    assert buffer.tensors["slot_mapping"].tolist() == [0, 33, -1, -1]
    assert all(each.tolist() == second[name].tolist() for name, each in buffer.tensors.items())
    assert not any(each % 64 for each in addresses)


def new_worker(bundle):
    return Worker(worker_config(bundle, build_spec(bundle, Cache()).spec, UNCOMPILED), Cache())


@pytest.mark.parametrize(("tokens", "sequences"), [(600, 8), (5, 256), (300, 1)])
def test_the_profiling_step_is_the_largest_and_leaves_no_trace(llama_folder, tokens, sequences):
    plan = largest_step(tokens, sequences, LENGTH)
    assert plan.num_tokens == tokens and len(plan.chunks) >= min(tokens, sequences)
    bundle = open_bundle(llama_folder, UNCOMPILED)
    worker = new_worker(bundle)
    worker.profile_run(build_rope_table(bundle.rope_modules, LENGTH, tokens), tokens, sequences)
    assert not worker.rope_cache.places and not any(each.any() for each in worker.runner._caches)


def test_a_step_on_another_device_waits_only_for_its_results(llama_folder):
    """The meta device has no values, so any earlier look at one, or a tensor left on the host, is an error."""
    bundle = open_bundle(llama_folder, UNCOMPILED)
    bundle = dataclasses.replace(bundle, target=CompileTarget("meta", *[torch.bfloat16] * 3, triton=True))
    worker = new_worker(bundle)
    worker.add_rope_tables([build_rope_table(bundle.rope_modules, LENGTH, LENGTH)])
    worker.lora_pool.hold({1: worker.lora_pool.idle_adapter()})
    assert {each.device.type for each in worker.program._values if each is not None} == {"meta"}
    params = SamplingParams(
        top_k=3, logprobs=2, presence_penalty=1, repetition_penalty=1.1, logit_bias=LogitBias.of({4: 1})
    )
    sample_specs = SampleSpec(params, 0, [1, 2, 3], 2), SampleSpec(SamplingParams(), 0, [1], 1)
    chunks = (
        Chunk([3], 2, [[0]], sample=sample_specs[0]),
        Chunk([1, 2, 3], 0, [[1]], 0, 1, sample_specs[1], PromptLogprobsSpec(0, [2, 3], 1)),
    )
    (sampled,), _ = worker.runner.launch(StepPlan(chunks))
    assert (sampled.token_ids.shape, sampled.logprobs.shape) == ((4,), (3, 5))
    with pytest.raises(NotImplementedError, match="meta"):
        fetch([sampled])


def test_a_gpu_that_is_not_there(llama_folder):
    with pytest.raises(compile_engine.RequestError, match="sees 0 GPUs"):
        compile_engine.load(llama_folder, device="cuda")
