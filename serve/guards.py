"""What every request passes through: the security checks, the error reply and the log line."""

import hmac
import ipaddress
import json
import re
import time
import uuid
from typing import Annotated, Any

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmctl.core import limits
from llmctl.core.errors import invalid
from llmctl.core.request import Json
from llmctl.files.text import refuse_constant
from llmctl.serve.errors import ApiError, error_response, explain, log
from llmctl.settings.server import ServerSettings

_PROBES = ("/health", "/v1/health", "/metrics", "/markdown")  # Polled too often to log.
_PAGE = re.compile(r"/|/page/\w+\.\w+")  # Its files say nothing of the model, and ask for the key themselves.
# A data URL, or Anthropic's bare base64. Short ones do not count, or a body could be a million of them.
_IMAGE_DATA = re.compile(rb'(?:;base64,|"data": ?")[A-Za-z0-9+/=\\]{1000,}')
_LOCAL_NAMES = ("localhost", "host.docker.internal")


class Guard:
    """Plain ASGI, since it stands in the path of every token. Routes add to the log line through scope["log"]."""

    def __init__(self, app: ASGIApp, options: ServerSettings) -> None:
        self._app = app
        self._options = options
        self._names = {_without_port(name) for name in (*_LOCAL_NAMES, options.host, *options.allow_host)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, request_id, status = time.perf_counter(), uuid.uuid4().hex[:16], None
        scope["log"] = details = {}

        async def tagged(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            self._check(scope)
            await self._app(scope, receive, tagged)
        except ClientDisconnect:
            status = 499
        except Exception as failure:
            error = explain(failure)
            details["error"] = error.code or "invalid_request"
            if status is None:
                await error_response(error, scope)(scope, receive, tagged)
        if not (scope["path"] in _PROBES or _PAGE.fullmatch(scope["path"])) or "error" in details:
            details |= {"total": f"{time.perf_counter() - began:.3f}s", "id": request_id}
            fields = " ".join(f"{key}={value}" for key, value in details.items())
            log.info("%s %.200s %s %s", scope["method"], ascii(scope["path"])[1:-1], status, fields)

    def _check(self, scope: Scope) -> None:
        if sum(len(name) + len(value) for name, value in scope["headers"]) > limits.HEADER_BYTES:
            message = f"The headers are over {limits.HEADER_BYTES} bytes."
            raise ApiError(431, message, code="headers_too_large", values=[limits.HEADER_BYTES])
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_our_name(_without_port(host)):
            message = f"The Host {host!r:.80} is not allowed."
            raise ApiError(403, message, "Add it with --allow-host.", code="host_not_allowed", values=[f"{host!r:.80}"])
        if origin is not None and not self._is_allowed_origin(origin.lower(), host):
            message = f"The Origin {origin!r:.80} is not allowed."
            fix = "Add it with --cors-origin."
            raise ApiError(403, message, fix, code="origin_not_allowed", values=[f"{origin!r:.80}"])
        if scope["path"] != "/health" and not _PAGE.fullmatch(scope["path"]) and not self._has_key(headers):
            message = "The API key is missing or wrong."
            raise ApiError(401, message, "Send it as Authorization: Bearer KEY.", code="invalid_api_key")

    def _is_our_name(self, name: str) -> bool:
        """DNS rebinding needs a name, so a bare address is safe."""
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return not self._names.isdisjoint((name, "*"))
        return True

    def _is_allowed_origin(self, origin: str, host: str) -> bool:
        return origin.partition("://")[2] == host or not {origin, "*"}.isdisjoint(self._options.cors_origin)

    def _has_key(self, headers: Headers) -> bool:
        if self._options.api_key is None:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(key.encode(), self._options.api_key.encode()) for key in offered)


def _without_port(host: str) -> str:
    name, colon, port = host.lower().rpartition(":")
    return (name if colon and port.isdecimal() else host.lower()).strip("[]")


async def _read_body(http: Request) -> Json:
    # A browser sends any other content type across sites without asking first.
    if http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Content-Type must be application/json.", code="unsupported_media_type")
    loaded = http.app.state.host.loaded
    takes_images = not loaded or any(model.images for model in loaded.engine.info.models.values())
    most = limits.BODY_BYTES + limits.IMAGE_BODY_BYTES * takes_images
    _check_size(int(http.headers.get("content-length", 0)), most)
    data = bytearray()
    async for chunk in http.stream():
        data += chunk
        _check_size(len(data), most)
    if len(data) > limits.BODY_BYTES:
        _check_size(len(data) - sum(x.end() - x.start() for x in _IMAGE_DATA.finditer(data)), limits.BODY_BYTES)
    return _parse(data)


def _check_size(size: int, most: int) -> None:
    if size > most:
        mebibytes = most // limits.MIB
        raise ApiError(413, f"The body is over {mebibytes} MiB.", code="request_too_large", values=[mebibytes])


def _parse(data: bytearray) -> Json:
    try:
        body = json.loads(data, parse_constant=refuse_constant)
    except UnicodeDecodeError:
        raise ApiError(400, "The body is not UTF-8.", code="invalid_json", subcode="not_utf8") from None
    except json.JSONDecodeError as error:
        place = error.lineno, error.colno
        message = "The body is not valid JSON at line {}, column {}.".format(*place)
        raise ApiError(400, message, code="invalid_json", subcode="json_syntax", values=place) from None
    except (ValueError, RecursionError):
        raise ApiError(400, "The body is not valid JSON.", code="invalid_json") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json", subcode="not_an_object")
    _check_depth(body)
    for key, value in body.items():
        _check_encodable(key, value)
    return body


def _check_depth(body: Json) -> None:
    """What the parser just manages could overflow the stack in a template or a reply."""
    level: list[Any] = [body]
    for _ in range(limits.BODY_DEPTH):
        inside = (item for holder in level for item in (holder.values() if type(holder) is dict else holder))
        if not (level := [item for item in inside if type(item) in (dict, list)]):
            return
    message = f"The body is nested more than {limits.BODY_DEPTH} levels deep."
    raise ApiError(400, message, code="invalid_json", subcode="too_deep", values=[limits.BODY_DEPTH])


def _check_encodable(key: str, value: Any) -> None:
    """JSON can spell half an emoji, or 1e999, which no tokenizer or reply can hold."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        param = ascii(key)[1:-1][:80]
        raise invalid(param, "whole Unicode characters and finite numbers", subcode="not_encodable") from None


Body = Annotated[Json, Depends(_read_body)]
