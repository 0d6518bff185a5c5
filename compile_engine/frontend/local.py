"""The client of an engine in this process."""

import asyncio
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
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
)
from compile_engine.engine.core import EngineCore
from compile_engine.engine.gauges import gauges_of
from compile_engine.engine.output_processor import RequestState
from compile_engine.engine.step_profiler import StepProfiler
from compile_engine.engine.streams import areceive, receive
from compile_engine.errors import blaming
from compile_engine.executor.worker import Executor, Worker
from compile_engine.frontend.embedding import Embedder
from compile_engine.frontend.input_processor import prepare_generation
from compile_engine.frontend.lora_registry import LoRARegistry, check_adapter_name
from compile_engine.outputs import AdapterInfo, Stats
from compile_engine.scheduler.data_parallel import AnyScheduler
from compile_engine.text.chat.conversation import Conversation
from compile_engine.text.grammar.matcher import forget_grammars
from compile_engine.text.tokenizer import Tokenizer


class LocalClient(EngineClient):
    """Validates and tokenizes in its callers' threads, and leaves the rest to the core's."""

    def __init__(
        self,
        info: ModelInfo,
        core: EngineCore,
        registry: LoRARegistry,
        embedder: Embedder,
        compiling: BackgroundCompile,
    ) -> None:
        self.info = info
        self.core = core
        self.registry = registry
        self.compiling = compiling
        self._embedder = embedder
        # The embedder tokenizes for one request at a time. An event loop's others wait here, and not in its threads.
        self._pooling_locks: weakref.WeakValueDictionary[int, asyncio.Lock] = weakref.WeakValueDictionary()

    @property
    def compile_info(self) -> CompileInfo:
        return self.compiling.info

    @property
    def compile_state(self) -> str:
        return self.compiling.state

    def stop_compiling(self) -> None:
        self.compiling.cancel()

    def prepare_for_adapters(self) -> None:
        self.registry.reader()

    def capture_graphs(self) -> None:
        self.registry.capture_graphs()

    def submit(self, request: Request) -> Generator[Output, None, None]:
        states = self._prepare(request)
        core = self.core
        return receive(partial(core.add, states, caller_waits=True), partial(core.abort, states), core.next_event)

    async def asubmit(self, request: Request) -> Submission:
        lock: Any = nullcontext()
        if isinstance(request, PoolingRequest):
            lock = self._pooling_locks.setdefault(id(asyncio.get_running_loop()), asyncio.Lock())
        conversations = [prompt for prompt in request.prompts if isinstance(prompt, Conversation)]
        chats = [conversation.messages for conversation in conversations]
        has_format = isinstance(request, GenerationRequest) and bool(request.sampling.get("response_format"))
        has_grammar = has_format or any(conversation.tools for conversation in conversations)
        async with lock:
            states = await self.in_thread(request.adapters, partial(self._prepare, request), chats, has_grammar)
        outputs = areceive(partial(self.core.add, states), partial(self.core.abort, states))
        return Submission(outputs, [state.stats for state in states])

    def _prepare(self, request: Request) -> Sequence[RequestState]:
        self.core.check_can_answer()
        # Each name is looked up once, so that a request never has two versions of an adapter.
        processors = self.registry.processors(request.adapters)
        if isinstance(request, GenerationRequest):
            return prepare_generation(request, processors)
        assert isinstance(request, PoolingRequest)
        with blaming("prompt"):
            return self._embedder.prepare(request, processors)

    @property
    def adapters(self) -> dict[str, AdapterInfo]:
        return self.registry.adapters

    def add_adapter(self, name: str, source: Any, rope_parameters: Mapping[str, Any] | None) -> None:
        self.core.check_can_answer()
        check_adapter_name(name, self.info.names)
        self.registry.add(name, source, rope_parameters)

    def remove_adapter(self, name: str) -> None:
        self.check_open()
        self.registry.remove(name)

    def tokenizer(self, adapter: str | None) -> Tokenizer | None:
        return self.registry.processor(adapter).tokenizer

    def tokenize_with_images(self, chat: Conversation, adapter: str | None) -> list[int]:
        processor = self.registry.processor(adapter)
        rendered, _ = processor.parse({})[1].for_chat(chat, *processor.template(chat))
        return processor.with_images(rendered, "The prompt")[0]

    def reset_prefix_cache(self) -> None:
        def forget(scheduler: AnyScheduler, _: Executor) -> None:
            for rank in scheduler.ranks:
                rank.caches.forget_prefixes()

        self.core.call(forget)

    def stats(self) -> Stats:
        def read(scheduler: AnyScheduler, executor: Executor) -> Stats:
            gauges = self.gauges()
            return Stats(
                traces=self.compile_info.traces,
                compiles=sum(executor.collective_rpc(Worker.num_compiles)),
                preemptions=gauges.preemptions,
                prefix_hit_tokens=gauges.prefix_hit_tokens,
                kv_tokens_in_use=gauges.kv_tokens_in_use,
                running=gauges.running,
                waiting=gauges.waiting,
            )

        return self.core.call(read)

    def gauges(self) -> Gauges:
        return self.core.gauges()

    def snapshot(self) -> EngineSnapshot:
        self.compiling.wait()  # so that a report has the generated code

        def read(scheduler: AnyScheduler, executor: Executor) -> EngineSnapshot:
            first = scheduler.ranks[0]
            pool = first.caches.pool
            states = first.caches.states
            variants = list(self.registry.variants)
            return EngineSnapshot(
                self.compile_info,
                executor.collective_rpc(Worker.memory)[0],
                gauges_of(first),
                pool.num_blocks,
                pool.num_touched,
                [(variant.name, variant.ropes) for variant in variants],
                {variant.adapter_key: variant.adapter.nbytes for variant in variants if variant.adapter},
                *((states.pool.num_blocks, states.pool.num_touched) if states else ()),
            )

        return self.core.call(read)

    @contextmanager
    def profiling(self, profiler: StepProfiler) -> Iterator[None]:
        self.core.set_profiler(profiler)
        try:
            yield
        finally:
            if not self.stopped:
                self.core.set_profiler(None)

    @property
    def stopped(self) -> str | None:
        return self.core.stopped

    @property
    def unhealthy(self) -> str | None:
        return self.core.unhealthy

    def close(self) -> None:
        self.core.close()
        self.registry.clear()
        if tokenizer := self.tokenizer(None):
            forget_grammars(tokenizer)
        if images := self.registry.processor(None).images:
            images.close()
