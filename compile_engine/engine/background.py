"""With `compile="background"`, a low-priority process fills the compile cache, and the engine then switches to it."""

import fcntl
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, NamedTuple

from compile_engine.cache.store import Cache, digest
from compile_engine.compiler.backends import is_compiled
from compile_engine.compiler.compile_info import CompileInfo, GeneratedCode
from compile_engine.config import EngineConfig
from compile_engine.engine.thread import EngineThread
from compile_engine.errors import CompileEngineError, first_line, logger
from compile_engine.executor.worker import Executor, Worker
from compile_engine.hf.pinned_model import PinnedModel
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.scheduler.data_parallel import AnyScheduler

_POLL_S = 0.1
_MAX_WAIT_FOR_IDLE_S = 30
_MAX_WAIT_FOR_EXIT_S = 5
_LOW_PRIORITY = 19
# The process reads two pickles: our `sys.path`, which it needs to unpickle anything of ours, and
# then its job, which the named module runs.
_PROGRAM = """
import importlib, os, pickle, sys
module, niceness = sys.argv[1:]
os.nice(int(niceness))
sys.path[:] = pickle.load(sys.stdin.buffer)
importlib.import_module(module).run(pickle.load(sys.stdin.buffer))
"""


class CompileJob(NamedTuple):
    spec: ModelSpec
    config: EngineConfig
    pinned: PinnedModel | None = None  # if the model's manifest must be stored too


class DraftJob(NamedTuple):
    job: CompileJob
    switch: Callable[[], object]  # makes the draft model use the compiled subgraphs, in the engine's thread


class BackgroundCompile:
    """A background compile runs a job's process, and keeps `info` up to date.

    Without a job, it only holds `info`.

    The process outlives the engine, so that the next start is a warm one.
    """

    def __init__(
        self,
        info: CompileInfo,
        job: CompileJob | None,
        engine_thread: EngineThread,
        cache: Cache,
        draft_job: DraftJob | None = None,
    ) -> None:
        self.info = info
        self._engine_thread = engine_thread
        self._cache = cache
        self._process: subprocess.Popen[bytes] | None = None
        self._launched = threading.Event()  # some process has the job, or none could be started
        self._done = threading.Event()
        self._cancelled = False
        if job is None and draft_job is None:
            self._done.set()
            return
        if not info.is_compiled:
            logger.info("Serving uncompiled, while another process compiles.")
        threading.Thread(
            target=self._run, args=(job, draft_job), name="compiler of compile_engine", daemon=True
        ).start()
        self._launched.wait()  # a short command may be about to exit

    @property
    def state(self) -> str:
        if self.info.is_compiled:
            return "compiled"
        return "uncompiled" if self._done.is_set() else "compiling"

    def wait(self) -> None:
        while not self._done.wait(_POLL_S):
            self._engine_thread.check_can_answer()

    def cancel(self) -> None:
        self._cancelled = True
        if self._process and self._process.poll() is None:
            self._process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_MAX_WAIT_FOR_EXIT_S)

    @property
    def _is_unwanted(self) -> bool:
        return bool(self._engine_thread.stopped) or self._cancelled

    def _run(self, job: CompileJob | None, draft_job: DraftJob | None) -> None:
        started = time.monotonic()
        try:
            if job and self._compile(job):
                was_compiled = self.info.is_compiled
                self._switch(job.spec)
                if not was_compiled:
                    logger.info("Switched to the compiled program, after %.0f s.", time.monotonic() - started)
            if draft_job and not self._is_unwanted and self._compile(draft_job.job):
                self._engine_thread.call(lambda *_: draft_job.switch())  # drafts change no result, so at any time
        except (OSError, CompileEngineError) as error:
            if not self._engine_thread.stopped:
                logger.warning("The background compile failed, so the engine stays as it is: %s", first_line(error))
        finally:
            self._launched.set()
            self._done.set()

    def _compile(self, job: CompileJob) -> bool:
        """Returns whether the job's subgraphs are still wanted."""
        failure_reason = self._run_process(job)
        if self._is_unwanted:
            return False
        # The process has done enough if the subgraphs are there, however it ended.
        if not is_compiled(job.spec, self._cache):
            raise CompileEngineError(failure_reason)
        return True

    def _run_process(self, job: CompileJob) -> str:
        """Runs the job, once no other process has the same one.

        Returns the reason to give if it has failed.
        """
        with open(self._cache.root / f"job-{_job_key(job)}.lock", "ab") as lock:
            while not _try_lock(lock.fileno()):
                self._launched.set()
                if self._is_unwanted:
                    return ""
                time.sleep(_POLL_S)
            with tempfile.TemporaryFile() as log:
                self._process = _launch(job, log, lock.fileno())
                self._launched.set()
                status = self._process.wait()
                return last_words(log, status)

    def _switch(self, spec: ModelSpec) -> None:
        """Moves the workers to the compiled program.

        Rounding changes, so that happens between requests. A server that is never idle switches
        between two steps.
        """
        changes_rounding = not self.info.is_compiled
        deadline = time.monotonic() + _MAX_WAIT_FOR_IDLE_S

        def try_switch(scheduler: AnyScheduler, executor: Executor) -> bool:
            is_idle = not any(rank.running for rank in scheduler.ranks)
            if changes_rounding and not is_idle and time.monotonic() < deadline:
                return False
            compiler, code_by_identity = executor.collective_rpc(Worker.use_compiled)[0]
            if changes_rounding and is_idle:
                for rank in scheduler.ranks:
                    rank.caches.forget_prefixes()
            generated = [code_by_identity.get(subgraph.identity, GeneratedCode()) for subgraph in spec.subgraphs]
            self.info = self.info._replace(compiler=compiler, generated=generated)
            return True

        while not self._engine_thread.call(try_switch):
            time.sleep(_POLL_S)


def _job_key(job: CompileJob) -> str:
    locations = []
    if job.pinned:
        locations = [files.location for files in job.pinned.parts.values()]
    return digest([locations, [subgraph.identity for subgraph in job.spec.subgraphs]])


def _launch(job: CompileJob, log: IO[bytes], lock_descriptor: int) -> subprocess.Popen[bytes]:
    """Starts the process.

    It inherits the lock, which it so holds even after this process has exited.
    """
    # The process gets none of the user's objects, which may not pickle. A pinned tokenizer is only
    # a location.
    config = job.config.replace(
        device="cpu",
        adapters=None,
        extra_passes=(),
        speculative=job.config.speculation_on("cpu").as_text,
        tokenizer=job.config.model.tokenizer if job.pinned else None,
    )
    return start_job("compile_engine.startup.precompile", job._replace(config=config), log, pass_fds=[lock_descriptor])


def start_job(
    module: str, job: object, log: IO[bytes], *, is_awaited: bool = False, pass_fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Has a new process call the module's `run` with the job, at a low priority unless it is awaited."""
    with tempfile.TemporaryFile() as stdin:
        pickle.dump([os.path.abspath(path) for path in sys.path], stdin)
        pickle.dump(job, stdin)
        stdin.seek(0)
        # It holds none of our pipes, and a Ctrl-C for a later command does not reach its process
        # group.
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, module, str(0 if is_awaited else _LOW_PRIORITY)],
            env=os.environ | {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"},
            stdin=stdin,
            stdout=log,
            stderr=log,
            pass_fds=pass_fds,
            process_group=0,
        )


def last_words(log: IO[bytes], status: int) -> str:
    """Returns why a job's process has ended, in case it has failed."""
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else f"its process ended with the status {status}."


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # a file system without locks
        pass
    return True
