"""The routes."""

import asyncio
import reprlib
import time
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Response

from compile_engine.errors import RequestError
from compile_engine.intake import Conversation, Intake, as_prompts, prepare
from compile_engine.server.adapters import AdapterRoutes
from compile_engine.server.answering import Answer
from compile_engine.server.guard import RequireKey
from compile_engine.server.problems import error_response, handle_errors, json_response
from compile_engine.server.replies import ChatReply, Reply, TextReply
from compile_engine.server.schema import ChatRequest, CompletionRequest, GenerationRequest
from compile_engine.service import Service

_DEFAULT_MAX_TOKENS = 16  # OpenAI's, on /v1/completions


def create_app(service: Service, api_key: str | None, adapter_root: Path | None) -> FastAPI:
    # FastAPI's documentation pages load their scripts from other hosts.
    app = FastAPI(title="compile_engine", docs_url=None, redoc_url=None)
    handle_errors(app)
    if api_key is not None:
        app.add_middleware(RequireKey, api_key=api_key)
    routes = _Routes(service)
    app.get("/health")(routes.health)
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{name:path}")(routes.retrieve_model)
    app.post("/v1/completions")(routes.complete)
    app.post("/v1/chat/completions")(routes.chat)
    adapters = AdapterRoutes(service.catalog, adapter_root)
    app.post("/v1/load_lora_adapter")(adapters.load)
    app.post("/v1/unload_lora_adapter")(adapters.unload)
    return app


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._created = int(time.time())

    async def health(self) -> Response:
        stopped = self._service.loop.stopped
        return error_response(503, stopped) if stopped else json_response({"status": "ok"})

    async def list_models(self) -> Response:
        return json_response({"object": "list", "data": list(self._models().values())})

    async def retrieve_model(self, name: str) -> Response:
        if card := self._models().get(name):
            return json_response(card)
        raise _no_such_model(name)

    async def complete(self, body: CompletionRequest) -> Response:
        intake, prompts = self._intake(body.model), as_prompts(body.prompt)
        if not prompts:
            raise RequestError("The prompt is empty.")
        echoed = prompts if body.echo else None
        reply = TextReply(body.model or self._service.name, body.n or 1, intake.tokenizer, echoed)
        return await self._answer(body, intake, prompts, _DEFAULT_MAX_TOKENS, reply)

    async def chat(self, body: ChatRequest) -> Response:
        intake = self._intake(body.model)
        reply = ChatReply(body.model or self._service.name, body.n or 1, intake.tokenizer)
        prompt = Conversation(body.messages, None, body.chat_template_kwargs)
        return await self._answer(body, intake, [prompt], None, reply)

    async def _answer(
        self, body: GenerationRequest, intake: Intake, prompts: list[Any], default: int | None, reply: Reply
    ) -> Response:
        generations = await asyncio.to_thread(prepare, [intake] * len(prompts), prompts, body.sampling(), default)
        return Answer(self._service.loop, generations, body, reply)

    def _models(self) -> dict[str, dict[str, Any]]:
        catalog = self._service.catalog
        limits = {catalog.name: catalog.base.limit} | {
            name: each.max_model_len for name, each in catalog.adapters.items()
        }
        card = {"object": "model", "created": self._created, "owned_by": "compile_engine"}
        return {
            name: card | {"id": name, "parent": None if name == catalog.name else catalog.name, "max_model_len": limit}
            for name, limit in limits.items()
        }

    def _intake(self, name: str | None) -> Intake:
        try:
            return self._service.catalog.intake(None if name in ("", self._service.name) else name)
        except RequestError:
            raise _no_such_model(name) from None


def _no_such_model(name: str | None) -> HTTPException:
    return HTTPException(404, f"The model {reprlib.repr(name)} does not exist. See /v1/models.")
