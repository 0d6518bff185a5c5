"""This module turns errors into responses in OpenAI's shape, and those into Anthropic's."""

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
from compile_engine.server.api.json_writer import Json, encode_json
from compile_engine.server.api.protocol import Body, validation_error
from compile_engine.server.redaction import PathRedactor

_TYPES_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES_BY_STATUS = _TYPES_BY_STATUS | {413: "request_too_large"}
_CODES_BY_ERROR = {
    # Clients look for this code to decide whether to shorten the conversation.
    ContextLengthError: "context_length_exceeded",
    ModelNotFoundError: "model_not_found",
    ResponseNotFoundError: "previous_response_not_found",
    UnsupportedParameterError: "unsupported_parameter",
    AdapterError: "invalid_adapter",
    AdapterChangingError: "adapter_changing",
    NotFiniteError: "not_finite",
}
_CODES_BY_STATUS = {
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
    return Response(encode_json(body), status, media_type="application/json")


def status_of(error: CompileEngineError) -> int:
    if isinstance(error, ModelNotFoundError):
        return 404
    if isinstance(error, AdapterChangingError):
        return 503
    if isinstance(error, RequestError | AdapterError | UnsupportedModelError):
        return 400
    return 500


def _openai_body(status: int, message: str, code: str | None, param: str | None) -> Json:
    default_type = "server_error" if status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": message,
            "type": _TYPES_BY_STATUS.get(status, default_type),
            "param": param,
            "code": code or _CODES_BY_STATUS.get(status),
        }
    }


def body_for(error: CompileEngineError, status: int, request: Body | None = None) -> Json:
    """Returns the error in OpenAI's shape. Its `param` is spelled as `request` spelled it."""
    param = error.param
    if request:
        param = request.field_for(param)
    return _openai_body(status, str(error), _CODES_BY_ERROR.get(type(error)), param)


def anthropic_body(openai_body: Json, status: int) -> Json:
    openai_error = openai_body["error"]
    message = openai_error["message"]
    if openai_error["code"] == _CODES_BY_ERROR[ContextLengthError]:
        # Anthropic's clients look for these words to decide whether to shorten the conversation.
        message = f"prompt is too long: {message}"
    default_type = "api_error" if status >= 500 else "invalid_request_error"
    error: Json = {"type": _ANTHROPIC_TYPES_BY_STATUS.get(status, default_type), "message": message}
    if openai_error["param"] == "thread":
        # On this code, the SDK's tool runner sends whole conversations instead.
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}


def response_for(error: CompileEngineError, status: int, request: Body | None = None) -> Response:
    response = json_response(body_for(error, status, request), status)
    if isinstance(error, AdapterChangingError):
        response.headers["retry-after"] = "1"
    return response


def error_response(status: int, message: str, code: str | None = None, param: str | None = None) -> Response:
    return json_response(_openai_body(status, message, code, param), status)


def http_error_response(error: HTTPException) -> Response:
    response = error_response(error.status_code, str(error.detail))
    response.headers.update(error.headers or {})
    return response


def _validation_error_response(error: RequestValidationError) -> Response:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        reason = first.get("ctx", {}).get("error")
        return error_response(400, f"The body is not valid JSON: {reason}.", "invalid_json")
    # FastAPI begins each error's location with "body".
    if len(first["loc"]) < 2:
        message = "The body must be a JSON object, sent with Content-Type: application/json."
        return error_response(400, message, "invalid_json")
    request_error = validation_error(error.errors(), num_outer_parts=1)
    code = "missing_required_parameter" if first["type"] == "missing" else None
    return error_response(400, str(request_error), code, request_error.param)


def handle_errors(app: FastAPI, redactor: PathRedactor) -> None:
    @app.exception_handler(CompileEngineError)
    async def handle_engine_error(request: Request, error: CompileEngineError) -> Response:
        return response_for(redactor.error(error), status_of(error))

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        return http_error_response(error)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        return _validation_error_response(error)
