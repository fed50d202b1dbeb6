"""What a client is told of a failure. Only text that was written for users leaves the server."""

import logging
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from llmctl.core.errors import EngineGone, GenerationError, LlmctlError, RequestError
from llmctl.core.request import Json
from llmctl.serve.chinese import translate
from llmctl.wire.openai import error_body

log = logging.getLogger("llmctl.serve")

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class ApiError(RequestError):
    """An error with its HTTP status. `retry` asks the client to try again shortly."""

    def __init__(self, status: int, message: str, fix: str | None = None, *, retry: bool = False, **details: Any):
        super().__init__(message, fix, **details)
        self.status = status
        self.retry = retry

    @classmethod
    def from_error(cls, error: LlmctlError, status: int, param: str | None) -> "ApiError":
        """Returns one of the library's errors with an HTTP status, and with the request's field that caused it."""
        details: Json = {"code": error.code, "subcode": error.subcode, "values": error.values}
        return cls(status, error.message, error.fix, param=param, **details)


def to_api_error(error: Exception) -> ApiError:
    """Returns the error that a client gets for any exception. A cause that the client must not see is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, EngineGone):
        return ApiError(503, "The model stopped before the answer was whole.", code="model_unavailable", retry=True)
    if isinstance(error, GenerationError):
        log.error("Generation failed: %s", error, exc_info=error.__cause__)
        return ApiError(500, "Generation failed.", "The server's log has the cause.", code="generation_failed")
    if isinstance(error, LlmctlError):
        status = 404 if error.code == "model_not_found" else 400
        return ApiError.from_error(error, status, getattr(error, "param", None))
    if isinstance(error, HTTPException) and error.status_code == 405:
        return ApiError(405, "This route takes another HTTP method.", code="method_not_allowed")
    if isinstance(error, HTTPException) and error.status_code == 404:
        return ApiError(404, "There is no such route.", "OpenAI's routes begin with /v1.", code="route_not_found")
    log.error("A request failed unexpectedly.", exc_info=error)
    return ApiError(500, "The server failed.", "The server's log has the cause.", code="internal_error")


def error_text(error: ApiError, scope: Scope) -> str:
    """Returns an error's text in the first of our languages that Accept-Language names, or else in the server's."""
    accepted = [entry.strip()[:2].lower() for entry in Headers(scope=scope).get("accept-language", "").split(",")]
    language = next((code for code in accepted if code in ("en", "zh")), scope["app"].state.options.lang)
    text = translate(error) if language == "zh" else str(error)
    return text.encode(errors="replace").decode()  # The text may quote half a character, which UTF-8 cannot hold.


def openai_error(error: ApiError, text: str) -> Json:
    return error_body(text, error.status, error.param, error.code) | {"detail": text}


def anthropic_error(error: ApiError, text: str) -> Json:
    kind = "api_error" if error.status >= 500 else _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    prefix = "prompt is too long: " if error.code == "context_length_exceeded" else ""  # Clients then shorten the chat.
    return {"type": "error", "error": {"type": kind, "message": prefix + text}}


def error_response(error: ApiError, scope: Scope) -> JSONResponse:
    """Returns the HTTP response for an error, in the protocol of the route that was asked."""
    make_body = anthropic_error if scope["path"].startswith("/v1/messages") else openai_error
    headers = {"Retry-After": "2"} if error.retry else {"x-should-retry": "false"}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(make_body(error, error_text(error, scope)), error.status, headers)
