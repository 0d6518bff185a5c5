"""An executor whose workers are in other processes, however those were started."""

import dataclasses
import pickle
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

from compile_engine.compiler.loader import WorkerConfig
from compile_engine.compiler.weights import state_shard
from compile_engine.console import stage
from compile_engine.errors import CompileEngineError, ErrorInfo, RequestError, first_line
from compile_engine.executor.worker import Executor, P, T, Worker, WorkerCall
from compile_engine.executor.worker_process import Placement, WorkerProcess
from compile_engine.hf.files.versions import FileVersions
from compile_engine.hf.source import ModelSource, open_model
from compile_engine.metadata.plan import StepPlan
from compile_engine.metadata.program_spec import ProgramSpec
from compile_engine.quant.weight import State, dense


class RankDiedError(Exception):
    pass


class _ResidentAdapter(NamedTuple):
    """Stands for an adapter that the workers have in its slot already."""

    key: bytes
    rank: int
    vocab_size: int
    nbytes: int = 0


class _Checkpoint(NamedTuple):
    """What a rank needs to open the checkpoint that the engine's process has traced."""

    files: FileVersions | str  # a location, if it could not be pinned
    revision: str | None
    trust_remote_code: bool


class RemoteExecutor(Executor):
    """After any failure the ranks may be waiting for each other in different places, so all of them are ended."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self._broken: ErrorInfo | None = None
        self._slots: dict[int, bytes] = {}

    @abstractmethod
    def _exchange(self, messages: Sequence[bytes]) -> Iterator[tuple[int, bytes]]:
        """Sends one to each rank, and yields each rank's response as it comes. May raise RankDiedError."""

    @abstractmethod
    def _death(self) -> str | None:
        """Which rank has died, if one has just done so. The others' errors then only follow from that."""

    @abstractmethod
    def _launch(self, device: str) -> list[Placement]:
        """Starts a WorkerProcess for each rank."""

    def start(self, configs: Sequence[WorkerConfig], source: ModelSource) -> Self:
        try:
            placed = zip(configs, self._launch(configs[0].target.device), strict=True)
            with stage("Starting the workers"):
                calls = [partial(WorkerProcess.start, config=_portable(own, at, source), at=at) for own, at in placed]
                self.call(calls)
        except BaseException:
            self.close()
            raise
        return self

    def call(self, functions: Sequence[Callable[[WorkerProcess], Any]]) -> list[Any]:
        """One function for each rank."""
        if self._broken is None:
            distinct = {id(function): function for function in functions}
            try:
                messages = {key: pickle.dumps(function) for key, function in distinct.items()}
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise RequestError(f"An option cannot be sent to another process: {first_line(error)}") from None
            results: dict[int, Any] = {}
            try:
                for rank, response in self._exchange([messages[id(function)] for function in functions]):
                    results[rank] = pickle.loads(response)
                    if isinstance(failure := results[rank], ErrorInfo):
                        self._broken = ErrorInfo(reason) if (reason := self._death()) else failure
                        break
                else:
                    return [results[rank] for rank in range(self.ranks)]
            except RankDiedError as error:
                self._broken = ErrorInfo(str(error))
            self.close()
        raise self._broken.exception()

    def collective_rpc(self, function: WorkerCall[P, T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        return self.call([partial(WorkerProcess.call, function=function, args=args, kwargs=kwargs)] * self.ranks)

    def keep_only(self, keys: Collection[bytes]) -> None:
        self._slots = {slot: key for slot, key in self._slots.items() if key in keys}
        self.collective_rpc(Worker.keep_only, keys)

    def with_plan(self, function: Callable[..., T], plan: StepPlan, *args: Any) -> list[T]:
        """An adapter's weights are sent only when it enters a slot, and then only each rank's shard."""
        fresh: dict[int, Any] = {slot: new for slot, new in plan.adapters.items() if self._slots.get(slot) != new.key}
        resident = {slot: _ResidentAdapter(old.key, old.rank, old.vocab_size) for slot, old in plan.adapters.items()}
        calls = []
        for rank in range(self.ranks if fresh or plan.by_rank else 1):  # one message for all is pickled once
            adapters = resident | {slot: new.of_rank(rank) for slot, new in fresh.items()}
            own = dataclasses.replace(plan.by_rank[rank] if plan.by_rank else plan, adapters=adapters)
            calls.append(partial(WorkerProcess.step, function=function, args=(own, *args)))
        result = self.call(calls * (self.ranks // len(calls)))
        self._slots |= {slot: adapter.key for slot, adapter in fresh.items()}
        return result


def _portable(config: WorkerConfig, placement: Placement, source: ModelSource) -> WorkerConfig:
    """A rank opens a checkpoint itself. Of a model in memory, it is sent its shard."""
    read: Callable[[], State]
    if source.owns_weights:
        checkpoint = _Checkpoint(source.files or source.absolute_location, source.revision, source.trust_remote_code)
        read = partial(_read_checkpoint, checkpoint, config.spec, config.communicator.rank)
    else:
        state = config.read_state()
        copies = {id(tensor): dense(tensor).detach().to("cpu", copy=True) for tensor in state.values()}
        read = partial(_take_all, {name: copies[id(tensor)] for name, tensor in state.items()})
    return config._replace(target=dataclasses.replace(config.target, device=placement.device), read_state=read)


def _take_all(state: State) -> State:
    """Itself and no copy, so that each tensor is freed as its weight is built."""
    return state


def _read_checkpoint(checkpoint: _Checkpoint, spec: ProgramSpec, rank: int) -> State:
    files = checkpoint.files
    try:
        with nullcontext(files) if isinstance(files, str) else files.on_this_machine().opened() as location:
            source = open_model(location, checkpoint.revision, checkpoint.trust_remote_code)
            return state_shard(source.read_weights, spec, rank)
    except CompileEngineError as error:
        raise type(error)(f"Rank {rank}: {error}") from None
