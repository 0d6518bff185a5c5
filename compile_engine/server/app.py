"""The routes."""

import asyncio
import reprlib
import time
from typing import Any

from fastapi import FastAPI, HTTPException, Response

from compile_engine.errors import RequestError
from compile_engine.intake import Conversation, as_prompts
from compile_engine.server.answering import Answer
from compile_engine.server.guard import RequireKey
from compile_engine.server.problems import error_response, handle_errors, json_response
from compile_engine.server.replies import ChatReply, Reply, TextReply
from compile_engine.server.schema import ChatRequest, CompletionRequest, GenerationRequest
from compile_engine.service import Service

_DEFAULT_MAX_TOKENS = 16  # OpenAI's, on /v1/completions


def create_app(service: Service, api_key: str | None) -> FastAPI:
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
        return json_response(self._models()[self._known(name)])

    async def complete(self, body: CompletionRequest) -> Response:
        prompts = as_prompts(body.prompt)
        if not prompts:
            raise RequestError("The prompt is empty.")
        echoed = prompts if body.echo else None
        reply = TextReply(self._known(body.model), body.n or 1, self._service.intake.tokenizer, echoed)
        return await self._answer(body, prompts, _DEFAULT_MAX_TOKENS, reply)

    async def chat(self, body: ChatRequest) -> Response:
        reply = ChatReply(self._known(body.model), body.n or 1, self._service.intake.tokenizer)
        return await self._answer(body, [Conversation(body.messages, None, body.chat_template_kwargs)], None, reply)

    async def _answer(self, body: GenerationRequest, prompts: list[Any], default: int | None, reply: Reply) -> Response:
        generations = await asyncio.to_thread(self._service.intake.prepare, prompts, body.sampling(), default)
        return Answer(self._service.loop, generations, body, reply)

    def _models(self) -> dict[str, dict[str, Any]]:
        name, limit = self._service.name, self._service.intake.spans[-1].length
        card = {"object": "model", "created": self._created, "owned_by": "compile_engine"}
        return {name: card | {"id": name, "max_model_len": limit}}

    def _known(self, name: str | None) -> str:
        if name and name not in self._models():
            raise HTTPException(404, f"The model {reprlib.repr(name)} does not exist. See /v1/models.")
        return name or self._service.name
