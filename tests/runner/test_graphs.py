"""The padding and the fixed buffers of CUDA graphs, and a step's way to a device, on a machine without one."""

import contextlib
import dataclasses
import itertools
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import compile_engine
from compile_engine.cache.store import Cache
from compile_engine.compiler.build import build_spec
from compile_engine.config import EngineConfig
from compile_engine.executor.dummy_steps import largest_step
from compile_engine.executor.worker import Worker
from compile_engine.executor.worker_process import WorkerProcess
from compile_engine.hf.rope import build_rope_table
from compile_engine.metadata.builder import MetadataBuilder
from compile_engine.metadata.graph_inputs import CompileTarget
from compile_engine.metadata.padding import GraphShape
from compile_engine.metadata.plan import SAMPLED_LATER, Chunk, PromptLogprobsSpec, SampleSpec, StepPlan
from compile_engine.metadata.step import DeviceBuffer
from compile_engine.runner.lora_pool import staged
from compile_engine.runner.memory import FreeMemory
from compile_engine.runner.program import CompiledProgram
from compile_engine.runner.sampler import sample
from compile_engine.sampling_params import LogitBias, SamplingParams
from compile_engine.startup.cache_sizing import cache_sizes, lora_bytes, within_utilization
from compile_engine.startup.cold_start import open_bundle, worker_config
from tests.executor.threads import load_on_threads
from tests.inside import executor_of, load_as_for_a_gpu, noting_advances, worker_of
from tests.models import LENGTH, prompts, tiny
from tests.peft_adapters import trained
from tests.reference import assert_matches
from tests.replaying import Replaying, Tape

UNCOMPILED = EngineConfig.parse({"compile": False})
SCORED = {"logprobs": 3, "temperature": 0, "ignore_eos": True}
LONG = {"max_position_embeddings": 2048}


def new_engine(**options):
    options = {"compile": False, "max_num_seqs": 7, "max_num_batched_tokens": 64, "max_loras": 8} | options
    return load_as_for_a_gpu(tiny("llama", **LONG), Replaying, **options)


@contextlib.contextmanager
def only_replays():
    with mock.patch.object(CompiledProgram, "start", side_effect=AssertionError("a step ran from Python")):
        yield


@pytest.mark.parametrize("ranks", [1, 2])
def test_decode_mixed_and_speculative_steps_are_replayed(ranks):
    reference, adapted = tiny("llama", **LONG), trained(tiny("llama", **LONG))
    options = {"adapters": {"it": adapted}, "speculative": "ngram", "load": partial(load_on_threads, ranks=ranks)}
    with new_engine(**options) as engine, only_replays(), engine.profile() as profile:
        # The first holds block 0, which padding would overwrite.
        for batch in (prompts(3, 9, 20), [ids * 4 for ids in prompts(1, 2, 3, 30, 5, seed=1)], prompts(1100, 65)):
            names = [None, "it"] * 3
            for name, completion in zip(
                names, engine.generate(batch, names[: len(batch)], max_tokens=12, **SCORED), strict=False
            ):
                assert_matches(adapted if name else reference, completion)
    assert any(step.prefill_tokens and step.decode_tokens for step in profile.steps)
    assert any(step.decode_tokens > step.running + 1 for step in profile.steps), "some had drafts"


def test_the_persistent_batch_follows_sequences_across_blocks_and_windows():
    model, lengths = tiny("gemma2"), [70, 45, 20, 60]
    with load_as_for_a_gpu(model, Replaying, compile=False, max_num_seqs=3, max_num_batched_tokens=16) as engine:
        with noting_advances() as advanced, only_replays():
            assert_matches(model, *engine.generate(prompts(3, 30, 17, 9), max_tokens=lengths, **SCORED))
        assert sum(advanced) > 60


def test_graphs_are_captured_again_only_if_memory_has_moved():
    with new_engine(max_num_batched_tokens=4, max_num_seqs=1) as engine:
        worker, scaled = worker_of(engine), {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
        worker.lora_pool._in_place = False  # a GPU copies adapters into an arena
        worker.reserve_lora_memory(4 * 30_000, 0)
        engine._client.capture_graphs()
        for name, settings, options, expected in [
            ("first", {}, {}, 0),
            ("fits the arena", {}, {"target_modules": ["q_proj"]}, 0),
            ("its own norm", {}, {"target_modules": ["k_proj"], "modules_to_save": ["model.norm"]}, 0),
            ("a larger rank", {}, {"target_modules": ["v_proj"], "r": 17}, 1),
            ("a larger arena", {}, {"r": 16}, 1),
            ("a longer table", {"rope_parameters": scaled}, {"target_modules": ["k_proj"]}, 1),
        ]:
            reference, before = (
                trained(tiny("llama", **LONG, **settings), len(name), **options),
                worker.runner.graphs.captures,
            )
            engine.add_adapter(name, reference)
            assert_matches(reference, *engine.generate(prompts(1), name, max_tokens=4, **SCORED))
            assert (name, worker.runner.graphs.captures - before) == (name, expected)


def test_adapters_leave_a_steps_memory_free_and_idle_ones_make_room():
    """On a device with room for a step and two adapters. The step's share is asked for at each growth."""
    references = {name: trained(tiny("llama", **LONG), seed) for seed, name in enumerate("abc")}
    with new_engine(adapters=references) as engine:
        pool, empty = worker_of(engine).lora_pool, torch.empty
        size = engine._client.served_model("a").variant.adapter.shards[0].numel
        pool._in_place = False
        pool.reserve(2 * size * 4, 12345)

        def full_device(*sizes, **options):
            if sizes == (12345,):
                raise torch.OutOfMemoryError("planted")
            return empty(*sizes, **options)

        with mock.patch.object(torch, "empty", full_device):
            for name in "abca":
                assert_matches(references[name], *engine.generate(prompts(5), name, max_tokens=3, **SCORED))
            with pytest.raises(compile_engine.CompileEngineError, match="do not fit the GPU"):
                engine.generate(prompts(5, 6, 7), [*"abc"], max_tokens=3)
            assert_matches(references["b"], *engine.generate(prompts(5), "b", max_tokens=3, **SCORED))
        assert len(pool._arena) == 2 * size


def test_ranks_fill_their_arenas_alike_and_refill_them_from_a_key():
    with load_on_threads(tiny("llama"), 2, adapters={"it": trained(tiny("llama"), lora_bias=True)}) as engine:
        adapter, pool = (
            engine._client.served_model("it").variant.adapter,
            executor_of(engine).workers[0].lora_pool,
        )
        before, after = ({shard.numel for shard in x.shards} for x in (adapter, staged(adapter, torch.half, False)))
        assert (len(before), len(after)) == (2, 1)
        pool.hold({1: adapter.of_rank(0)})
        pool._evict(())
        pool.hold({1: SimpleNamespace(key=adapter.key)})
        assert pool.num_residents == 1


def test_a_gpus_memory_is_divided():
    gib, config = 2**30, EngineConfig.parse({"gpu_memory_utilization": 0.5})
    memory = FreeMemory(free=62 * gib, step=gib, total=80 * gib)
    left = within_utilization(memory, 16 * gib, 0.5)
    assert (left, cache_sizes("cuda", left, gib, 0, config)) == (22 * gib, (22, 0))
    for share in (0.2, 1):
        with pytest.raises(compile_engine.RequestError, match=r"take 18\.0 GiB.*at most 79\.0 GiB"):
            within_utilization(memory, 16 * gib, share)
    asking = EngineConfig.parse({"kv_cache_tokens": 19 * 16})
    assert [lora_bytes(3 * gib, 20 * gib, gib, 0, own) for own in (config, asking)] == [3 * gib, 0]


@pytest.mark.parametrize("ranks", [1, 2])
def test_after_a_failed_capture_steps_run_without_a_graph(caplog, ranks):
    tries = itertools.count(1)

    class FailsOnce(Replaying):
        def __call__(self, function):
            replay = super().__call__(function)
            if next(tries) == 3 * ranks:
                raise RuntimeError("operation not permitted when stream is capturing")
            return replay

    options = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "load": partial(load_on_threads, ranks=ranks)}
    with load_as_for_a_gpu(tiny("llama"), FailsOnce, **options) as engine:
        for batch in (prompts(3, 9, 20), prompts(5, seed=1)):  # the first size has its graph
            assert_matches(tiny("llama"), *engine.generate(batch, max_tokens=5, **SCORED))
    assert next(tries) == 3 * ranks + 1
    assert caplog.text.count("could not be captured") == ranks and "stream is capturing" in caplog.text


def test_a_rank_copies_a_weight_to_the_host_before_it_sends_it():
    process = WorkerProcess()
    process.worker = None
    with pytest.raises(NotImplementedError, match="copy out of meta"):
        process.call(lambda worker: torch.empty(2, device="meta"), (), {})


def test_padding_writes_nowhere_and_buffers_stay_in_place():
    builder = MetadataBuilder(torch.device("cpu"))
    first, second = (
        GraphShape(4, 3, 4, True, 0, 0).pad(builder.arrays(StepPlan(chunks))).arrays
        for chunks in ((Chunk([7], 17, [[0, 5]]),), (Chunk([8], 0, [[0]]), Chunk([9], 1, [[2]])))
    )
    del first["block_tables"], second["block_tables"]
    assert (first["query_starts"].tolist(), first["seq_lens"].tolist()) == ([0, 1, 4, 4], [18, 3, 0])
    buffer = DeviceBuffer(first, torch.device("cpu"))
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
    assert not worker.rope_cache.places and not any(each.any() for each in worker.runner.caches.kv)


def test_a_step_on_another_device_waits_only_for_its_results(llama_folder):
    """The meta device has no values, so any earlier look at one, or a tensor left on the host, is an error."""
    bundle = open_bundle(llama_folder, UNCOMPILED)
    bundle = dataclasses.replace(bundle, target=CompileTarget("meta", *[torch.bfloat16] * 3, triton=True))
    worker = new_worker(bundle)
    worker.add_rope_tables([build_rope_table(bundle.rope_modules, LENGTH, LENGTH)])
    worker.lora_pool.hold({1: worker.lora_pool.idle_adapter()})
    assert {each.device.type for each in worker.model.weights.by_number.values()} == {"meta"}
    params = SamplingParams(
        top_k=3, logprobs=2, presence_penalty=1, repetition_penalty=1.1, logit_bias=LogitBias.of({4: 1})
    )
    sample_specs = SampleSpec(params, 0, [1, 2, 3], 2), SampleSpec(SamplingParams(), 0, [1], 1)
    chunks = (
        Chunk([3], 2, [[0]], sample=sample_specs[0]),
        Chunk([1, 2, 3], 0, [[1]], 0, 1, -1, sample_specs[1], PromptLogprobsSpec(0, [2, 3], 1)),
    )
    worker.forward(StepPlan(chunks))
    worker.sample(sample_specs)
    worker.forward(StepPlan((Chunk([~0], 3, [[0]], sample=SAMPLED_LATER),)))
    with pytest.raises(NotImplementedError, match="meta"):
        worker.results()


def test_the_ops_of_sampling_do_not_grow_with_the_rows():
    def ops_for(rows):
        edits = {"repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1, "top_k": 20}
        params = [SamplingParams(logit_bias=LogitBias.of({row: 1}), **edits) for row in range(rows)]
        specs, logits = (
            [SampleSpec(own, 0, [1] * 1000, 9, bytes(500)) for own in params],
            torch.empty(rows, 4000, device="meta"),
        )
        sample(logits, specs)
        with Tape() as tape:
            sample(logits, specs)
        copies = [
            op for op, _, named, _ in tape.calls if op == torch.ops.aten._to_copy.default and named.get("non_blocking")
        ]
        return len(tape.calls), len(copies)

    count, uploads = ops_for(128)
    assert ops_for(2) == (count, uploads) and count + 4 < 60 and uploads == 1  # the Triton sampler is four ops


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "sees 0 GPUs"),
        ({"kv_cache_dtype": "fp8"}, "needs a GPU"),
        ({"gpu_memory_utilization": 0.9}, "needs a GPU"),
        ({"gpu_memory_utilization": 90}, "from 0.01 to 1"),
    ],
)
def test_refusals(llama_folder, options, message):
    with pytest.raises(compile_engine.RequestError, match=message):
        compile_engine.load(llama_folder, compile=False, **options)
