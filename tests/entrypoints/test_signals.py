"""The `serve` command under a service manager: signals, a log that nobody reads, and few file descriptors."""

import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

from tests.inside import is_gone, wait_until
from tests.models import save_tiny
from tests.server.wire import fetch, send


@contextmanager
def command(folder, *flags, **environment):
    with subprocess.Popen(
        [sys.executable, "-m", "compile_engine", "serve", folder, "--port=0", *flags],
        env=os.environ | environment,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def server_of(process):
    return next(SimpleNamespace(port=int(at[1])) for line in process.stderr if (at := re.search(r":(\d+)/v1", line)))


def descendants(process, name=None):
    with suppress(psutil.Error):
        return [each for each in psutil.Process(process.pid).children(recursive=True) if name in (None, each.name())]
    return []


def has_cpp_in_scratch(cache):
    with suppress(FileNotFoundError):  # a scratch folder was removed during the walk
        return any(cache.glob("*/scratch-*/**/*.cpp"))
    return False


@pytest.mark.parametrize(
    ("number", "status", "has_kernels", "flags"),
    [
        (signal.SIGTERM, -signal.SIGTERM, False, []),
        pytest.param(signal.SIGINT, 130, False, [], marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, 130, True, [], marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, -signal.SIGTERM, True, ["--tensor-parallel-size=2"], marks=pytest.mark.slow),
    ],
)
def test_a_signal_during_the_first_start(llama_folder, compile_cache, tmp_path, number, status, has_kernels, flags):
    cache, temporary = tmp_path / "cache", tmp_path / "tmp"
    temporary.mkdir()
    if has_kernels:
        others = shutil.ignore_patterns("block-*", "spec-*", "weights-*", "manifest-*", "scratch-*", "*.lock")
        shutil.copytree(compile_cache, cache, ignore=others)
    with command(llama_folder, "--compile", *flags, COMPILE_ENGINE_CACHE=str(cache), TMPDIR=str(temporary)) as process:
        wait_until(lambda: has_cpp_in_scratch(cache) and descendants(process, "cc1plus"), 240)
        started = descendants(process)
        process.send_signal(number)
        assert process.wait(20) == status
    wait_until(lambda: all(map(is_gone, started)), 2)
    assert [*cache.glob("*/scratch-*"), *cache.glob("*/block-*/"), *temporary.glob("*compile_engine*")] == []
    assert has_kernels or not any(cache.glob("*/kernels-*/"))
    assert [*temporary.glob("cc*")] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--tensor-parallel-size=2",
        "--data-parallel-size=2",
        "--tensor-parallel-size=2 --distributed-executor-backend=ray",
    ],
)
def test_sigterm_to_all_processes_drains(tmp_path, flags):
    folder = save_tiny("llama", tmp_path, max_position_embeddings=1024)
    with command(folder, "--no-compile", *flags.split()) as process:
        body = {"prompt": [5], "max_tokens": 600, "ignore_eos": True, "stream": True}
        response, others = send(server_of(process), "/v1/completions", body).getresponse(), descendants(process)
        response.readline()
        for each in (process, *others):
            with suppress(psutil.NoSuchProcess):
                each.terminate()
        last = json.loads(response.read().split(b"data: ")[-2])
        assert (last["choices"][0]["finish_reason"], process.wait(60)) == ("length", 0)
    wait_until(lambda: all(map(is_gone, others)))


def test_an_unread_log_and_silent_connections_that_use_up_the_descriptors(llama_folder):
    with command(llama_folder, "--no-compile") as process, ExitStack() as stack:
        server = server_of(process)
        assert {fetch(server, "/v1/models")[0] for _ in range(1500)} == {200}
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (64, 64))
        for _ in range(100):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert fetch(server, "/health")[0] == 200
        process.terminate()
        assert process.wait(30) == 0
