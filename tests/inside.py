"""What the tests read from inside an engine."""

import contextlib
import dataclasses
import os
import time
from unittest import mock

import psutil
import torch

import compile_engine
from compile_engine.executor.worker import Worker
from compile_engine.metadata.builder import PersistentBatch
from compile_engine.runner.memory import FreeMemory
from compile_engine.startup import cold_start, warm_up


def executor_of(engine):
    return engine._client.thread.loop.executor


def worker_of(engine):
    return executor_of(engine).worker


def model_of(engine):
    return worker_of(engine).model


def tensors_of(engine):
    """Returns the weights, the caches and all else that lasts from step to step."""
    return list(model_of(engine).weights.by_number.values())


def ops_by_layer(engine):
    """For each layer, the names of the ops in the subgraph that it runs."""
    spec = model_of(engine).spec
    return [
        [target.split(".")[-2] for target, *_ in spec.subgraphs[call.subgraph].ops]
        for call in spec.calls
        if call.layer is not None
    ]


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_idle(engine):
    stats = engine.stats()
    return (stats.running, stats.waiting, stats.kv_tokens_in_use) == (0, 0, 0)


def load_as_for_a_gpu(model, capture, triton=False, load=compile_engine.load, **options):
    """On the CPU, with `capture` in place of CUDA graphs, and with the Triton kernels if asked.

    The interpreter is slow, so it captures each graph at its first use.
    """
    target = cold_start.compile_target

    def as_for_a_gpu(device, source, options, parallel):
        kv_dtype = target(torch.device("cuda"), source, options, parallel).kv_dtype
        own = target(device, source, dataclasses.replace(options, kv_cache_dtype="auto"), parallel)
        return dataclasses.replace(
            own, triton=True, kv_dtype=own.kv_dtype if options.kv_cache_dtype == "auto" else kv_dtype
        )

    def memory(device, trial):
        if options.get("compile", True):  # which the trial is the first to do
            trial()
        return FreeMemory(2**30)

    with (
        mock.patch("compile_engine.executor.worker.free_device_memory", memory),
        mock.patch.object(warm_up, "graph_capture", lambda *_: capture),
        mock.patch.object(Worker, "graph_shapes", (lambda *_: []) if triton else Worker.graph_shapes),
        mock.patch.object(cold_start, "compile_target", as_for_a_gpu if triton else target),
    ):
        return load(model, **{"async_scheduling": True} | options)


@contextlib.contextmanager
def after(owner, name, action):
    """Runs `action` once, when a function of the product first returns."""
    function, pending = getattr(owner, name), [action]

    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        while pending:
            pending.pop()()
        return result

    with mock.patch.object(owner, name, call):
        yield
    assert not pending


@contextlib.contextmanager
def noting_advances():
    """Yields a list that says, for each step that had a persistent batch before it, whether it could advance that."""
    advanced, advance = [], PersistentBatch.advance

    def noting(batch, plan):
        new_blocks = advance(batch, plan)
        advanced.append(new_blocks is not None)
        return new_blocks

    with mock.patch.object(PersistentBatch, "advance", noting):
        yield advanced


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def process_of(worker):
    return os.getpid()
