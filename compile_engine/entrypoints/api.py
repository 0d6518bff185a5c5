"""`load`, and the one public Engine, over an EngineClient."""

import contextlib
import copy
import functools
import math
import os
import warnings
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from typing import TYPE_CHECKING, Any, Self, cast

import torch

from compile_engine.cache.interruption import ending_compilers_on_signal
from compile_engine.config import EngineConfig
from compile_engine.console import drop_from_history, in_notebook, progress
from compile_engine.engine.client import (
    ClassifyRequest,
    Continuation,
    EmbedRequest,
    EngineClient,
    GenerationRequest,
    Request,
    ScoreRequest,
)
from compile_engine.entrypoints.image_paths import with_images_read
from compile_engine.errors import RequestError
from compile_engine.frontend.hooks import steer_by_prompt
from compile_engine.frontend.input_processor import as_prompts
from compile_engine.lora.files.checkpoint import from_state_dict
from compile_engine.outputs import AdapterInfo, Classification, Completion, CompletionDelta, Completions, Score, Stats
from compile_engine.startup.start import start_engine
from compile_engine.text.chat.conversation import Conversation
from compile_engine.validation import check_bool

if TYPE_CHECKING:
    from compile_engine.debug.comparison import Comparison
    from compile_engine.debug.profile import Profile
    from compile_engine.debug.report import Report
    from compile_engine.server.launch import Server

_DEFAULT_MAX_TOKENS = 256
_PER_PROMPT = ("max_tokens", "temperature", "steer")
_CHAT_OPTIONS = ("tools", "chat_template_kwargs", "tool_choice", "parallel_tool_calls")

Adapter = str | Mapping[str, float] | None  # a name, or a weighted mix
Adapters = Adapter | Sequence[Adapter]


class Engine:
    """Made by `load`. Any number of threads and event loops may call it at once; their requests share batches."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._servers: weakref.WeakSet[Server] = weakref.WeakSet()
        self._finalizer = weakref.finalize(self, client.close)

    def generate(self, prompts: Any, adapter: Adapters = None, **sampling: Any) -> list[Completion]:
        """Continues a prompt, or each of many. A prompt is text or token ids; `adapter` is one name, or one a prompt.

        The result is always a flat list, in order, with `n` completions in a row for each prompt.
        """
        return self._generate(as_prompts(prompts), adapter, sampling, _DEFAULT_MAX_TOKENS)

    def chat(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        *,
        adapter: Adapters = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> list[Completion]:
        """Like `generate`, through the chat template, for one conversation or a list of them."""
        many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        options = (tools, chat_template_kwargs, tool_choice, parallel_tool_calls)
        prompts = [Conversation(with_images_read(turns), *options) for turns in (messages if many else [messages])]
        return self._generate(prompts, adapter, sampling, None)

    def stream(self, prompt_or_messages: Any, adapter: Adapter = None, **sampling: Any) -> Iterator[CompletionDelta]:
        """Yields the completion of one prompt or conversation in deltas. Leaving the loop cancels the request."""
        return self._keeping_alive(self._client.submit(_streamed(prompt_or_messages, adapter, sampling)))

    async def astream(
        self, prompt_or_messages: Any, adapter: Adapter = None, **sampling: Any
    ) -> AsyncIterator[CompletionDelta]:
        """`stream`, for `async for`."""
        submission = await self._client.asubmit(_streamed(prompt_or_messages, adapter, sampling))
        async with aclosing(submission.outputs) as deltas:
            async for delta in deltas:
                yield cast(CompletionDelta, delta)

    def score(self, context: Any, continuations: Sequence[Any], adapter: Adapters = None) -> list[Score]:
        """Each continuation's log-probability after the context, which is computed once. Both are text or token ids."""
        prompts = [Continuation(context, own) for own in as_prompts(continuations)]
        request = GenerationRequest(
            prompts, _per_prompt(adapter, len(prompts)), {"max_tokens": 0, "prompt_logprobs": 0}
        )
        scored = [(output.prompt_logprobs[1:], output.prompt_token_ids) for output in self._collect(request, "Scoring")]
        return [Score(math.fsum(logprobs), logprobs, token_ids[-len(logprobs) :]) for logprobs, token_ids in scored]

    def embed(
        self, texts: Any, adapter: Adapters = None, *, prompt_name: str | None = None, dimensions: int | None = None
    ) -> torch.Tensor:
        """A float32 tensor with one row for each text. Overlong texts are truncated, as in sentence-transformers."""
        texts = as_prompts(texts)
        request = EmbedRequest(texts, _per_prompt(adapter, len(texts)), -1, prompt_name, dimensions)
        rows = [output.data for output in self._collect(request, "Embedding")]
        return torch.stack(rows) if rows else torch.empty(0, 0)

    def rerank(self, query: str, documents: Sequence[str], adapter: Adapter = None) -> list[float]:
        """How relevant each document is to the query, in the order given."""
        if not isinstance(documents, list | tuple):
            raise RequestError("rerank takes a text and a list of texts.")
        request = ScoreRequest(documents, [adapter] * len(documents), -1, query)
        return [float(output.data) for output in self._collect(request, "Reranking")]

    def classify(self, texts: Any, adapter: Adapters = None, *, truncate: bool = False) -> list[Classification]:
        """Classifies or scores each text, by the model's own head or an adapter's.

        A text that is too long is refused. With `truncate`, it is cut to the limit, as the tokenizer would cut it.
        """
        texts = as_prompts(texts)
        kept_tokens = -1 if check_bool("truncate", truncate) else None
        request = ClassifyRequest(texts, _per_prompt(adapter, len(texts)), kept_tokens)
        return [output.data for output in self._collect(request, "Classifying")]

    def add_adapter(
        self, name: str, source: Any, rope_parameters: Mapping[str, Any] | None = None, *, config: Any = None
    ) -> None:
        """Adds a LoRA adapter, or replaces the one of this name. Requests under way finish on their own weights.

        `source` is a folder, a Hub id, a PEFT model, or with `config`, a LoraConfig or its dict, a state dict.
        """
        self._client.add_adapter(name, source if config is None else from_state_dict(source, config), rope_parameters)

    def remove_adapter(self, name: str) -> None:
        """Its memory is freed once the requests that use it have ended."""
        self._client.remove_adapter(name)

    @property
    def adapters(self) -> dict[str, AdapterInfo]:
        """A copy, by name."""
        return self._client.adapters

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The base model's transformers tokenizer, or None. It is a copy, so changing it changes no request."""
        own = self._client.tokenizer(None)
        return own and copy.deepcopy(own.inner)

    def reset_prefix_cache(self) -> None:
        """Forgets all cached prefixes. Running requests go on."""
        self._client.reset_prefix_cache()

    def serve(
        self,
        host: str = "127.0.0.1",
        port: int = 8000,
        api_key: str | Sequence[str] | None = None,
        block: bool | None = None,
        *,
        adapter_root: str | os.PathLike[str] | None = None,
        allowed_origins: Sequence[str] | None = None,
        allowed_hosts: Sequence[str] | None = None,
        max_queue: int | None = None,
        adapters_on_demand: bool = False,
        adapter_uploads: bool = False,
    ) -> "Server":
        """Serves OpenAI's API. Blocks in a script; in a notebook, or with `block=False`, returns once it listens."""
        from compile_engine.server.launch import Server
        from compile_engine.server.settings import ServerSettings

        self._client.check_open()
        settings = ServerSettings.parse(
            host=host,
            port=port,
            api_key=api_key,
            adapter_root=adapter_root,
            allowed_origins=allowed_origins,
            allowed_hosts=allowed_hosts,
            max_queue=max_queue,
            adapters_on_demand=adapters_on_demand,
            adapter_uploads=adapter_uploads,
        )
        server = Server(self._client, settings, owner=self)
        self._servers.add(server)
        if block or (block is None and not in_notebook()):
            server.run_until_signal()
        return server

    def explain(self) -> "Report":
        """What the trace, each pass and Inductor did, and where the memory is. Print it, or show it in a notebook."""
        from compile_engine.debug.report import Report, state_tables

        snapshot = self._client.snapshot()
        return Report(self._client.info.name, snapshot.compile_info, state_tables(snapshot))

    def profile(self) -> "Profile":
        """`with engine.profile() as profile:` records the steps in its body, and the time per op."""
        from compile_engine.debug.profile import Profile

        self._client.check_open()
        return Profile(self._client)

    def compare(self, other: "Engine", prompts: Any, max_tokens: int = 16) -> "Comparison":
        """What differs between two engines: their graphs, their log-probabilities on the prompts, and time per op."""
        from compile_engine.debug.comparison import compare

        if not isinstance(other, Engine):
            raise RequestError(f"compare takes another engine, not a {type(other).__name__}.")
        return compare(self, other, prompts, max_tokens)

    def stats(self) -> Stats:
        return self._client.stats()

    def close(self) -> None:
        """Ends running requests and servers, and frees the memory. Dropping the last reference does the same."""
        self._finalizer()
        for server in list(self._servers):
            server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        info = self._client.info
        replicas = f", {info.replicas} replicas" if info.replicas > 1 else ""
        return f"<Engine {info.name!r}{replicas}{' (closed)' if self._client.stopped else ''}>"

    def _generate(
        self, prompts: list[Any], adapter: Adapters, sampling: Mapping[str, Any], max_tokens: int | None
    ) -> list[Completion]:
        sampling = {**sampling, "steer": steer_by_prompt(sampling.get("steer"), len(prompts))}
        lists = {name: sampling[name] for name in _PER_PROMPT if isinstance(sampling.get(name), list | tuple)}
        for name, values in lists.items():
            if len(values) != len(prompts):
                raise RequestError(
                    f"{name} has {len(values)} values for {len(prompts)} prompts. Give one, or one a prompt."
                )
        request = GenerationRequest(prompts, _per_prompt(adapter, len(prompts)), sampling, max_tokens, per_prompt=lists)
        return Completions(self._collect(request, "Generating", sampling.get("n") or 1))

    def _collect(self, request: Request, label: str, choices: int = 1) -> list[Any]:
        with closing(self._client.submit(request)) as outputs:
            total = len(request.prompts) * choices if request.prompts else 0
            return sorted(
                progress(outputs, label, logged=False, total=total) if total > 1 else outputs,
                key=lambda item: item.index,
            )

    def _keeping_alive(self, outputs: Iterator[Any]) -> Iterator[CompletionDelta]:
        """As a method, this generator holds the engine."""
        yield from outputs


def _per_prompt(adapter: Adapters, count: int) -> Sequence[Any]:
    if not isinstance(adapter, list | tuple):
        return [adapter] * count
    if len(adapter) != count:
        raise RequestError(f"adapter has {len(adapter)} names for {count} prompts. Give one, or one a prompt.")
    return adapter


def _streamed(prompt: Any, adapter: Adapters, sampling: dict[str, Any]) -> GenerationRequest:
    is_chat = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
    if is_chat:
        prompt = Conversation(with_images_read(prompt), *(sampling.pop(name, None) for name in _CHAT_OPTIONS))
    max_tokens = None if is_chat else _DEFAULT_MAX_TOKENS
    return GenerationRequest([prompt], _per_prompt(adapter, 1), sampling, max_tokens, True)


def client_of(engine: Engine) -> EngineClient:
    """For the other entry points."""
    return engine._client


def load(model: Any, **options: Any) -> Engine:
    """Loads a Hub id, a folder or a transformers model, which is left as it was.

    When it returns, nothing is left to trace or compile, unless `compile="background"`. See docs/python.md.
    """
    config = EngineConfig.parse(options)
    drop_from_history(Engine)
    with ending_compilers_on_signal(), contextlib.ExitStack() as undo:
        engine = undo.enter_context(Engine(client := _start_client(model, config)))
        for name, source in progress(config.lora.adapters.items(), "Loading adapters") if config.lora.adapters else ():
            engine.add_adapter(name, source)
        client.capture_graphs()
        own = client.info.max_model_len
        asked = config.model.max_model_len or 0
        if asked > max([own, *(adapter.max_model_len for adapter in engine.adapters.values())]):
            message = f"max_model_len={asked} only lowers limits. The model's own stays {own} tokens"
            warnings.warn(f"{message}; long_context raises it.", stacklevel=2)
        if config.compile.dump_dir:
            from compile_engine.debug.dump import dump_report

            dump_report(engine.explain(), config.compile.dump_dir)
        undo.pop_all()
    return engine


def _start_client(model: Any, config: EngineConfig) -> EngineClient:
    if config.parallel.data_parallel_size > 1:
        from compile_engine.replicas.client import ReplicaClient

        return ReplicaClient(model, config)
    with contextlib.ExitStack() as stack:
        if config.parallel.ray_address:
            from compile_engine.executor.ray_cluster import device_in_cluster, joined

            stack.enter_context(joined(config.parallel.ray_address))
            config = config.replace(device=device_in_cluster(config.device.device))
        if config.compile.dump_dir:
            from compile_engine.debug.dump import dumping_on_failure

            stack.enter_context(dumping_on_failure(config.compile.dump_dir))
        return start_engine(model, config)
