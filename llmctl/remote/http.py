"""Speaks HTTP to an OpenAI-compatible server, and sorts each failure: the request's fault, passing, or for good."""

import json
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any

import httpx2

from llmctl import __version__
from llmctl.core import limits
from llmctl.core.errors import EngineGone, GenerationError, LlmctlError, RequestError, UsageError
from llmctl.core.request import Json
from llmctl.remote.stream import RemoteStream
from llmctl.settings import URL_KEY_VARIABLE
from llmctl.settings.exposure import is_loopback

_ROUTE = re.compile(r"(/v1)?(/chat/completions|/completions|/models)?/*$")  # What users may paste after the root.
# Other servers have no code for a prompt that is too long, and say so in these words.
_OVERFLOW = re.compile(r"maximum context length|context (size|window)", re.I)
_BUSY_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_BAD_REQUEST_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_NO_ROUTE_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED)
# llama-server refuses its own answer in these words, as when that ends in half a character. It has no code for this.
UNPARSED_ANSWER = "Failed to parse input"
_HIGHEST_PORT = 65535


class RetryableError(EngineGone):
    """A failure that another try may not meet. `status` is 0 for a failed connection."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.status = status
        self.retry_after = retry_after  # The seconds that the server asked to be left alone for.


class SilenceError(EngineGone):
    """The server took the request, and then said nothing for too long."""


class Http:
    """A client of one server. `root` is its address without credentials, and `api` is where OpenAI's routes are."""

    def __init__(self, url: str, key: str | None) -> None:
        address = _parse_url(url)
        if key is not None and not (key.isascii() and key.isprintable()):
            raise UsageError("--api-key must be printable ASCII.")
        self._has_key = bool(key)
        self.root = _ROUTE.sub("", str(address.copy_with(userinfo=b"", query=None, fragment=None)), count=1)
        self.api = f"{self.root}/v1"
        self.silence_seconds: float = limits.CONNECT_SECONDS  # How long the server may say nothing.
        headers = {"User-Agent": f"llmctl/{__version__}", "Accept-Language": "en"}
        if key:
            headers["Authorization"] = f"Bearer {key.strip()}"
        self._client = httpx2.Client(
            auth=(address.username, address.password) if address.userinfo else None,
            params=address.params,
            headers=headers,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=not is_loopback(address.host),  # A proxy cannot reach this machine's loopback.
        )

    def fetch_object(self, url: str, body: Json | None = None) -> Json:
        """Posts `body`, or makes a GET if there is none, and returns the JSON object of the reply."""
        with self._response(url, body) as response:
            return self._parse_object(response.read())

    def fetch_value(self, url: str, seconds: float) -> Any:
        """Makes a GET that waits only so many seconds, and returns the reply's JSON, of whatever type."""
        with self._response(url, None, seconds) as response:
            try:
                return json.loads(response.read())
            except (ValueError, RecursionError):
                raise self.not_openai() from None

    def chunks(self, url: str, body: Json, stream: RemoteStream) -> Iterator[Json | None]:
        """Posts `body`, and yields each JSON object of the reply, streamed or whole. None marks a proper end.

        While the reply is being read, aborting `stream` hangs up on the server.
        """
        with self._response(url, body) as response:
            if "text/event-stream" not in response.headers.get("content-type", ""):
                yield self._parse_chunk(response.read())
                yield None
                return
            stream.abort = lambda: _hang_up(response)
            try:
                if stream.done:  # It was cancelled before there was a connection to hang up.
                    return
                for event in httpx2.EventSource(response):
                    if data := event.data.strip():
                        yield None if data == "[DONE]" else self._parse_chunk(data)
            finally:
                stream.abort = lambda: None  # The connection may go on to serve another request.

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _response(self, url: str, body: Json | None, seconds: float | None = None) -> Iterator[httpx2.Response]:
        """Opens a successful response. Any failure, while it is read too, is raised as one of llmctl's errors."""
        seconds = seconds or self.silence_seconds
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

    def _parse_object(self, text: bytes | str) -> Json:
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            if isinstance(value, dict):
                return value
        raise self.not_openai()

    def not_openai(self) -> EngineGone:
        """Returns the error for a reply that does not have OpenAI's shape."""
        message = f"{self.root} does not answer as an OpenAI-compatible server does."
        return EngineGone(message, "Check the port and the path in --url.", code="not_openai")

    def _parse_chunk(self, text: bytes | str) -> Json:
        """Returns one JSON object of a reply. Raises if it holds an error, which can follow a status of 200."""
        chunk = self._parse_object(text)
        if not chunk.get("error"):
            return chunk
        message, code, _ = _error_details(chunk)
        status = _status_for(code)
        if status == HTTPStatus.INTERNAL_SERVER_ERROR and UNPARSED_ANSWER not in message:
            raise RetryableError(f"{self.root} failed: {message}", status, code=code)
        raise self._error_for(status, chunk)

    def _refusal(self, response: httpx2.Response) -> LlmctlError:
        """Returns the error for a response whose status is not one of success."""
        if response.is_redirect:
            return EngineGone(f"{self.root} redirects to {response.headers.get('location')}.", "Give that as --url.")
        try:
            body = self._parse_object(response.read())
        except EngineGone:
            is_plain = response.headers.get("content-type", "").startswith("text/plain")
            body = {"message": response.text if is_plain else response.reason_phrase}
        retry_after = response.headers.get("retry-after", "")
        return self._error_for(response.status_code, body, int(retry_after) if retry_after.isdecimal() else 0)

    def _error_for(self, status: int, body: Json, retry_after: float = 0) -> LlmctlError:
        """Sorts a failure: RetryableError if it may pass, an error of this request alone, or else EngineGone."""
        message, code, param = _error_details(body)
        full_message = f"{self.root} answered {status}: {message}"
        if status == HTTPStatus.UNAUTHORIZED:
            problem = "refused the key" if self._has_key else "needs a key"
            return EngineGone(f"{self.root} {problem}.", f"Give its key with --api-key or {URL_KEY_VARIABLE}.")
        if UNPARSED_ANSWER in message:  # Asking again would give the same answer.
            return GenerationError(f"{self.root} could not parse the model's answer: {message}", code="unparsed_answer")
        if status in _BUSY_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return RetryableError(full_message, status, retry_after, code)
        if status in _BAD_REQUEST_STATUSES or code == "model_not_found":
            is_overflow = _OVERFLOW.search(message)
            return RequestError(message, param=param, code="context_length_exceeded" if is_overflow else code)
        return EngineGone(full_message, code="not_found" if status in _NO_ROUTE_STATUSES else code)


def _parse_url(url: str) -> httpx2.URL:
    """Reads --url, which may leave out its scheme."""
    with suppress(httpx2.InvalidURL, UnicodeError):
        address = httpx2.URL(url.strip() if "://" in url else f"http://{url.strip()}")
        has_host = re.fullmatch(r"[\w.:-]+", address.host)
        if address.scheme in ("http", "https") and has_host and (address.port or 0) <= _HIGHEST_PORT:
            return address
    raise UsageError("--url is not an HTTP address.", "Write it as http://HOST:PORT, with or without /v1.")


def _status_for(code: str | None) -> int:
    """Returns the status that an error inside a stream stands for. Some servers give the status as its code."""
    if code and code.isdecimal():
        return int(code)
    return HTTPStatus.SERVICE_UNAVAILABLE if code == "model_unavailable" else HTTPStatus.INTERNAL_SERVER_ERROR


def _error_details(body: Json) -> tuple[str, str | None, str | None]:
    """Returns an error's message, code and parameter, from the shapes that OpenAI, vLLM, Ollama and FastAPI use."""
    error: Any = body.get("error") or body
    if not isinstance(error, dict):
        error = {"message": error}
    message = error.get("message") or error.get("detail") or error
    code = error.get("code")
    param = error.get("param")
    return f"{str(message).strip():.500}", None if code is None else str(code), None if param is None else str(param)


def _cause(error: Exception) -> str:
    """Returns the text of a network error, without a start such as "[Errno 111] "."""
    return re.sub(r"^\[\w+ -?\d+\] ", "", str(error)).rstrip(".") or "no answer"


def _hang_up(response: httpx2.Response) -> None:
    """Wakes the thread that is reading, and tells the server to stop."""
    with suppress(OSError):
        response.extensions["network_stream"].get_extra_info("socket").shutdown(socket.SHUT_RDWR)
