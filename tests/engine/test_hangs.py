"""A step that hangs is noticed, a long one is not, and a call that can never be answered raises."""

import os
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import compile_engine
from compile_engine import CompileEngineError
from compile_engine.engine import watchdog
from compile_engine.runner.memory import untouched
from tests.inside import wait_until
from tests.server.wire import fetch


@pytest.fixture
def hooked(llama_folder, monkeypatch):
    """An engine whose next step first calls what is put in the list. Its watchdog's seconds last 20 ms."""
    hooks = []

    def backend(graph, inputs):
        def run(*arguments):
            if hooks:
                hooks.pop()()
            return graph.forward(*arguments)

        return run

    monkeypatch.setattr(watchdog, "SAMPLE_S", 0.02)
    with compile_engine.load(llama_folder, backend=backend) as engine:
        yield engine, hooks


def test_health_tells_a_long_step_from_one_that_hangs(hooked):
    (engine, hooks), release = hooked, threading.Event()

    def compute():
        while not release.is_set():
            pass

    with engine.serve(port=0, block=False) as server, ThreadPoolExecutor() as pool:
        hooks += [compute]
        call = pool.submit(engine.generate, [5], max_tokens=1)
        time.sleep(4 * watchdog.STALLED_AFTER * watchdog.SAMPLE_S)
        status = fetch(server, "/health")[0]
        release.set()
        assert status == 200 and call.result()
        release.clear()
        hooks += [release.wait]
        call = pool.submit(engine.generate, [5], max_tokens=1)
        try:
            wait_until(lambda: fetch(server, "/health")[0] == 503)
            status, reply = fetch(server, "/v1/completions", {"prompt": [5]})
            assert status == 503 and "no progress" in reply["error"]["message"]
        finally:
            release.set()
        assert call.result()
        wait_until(lambda: fetch(server, "/health")[0] == 200)


@pytest.mark.parametrize("closes", [True, False])
def test_a_step_that_never_ends_holds_no_caller(hooked, closes, monkeypatch):
    (engine, hooks), release = hooked, threading.Event()
    monkeypatch.setattr(watchdog, "DEAD_AFTER", 10**6 if closes else 40)
    hooks += [release.wait]
    with ThreadPoolExecutor() as pool:
        try:
            calls = [pool.submit(engine.generate, [5])]
            wait_until(lambda: not hooks)
            calls += [pool.submit(engine.stats), pool.submit(engine.generate, [6])]
            if closes:
                pool.submit(engine.close).result(20)
            for call in calls:
                with pytest.raises(CompileEngineError, match=r"closed|no progress"):
                    call.result(20)
        finally:
            release.set()


def test_a_call_from_the_engines_own_thread(hooked):
    engine, hooks = hooked
    waiting = engine.stream([5])
    for call in (engine.stats, lambda: engine.generate([5]), lambda: next(waiting)):
        hooks += [call]
        with pytest.raises(CompileEngineError, match="its own thread"):
            engine.generate([5])
        assert engine.generate([5], max_tokens=1)


def test_a_call_in_a_forked_child(llama):
    begun = llama.stream([5], max_tokens=250, ignore_eos=True)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        refused = 0
        try:
            threading.Timer(20, os._exit, [9]).start()
            for call in (lambda: llama.generate([5]), llama.stats, lambda: list(begun), llama.explain):
                with pytest.raises(CompileEngineError, match="forked"):
                    call()
                refused += 1
            llama.close()
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
    assert len(list(begun)) == 250


def test_the_program_can_fork_while_kv_pools_exceed_the_memory():
    pools = [untouched([psutil.virtual_memory().total + psutil.swap_memory().total], torch.uint8) for _ in range(2)]
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        os._exit(len(pools))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


def test_every_call_on_a_closed_engine(llama_folder):
    with compile_engine.load(llama_folder, compile=False) as engine:
        unread = engine.stream([5])
    calls = [lambda: engine.generate([5]), lambda: engine.embed([5]), lambda: next(unread)]
    calls += [lambda: engine.add_adapter("a", "b"), engine.stats, engine.explain, engine.profile, engine.serve]
    for call in calls:
        with pytest.raises(CompileEngineError, match="closed"):
            call()
