"""The routes."""

import reprlib
import time
from functools import partial
from typing import Any

from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST

from compile_engine.engine.client import EngineClient
from compile_engine.errors import ModelNotFoundError, ResponseNotFoundError, blaming
from compile_engine.server import protocol
from compile_engine.server.errors import error_response, handle_errors, json_response
from compile_engine.server.lora_routes import LoRARoutes
from compile_engine.server.messages_api import CountTokensRequest, MessagesRequest
from compile_engine.server.metrics import Metrics
from compile_engine.server.middleware import (
    AnthropicMiddleware,
    APIKeyMiddleware,
    BodyLimitMiddleware,
    ParsingRoute,
    PriorityMiddleware,
    RequestLogMiddleware,
)
from compile_engine.server.response_store import ResponseStore
from compile_engine.server.responses_api import ResponsesRequest
from compile_engine.server.serving import AdmissionControl
from compile_engine.server.settings import ServerSettings
from compile_engine.server.tokenize import count_tokens, detokenize, tokenize


def create_app(client: EngineClient, settings: ServerSettings) -> FastAPI:
    # FastAPI's documentation pages load their scripts from other hosts.
    app = FastAPI(title="compile_engine", docs_url=None, redoc_url=None, responses={"4XX": {"description": "Refused"}})
    app.router.route_class = ParsingRoute
    handle_errors(app)
    metrics = Metrics(client)
    # The last one added is the first to see a request.
    app.add_middleware(BodyLimitMiddleware)
    if settings.api_key is not None:
        app.add_middleware(APIKeyMiddleware, api_key=settings.api_key)
    app.add_middleware(PriorityMiddleware)
    app.add_middleware(RequestLogMiddleware, metrics=metrics)
    app.add_middleware(AnthropicMiddleware)
    if origins := settings.allowed_origins:
        headers: dict[str, Any] = {
            "allow_headers": ["*"],
            "expose_headers": ["x-request-id", "request-id", "retry-after"],
        }
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], **headers)
    routes, admission = _Routes(client, metrics), AdmissionControl(client, metrics, settings.max_queue)
    adapters = LoRARoutes(client, settings.adapter_root)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{name:path}")(routes.retrieve_model)
    app.post("/v1/completions", name="complete")(admission.route(protocol.CompletionRequest))
    app.post("/v1/chat/completions", name="chat")(admission.route(protocol.ChatRequest))
    app.post("/v1/embeddings", name="embed")(admission.route(protocol.EmbeddingRequest))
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
    app.post("/v1/load_lora_adapter")(adapters.load)
    app.post("/v1/unload_lora_adapter")(adapters.unload)
    return app


class _Routes:
    """FastAPI runs those that are plain functions in threads."""

    def __init__(self, client: EngineClient, metrics: Metrics) -> None:
        self._client, self._metrics = client, metrics
        self._created, self.responses = int(time.time()), ResponseStore()

    async def health(self) -> Response:
        reason = self._client.unhealthy
        return error_response(503, reason) if reason else json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(await self._metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def list_models(self) -> Response:
        return json_response({"object": "list", "data": list(self._models().values())})

    async def retrieve_model(self, name: str) -> Response:
        if card := self._models().get(name):
            return json_response(card)
        with blaming("model"):
            raise ModelNotFoundError(f"The model {reprlib.repr(name)} does not exist. See /v1/models.")

    def tokenize(self, body: protocol.TokenizeRequest) -> Response:
        return json_response(tokenize(self._client, body))

    def detokenize(self, body: protocol.DetokenizeRequest) -> Response:
        return json_response(detokenize(self._client, body))

    def count_tokens(self, body: CountTokensRequest) -> Response:
        return json_response({"input_tokens": count_tokens(self._client, body)})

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

    def _models(self) -> dict[str, dict[str, Any]]:
        info, adapters = self._client.info, self._client.adapters
        limits = {info.name: info.max_model_len} | {name: adapter.max_model_len for name, adapter in adapters.items()}
        card = {"object": "model", "created": self._created, "owned_by": "compile_engine"}
        return {
            name: card | {"id": name, "parent": None if name == info.name else info.name, "max_model_len": limit}
            for name, limit in limits.items()
        }
