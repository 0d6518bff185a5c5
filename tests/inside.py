"""What the tests read from inside an engine."""

import dataclasses
import os
import time
from unittest import mock

import psutil

import compile_engine
from compile_engine.engine import cold_start, startup


def executor_of(engine):
    return engine._client.core._executor


def worker_of(engine):
    return executor_of(engine).worker


def program_of(engine):
    return worker_of(engine).program


def ops_by_layer(engine):
    """For each layer, the names of the ops in the subgraph that it runs."""
    spec = program_of(engine).spec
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


def load_as_for_a_gpu(model, capture, triton=False, **options):
    """On the CPU, with `capture` in place of CUDA graphs, and with the Triton kernels if asked."""
    target = cold_start.compile_target
    with (
        mock.patch.object(startup, "graph_capture", lambda *_: capture),
        mock.patch.object(
            cold_start, "compile_target", lambda *args: dataclasses.replace(target(*args), triton=triton)
        ),
    ):
        return compile_engine.load(model, **options)


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def process_of(worker):
    return os.getpid()
