"""Errors in OpenAI's shape, and Anthropic's for them."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from compile_engine.errors import (
    AdapterChangingError,
    AdapterError,
    CompileEngineError,
    ContextLengthError,
    ModelNotFoundError,
    NotFiniteError,
    RequestError,
    ResponseNotFoundError,
    UnsupportedModelError,
    UnsupportedParameterError,
)
from compile_engine.server.api.protocol import Body, validation_error
from compile_engine.server.redaction import PathRedactor

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large"}
_CODES = {
    ContextLengthError: "context_length_exceeded",  # clients look for it to decide whether to shorten the conversation
    ModelNotFoundError: "model_not_found",
    ResponseNotFoundError: "previous_response_not_found",
    UnsupportedParameterError: "unsupported_parameter",
    AdapterError: "invalid_adapter",
    AdapterChangingError: "adapter_changing",
    NotFiniteError: "not_finite",
}
_STATUS_CODES = {
    400: "invalid_value",
    401: "invalid_api_key",
    404: "not_found",
    405: "method_not_allowed",
    408: "request_timeout",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    500: "internal_error",
    503: "service_unavailable",
}


def json_response(body: Any, status: int = 200) -> Response:
    # Escaped to ASCII, since users' text may hold lone surrogates, which UTF-8 cannot carry.
    return Response(json.dumps(body, allow_nan=False), status, media_type="application/json")


def status_of(error: CompileEngineError) -> int:
    if isinstance(error, ModelNotFoundError):
        return 404
    if isinstance(error, AdapterChangingError):
        return 503
    return 400 if isinstance(error, RequestError | AdapterError | UnsupportedModelError) else 500


def _body(status: int, message: str, code: str | None = None, param: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code or _STATUS_CODES.get(status)}}


def body_for(error: CompileEngineError, status: int, request: Body | None = None) -> dict[str, Any]:
    return _body(
        status, str(error), _CODES.get(type(error)), request.field_for(error.param) if request else error.param
    )


def anthropic_body(body: dict[str, Any], status: int) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    # Its clients look for these words to decide whether to shorten the conversation.
    start = "prompt is too long: " * (body["error"]["code"] == _CODES[ContextLengthError])
    error = {"type": kind, "message": start + body["error"]["message"]}
    if body["error"]["param"] == "thread":  # on this code, the SDK's tool runner sends whole conversations instead
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}


def response_for(error: CompileEngineError, status: int, request: Body | None = None) -> Response:
    response = json_response(body_for(error, status, request), status)
    if isinstance(error, AdapterChangingError):
        response.headers["retry-after"] = "1"
    return response


def error_response(status: int, message: str, code: str | None = None, param: str | None = None) -> Response:
    return json_response(_body(status, message, code, param), status)


def handle_errors(app: FastAPI, redactor: PathRedactor) -> None:
    @app.exception_handler(CompileEngineError)
    async def ours(request: Request, error: CompileEngineError) -> Response:
        return response_for(redactor.error(error), status_of(error))

    @app.exception_handler(HTTPException)
    async def http(request: Request, error: HTTPException) -> Response:
        response = error_response(error.status_code, str(error.detail))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            message = f"The body is not valid JSON: {first.get('ctx', {}).get('error')}."
            return error_response(400, message, "invalid_json")
        if len(first["loc"]) < 2:
            message = "The body must be a JSON object, sent with Content-Type: application/json."
            return error_response(400, message, "invalid_json")
        found = validation_error(error.errors(), skipped=1)
        code = "missing_required_parameter" if first["type"] == "missing" else None
        return error_response(400, str(found), code, found.param)
