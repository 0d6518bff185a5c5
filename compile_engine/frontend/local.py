"""This module has the client of an engine that runs in this process."""

import asyncio
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from compile_engine.compiler.compile_info import CompileInfo
from compile_engine.engine.background import BackgroundCompile
from compile_engine.engine.client import (
    EngineClient,
    EngineSnapshot,
    Gauges,
    GenerationRequest,
    ModelInfo,
    Output,
    PoolingRequest,
    Request,
    Submission,
    TokenizeRequest,
)
from compile_engine.engine.gauges import gauges_of
from compile_engine.engine.output_processor import RequestState
from compile_engine.engine.step_profiler import StepProfiler
from compile_engine.engine.streams import areceive, receive
from compile_engine.engine.thread import EngineThread
from compile_engine.executor.worker import Executor, Worker
from compile_engine.frontend.embedding import Embedder
from compile_engine.frontend.input_processor import prepare_generation, tokenize
from compile_engine.frontend.lora_registry import LoRARegistry, check_adapter_name
from compile_engine.frontend.served_model import ServedModel
from compile_engine.outputs import AdapterInfo, Stats
from compile_engine.scheduler.data_parallel import AnyScheduler
from compile_engine.text.chat.conversation import Conversation
from compile_engine.text.grammar.matcher import forget_grammars
from compile_engine.text.sandbox.template import is_long_chat
from compile_engine.text.tokenizer import Tokenizer
from compile_engine.validation import blaming


class LocalClient(EngineClient):
    """This client checks and tokenizes requests in its callers' threads, and leaves the rest to the engine's thread."""

    def __init__(
        self,
        info: ModelInfo,
        thread: EngineThread,
        registry: LoRARegistry,
        embedder: Embedder,
        compiling: BackgroundCompile,
    ) -> None:
        self.info = info
        self.thread = thread
        self.registry = registry
        self.compiling = compiling
        self._embedder = embedder
        # The embedder tokenizes for one request at a time. An event loop's other pooling requests
        # wait at its lock here, so that they do not occupy its threads. The keys are the ids of the
        # event loops.
        self._pooling_locks: weakref.WeakValueDictionary[int, asyncio.Lock] = weakref.WeakValueDictionary()

    # Requests.

    def submit(self, request: Request) -> Generator[Output, None, None]:
        states = self._prepare(request)
        start = partial(self.thread.add, states, caller_waits=True)
        cancel = partial(self.thread.abort, states)
        return receive(start, cancel, self.thread.next_event)

    async def asubmit(self, request: Request) -> Submission:
        if isinstance(request, PoolingRequest):
            lock = self._pooling_locks.setdefault(id(asyncio.get_running_loop()), asyncio.Lock())
            async with lock:
                states = await self._prepare_in_thread(request)
        else:
            states = await self._prepare_in_thread(request)
        start = partial(self.thread.add, states)
        cancel = partial(self.thread.abort, states)
        return Submission(areceive(start, cancel), [state.stats for state in states])

    async def _prepare_in_thread(self, request: Request) -> Sequence[RequestState]:
        conversations = [prompt for prompt in request.prompts if isinstance(prompt, Conversation)]
        chats = [conversation.messages for conversation in conversations]
        has_format = isinstance(request, GenerationRequest) and bool(request.sampling.get("response_format"))
        has_grammar = has_format or any(conversation.tools for conversation in conversations)
        may_be_slow = has_grammar or _names_adapters(request) or any(map(is_long_chat, chats))
        if may_be_slow:
            return await self.in_thread(request.adapters, partial(self._prepare, request), chats, has_grammar)
        return await asyncio.to_thread(self._prepare, request)

    def _prepare(self, request: Request) -> Sequence[RequestState]:
        self.thread.check_can_answer()
        if _names_adapters(request):
            models = self.registry.models(request.adapters)
        else:
            models = [self.registry.base] * len(request.adapters)
        if isinstance(request, GenerationRequest):
            return prepare_generation(request, models)
        assert isinstance(request, PoolingRequest)
        with blaming("prompt"):
            return self._embedder.prepare(request, models)

    def tokenize(self, request: TokenizeRequest) -> list[int]:
        return tokenize(self.served_model(request.adapter), request)

    # Adapters.

    def served_model(self, adapter: str | None) -> ServedModel:
        """Returns the record of an adapter, or of the base model for None.

        Raises ModelNotFoundError.
        """
        if adapter is None:
            return self.registry.base
        return self.registry.model(adapter)

    def tokenizer(self, adapter: str | None) -> Tokenizer | None:
        return self.served_model(adapter).tokenizer

    @property
    def adapters(self) -> dict[str, AdapterInfo]:
        return self.registry.adapters

    def add_adapter(self, name: str, source: Any, rope_parameters: Mapping[str, Any] | None) -> None:
        self.thread.check_can_answer()
        check_adapter_name(name, self.info.names)
        self.registry.add(name, source, rope_parameters)

    def remove_adapter(self, name: str) -> None:
        self.check_open()
        self.registry.remove(name)

    def prepare_for_adapters(self) -> None:
        self.registry.reader()

    def capture_graphs(self) -> None:
        self.registry.capture_graphs()

    # The engine's state.

    @property
    def compile_info(self) -> CompileInfo:
        return self.compiling.info

    @property
    def compile_state(self) -> str:
        return self.compiling.state

    def stop_compiling(self) -> None:
        self.registry.base.images.stop_compiling()
        self.compiling.cancel()

    def reset_prefix_cache(self) -> None:
        def forget(scheduler: AnyScheduler, _: Executor) -> None:
            for rank in scheduler.ranks:
                rank.caches.forget_prefixes()

        self.thread.call(forget)

    def stats(self) -> Stats:
        def read(scheduler: AnyScheduler, executor: Executor) -> Stats:
            gauges = self.gauges()
            return Stats(
                traces=self.compile_info.traces,
                compiles=sum(executor.collective_rpc(Worker.num_compiles)),
                preemptions=gauges.preemptions,
                prefix_hit_tokens=gauges.prefix_hit_tokens,
                draft_tokens=gauges.draft_tokens,
                accepted_draft_tokens=gauges.accepted_draft_tokens,
                kv_tokens_in_use=gauges.kv_tokens_in_use,
                running=gauges.running,
                waiting=gauges.waiting,
            )

        return self.thread.call(read)

    def gauges(self) -> Gauges:
        return self.thread.gauges()

    def snapshot(self) -> EngineSnapshot:
        self.compiling.wait()  # so that a report has the generated code
        return self.thread.call(self._read_snapshot)

    def _read_snapshot(self, scheduler: AnyScheduler, executor: Executor) -> EngineSnapshot:
        first_rank = scheduler.ranks[0]
        kv_pool = first_rank.caches.pool
        states = first_rank.caches.states
        variants = list(self.registry.variants)
        return EngineSnapshot(
            compile_info=self.compile_info,
            memory=executor.collective_rpc(Worker.memory)[0],
            gauges=gauges_of(first_rank),
            kv_blocks=kv_pool.num_blocks,
            kv_blocks_touched=kv_pool.num_touched,
            ropes=[(variant.name, variant.ropes) for variant in variants],
            adapter_bytes={variant.adapter_key: variant.adapter.nbytes for variant in variants if variant.adapter},
            state_slots=states.pool.num_blocks if states else 0,
            state_slots_touched=states.pool.num_touched if states else 0,
        )

    @contextmanager
    def profiling(self, profiler: StepProfiler) -> Iterator[None]:
        self.thread.set_profiler(profiler)
        try:
            yield
        finally:
            if not self.stopped:
                self.thread.set_profiler(None)

    @property
    def stopped(self) -> str | None:
        return self.thread.stopped

    @property
    def unhealthy(self) -> str | None:
        return self.thread.unhealthy

    def close(self) -> None:
        self.thread.close()
        self.registry.clear()
        base = self.registry.base
        if base.tokenizer:
            forget_grammars(base.tokenizer)
        base.images.close()


def _names_adapters(request: Request) -> bool:
    return any(adapter is not None for adapter in request.adapters)
