"""A remote executor's workers are in other processes, however those were started."""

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
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.metadata.plan import StepPlan
from compile_engine.quant.weight import State, dense


class RankDiedError(Exception):
    pass


class _ResidentAdapter(NamedTuple):
    """This stands for an adapter that the workers have in its slot already."""

    key: bytes
    rank: int
    vocab_size: int
    nbytes: int = 0


class _Checkpoint(NamedTuple):
    """This is what a rank needs to open the checkpoint that the engine's process has traced."""

    files: FileVersions | str  # a location, if it could not be pinned
    revision: str | None
    trust_remote_code: bool


class RemoteExecutor(Executor):
    """After any failure the ranks may be waiting for each other in different places, so all of them are ended."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self._placements: list[Placement] = []
        self._broken: ErrorInfo | None = None
        self._resident_keys: dict[int, bytes] = {}  # of the adapter that the workers have in each slot

    @abstractmethod
    def _exchange(self, messages: Sequence[bytes]) -> Iterator[tuple[int, bytes]]:
        """Sends each rank its message, and yields each response as it comes. Raises RankDiedError if a rank dies."""

    @abstractmethod
    def _death(self) -> str | None:
        """Says which rank has died, if one has just done so. The others' errors then only follow from that."""

    @abstractmethod
    def _launch(self, device: str) -> list[Placement]:
        """Starts a WorkerProcess for each rank."""

    def start(self, configs: Sequence[WorkerConfig], source: ModelSource) -> Self:
        try:
            self._placements = self._launch(configs[0].target.device)
            with stage("Starting the workers"):
                calls = [
                    partial(WorkerProcess.start, config=_portable(config, placement, source), placement=placement)
                    for config, placement in zip(configs, self._placements, strict=True)
                ]
                self.call(calls)
        except BaseException:
            self.close()
            raise
        return self

    def call(self, functions: Sequence[Callable[[WorkerProcess], Any]]) -> list[Any]:
        """Runs one function on each rank, and returns their results."""
        if self._broken:
            raise self._broken.exception()
        messages = _pickled(functions)
        results: dict[int, Any] = {}
        try:
            for rank, response in self._exchange(messages):
                results[rank] = pickle.loads(response)
                if isinstance(results[rank], ErrorInfo):
                    death = self._death()
                    self._broken = ErrorInfo(death) if death else results[rank]
                    break
        except RankDiedError as error:
            self._broken = ErrorInfo(str(error))
        if self._broken:
            self.close()
            raise self._broken.exception()
        return [results[rank] for rank in range(self.ranks)]

    def collective_rpc(self, function: WorkerCall[P, T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        return self.call([partial(WorkerProcess.call, function=function, args=args, kwargs=kwargs)] * self.ranks)

    def load_drafter(self, configs: Sequence[WorkerConfig], source: ModelSource | None) -> int:
        assert source, "there is no warm start with ranks in other processes"
        calls = []
        for config, placement in zip(configs, self._placements, strict=True):
            args = (_portable(config, placement, source),)
            calls.append(partial(WorkerProcess.call, function=Worker.load_drafter, args=args, kwargs={}))
        return self.call(calls)[0]

    def keep_only(self, keys: Collection[bytes]) -> None:
        self._resident_keys = {slot: key for slot, key in self._resident_keys.items() if key in keys}
        self.collective_rpc(Worker.keep_only, keys)

    def with_plan(self, function: Callable[..., T], plan: StepPlan, *args: Any) -> list[T]:
        """An adapter's weights are sent only when it enters a slot, and then only each rank's shard."""
        entering: dict[int, Any] = {}
        resident = {}
        for slot, adapter in plan.adapters.items():
            if self._resident_keys.get(slot) == adapter.key:
                resident[slot] = _ResidentAdapter(key=adapter.key, rank=adapter.rank, vocab_size=adapter.vocab_size)
            else:
                entering[slot] = adapter

        def call_for(rank: int) -> Callable[[WorkerProcess], Any]:
            adapters = resident | {slot: adapter.of_rank(rank) for slot, adapter in entering.items()}
            rank_plan = dataclasses.replace(plan.by_rank[rank] if plan.by_rank else plan, adapters=adapters)
            return partial(WorkerProcess.call, function=function, args=(rank_plan, *args), kwargs={})

        if entering or plan.by_rank:
            results = self.call([call_for(rank) for rank in range(self.ranks)])
        else:
            results = self.call([call_for(0)] * self.ranks)
        self._resident_keys |= {slot: adapter.key for slot, adapter in entering.items()}
        return results


def _pickled(functions: Sequence[Callable[[WorkerProcess], Any]]) -> list[bytes]:
    """Pickles each function, and one that stands several times only once."""
    distinct = {id(function): function for function in functions}
    try:
        messages = {key: pickle.dumps(function) for key, function in distinct.items()}
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise RequestError(f"An option cannot be sent to another process: {first_line(error)}") from None
    return [messages[id(function)] for function in functions]


def _portable(config: WorkerConfig, placement: Placement, source: ModelSource) -> WorkerConfig:
    """Returns a config that can be pickled. A rank opens a checkpoint itself, or is sent its shard of a live model."""
    read_state: Callable[[], State]
    if source.owns_weights:
        checkpoint = _Checkpoint(source.files or source.absolute_location, source.revision, source.trust_remote_code)
        read_state = partial(_read_checkpoint, checkpoint, config.spec, config.communicator.rank)
    else:
        state = config.read_state()
        copies = {id(tensor): dense(tensor).detach().to("cpu", copy=True) for tensor in state.values()}
        read_state = partial(_take_all, {name: copies[id(tensor)] for name, tensor in state.items()})
    target = dataclasses.replace(config.target, device=placement.device)
    return config._replace(target=target, read_state=read_state)


def _take_all(state: State) -> State:
    """Returns the state itself and no copy, so that each tensor is freed as its weight is built."""
    return state


def _read_checkpoint(checkpoint: _Checkpoint, spec: ModelSpec, rank: int) -> State:
    files = checkpoint.files
    try:
        opened = nullcontext(files) if isinstance(files, str) else files.on_this_machine().opened()
        with opened as location:
            source = open_model(location, checkpoint.revision, checkpoint.trust_remote_code)
            return state_shard(source.read_weights, spec, rank)
    except CompileEngineError as error:
        raise type(error)(f"Rank {rank}: {error}") from None
