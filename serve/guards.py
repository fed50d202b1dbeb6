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
from llmctl.serve.errors import ApiError, error_response, log, to_api_error
from llmctl.settings.server import ServerSettings

_POLLED_PATHS = ("/health", "/v1/health", "/metrics", "/markdown")  # These are asked for too often to log.
_PAGE_PATH = re.compile(r"/|/page/\w+\.\w+")  # The page's files need no key: they say nothing of the model.
# An image's data, in a data URL or as Anthropic's bare base64. Short data counts as ordinary text, or a body could be a
# million tiny "images".
_IMAGE_DATA = re.compile(rb'(?:;base64,|"data": ?")[A-Za-z0-9+/=\\]{1000,}')
_LOCAL_NAMES = ("localhost", "host.docker.internal")
_CLIENT_LEFT = 499  # The status that nginx logs for a client that did not wait for its reply.


class Guard:
    """Middleware that checks each request, turns any exception into an error reply, and logs a line.

    It is plain ASGI, since it stands in the path of every token. Routes add to the log line through scope["log"].
    """

    def __init__(self, app: ASGIApp, options: ServerSettings) -> None:
        self._app = app
        self._options = options
        self._host_names = {_without_port(name) for name in (*_LOCAL_NAMES, options.host, *options.allow_host)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()
        request_id = uuid.uuid4().hex[:16]
        status = None  # Until the response starts.
        log_fields: Json = {}
        scope["log"] = log_fields

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            self._check(scope)
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as failure:
            error = to_api_error(failure)
            log_fields["error"] = error.code or "invalid_request"
            if status is None:
                await error_response(error, scope)(scope, receive, send_with_id)
        is_routine = scope["path"] in _POLLED_PATHS or _PAGE_PATH.fullmatch(scope["path"])
        if not is_routine or "error" in log_fields:
            log_fields |= {"total": f"{time.perf_counter() - began:.3f}s", "id": request_id}
            fields = " ".join(f"{key}={value}" for key, value in log_fields.items())
            log.info("%s %.200s %s %s", scope["method"], _escaped(scope["path"]), status, fields)

    def _check(self, scope: Scope) -> None:
        """Raises ApiError unless the headers' size, the Host, the Origin and the API key are all acceptable."""
        if sum(len(name) + len(value) for name, value in scope["headers"]) > limits.HEADER_BYTES:
            message = f"The headers are over {limits.HEADER_BYTES} bytes."
            raise ApiError(431, message, code="headers_too_large", values=[limits.HEADER_BYTES])
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        origin = headers.get("origin")
        if not self._is_allowed_host(_without_port(host)):
            message = f"The Host {host!r:.80} is not allowed."
            raise ApiError(403, message, "Add it with --allow-host.", code="host_not_allowed", values=[f"{host!r:.80}"])
        if origin is not None and not self._is_allowed_origin(origin.lower(), host):
            message = f"The Origin {origin!r:.80} is not allowed."
            fix = "Add it with --cors-origin."
            raise ApiError(403, message, fix, code="origin_not_allowed", values=[f"{origin!r:.80}"])
        is_public = scope["path"] == "/health" or _PAGE_PATH.fullmatch(scope["path"])
        if not is_public and not self._has_key(headers):
            message = "The API key is missing or wrong."
            raise ApiError(401, message, "Send it as Authorization: Bearer KEY.", code="invalid_api_key")

    def _is_allowed_host(self, name: str) -> bool:
        """Returns whether a request may call the server by this name. Any address may: DNS rebinding needs a name."""
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._host_names or "*" in self._host_names
        return True

    def _is_allowed_origin(self, origin: str, host: str) -> bool:
        is_same_origin = origin.partition("://")[2] == host
        return is_same_origin or origin in self._options.cors_origin or "*" in self._options.cors_origin

    def _has_key(self, headers: Headers) -> bool:
        if self._options.api_key is None:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(key.encode(), self._options.api_key.encode()) for key in offered)


def _escaped(text: str) -> str:
    """Returns a client's text with backslash escapes in place of all but printable ASCII."""
    return ascii(text)[1:-1]


def _without_port(host: str) -> str:
    """Returns a host's name or address in lower case, without its port and without an IPv6 address's brackets."""
    host = host.lower()
    name, colon, port = host.rpartition(":")
    if colon and port.isdecimal():
        host = name
    return host.strip("[]")


async def _read_body(http: Request) -> Json:
    """Returns a request's body as a JSON object. Images' data has an allowance beyond the limit on a body's size."""
    # A browser sends any other content type across sites without asking first.
    if http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Content-Type must be application/json.", code="unsupported_media_type")
    loaded = http.app.state.host.loaded
    may_take_images = not loaded or any(model.images for model in loaded.engine.info.models.values())
    limit = limits.BODY_BYTES
    if may_take_images:
        limit += limits.IMAGE_BODY_BYTES
    _check_size(int(http.headers.get("content-length", 0)), limit)
    data = bytearray()
    async for chunk in http.stream():
        data += chunk
        _check_size(len(data), limit)
    if len(data) > limits.BODY_BYTES:
        image_bytes = sum(match.end() - match.start() for match in _IMAGE_DATA.finditer(data))
        _check_size(len(data) - image_bytes, limits.BODY_BYTES)
    return _parse(data)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        mebibytes = limit // limits.MIB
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
    """Refuses a deeply nested body. What the parser just manages could overflow the stack in a template or a reply."""
    containers: list[Any] = [body]
    for _ in range(limits.BODY_DEPTH):
        children = (child for parent in containers for child in (parent.values() if type(parent) is dict else parent))
        containers = [child for child in children if type(child) in (dict, list)]
        if not containers:
            return
    message = f"The body is nested more than {limits.BODY_DEPTH} levels deep."
    raise ApiError(400, message, code="invalid_json", subcode="too_deep", values=[limits.BODY_DEPTH])


def _check_encodable(key: str, value: Any) -> None:
    """Refuses a field with half an emoji or a number such as 1e999. JSON can spell those, but no reply holds them."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        param = _escaped(key)[:80]
        raise invalid(param, "whole Unicode characters and finite numbers", subcode="not_encodable") from None


Body = Annotated[Json, Depends(_read_body)]  # A route's parameter of this type gets the checked body.
