"""HTTP to an OpenAI-compatible server, with every failure sorted into: the request's fault, passing, or for good."""

import json
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2

from llmctl import __version__
from llmctl.core import limits
from llmctl.core.errors import EngineGone, LlmctlError, RequestError, UsageError
from llmctl.core.request import Json
from llmctl.remote.stream import RemoteStream
from llmctl.settings import URL_KEY_VARIABLE
from llmctl.settings.exposure import is_loopback

_ROUTE = re.compile(r"(/v1)?(/chat/completions|/completions|/models)?/*$")
_OVERFLOW = re.compile(r"maximum context length|context (size|window)", re.I)


class RetryableError(EngineGone):
    """A failure that another try may not meet. `status` is 0 for a failed connection."""

    def __init__(self, message: str, status: int = 0, wait: float = 0, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.status = status
        self.wait = wait


class SilenceError(EngineGone):
    """The server took the request, and then said nothing for too long."""


class Http:
    def __init__(self, url: str, key: str | None) -> None:
        address = _parse(url)
        if key is not None and not (key.isascii() and key.isprintable()):
            raise UsageError("--api-key must be printable ASCII.")
        self._has_key = bool(key)
        self.root = _ROUTE.sub("", str(address.copy_with(userinfo=b"", query=None, fragment=None)), count=1)
        self.api = f"{self.root}/v1"
        self.patience: float = limits.CONNECT_SECONDS  # How long the server may say nothing.
        self._client = httpx2.Client(
            auth=(address.username, address.password) if address.userinfo else None,
            params=address.params,
            headers={"User-Agent": f"llmctl/{__version__}", "Accept-Language": "en"}
            | ({"Authorization": f"Bearer {key.strip()}"} if key else {}),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=not is_loopback(address.host),  # A proxy cannot reach this machine's loopback.
        )

    def json(self, url: str, body: Json | None = None) -> Json:
        with self._response(url, body) as response:
            return self._object(response.read())

    def value(self, url: str, seconds: float) -> Any:
        """Gets JSON of any type, and waits only so long for it."""
        with self._response(url, None, seconds) as response:
            try:
                return json.loads(response.read())
            except (ValueError, RecursionError):
                raise self.not_openai() from None

    def chunks(self, url: str, body: Json, stream: RemoteStream) -> Iterator[Json | None]:
        """Each JSON object of the reply, streamed or whole, and then None if the server marks the end."""
        with self._response(url, body) as response:
            if "text/event-stream" not in response.headers.get("content-type", ""):
                yield from (self._checked(self._object(response.read())), None)
                return
            stream.abort = lambda: _hang_up(response)
            try:
                for event in () if stream.done else httpx2.EventSource(response):
                    if data := event.data.strip():
                        yield None if data == "[DONE]" else self._checked(self._object(data))
            finally:
                stream.abort = lambda: None  # The connection may go on to serve another request.

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _response(self, url: str, body: Json | None, seconds: float | None = None) -> Iterator[httpx2.Response]:
        seconds = seconds or self.patience
        timeout = httpx2.Timeout(seconds, connect=limits.CONNECT_SECONDS)
        # ASCII, so that half of a character reaches the server and is refused there.
        content = {"content": json.dumps(body), "headers": {"Content-Type": "application/json"}} if body else {}
        try:
            with self._client.stream("POST" if body else "GET", url, timeout=timeout, **content) as response:  # type: ignore[arg-type]
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except (httpx2.ReadTimeout, httpx2.WriteTimeout):
            raise SilenceError(f"{self.root} said nothing for {seconds:g} s.", "Check the server.") from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise RetryableError(f"Cannot reach {self.root}: {_cause(error)}.") from error
        except httpx2.RequestError as error:
            raise RetryableError(f"The connection to {self.root} was lost: {_cause(error)}.") from error

    def _object(self, text: bytes | str) -> Json:
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(text), dict):
                return value
        raise self.not_openai()

    def not_openai(self) -> EngineGone:
        message = f"{self.root} does not answer as an OpenAI-compatible server does."
        return EngineGone(message, "Check the port and the path in --url.", code="not_openai")

    def _checked(self, chunk: Json) -> Json:
        """An error can follow a status of 200."""
        if not chunk.get("error"):
            return chunk
        message, code, _ = _details(chunk)
        status = int(code) if code and code.isdecimal() else 503 if code == "model_unavailable" else 500
        raise (
            self._error(status, chunk)
            if status != 500
            else RetryableError(f"{self.root} failed: {message}", 500, 0, code)
        )

    def _refusal(self, response: httpx2.Response) -> LlmctlError:
        if response.is_redirect:
            return EngineGone(f"{self.root} redirects to {response.headers.get('location')}.", "Give that as --url.")
        try:
            body = self._object(response.read())
        except EngineGone:
            is_plain = response.headers.get("content-type", "").startswith("text/plain")
            body = {"message": response.text if is_plain else response.reason_phrase}
        wait = response.headers.get("retry-after", "")
        return self._error(response.status_code, body, int(wait) if wait.isdecimal() else 0)

    def _error(self, status: int, body: Json, wait: float = 0) -> LlmctlError:
        message, code, param = _details(body)
        said = f"{self.root} answered {status}: {message}"
        if status == 401:
            problem = "refused the key" if self._has_key else "needs a key"
            return EngineGone(f"{self.root} {problem}.", f"Give its key with --api-key or {URL_KEY_VARIABLE}.")
        if status in (408, 429) or status >= 500:
            return RetryableError(said, status, wait, code)
        if status in (400, 413, 422) or code == "model_not_found":
            is_overflow = _OVERFLOW.search(message)
            return RequestError(message, param=param, code="context_length_exceeded" if is_overflow else code)
        return EngineGone(said, code="not_found" if status in (404, 405) else code)


def _parse(url: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL, UnicodeError):
        address = httpx2.URL(url.strip() if "://" in url else f"http://{url.strip()}")
        if address.scheme in ("http", "https") and re.fullmatch(r"[\w.:-]+", address.host):  # noqa: SIM102
            if (address.port or 0) < 1 << 16:
                return address
    raise UsageError("--url is not an HTTP address.", "Write it as http://HOST:PORT, with or without /v1.")


def _details(body: Json) -> tuple[str, str | None, str | None]:
    """The message, code and parameter, from the shapes that OpenAI, vLLM, Ollama and FastAPI use."""
    error: Any = body.get("error") or body
    error = error if isinstance(error, dict) else {"message": error}
    message, code, param = error.get("message") or error.get("detail") or error, error.get("code"), error.get("param")
    return f"{str(message).strip():.500}", None if code is None else str(code), None if param is None else str(param)


def _cause(error: Exception) -> str:
    return re.sub(r"^\[\w+ -?\d+\] ", "", str(error)).rstrip(".") or "no answer"


def _hang_up(response: httpx2.Response) -> None:
    """Wakes the thread that is reading, and tells the server to stop."""
    with suppress(OSError):
        response.extensions["network_stream"].get_extra_info("socket").shutdown(socket.SHUT_RDWR)
