"""`compile="background"`: a low-priority process fills the compile cache, and the engine switches to the result."""

import fcntl
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from compile_engine.cache.store import Cache, digest
from compile_engine.compiler.backends import is_compiled
from compile_engine.compiler.compile_info import CompileInfo, GeneratedCode
from compile_engine.config import EngineConfig
from compile_engine.engine.core import EngineCore
from compile_engine.errors import CompileEngineError, first_line, logger
from compile_engine.executor.worker import Executor, Worker
from compile_engine.hf.pinned_model import PinnedModel
from compile_engine.metadata.program_spec import ProgramSpec
from compile_engine.ops.cpu import native
from compile_engine.scheduler.data_parallel import AnyScheduler

_POLL_S = 0.1
_LONGEST_WAIT_S = 30
_PROGRAM = """
import os, pickle, sys
os.nice(19)
sys.path[:], module = pickle.load(sys.stdin.buffer)
__import__(module, fromlist=["run"]).run(pickle.load(sys.stdin.buffer))
"""


class CompileJob(NamedTuple):
    spec: ProgramSpec
    config: EngineConfig
    pinned: PinnedModel | None = None  # if the model's manifest must be stored too


def background_blocker(config: EngineConfig, on_cpu: bool, cache: Cache) -> str | None:
    own = config.compile
    parallel = config.parallel
    reasons = {
        "a GPU compiles as it warms up": not on_cpu,
        "backend, warmup_shapes, dump_dir and debug are about the compiled program": any(
            (own.backend is not None, own.warmup_shapes, own.dump_dir, own.debug)
        ),
        "ranks and replicas on Ray may have other caches": parallel.executor == "ray"
        or parallel.data_parallel_size > 1,
        "the compile cache cannot be written": not cache.is_writable,
        "there is no C++ compiler": not native.find_compiler(),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class BackgroundCompile:
    """Without a job, it only holds `info`. Its process outlives the engine, so that the next start is a warm one."""

    def __init__(self, info: CompileInfo, job: CompileJob | None, core: EngineCore, cache: Cache) -> None:
        self.info = info
        self._core = core
        self._cache = cache
        self._process: subprocess.Popen[bytes] | None = None
        self._done = threading.Event()
        self._cancelled = False
        if job is None:
            self._done.set()
            return
        if not info.is_compiled:
            logger.info("Serving uncompiled, while another process compiles.")
        launched = threading.Event()
        threading.Thread(target=self._run, args=(job, launched), name="compiler of compile_engine", daemon=True).start()
        launched.wait()  # a short command may be about to exit

    @property
    def state(self) -> str:
        return "compiled" if self.info.is_compiled else "uncompiled" if self._done.is_set() else "compiling"

    def wait(self) -> None:
        while not self._done.wait(_POLL_S):
            self._core.check_can_answer()

    def cancel(self) -> None:
        self._cancelled = True
        if self._process and self._process.poll() is None:
            self._process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)

    def _run(self, job: CompileJob, launched: threading.Event) -> None:
        started = time.monotonic()
        try:
            status, reason = self._compile(job, launched)
            if not self._core.stopped and not self._cancelled:
                self._finish(job, status, reason, started)
        except (OSError, CompileEngineError) as error:
            if not self._core.stopped:
                logger.warning("The background compile failed, so the engine stays as it is: %s", first_line(error))
        finally:
            launched.set()
            self._done.set()

    def _compile(self, job: CompileJob, launched: threading.Event) -> tuple[int, str]:
        """The process's status and its last line. Only one process at a time has the same job."""
        locations = [files.location for files in job.pinned.parts.values()] if job.pinned else []
        key = digest([locations, [subgraph.identity for subgraph in job.spec.subgraphs]])
        with ExitStack() as stack:
            lock = stack.enter_context(open(self._cache.root / f"job-{key}.lock", "ab"))
            while not _try_lock(lock.fileno()):
                launched.set()
                if self._core.stopped or self._cancelled:
                    return 0, ""
                time.sleep(_POLL_S)
            given, log = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            config = job.config.replace(
                adapters=None, extra_passes=(), tokenizer=job.pinned and job.config.model.tokenizer
            )
            for part in (
                ([os.path.abspath(path) for path in sys.path], "compile_engine.startup.precompile"),
                job._replace(config=config),
            ):
                pickle.dump(part, given)
            given.seek(0)
            # It holds none of our pipes, and a Ctrl-C for a later command does not reach it.
            files: dict[str, Any] = {"stdin": given, "stdout": log, "stderr": log, "pass_fds": [lock.fileno()]}
            environment = os.environ | {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM], env=environment, process_group=0, **files
            )
            launched.set()
            status = self._process.wait()
            log.seek(0)
            return status, ["", *log.read().decode(errors="replace").strip().splitlines()][-1]

    def _finish(self, job: CompileJob, status: int, reason: str, started: float) -> None:
        if not is_compiled(job.spec, self._cache):
            raise CompileEngineError(reason or f"its process ended with the status {status}.")
        was_compiled = self.info.is_compiled
        deadline = time.monotonic() + _LONGEST_WAIT_S

        def switch(scheduler: AnyScheduler, executor: Executor) -> bool:
            """Between requests, since rounding changes. A server that is never idle switches between two steps."""
            is_running = any(rank.running for rank in scheduler.ranks)
            if is_running and not was_compiled and time.monotonic() < deadline:
                return False
            compiler, code = executor.collective_rpc(Worker.use_compiled)[0]
            for rank in () if is_running or was_compiled else scheduler.ranks:
                rank.caches.forget_prefixes()
            generated = [code.get(subgraph.identity, GeneratedCode()) for subgraph in job.spec.subgraphs]
            self.info = self.info._replace(compiler=compiler, generated=generated)
            return True

        while not self._core.call(switch):
            time.sleep(_POLL_S)
        if not was_compiled:
            logger.info("Switched to the compiled program, after %.0f s.", time.monotonic() - started)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # a file system without locks
        pass
    return True
