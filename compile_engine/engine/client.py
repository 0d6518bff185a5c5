"""The one interface to an engine, and its typed requests. `Engine`, the server and batch jobs use nothing else."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from compile_engine.compiler.compile_info import CompileInfo
from compile_engine.engine.gauges import Gauges
from compile_engine.engine.step_profiler import StepProfiler
from compile_engine.errors import CompileEngineError, ModelNotFoundError, RequestError
from compile_engine.executor.worker import WorkerMemory
from compile_engine.metadata.plan import RopeSlice
from compile_engine.outputs import AdapterInfo, Completion, Stats
from compile_engine.text.chat.conversation import Conversation
from compile_engine.text.sandbox.lanes import in_lane
from compile_engine.text.tokenizer import Tokenizer

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """As the user gave it. The engine checks it."""

    prompts: Sequence[Any]
    adapters: Sequence[Any]  # for each prompt: a name, a mix of names and weights, or None
    # If this is one replica's part of a request: each prompt's index in the whole.
    indices: Sequence[int] = field(default=(), kw_only=True)


class Continuation(NamedTuple):
    """A prompt of which only the second part is scored. Each is text or token ids."""

    context: Any
    continuation: Any


@dataclass(frozen=True)
class GenerationRequest(Request):
    """A prompt is text, token ids, a Conversation or a Continuation."""

    sampling: Mapping[str, Any]
    default_max_tokens: int | None = None  # None for all the room that is left
    stream: bool = False
    stream_calls: bool = False  # a call's arguments come in deltas too
    per_prompt: Mapping[str, Any] = field(default_factory=dict)  # sampling options, by the prompt's index
    share: float = 1.0  # of the call's prompts, and so of max_capture_bytes, if this is one replica's part
    # Top log-probabilities come as a sequence that makes each dict when it is read, in an eighth of the memory.
    packs_logprobs: bool = False
    is_unseeded: bool = False  # each prompt draws a seed, even if the generation config has one


@dataclass(frozen=True)
class PoolingRequest(Request):
    truncate: int | None  # how many tokens of a text to keep: -1 for the limit, or None to refuse a longer text


@dataclass(frozen=True)
class EmbedRequest(PoolingRequest):
    prompt_name: str | None = None
    dimensions: int | None = None


@dataclass(frozen=True)
class ScoreRequest(PoolingRequest):
    """The prompts are the documents."""

    query: Any


@dataclass(frozen=True)
class ClassifyRequest(PoolingRequest):
    """With `as_score`, each prompt is a pair of texts, and its output one number."""

    as_score: bool = False


@dataclass(frozen=True)
class PoolingOutput:
    index: int  # of the prompt in its request
    data: Any  # a float32 tensor: an embedding, or a document's score. Or a Classification


Output = Completion | PoolingOutput


@dataclass
class SequenceStats:
    """The engine fills it in as the sequence runs, so it also covers one that is cancelled."""

    prompt_tokens: int
    cached_tokens: int | None = None  # None until its first step
    token_times: "array[Any]" = field(default_factory=partial(array, "d"))  # on the monotonic clock
    finish_reason: str | None = None
    is_query: bool = False  # a rerank's
    skips_special_tokens: bool = True  # in its text, as the request or else the generation config says


class ModelInfo(NamedTuple):
    name: str
    vocab_size: int
    max_model_len: int  # the base model's
    max_num_seqs: int  # of all replicas together
    replicas: int = 1
    end_tokens: frozenset[int] = frozenset()  # the base model's
    max_cpu_loras: int = 1
    is_compiled: bool = True  # at the start
    summary: str = ""  # for the log: dtypes, KV capacity, kernels and threads
    placeholder_ids: frozenset[int] = frozenset()  # the tokens that stand for media
    aliases: Sequence[str] = ()  # the names that it answers to besides `name`
    location: str = ""  # its folder, file or Hub id, which a server's clients are not told

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)


class EngineSnapshot(NamedTuple):
    """What the report shows, read between two steps. It holds no weights."""

    compile_info: CompileInfo
    memory: WorkerMemory  # of the first rank
    gauges: Gauges
    kv_blocks: int
    kv_blocks_touched: int
    ropes: Sequence[tuple[str | None, Sequence[RopeSlice]]]  # of the base model and each adapter in use, by name
    adapter_bytes: Mapping[bytes, int]  # on the host, by key
    state_slots: int = 0
    state_slots_touched: int = 0


class Submission(NamedTuple):
    outputs: AsyncGenerator[Output, None]
    stats: Sequence[SequenceStats]  # a prompt's choices are next to each other


class EngineClient(ABC):
    """An engine in this process (`LocalClient`), or replicas of one (`ReplicaClient`). Safe to use from any thread."""

    info: ModelInfo

    @abstractmethod
    def submit(self, request: Request) -> Generator[Output, None, None]:
        """Raises at once if the request is invalid. Outputs come as they are ready; closing the generator cancels."""

    @abstractmethod
    async def asubmit(self, request: Request) -> Submission:
        """`submit`, without blocking the event loop."""

    @property
    @abstractmethod
    def adapters(self) -> dict[str, AdapterInfo]:
        """A copy, by name."""

    @abstractmethod
    def add_adapter(self, name: str, source: Any, rope_parameters: Mapping[str, Any] | None) -> None:
        """Nothing changes unless all of the adapter is in order."""

    @abstractmethod
    def remove_adapter(self, name: str) -> None: ...

    @abstractmethod
    def tokenizer(self, adapter: str | None) -> Tokenizer | None:
        """The base model's, or an adapter's. Raises ModelNotFoundError."""

    @abstractmethod
    def reset_prefix_cache(self) -> None:
        """Running requests keep their blocks."""

    @abstractmethod
    def stats(self) -> Stats:
        """Read between two steps, after everything that was submitted or cancelled before."""

    @abstractmethod
    def gauges(self) -> Gauges:
        """Without waiting for the step that is under way."""

    @abstractmethod
    def snapshot(self) -> EngineSnapshot: ...

    @abstractmethod
    def profiling(self, profiler: StepProfiler) -> AbstractContextManager[None]:
        """While it is entered, each step is recorded."""

    @property
    @abstractmethod
    def stopped(self) -> str | None:
        """Why it will never serve again."""

    @property
    @abstractmethod
    def unhealthy(self) -> str | None:
        """Why it cannot serve now."""

    @abstractmethod
    def close(self) -> None:
        """Ends all requests, and frees the weights whoever still refers to the client."""

    @property
    @abstractmethod
    def compile_state(self) -> str:
        """One of compiled, uncompiled, and compiling in the background."""

    def stop_compiling(self) -> None:
        """Ends a background compile, which would otherwise outlive the engine to fill the cache."""
        return None

    def tokenize_with_images(self, chat: Conversation, adapter: str | None) -> list[int]:
        """The tokens of a chat that has images."""
        raise RequestError("Counting the tokens of images is not supported with data_parallel_size.")

    def prepare_for_adapters(self) -> None:
        """Does now what the first adapter would wait for."""
        return None

    def capture_graphs(self) -> None:
        """On a GPU, once the adapters of `load` are there. A replica does so as it starts."""
        return None

    async def in_thread(
        self, adapters: Iterable[Any], work: Callable[[], T], chats: Iterable[Any], has_grammar: bool = False
    ) -> T:
        """Runs the work of preparing a request. The kinds that may be slow have threads of their own."""
        names = {name for adapter in adapters for name in _names_in(adapter)}
        tokenizers = []
        for name in names:
            with suppress(ModelNotFoundError):  # the work reports that
                tokenizers.append(self.tokenizer(name))
        return await in_lane(tokenizers, work, chats, has_grammar)

    def check_open(self) -> None:
        if self.stopped:
            raise CompileEngineError(self.stopped)


def _names_in(adapter: Any) -> list[str]:
    """Returns the names in a request's `adapter`, which has not been checked yet."""
    parts = adapter if isinstance(adapter, Mapping) else [adapter]
    return [name for name in parts if isinstance(name, str)]
