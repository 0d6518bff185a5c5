"""This module puts the server's application together: its middleware and its routes."""

import reprlib
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from fastapi import FastAPI, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST

import compile_engine
from compile_engine.engine.client import EngineClient
from compile_engine.errors import ModelNotFoundError, ResponseNotFoundError
from compile_engine.server import tokenize
from compile_engine.server.api import pooling_api, protocol
from compile_engine.server.api.errors import error_response, handle_errors, json_response
from compile_engine.server.api.messages_api import CountTokensRequest, MessagesRequest
from compile_engine.server.api.response_store import ResponseStore
from compile_engine.server.api.responses_api import ResponsesRequest
from compile_engine.server.http import middleware
from compile_engine.server.lora.adapter_root import AdapterRoot
from compile_engine.server.lora.on_demand import OnDemandAdapters
from compile_engine.server.lora.routes import LoRARoutes
from compile_engine.server.metrics import Metrics
from compile_engine.server.redaction import PathRedactor
from compile_engine.server.serving import AdmissionControl
from compile_engine.server.settings import ServerSettings
from compile_engine.server.tokenize import DetokenizeRequest, TokenizeRequest
from compile_engine.validation import blaming


def create_app(client: EngineClient, settings: ServerSettings, on_loopback: bool) -> FastAPI:
    app = FastAPI(
        title="compile_engine",
        # FastAPI's documentation pages load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"description": "Refused"}},
    )
    app.router.route_class = middleware.ParsingRoute
    redactor = PathRedactor(client, settings.adapter_root)
    handle_errors(app, redactor)
    metrics = Metrics(client)
    _add_middleware(app, settings, metrics, on_loopback)

    root = None
    on_demand = None
    if settings.adapter_root:
        root = AdapterRoot(settings.adapter_root, serves_all=settings.adapters_on_demand)
        if settings.adapters_on_demand or settings.adapter_uploads:
            on_demand = OnDemandAdapters(client, root, metrics)
    app.state.on_demand = on_demand

    _add_routes(
        app,
        routes=_Routes(client, metrics, on_demand, redactor),
        admission=AdmissionControl(
            client=client,
            metrics=metrics,
            on_demand=on_demand,
            max_queue=settings.max_queue,
            redactor=redactor,
        ),
        adapters=LoRARoutes(client, root, on_demand, takes_uploads=settings.adapter_uploads),
    )
    return app


def _add_middleware(app: FastAPI, settings: ServerSettings, metrics: Metrics, on_loopback: bool) -> None:
    # The last one added is the first to see a request.
    app.add_middleware(middleware.BodyLimitMiddleware)
    if settings.api_key:
        app.add_middleware(middleware.APIKeyMiddleware, api_keys=settings.api_key)
    elif on_loopback:
        app.add_middleware(middleware.SameOriginMiddleware, settings=settings)
    app.add_middleware(middleware.PriorityMiddleware)
    app.add_middleware(middleware.RequestLogMiddleware, metrics=metrics)
    app.add_middleware(middleware.AnthropicMiddleware)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )


def _add_routes(app: FastAPI, routes: "_Routes", admission: AdmissionControl, adapters: LoRARoutes) -> None:
    app.get("/health")(routes.health)
    app.get("/version")(routes.version)
    app.get("/metrics")(routes.metrics)
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{name:path}")(routes.retrieve_model)

    app.post("/v1/completions", name="complete")(admission.route(protocol.CompletionRequest))
    app.post("/v1/chat/completions", name="chat")(admission.route(protocol.ChatRequest))

    app.post("/v1/embeddings", name="embed")(admission.route(pooling_api.EmbeddingRequest))
    app.post("/classify", name="classify")(admission.route(pooling_api.ClassificationRequest))
    app.post("/v1/score", name="score")(admission.route(pooling_api.PairsRequest))
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        app.post(path, name="rerank")(admission.route(pooling_api.RerankRequest))

    attach_store = partial(ResponsesRequest.use_store, responses=routes.responses)
    app.post("/v1/responses", name="respond")(admission.route(ResponsesRequest, attach_store))
    app.get("/v1/responses/{response_id}")(routes.retrieve_response)
    app.delete("/v1/responses/{response_id}")(routes.delete_response)

    app.post("/v1/messages", name="message")(admission.route(MessagesRequest))
    app.post("/v1/messages/count_tokens")(routes.count_tokens)

    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    app.post("/reset_prefix_cache")(routes.reset_prefix_cache)

    app.post("/v1/load_lora_adapter")(adapters.load)
    app.post("/v1/unload_lora_adapter")(adapters.unload)
    app.put("/v1/adapters/{name:path}")(adapters.upload)


class _Routes:
    """These routes do not run the model. FastAPI runs those that are not async in threads."""

    def __init__(
        self,
        client: EngineClient,
        metrics: Metrics,
        on_demand: OnDemandAdapters | None,
        redactor: PathRedactor,
    ) -> None:
        self._client = client
        self._metrics = metrics
        self._on_demand = on_demand
        self._redactor = redactor
        self._created_at = int(time.time())
        self.responses = ResponseStore()

    async def health(self) -> Response:
        if reason := self._client.unhealthy:
            return error_response(503, self._redactor.text(reason))
        return json_response({"status": "ok", "compile": self._client.compile_state})

    async def version(self) -> Response:
        return json_response({"version": compile_engine.__version__})

    async def metrics(self) -> Response:
        return Response(await self._metrics.scrape(), media_type=CONTENT_TYPE_LATEST)

    async def list_models(self) -> Response:
        cards = await self._model_cards()
        return json_response({"object": "list", "data": list(cards.values())})

    async def retrieve_model(self, name: str) -> Response:
        cards = await self._model_cards()
        if name in cards:
            return json_response(cards[name])
        message = f"The model {reprlib.repr(name)} does not exist. See /v1/models."
        with blaming("model"):
            raise ModelNotFoundError(message)

    async def tokenize(self, body: TokenizeRequest) -> Response:
        return await self._respond_in_thread(tokenize.tokenize, body)

    async def detokenize(self, body: DetokenizeRequest) -> Response:
        return await self._respond_in_thread(tokenize.detokenize, body)

    async def count_tokens(self, body: CountTokensRequest) -> Response:
        return await self._respond_in_thread(tokenize.count_tokens, body)

    async def _respond_in_thread(self, answer: Callable[[EngineClient, Any], Any], body: protocol.Body) -> Response:
        """Calls `answer` off the event loop, while the adapters that the body names are loaded."""

        def respond() -> Response:
            return json_response(answer(self._client, body))

        chats = [getattr(body, "messages", None)]
        async with AsyncExitStack() as stack:
            if self._on_demand:
                await stack.enter_async_context(self._on_demand.holding(body.adapter_names))
            return await self._client.in_thread(body.adapter_names, respond, chats)

    def reset_prefix_cache(self) -> Response:
        self._client.reset_prefix_cache()
        return json_response({"success": True})

    def retrieve_response(self, response_id: str) -> Response:
        try:
            return json_response(self.responses.response(response_id))
        except ResponseNotFoundError as error:
            return error_response(404, str(error))

    def delete_response(self, response_id: str) -> Response:
        try:
            self.responses.remove(response_id)
        except ResponseNotFoundError as error:
            return error_response(404, str(error))
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def _model_cards(self) -> dict[str, dict[str, Any]]:
        """Returns OpenAI's description of the model and of each adapter, by name."""
        names_on_disk = []
        if self._on_demand:
            names_on_disk = await run_in_threadpool(self._on_demand.root.names)

        info = self._client.info
        max_lengths: dict[str, int | None] = dict.fromkeys(info.names, info.max_model_len)
        for name, adapter in self._client.adapters.items():
            max_lengths[name] = adapter.max_model_len
        for name in names_on_disk:
            max_lengths.setdefault(name, None)  # it is not known before the adapter is loaded

        cards = {}
        for name, max_length in max_lengths.items():
            cards[name] = {
                "object": "model",
                "created": self._created_at,
                "owned_by": "compile_engine",
                "id": name,
                "parent": None if name in info.names else info.name,
                "max_model_len": max_length,
            }
        return cards
