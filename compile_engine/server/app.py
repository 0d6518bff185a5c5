"""The routes."""

import reprlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST

import compile_engine
from compile_engine.engine.client import EngineClient
from compile_engine.errors import ModelNotFoundError, ResponseNotFoundError, blaming
from compile_engine.server.api import protocol
from compile_engine.server.api.errors import error_response, handle_errors, json_response
from compile_engine.server.api.messages_api import CountTokensRequest, MessagesRequest
from compile_engine.server.api.response_store import ResponseStore
from compile_engine.server.api.responses_api import ResponsesRequest
from compile_engine.server.http.middleware import (
    AnthropicMiddleware,
    APIKeyMiddleware,
    BodyLimitMiddleware,
    ParsingRoute,
    PriorityMiddleware,
    RequestLogMiddleware,
)
from compile_engine.server.http.same_origin import SameOriginMiddleware
from compile_engine.server.lora.adapter_root import AdapterRoot
from compile_engine.server.lora.on_demand import OnDemandAdapters
from compile_engine.server.lora.routes import LoRARoutes
from compile_engine.server.metrics import Metrics
from compile_engine.server.redaction import PathRedactor
from compile_engine.server.serving import AdmissionControl
from compile_engine.server.settings import ServerSettings
from compile_engine.server.tokenize import count_tokens, detokenize, tokenize


def create_app(client: EngineClient, settings: ServerSettings, on_loopback: bool) -> FastAPI:
    # FastAPI's documentation pages load their scripts from other hosts.
    app = FastAPI(title="compile_engine", docs_url=None, redoc_url=None, responses={"4XX": {"description": "Refused"}})
    app.router.route_class = ParsingRoute
    redactor = PathRedactor(client, settings.adapter_root)
    handle_errors(app, redactor)
    metrics = Metrics(client)
    # The last one added is the first to see a request.
    app.add_middleware(BodyLimitMiddleware)
    if settings.api_key:
        app.add_middleware(APIKeyMiddleware, api_keys=settings.api_key)
    elif on_loopback:
        app.add_middleware(SameOriginMiddleware, settings=settings)
    app.add_middleware(PriorityMiddleware)
    app.add_middleware(RequestLogMiddleware, metrics=metrics)
    app.add_middleware(AnthropicMiddleware)
    if origins := settings.allowed_origins:
        headers: dict[str, Any] = {
            "allow_headers": ["*"],
            "expose_headers": ["x-request-id", "request-id", "retry-after"],
        }
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], **headers)
    root = AdapterRoot(settings.adapter_root, settings.adapters_on_demand) if settings.adapter_root else None
    is_served = settings.adapters_on_demand or settings.adapter_uploads
    on_demand = app.state.on_demand = OnDemandAdapters(client, root if is_served else None, metrics)
    routes = _Routes(client, metrics, on_demand, redactor)
    admission = AdmissionControl(client, metrics, on_demand, settings.max_queue, redactor)
    adapters = LoRARoutes(client, root, on_demand, settings.adapter_uploads)
    app.get("/health")(routes.health)
    app.get("/version")(routes.version)
    app.get("/metrics")(routes.metrics)
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{name:path}")(routes.retrieve_model)
    app.post("/v1/completions", name="complete")(admission.route(protocol.CompletionRequest))
    app.post("/v1/chat/completions", name="chat")(admission.route(protocol.ChatRequest))
    app.post("/v1/embeddings", name="embed")(admission.route(protocol.EmbeddingRequest))
    app.post("/classify", name="classify")(admission.route(protocol.ClassificationRequest))
    app.post("/v1/score", name="score")(admission.route(protocol.PairsRequest))
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        app.post(path, name="rerank")(admission.route(protocol.RerankRequest))
    with_store = partial(ResponsesRequest.use_store, responses=routes.responses)
    app.post("/v1/responses", name="respond")(admission.route(ResponsesRequest, with_store))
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
    return app


class _Routes:
    """FastAPI runs those that are plain functions in threads."""

    def __init__(
        self, client: EngineClient, metrics: Metrics, on_demand: OnDemandAdapters, redactor: PathRedactor
    ) -> None:
        self._client = client
        self._metrics = metrics
        self._on_demand = on_demand
        self._redactor = redactor
        self._created = int(time.time())
        self.responses = ResponseStore()

    async def health(self) -> Response:
        if reason := self._client.unhealthy:
            return error_response(503, self._redactor.text(reason))
        return json_response({"status": "ok", "compile": self._client.compile_state})

    async def version(self) -> Response:
        return json_response({"version": compile_engine.__version__})

    async def metrics(self) -> Response:
        return Response(await self._metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def list_models(self) -> Response:
        return json_response({"object": "list", "data": list((await self._models()).values())})

    async def retrieve_model(self, name: str) -> Response:
        if card := (await self._models()).get(name):
            return json_response(card)
        with blaming("model"):
            raise ModelNotFoundError(f"The model {reprlib.repr(name)} does not exist. See /v1/models.")

    async def tokenize(self, body: protocol.TokenizeRequest) -> Response:
        return await self._with_adapter(body, lambda: tokenize(self._client, body))

    async def detokenize(self, body: protocol.DetokenizeRequest) -> Response:
        return await self._with_adapter(body, lambda: detokenize(self._client, body))

    async def count_tokens(self, body: CountTokensRequest) -> Response:
        return await self._with_adapter(body, lambda: {"input_tokens": count_tokens(self._client, body)})

    async def _with_adapter(self, body: protocol.Body, work: Callable[[], Any]) -> Response:
        chats = [getattr(body, "messages", None)]
        async with self._on_demand.holding(body.adapter_names):
            return await self._client.in_thread(body.adapter_names, lambda: json_response(work()), chats)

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

    async def _models(self) -> dict[str, dict[str, Any]]:
        """An adapter's length is not known before it is loaded."""
        on_disk = await run_in_threadpool(root.names) if (root := self._on_demand.root) else []
        info = self._client.info
        adapters = self._client.adapters
        limits: dict[str, int | None] = dict.fromkeys(info.names, info.max_model_len)
        limits |= {name: adapter.max_model_len for name, adapter in adapters.items()}
        limits |= {name: None for name in on_disk if name not in limits}
        card = {"object": "model", "created": self._created, "owned_by": "compile_engine"}
        return {
            name: card | {"id": name, "parent": None if name in info.names else info.name, "max_model_len": limit}
            for name, limit in limits.items()
        }
