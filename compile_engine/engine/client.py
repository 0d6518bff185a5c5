"""This module has the one interface to an engine, and its typed requests.

`Engine`, the server and batch jobs use nothing else.
"""

import asyncio
import numbers
import reprlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from compile_engine.compiler.compile_info import CompileInfo
from compile_engine.engine.gauges import Gauges
from compile_engine.engine.lanes import in_grammar_lane, in_long_chat_lane, in_template_lane
from compile_engine.engine.step_profiler import StepProfiler
from compile_engine.errors import CompileEngineError, ModelNotFoundError, RequestError
from compile_engine.executor.worker_memory import WorkerMemory
from compile_engine.metadata.plan import RopeSlice
from compile_engine.outputs import AdapterInfo, Completion, Stats
from compile_engine.text.chat.conversation import Conversation
from compile_engine.text.sandbox.template import has_untrusted_template, is_long_chat
from compile_engine.text.tokenizer import Tokenizer

T = TypeVar("T")
TRUNCATE_TO_LIMIT = -1  # a value of `PoolingRequest.truncate`


@dataclass(frozen=True)
class Request:
    """A request holds its prompts as the user gave them. The engine checks them."""

    prompts: Sequence[Any]
    adapters: Sequence[Any]  # for each prompt: a name, a mix of names and weights, or None
    # If this is one replica's part of a request: each prompt's index in the whole request.
    indices: Sequence[int] = field(default=(), kw_only=True)


def as_prompts(prompts: Any) -> list[Any]:
    """Returns a list of prompts, given one prompt or many."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | bytes | set):
        raise RequestError(f"A prompt is text or a list of token ids, not {reprlib.repr(prompts)}.")
    prompts = list(prompts)
    if prompts and isinstance(prompts[0], numbers.Number):
        return [prompts]
    return prompts


class Continuation(NamedTuple):
    """A continuation is a prompt of which only the second part is scored.

    Each part is text or token ids.
    """

    context: Any
    continuation: Any


@dataclass(frozen=True)
class GenerationRequest(Request):
    """A request for completions.

    Each prompt is text, token ids, a `Conversation` or a `Continuation`. Its outputs hold their
    log-probabilities as lazy sequences, which make each entry when it is read.
    """

    sampling: Mapping[str, Any]  # an option that is None takes the generation config's value
    default_max_tokens: int | None = None  # None for all the room that is left
    stream: bool = False
    stream_calls: bool = False  # whether a tool call's arguments come in deltas too
    per_prompt: Mapping[str, Any] = field(default_factory=dict)  # sampling options, by the prompt's index
    ignored_defaults: frozenset[str] = frozenset()  # options for which the generation config does not count
    share: float = 1.0  # of the call's prompts, and so of max_capture_bytes, if this is one replica's part


@dataclass(frozen=True)
class PoolingRequest(Request):
    """A request whose outputs are made from hidden states, and not from sampled tokens."""

    truncate: int | None  # how many tokens of a text to keep, or TRUNCATE_TO_LIMIT. None refuses a longer text


@dataclass(frozen=True)
class EmbedRequest(PoolingRequest):
    prompt_name: str | None = None
    dimensions: int | None = None


@dataclass(frozen=True)
class ScoreRequest(PoolingRequest):
    """A request to rerank documents, which are its prompts."""

    query: Any


@dataclass(frozen=True)
class ClassifyRequest(PoolingRequest):
    """A request to classify texts.

    With `as_score`, each prompt is a pair of texts, and its output is one number.
    """

    as_score: bool = False


@dataclass(frozen=True, kw_only=True)
class TokenizeRequest:
    """A request for a prompt's token ids.

    The prompt need not fit the model, unless it has images.
    """

    prompt: str | Conversation
    adapter: str | None
    add_special_tokens: bool  # whether to add the tokens that the tokenizer puts around a text
    max_chars: int  # a longer text, or a chat that renders to one, is refused


@dataclass(frozen=True)
class PoolingOutput:
    index: int  # of the prompt in its request
    data: Any  # an embedding or a document's score, as a float32 tensor, or a Classification


Output = Completion | PoolingOutput


@dataclass
class SequenceStats:
    """The engine fills in this record as a sequence runs, so it also covers a sequence that is cancelled."""

    prompt_tokens: int
    cached_tokens: int | None = None  # None until the sequence's first step
    token_times: "array[Any]" = field(default_factory=partial(array, "d"))  # on the monotonic clock
    finish_reason: str | None = None


@dataclass
class CompletionStats(SequenceStats):
    """The stats of one choice of a `GenerationRequest` also say how its text is decoded."""

    skips_special_tokens: bool = True  # as the request says, or else the generation config


@dataclass
class QueryStats(SequenceStats):
    """These are the stats of a rerank's query, which is a sequence of its own and gives no output."""


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """This record holds the facts about an engine that stay the same for as long as it runs."""

    name: str
    vocab_size: int
    max_model_len: int  # of the base model
    max_num_seqs: int  # of all replicas together
    replicas: int = 1
    end_tokens: frozenset[int] = frozenset()  # of the base model
    max_cpu_loras: int = 1
    is_compiled: bool = True  # at the start
    summary: str = ""  # for the log: dtypes, KV capacity, kernels and threads
    placeholder_ids: frozenset[int] = frozenset()  # the tokens that stand for media
    aliases: Sequence[str] = ()  # the names that the model answers to besides `name`
    location: str = ""  # the model's folder, file or Hub id, which a server's clients are not told

    @cached_property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)


class EngineSnapshot(NamedTuple):
    """A snapshot holds what the report shows.

    It is read between two steps, and holds no weights.
    """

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
    """A submission is a request that the engine has accepted. Closing `outputs` cancels it."""

    outputs: AsyncGenerator[Output, None]
    stats: Sequence[SequenceStats]  # a prompt's choices are next to each other


class EngineClient(ABC):
    """A client stands for an engine in this process (`LocalClient`), or for replicas of one (`ReplicaClient`).

    It is safe to use from any thread.
    """

    info: ModelInfo

    @abstractmethod
    def submit(self, request: Request) -> Generator[Output, None, None]:
        """Returns a generator of the outputs, as they become ready. Closing it cancels the request.

        An invalid request raises at once.
        """

    @abstractmethod
    async def asubmit(self, request: Request) -> Submission:
        """Submits a request without blocking the event loop."""

    @abstractmethod
    def tokenize(self, request: TokenizeRequest) -> list[int]:
        """Returns a prompt's token ids. A chat is rendered as it would be for a completion."""

    @property
    @abstractmethod
    def adapters(self) -> dict[str, AdapterInfo]:
        """Returns a new dict of the loaded adapters, by name."""

    @abstractmethod
    def add_adapter(self, name: str, source: Any, rope_parameters: Mapping[str, Any] | None) -> None:
        """Adds or replaces an adapter. Nothing changes unless the whole adapter is valid."""

    @abstractmethod
    def remove_adapter(self, name: str) -> None: ...

    @abstractmethod
    def tokenizer(self, adapter: str | None) -> Tokenizer | None:
        """Returns the tokenizer of an adapter, or of the base model for None.

        Raises ModelNotFoundError.
        """

    @abstractmethod
    def reset_prefix_cache(self) -> None:
        """Forgets all cached prefixes. Running requests keep their blocks."""

    @abstractmethod
    def stats(self) -> Stats:
        """Reads the counters between two steps, after everything that was submitted or cancelled before."""

    @abstractmethod
    def gauges(self) -> Gauges:
        """Reads the gauges without waiting for the step that is under way."""

    @abstractmethod
    def snapshot(self) -> EngineSnapshot: ...

    @abstractmethod
    def profiling(self, profiler: StepProfiler) -> AbstractContextManager[None]:
        """Returns a context in which the profiler records each step."""

    @property
    @abstractmethod
    def stopped(self) -> str | None:
        """Returns the reason why the engine will never serve again, if there is one."""

    @property
    @abstractmethod
    def unhealthy(self) -> str | None:
        """Returns the reason why the engine cannot serve now, if there is one."""

    @abstractmethod
    def close(self) -> None:
        """Ends all requests and frees the weights, even if something still refers to the client."""

    @property
    @abstractmethod
    def compile_state(self) -> str:
        """Returns "compiled", "uncompiled", or "compiling" during a background compile."""

    def stop_compiling(self) -> None:
        """Ends a background compile, which would otherwise outlive the engine to fill the cache."""
        return None

    def prepare_for_adapters(self) -> None:
        """Does now the work that the first adapter would otherwise wait for."""
        return None

    def capture_graphs(self) -> None:
        """Captures a GPU's CUDA graphs.

        `load` calls it once its adapters are there, and a replica as it starts.
        """
        return None

    async def in_thread(
        self, adapters: Iterable[Any], work: Callable[[], T], chats: Iterable[Any], has_grammar: bool = False
    ) -> T:
        """Runs the work of preparing a request in a thread.

        The kinds that may be slow have threads of their own. `adapters` and `chats` are the
        request's, and have not been checked yet.
        """
        for name in _adapter_names(adapters):
            try:
                tokenizer = self.tokenizer(name)
            except ModelNotFoundError:  # the work reports that
                continue
            if tokenizer is not None and has_untrusted_template(tokenizer):
                return await in_template_lane(tokenizer, work)
        if any(map(is_long_chat, chats)):
            return await in_long_chat_lane(work)
        if has_grammar:
            return await in_grammar_lane(work)
        return await asyncio.to_thread(work)

    def check_open(self) -> None:
        if self.stopped:
            raise CompileEngineError(self.stopped)


def _adapter_names(adapters: Iterable[Any]) -> set[str]:
    names: set[str] = set()
    for adapter in adapters:
        parts = adapter if isinstance(adapter, Mapping) else [adapter]
        names.update(name for name in parts if isinstance(name, str))
    return names
