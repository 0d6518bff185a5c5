"""Data-parallel attention, with the experts split between the ranks."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import compile_engine
from compile_engine import CompileEngineError, RequestError
from compile_engine.metadata import micro_batches
from compile_engine.metadata.micro_batches import plan_lockstep
from compile_engine.quant.weight import Matrix
from compile_engine.scheduler.data_parallel import DataParallelScheduler
from compile_engine.scheduler.scheduler import Scheduler
from tests import models
from tests.executor.threads import load_on_threads, weight_bytes_of
from tests.inside import executor_of, is_gone, is_idle, process_of, wait_until
from tests.models import rounded, tiny, with_weights_in_groups
from tests.peft_adapters import save_adapter, with_peft
from tests.reference import SCORED, assert_matches, error_of
from tests.scheduler.stepping import caches_of, run_step, sequence
from tests.zoo.shrinking import VOCAB, tiny_of

prompts = partial(models.prompts, vocab=VOCAB)
load_split = partial(load_on_threads, option="attention_data_parallel_size")
EXPERTS = {"target_modules": ["o_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
UNSCORED = {"logprobs": 3, "temperature": 0, "ignore_eos": True}
slow = partial(pytest.param, marks=pytest.mark.slow)


def mixtral():
    return tiny("mixtral", max_position_embeddings=4096, num_hidden_layers=2)


def ranks_of(engine):
    return engine._client.thread.loop.scheduler.ranks


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("deepseek_v3", {"speculative": "ngram"}),
        slow("qwen3_next", {"quantization": "int4", "matmul_dtype": "float32"}),
        slow("gpt_oss", {}),
        slow("mixtral", {"quantization": "int8"}),
        slow("llama4_text", {}),
        slow("kimi_linear", {}),
    ],
)
def test_unequal_loads_an_idle_rank_and_one_sided_preemption(model_type, options, tmp_path):
    as_quantized = {"int4": partial(with_weights_in_groups, bits=4), "int8": rounded}.get(options.get("quantization"))
    reference = as_quantized(tiny_of(model_type)) if as_quantized else tiny_of(model_type)
    adapters, shared = {"it": save_adapter(tiny_of(model_type), tmp_path, **EXPERTS)}, prompts(35)[0]
    small = {"kv_cache_tokens": 128, "max_num_batched_tokens": 24}
    with load_split(tiny_of(model_type), 2, adapters=adapters, **small, **options) as engine:
        batch = [shared + own * 3 for own in prompts(1, 2, 3, 4)] + prompts(3, seed=1)
        *adapted, plain = engine.generate(batch, ["it"] * 4 + [None], max_tokens=[30] * 4 + [9], **UNSCORED)
        assert [bool(rank.preemptions) for rank in ranks_of(engine)] == [True, False]
        assert engine.stats().prefix_hit_tokens and is_idle(engine)
        assert_matches(reference, plain, *engine.generate(prompts(50), max_tokens=3, **SCORED))
    assert min(error_of(reference, each) for each in adapted) > 0.01
    assert_matches(with_peft(reference, tmp_path), *adapted)


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    folder = save_adapter(mixtral(), tmp_path_factory.mktemp("adapter"), **EXPERTS)
    with load_split(mixtral(), 4, adapters={"it": folder}, micro_batches=3) as engine:
        yield engine, {None: mixtral(), "it": with_peft(mixtral(), folder)}


def test_both_splits_after_a_prefix_hit_and_with_chunked_prefill(four):
    (engine, references), (shared, long) = four, prompts(320, 2300)
    for names, batch, expected in [
        (["it"], [shared], [(320,), (1,), (1,), (1,)]),
        (["it", None], [shared + long, long[:5]], [(683, 683, 682), (3, 2, 0), (1, 0, 0), (1, 0, 0)]),
        (["it", "it", None], prompts(600, 500, 40, seed=1), [(600, 500), (40, 0), (1, 0), (1, 0)]),
    ]:
        with mock.patch.object(executor_of(engine), "execute", wraps=executor_of(engine).execute) as execute:
            completions = engine.generate(batch, names, max_tokens=3, **UNSCORED)
        assert execute.call_args_list[0].args[0].by_rank[0].rank_tokens == expected
        for name, completion in zip(names, completions, strict=True):
            assert_matches(references[name], completion)
    assert engine.stats().prefix_hit_tokens == 320


@settings(max_examples=8)
@given(st.integers(0, 2**32))
def test_all_ranks_issue_the_same_collectives(four, seed):
    (engine, references), chance = four, random.Random(seed)
    batch = prompts(*(chance.choice([1, 2, 3, 40, 90]) for _ in range(chance.randint(1, 7))), seed=seed)
    names, lengths = [chance.choice([None, "it"]) for _ in batch], [chance.randint(1, 5) for _ in batch]
    with mock.patch.object(micro_batches, "MIN_TOKENS", 32):
        next(engine.stream(batch[0][::-1], max_tokens=500, ignore_eos=True))  # and so cancelled
        completions = engine.generate(batch, names, max_tokens=lengths, **SCORED)
    wait_until(lambda: is_idle(engine))
    logs = [worker.model.communicator.exchanges for worker in executor_of(engine).workers]
    for calls in zip(*logs, strict=True):
        assert len({call[:2] for call in calls}) == 1
        assert [call[2] for call in calls] == list(zip(*(call[3] for call in calls), strict=True))
    for name, completion in zip(names, completions, strict=True):
        assert_matches(references[name], completion)


@given(st.lists(st.lists(st.sampled_from([1, 2, 5, 400, 1024]), max_size=3), min_size=2, max_size=4), st.integers(1, 5))
def test_one_split_plan(lengths, count):
    sizes = plan_lockstep(lengths, count)
    assert [*map(sum, sizes)] == [*map(sum, lengths)] and len({*map(len, sizes)}) == 1
    most = max(map(len, lengths))
    splits = max(map(sum, lengths)) >= 1024 and not any(1 in own for own in lengths)
    assert len(sizes[0]) == (1 if not splits else count if most == 1 else min(count, most))


def test_routing_follows_prefixes_and_adapters_until_a_rank_is_much_busier():
    scheduler = DataParallelScheduler([Scheduler(caches_of(100, True), 16, 999, 4) for _ in range(2)], 1)

    def ranks_for(*sequences):
        for each in sequences:
            scheduler.add(each)
        return [int(each in scheduler.ranks[1].waiting) for each in sequences]

    assert ranks_for(sequence([1] * 40, 1), sequence([2] * 40, 1)) == [0, 1]
    run_step(scheduler)
    assert ranks_for(*(sequence([2] * 40, 1) for _ in range(5))) == [1, 1, 1, 1, 0]
    run_step(scheduler)
    assert ranks_for(*(sequence([i], 1, adapter=name) for i, name in enumerate("abba"))) == [0, 1, 1, 0]


def test_one_ranks_busy_adapter_does_not_starve_anothers():
    scheduler, seen = DataParallelScheduler([Scheduler(caches_of(999, False), 64, 99, 1) for _ in range(2)], 1), set()
    for number in range(20):
        scheduler.ranks[0].add(sequence([1], 5, adapter="busy"))
        if number == 3:
            scheduler.ranks[1].add(sequence([1], 1, adapter="rare"))
        seen |= {each.variant.adapter_key for each in run_step(scheduler).sequences}
    assert seen == {b"busy", b"rare"}


def test_a_rank_reads_and_holds_only_its_own_experts(tmp_path):
    model, read, labels = mixtral(), Matrix.read, Counter()
    model.save_pretrained(tmp_path)  # with a tensor for each matrix of each expert, which transformers would stack
    experts = sum(weight.nbytes for name, weight in model.named_parameters() if ".experts." in name)
    with compile_engine.load(str(tmp_path), compile=False) as engine:
        (whole,) = weight_bytes_of(engine)

    def counting(matrix, rows):
        labels[matrix.sources[0].flatten()[0].item()] += 1
        return read(matrix, rows)

    with mock.patch.object(Matrix, "read", counting), load_split(str(tmp_path), 4) as engine:
        assert weight_bytes_of(engine) == pytest.approx([whole - experts * 3 / 4] * 4, rel=0.05)
        assert_matches(model, *engine.generate(prompts(9, 3), max_tokens=3, **SCORED))
        assert [stage.sites for stage in engine.explain().stages if stage.name == "expert_parallel"] == [2]
    assert list(labels.values()) == [1] * (2 * 8 * 3)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("llama", {}, "is dense. Use data_parallel_size=3"),
        ("mixtral", {}, "8 experts. These sizes would work: 1, 2, 4, 8"),
        ("mixtral", {"tensor_parallel_size": 2}, "not supported with tensor_parallel_size"),
    ],
)
def test_refusals(model_type, options, message):
    with pytest.raises(RequestError, match=message):
        compile_engine.load(tiny(model_type, num_hidden_layers=1), attention_data_parallel_size=3, **options)


@pytest.mark.parametrize(
    ("backend", "compiled", "fault"),
    [("mp", False, "kill"), slow("mp", True, "suspend"), slow("ray", False, "kill"), slow("ray", False, "suspend")],
)
def test_processes_and_then_a_dead_or_stuck_rank(backend, compiled, fault, tmp_path):
    mixtral().save_pretrained(tmp_path / "model")
    options = {"distributed_executor_backend": backend, "compile": compiled, "micro_batches": 2}
    options["adapters"] = {"it": save_adapter(mixtral(), tmp_path / "it", **EXPERTS)}
    with (
        ThreadPoolExecutor() as pool,
        compile_engine.load(str(tmp_path / "model"), attention_data_parallel_size=2, **options) as engine,
    ):
        plain, adapted = engine.generate(prompts(1100, 20), [None, "it"], max_tokens=4, **SCORED)
        assert_matches(mixtral(), plain)
        assert_matches(with_peft(mixtral(), tmp_path / "it"), adapted)
        ranks = [psutil.Process(pid) for pid in engine._client.thread.collective_rpc(process_of)]
        calls = [pool.submit(engine.generate, [i], max_tokens=4000, ignore_eos=True) for i in range(3)]
        wait_until(lambda: engine.stats().running == 3)
        getattr(ranks[1], fault)()
        started = time.monotonic()
        for call in calls:
            with pytest.raises(CompileEngineError, match="Rank 1" if fault == "kill" else "no progress"):
                call.result(60)
        wait_until(lambda: all(map(is_gone, ranks)))
        assert time.monotonic() - started < 20
