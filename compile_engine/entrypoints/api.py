"""This module has `load` and the public `Engine`, which turns users' calls into requests to an `EngineClient`."""

import contextlib
import functools
import math
import os
import warnings
import weakref
from collections.abc import AsyncIterator, Generator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from typing import TYPE_CHECKING, Any, Self, cast

import torch

from compile_engine.cache.interruption import ending_compilers_on_signal
from compile_engine.config import EngineConfig
from compile_engine.console import drop_from_history, in_notebook, progress
from compile_engine.engine.client import (
    TRUNCATE_TO_LIMIT,
    ClassifyRequest,
    Continuation,
    EmbedRequest,
    EngineClient,
    GenerationRequest,
    Request,
    ScoreRequest,
    as_prompts,
)
from compile_engine.entrypoints.image_paths import with_images_read
from compile_engine.errors import RequestError
from compile_engine.frontend.hooks import steer_by_prompt
from compile_engine.frontend.logprob_log import with_logprob_lists
from compile_engine.lora.files.checkpoint import from_state_dict
from compile_engine.outputs import AdapterInfo, Classification, Completion, CompletionDelta, Completions, Score, Stats
from compile_engine.process_tuning import without_collections
from compile_engine.startup.start import start_engine
from compile_engine.text.chat.conversation import Conversation
from compile_engine.validation import check_bool

if TYPE_CHECKING:
    from compile_engine.debug.comparison import Comparison
    from compile_engine.debug.profile import Profile
    from compile_engine.debug.report import Report
    from compile_engine.server.launch import Server

_DEFAULT_MAX_TOKENS = 256
_PER_PROMPT = ("max_tokens", "temperature", "steer")  # these options may be lists, with a value for each prompt

Adapter = str | Mapping[str, float] | None  # a name, or a weighted mix
Adapters = Adapter | Sequence[Adapter]


class Engine:
    """An engine runs one model and any number of its adapters. `load` makes one.

    Any number of threads and event loops may call it at once, and their requests share batches. A
    bad prompt or option raises a `RequestError` before any prompt of the call has started. Use the
    engine in a `with` block, or call `close`, to free its memory.

    In every method, `adapter` is the name of a loaded adapter, None for the base model, or a mix
    such as `{"a": 0.5, "b": 0.5}`. Where a call takes many prompts, it may also be a list with one
    of those for each prompt.
    """

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._servers: weakref.WeakSet[Server] = weakref.WeakSet()
        self._finalizer = weakref.finalize(self, client.close)

    def generate(self, prompts: Any, adapter: Adapters = None, **sampling: Any) -> list[Completion]:
        """Continues one prompt, or each of a list. A prompt is text or token ids.

        The result is always a flat list, in the prompts' order, with `n` completions in a row for
        each prompt.

        `sampling` takes `max_tokens` (256 by default), `temperature`, `top_p`, `top_k`, `seed`,
        `n`, `stop`, `logprobs`, `response_format` and the other options in
        docs/reference/python.md. Their defaults come from the model's generation config.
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
        """Answers one conversation, or each of a list, through the model's chat template.

        A conversation is a list of messages such as `{"role": "user", "content": "Hello"}`.
        `tools`, `tool_choice` and `parallel_tool_calls` are as in OpenAI's API, and
        `chat_template_kwargs` are variables for the template.

        `sampling` and the result are those of `generate`, but `max_tokens` defaults to the rest of
        the context.
        """
        conversations = messages if _starts_with(messages, list | tuple) else [messages]
        prompts = [
            Conversation(
                messages=with_images_read(conversation),
                tools=tools,
                template_options=chat_template_kwargs,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
            )
            for conversation in conversations
        ]
        return self._generate(prompts, adapter, sampling, None)

    def stream(self, prompt_or_messages: Any, adapter: Adapter = None, **sampling: Any) -> Iterator[CompletionDelta]:
        """Yields the completion of one prompt or one conversation, in deltas.

        Leaving the loop cancels the request. It takes the options of `generate`, and for a
        conversation those of `chat`.
        """
        request = _stream_request(prompt_or_messages, adapter, sampling)
        return self._deltas(self._client.submit(request))

    async def astream(
        self, prompt_or_messages: Any, adapter: Adapter = None, **sampling: Any
    ) -> AsyncIterator[CompletionDelta]:
        """Yields deltas as `stream` does, for `async for`.

        It never blocks the event loop while the model runs.
        """
        submission = await self._client.asubmit(_stream_request(prompt_or_messages, adapter, sampling))
        async with aclosing(submission.outputs) as deltas:
            async for delta in deltas:
                yield with_logprob_lists(cast(CompletionDelta, delta))

    def score(self, context: Any, continuations: Sequence[Any], adapter: Adapters = None) -> list[Score]:
        """Returns the log-probability of each continuation after the context, which is computed only once.

        The context and each continuation are text or token ids.
        """
        prompts = [Continuation(context, continuation) for continuation in as_prompts(continuations)]
        request = GenerationRequest(
            prompts=prompts,
            adapters=_adapter_per_prompt(adapter, len(prompts)),
            sampling={"max_tokens": 0, "prompt_logprobs": 0},
        )
        scores = []
        for completion in self._collect(request, "Scoring"):
            logprobs = completion.prompt_logprobs[1:]  # after the leading None come only the continuation's
            token_ids = completion.prompt_token_ids[-len(logprobs) :]
            scores.append(Score(logprob=math.fsum(logprobs), logprobs=logprobs, token_ids=token_ids))
        return scores

    def embed(
        self, texts: Any, adapter: Adapters = None, *, prompt_name: str | None = None, dimensions: int | None = None
    ) -> torch.Tensor:
        """Returns the embeddings of one text or many, as a float32 tensor with one row for each text.

        `prompt_name` picks one of the model's sentence-transformers prompts, and `dimensions`
        shortens the embeddings. A text that is too long is truncated, as in sentence-transformers.
        """
        texts = as_prompts(texts)
        request = EmbedRequest(
            prompts=texts,
            adapters=_adapter_per_prompt(adapter, len(texts)),
            truncate=TRUNCATE_TO_LIMIT,
            prompt_name=prompt_name,
            dimensions=dimensions,
        )
        rows = [output.data for output in self._collect(request, "Embedding")]
        return torch.stack(rows) if rows else torch.empty(0, 0)

    def rerank(self, query: str, documents: Sequence[str], adapter: Adapter = None) -> list[float]:
        """Returns how relevant each document is to the query, in the documents' order.

        A higher score is better. It needs a cross-encoder or an embedding model.
        """
        if not isinstance(documents, list | tuple):
            raise RequestError("rerank takes a text and a list of texts.")
        request = ScoreRequest(
            prompts=documents, adapters=[adapter] * len(documents), truncate=TRUNCATE_TO_LIMIT, query=query
        )
        return [float(output.data) for output in self._collect(request, "Reranking")]

    def classify(self, texts: Any, adapter: Adapters = None, *, truncate: bool = False) -> list[Classification]:
        """Classifies or scores each text, by the model's own head or an adapter's.

        A text that is too long is refused. With `truncate`, it is cut to the limit, as the
        tokenizer would cut it.
        """
        texts = as_prompts(texts)
        check_bool("truncate", truncate)
        request = ClassifyRequest(
            prompts=texts,
            adapters=_adapter_per_prompt(adapter, len(texts)),
            truncate=TRUNCATE_TO_LIMIT if truncate else None,
        )
        return [output.data for output in self._collect(request, "Classifying")]

    def add_adapter(
        self, name: str, source: Any, rope_parameters: Mapping[str, Any] | None = None, *, config: Any = None
    ) -> None:
        """Adds a LoRA adapter, or replaces the one of this name.

        Requests under way finish on the weights that they began with.

        `source` is a folder, a Hub id or a PEFT model. It may also be a state dict, if `config` is
        its LoraConfig or that config's dict.

        `rope_parameters` gives the adapter a RoPE scaling of its own. If the adapter cannot be
        loaded, this raises an `AdapterError` and changes nothing.
        """
        if config is not None:
            source = from_state_dict(source, config)
        self._client.add_adapter(name, source, rope_parameters)

    def remove_adapter(self, name: str) -> None:
        """Removes an adapter. Its memory is freed once the requests that use it have ended."""
        self._client.remove_adapter(name)

    @property
    def adapters(self) -> dict[str, AdapterInfo]:
        """This dict describes the loaded adapters, by name. It is a copy."""
        return self._client.adapters

    @functools.cached_property
    def tokenizer(self) -> Any:
        """This is a copy of the base model's transformers tokenizer, or None.

        Changing it changes no request.
        """
        tokenizer = self._client.tokenizer(None)
        return tokenizer.transformers_copy() if tokenizer else None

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
        """Serves OpenAI's API over HTTP, and returns the server, which has a `url` and a `stop` method.

        Args:
            host: The address to listen on.
            port: The port to listen on. 0 picks a free one.
            api_key: The key that clients must send, or a list of keys.
            block: Whether to run until a signal comes, or to return once the server listens. By
                default it blocks in a script, and not in a notebook.
            adapter_root: The folder from inside which clients may load adapters.
            allowed_origins: The origins of the web pages that may call the server, for CORS.
            allowed_hosts: More names that a request's Host header may have, such as a proxy's.
            max_queue: The most sequences that may wait. Further requests get a 429.
            adapters_on_demand: Whether a request's `model` may name any folder under
                `adapter_root`.
            adapter_uploads: Whether clients may upload adapters into `adapter_root`.
        """
        with without_collections():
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
        if block is None:
            block = not in_notebook()
        if block:
            server.run_until_signal()
        return server

    def explain(self) -> "Report":
        """Returns a report of what the trace, each pass and Inductor did, and of where the memory is.

        Print it, or show it in a notebook.
        """
        from compile_engine.debug.report import Report, state_tables

        snapshot = self._client.snapshot()
        return Report(self._client.info.name, snapshot.compile_info, state_tables(snapshot))

    def profile(self) -> "Profile":
        """Returns a context manager that records each step in its body, and the time for each op.

        Use it as `with engine.profile() as profile:`, and print the profile afterwards.
        """
        from compile_engine.debug.profile import Profile

        self._client.check_open()
        return Profile(self._client)

    def compare(self, other: "Engine", prompts: Any, max_tokens: int = 16) -> "Comparison":
        """Compares two engines: their graphs, their log-probabilities on the prompts, and their time for each op."""
        from compile_engine.debug.comparison import compare

        if not isinstance(other, Engine):
            raise RequestError(f"compare takes another engine, not a {type(other).__name__}.")
        return compare(self, other, prompts, max_tokens)

    def stats(self) -> Stats:
        """Returns the engine's counters and its load, after everything that was submitted or cancelled before."""
        return self._client.stats()

    def close(self) -> None:
        """Ends running requests and servers, and frees the memory.

        Dropping the last reference does the same.
        """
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
        closed = " (closed)" if self._client.stopped else ""
        return f"<Engine {info.name!r}{replicas}{closed}>"

    def _generate(
        self, prompts: list[Any], adapter: Adapters, sampling: Mapping[str, Any], default_max_tokens: int | None
    ) -> list[Completion]:
        sampling = {**sampling, "steer": steer_by_prompt(sampling.get("steer"), len(prompts))}
        per_prompt = {name: sampling[name] for name in _PER_PROMPT if isinstance(sampling.get(name), list | tuple)}
        for name, values in per_prompt.items():
            if len(values) != len(prompts):
                raise RequestError(
                    f"{name} has {len(values)} values for {len(prompts)} prompts. Give one, or one a prompt."
                )
        request = GenerationRequest(
            prompts=prompts,
            adapters=_adapter_per_prompt(adapter, len(prompts)),
            sampling=sampling,
            default_max_tokens=default_max_tokens,
            per_prompt=per_prompt,
        )
        completions = self._collect(request, "Generating", num_choices=sampling.get("n") or 1)
        return Completions(map(with_logprob_lists, completions))

    def _collect(self, request: Request, label: str, num_choices: int = 1) -> list[Any]:
        """Runs a request to its end, with a progress bar, and returns its outputs in the prompts' order."""
        with closing(self._client.submit(request)) as outputs:
            # Without a prompt, nothing has checked that `num_choices` is a number.
            total = len(request.prompts) * num_choices if request.prompts else 0
            if total > 1:
                outputs = progress(outputs, label, logged=False, total=total)
            return sorted(outputs, key=lambda output: output.index)

    def _deltas(self, outputs: Generator[Any, None, None]) -> Iterator[CompletionDelta]:
        """Yields a stream's deltas. It is a method, so that a stream keeps its engine alive."""
        with closing(outputs):
            for delta in outputs:
                yield with_logprob_lists(delta)


def _starts_with(items: Any, kind: Any) -> bool:
    """Returns whether `items` is a list or a tuple whose first item is of this kind."""
    return isinstance(items, list | tuple) and bool(items) and isinstance(items[0], kind)


def _adapter_per_prompt(adapter: Adapters, num_prompts: int) -> Sequence[Any]:
    if not isinstance(adapter, list | tuple):
        return [adapter] * num_prompts
    if len(adapter) != num_prompts:
        raise RequestError(f"adapter has {len(adapter)} names for {num_prompts} prompts. Give one, or one a prompt.")
    return adapter


def _stream_request(prompt: Any, adapter: Adapters, options: dict[str, Any]) -> GenerationRequest:
    default_max_tokens: int | None = _DEFAULT_MAX_TOKENS
    if _starts_with(prompt, Mapping):
        default_max_tokens = None
        prompt = Conversation(
            messages=with_images_read(prompt),
            tools=options.pop("tools", None),
            template_options=options.pop("chat_template_kwargs", None),
            tool_choice=options.pop("tool_choice", None),
            parallel_tool_calls=options.pop("parallel_tool_calls", None),
        )
    return GenerationRequest(
        prompts=[prompt],
        adapters=_adapter_per_prompt(adapter, 1),
        sampling=options,
        default_max_tokens=default_max_tokens,
        stream=True,
    )


def client_of(engine: Engine) -> EngineClient:
    """Returns an engine's client, for the other entry points."""
    return engine._client


def load(model: Any, **options: Any) -> Engine:
    """Loads a model, and returns an `Engine` that runs it.

    `model` is a Hub id, a folder, a GGUF file, or a transformers model in memory, which is left as
    it was. When `load` returns, nothing is left to trace or compile, unless `compile="background"`.
    Compiled code is cached on disk, so a later start is quicker than the first.

    These are the common options, and docs/reference/python.md has all of them:
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        dtype: The dtype of the weights. By default, the checkpoint's.
        compile: False runs the model without compiling it, and "background" does so until it is
            compiled.
        adapters: A dict from a name to an adapter's source, as `Engine.add_adapter` takes it.
        quantization: "int8" or "int4", to quantize the weights as they are loaded.
        max_model_len: Lowers the limit on the tokens of a prompt and its output.
        kv_cache_tokens: The size of the KV cache. By default, a share of the free memory.
        tensor_parallel_size, data_parallel_size: The number of ranks, and of replicas.

    A bad option raises a `RequestError`, and a model that cannot be served correctly an
    `UnsupportedModelError`.
    """
    config = EngineConfig.parse(options)
    drop_from_history(Engine)
    with ending_compilers_on_signal(), contextlib.ExitStack() as undo:
        client = _start_client(model, config)
        engine = undo.enter_context(Engine(client))
        if config.lora.adapters:
            for name, source in progress(config.lora.adapters.items(), "Loading adapters"):
                engine.add_adapter(name, source)
        client.capture_graphs()
        _warn_if_length_is_unreachable(client, config.model.max_model_len)
        if config.compile.dump_dir:
            from compile_engine.debug.dump import dump_report

            dump_report(engine.explain(), config.compile.dump_dir)
        undo.pop_all()
    return engine


def _warn_if_length_is_unreachable(client: EngineClient, asked_len: int | None) -> None:
    model_len = client.info.max_model_len
    lengths = [model_len] + [adapter.max_model_len for adapter in client.adapters.values()]
    if asked_len and asked_len > max(lengths):
        message = (
            f"max_model_len={asked_len} only lowers limits. The model's own stays {model_len} tokens; "
            "long_context raises it."
        )
        warnings.warn(message, stacklevel=3)  # which points at the caller of `load`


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
