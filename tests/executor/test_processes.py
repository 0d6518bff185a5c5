"""Ranks in local processes, on gloo."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import compile_engine
from compile_engine import CompileEngineError
from compile_engine.engine import watchdog
from tests.executor.parity import assert_long_adapters_in_both_splits
from tests.executor.threads import weight_bytes_of
from tests.inside import is_gone, process_of, wait_until
from tests.models import GPT2, SMOL, prompts, tiny
from tests.reference import SCORED, assert_matches, pretrained


def ranks_of(engine):
    return [psutil.Process(each.pid) for each in engine._client.thread.loop.executor.processes]


def test_two_compiled_ranks_and_then_the_death_of_one(llama_folder, tmp_path):
    with compile_engine.load(llama_folder, tensor_parallel_size=2, micro_batches=3) as engine:
        compiles, ranks = engine.stats().compiles, ranks_of(engine)
        assert_long_adapters_in_both_splits(engine, tmp_path)
        assert engine.stats().compiles == compiles
        assert {each.laddr.ip for rank in ranks for each in rank.net_connections()} == {"127.0.0.1"}
        pieces = engine.stream(prompts(5)[0], adapter="x8", max_tokens=2000, ignore_eos=True)
        next(pieces)
        ranks[1].kill()
        started = time.monotonic()
        with pytest.raises(CompileEngineError, match=r"Rank 1 .* died with SIGKILL"):
            list(pieces)
        wait_until(lambda: all(map(is_gone, ranks)))
        assert time.monotonic() - started < 10
        with pytest.raises(CompileEngineError, match="Rank 1"):
            engine.generate(prompts(5))


@pytest.mark.slow
def test_four_ranks_from_memory_and_a_death_while_idle(tmp_path):
    with compile_engine.load(tiny("llama"), tensor_parallel_size=4, micro_batches=2, compile=False) as engine:
        assert_long_adapters_in_both_splits(engine, tmp_path)
        ranks = ranks_of(engine)
        ranks[2].send_signal(signal.SIGHUP)
        wait_until(lambda: all(map(is_gone, ranks)) and "closed" in repr(engine))
        with pytest.raises(CompileEngineError, match=r"Rank 2 .* SIGHUP"):
            engine.generate(prompts(5))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "count"), [(GPT2, 2), (SMOL, 3)])
def test_real_models(model, count):
    with compile_engine.load(model, compile=False) as alone:
        (whole,) = weight_bytes_of(alone)
    with compile_engine.load(model, tensor_parallel_size=count, micro_batches=2) as engine:
        assert all(1 <= each * count / whole < 1.02 for each in weight_bytes_of(engine))
        assert_matches(pretrained(model), *engine.generate(prompts(600, 500, 3), max_tokens=4, **SCORED))
        ranks = ranks_of(engine)
    assert all(map(is_gone, ranks))


@pytest.mark.slow
def test_no_rank_outlives_a_killed_engine(llama_folder):
    script = (
        f"from compile_engine import load; engine = load({llama_folder!r}, tensor_parallel_size=2, compile=False)\n"
        "print(flush=True)\nwhile True: engine.generate([[5] * 9] * 8)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        ranks = psutil.Process(process.pid).children()
        process.kill()
    assert len(ranks) == 2
    wait_until(lambda: all(map(is_gone, ranks)), 5)


@pytest.mark.slow
def test_one_worker_in_a_process_and_an_error_at_its_start(llama_folder):
    options = {"distributed_executor_backend": "mp", "compile": False}
    with compile_engine.load(llama_folder, **options) as engine, engine.profile() as profile:
        assert_matches(pretrained(llama_folder), *engine.generate(prompts(9), max_tokens=3, **SCORED))
    assert profile.ops["packed_linear"] > 0
    before = set(psutil.Process().children())
    with pytest.raises(compile_engine.RequestError, match="backend='absent'"):
        compile_engine.load(llama_folder, distributed_executor_backend="mp", backend="absent")
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mp", "ray"])
def test_a_rank_that_hangs_is_noticed_and_close_ends_it(llama_folder, monkeypatch, backend):
    monkeypatch.setattr(watchdog, "SAMPLE_S", 0.05)
    options = {"tensor_parallel_size": 2, "compile": False, "distributed_executor_backend": backend}
    with ThreadPoolExecutor() as pool, compile_engine.load(llama_folder, **options) as engine:
        rank = psutil.Process(engine._client.thread.collective_rpc(process_of)[1])
        for resumes in (True, False):
            rank.suspend()
            call = pool.submit(engine.generate, [5], max_tokens=1)
            wait_until(lambda: "no progress" in str(engine._client.unhealthy), 60)
            if resumes:
                rank.resume()
                assert call.result(20)
                wait_until(lambda: not engine._client.unhealthy)  # the result comes before the step ends
    with pytest.raises(CompileEngineError, match="closed"):
        call.result()
    wait_until(lambda: is_gone(rank))
