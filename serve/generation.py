"""Runs a body's requests and sends their events, in whichever protocol, for as long as the client is there."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import chain
from typing import ClassVar

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from llmctl.core.errors import EngineGone, RequestError, too_long
from llmctl.core.events import Event, Finish, Reasoning, Text, ToolCall
from llmctl.core.request import Json, Request
from llmctl.engine.base import Engine
from llmctl.engine.stream import Stream
from llmctl.prompts.messages import has_images
from llmctl.serve.errors import ApiError, error_text, to_api_error
from llmctl.serve.host import Loaded, ResolvedModel
from llmctl.serve.metrics import Metrics

_KEEP_ALIVE_SECONDS = 15
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def frame(data: Json, event: str | None = None) -> str:
    """Returns the text of one server-sent event."""
    text = f"data: {to_json(data)}\n\n"
    if not text.isascii():  # str.splitlines takes these three for line breaks, and so do clients built on it.
        text = text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
    return f"event: {event}\n{text}" if event else text


class Writer(ABC):
    """Turns one reply's events into a protocol's frames, or into its plain reply.

    A streamed reply is `open`, `write` for each event, and then `close` or `fail`. A plain reply is `whole` alone.
    """

    # The protocol's names for the fields of a Request.
    param_names: ClassVar[dict[str, str]] = {
        "template_args": "chat_template_kwargs",
        "choices": "guided_choice",
        "regex": "guided_regex",
    }

    @abstractmethod
    def open(self, model: ResolvedModel, streams: Sequence[Stream]) -> str:
        """Returns the frames that begin the reply."""

    @abstractmethod
    def write(self, index: int, event: Event) -> str:
        """Returns any frames for an event of the stream at `index`."""

    @abstractmethod
    def fail(self, error: ApiError, text: str) -> str:
        """Returns the frames that end the reply with an error. `text` is its message, in the client's language."""

    @abstractmethod
    def whole(self, model: ResolvedModel, streams: Sequence[Stream], events: Sequence[Sequence[Event]]) -> Json:
        """Returns the plain reply, from all the events of each stream."""

    def close(self) -> str:
        """Returns the frames that end a reply which succeeded."""
        return ""


class WholeWriter(Writer):
    """A Writer for a route that never streams."""

    def open(self, model: ResolvedModel, streams: Sequence[Stream]) -> str:
        return ""

    def write(self, index: int, event: Event) -> str:
        return ""

    def fail(self, error: ApiError, text: str) -> str:
        return ""


class EventWriter(Writer):
    """A Writer that builds `reply` step by step, and names each step in one of the protocol's events.

    Only a streamed reply encodes those events. One may hold a part of the reply that the next step changes, so each is
    encoded before the next is asked for.
    """

    reply: Json

    @abstractmethod
    def begin(self, model: ResolvedModel, stream: Stream) -> Iterator[Json]: ...

    @abstractmethod
    def add(self, event: Event) -> Iterator[Json]: ...

    def open(self, model: ResolvedModel, streams: Sequence[Stream]) -> str:
        return "".join(frame(data, data["type"]) for data in self.begin(model, streams[0]))

    def write(self, index: int, event: Event) -> str:
        return "".join(frame(data, data["type"]) for data in self.add(event))

    def whole(self, model: ResolvedModel, streams: Sequence[Stream], events: Sequence[Sequence[Event]]) -> Json:
        for _ in chain(self.begin(model, streams[0]), *map(self.add, events[0])):
            pass  # The reply is built only as the steps are read.
        return self.reply


class GenerationResponse(Response):
    """The response of every route that generates. Its requests are all checked and queued before the status is sent."""

    def __init__(self, requests: list[Request], writer: Writer, stream: bool) -> None:
        super().__init__()
        self._requests = requests
        self._writer = writer
        self._streamed = stream
        self._streams: list[Stream] = []
        self._finishes: list[Finish] = []
        self._failure: Exception | None = None
        self._began = time.perf_counter()
        self._client_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["app"].state
        self._metrics: Metrics = state.metrics
        self._submit_lock = state.reading_images if has_images(self._requests[0].messages) else nullcontext()
        loaded: Loaded = state.host.ready()
        model = loaded.resolve(self._requests[0].model)
        self._requests = [
            replace(request, model=model.name, from_client=True, shares_drafts=state.is_private)
            for request in self._requests
        ]
        await self._enqueue(loaded, state.options.max_queue, state.max_prompt)
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if self._streamed:
                await self._send_stream(model, scope, send)
            else:
                await self._send_whole(model, scope, receive, send)
        finally:
            watcher.cancel()
            self._cancel()
            scope["log"] |= self._log_fields(model)

    async def _enqueue(self, loaded: Loaded, max_queue: int, max_prompt: int | None) -> None:
        """Submits the requests if the queue has room, and counts each in `loaded.busy` until the engine ends it."""
        # Each of a request's `choices` is scored as a sequence of its own.
        sequences_per_request = len(self._requests[0].choices or ()) or 1
        sequences = sequences_per_request * len(self._requests)
        capacity = loaded.engine.info.max_batch + max_queue
        if loaded.busy and loaded.busy + sequences > capacity:  # An idle server takes a body of any size.
            raise ApiError(429, "The queue is full.", "Try again shortly.", code="queue_full", retry=True)
        loop = asyncio.get_running_loop()

        def release(requests: int) -> None:
            loaded.busy -= requests * sequences_per_request

        def on_stream_done(_: Stream) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(release, 1)

        loaded.busy += sequences
        try:
            async with self._submit_lock:
                await asyncio.to_thread(self._submit, loaded.engine, max_prompt)
        except RequestError as error:
            error.param = self._writer.param_names.get(error.param or "", error.param)
            raise
        finally:
            release(len(self._requests) - len(self._streams))  # Those that were never submitted.
            for stream in self._streams:  # A slot is free once the engine is done, however slowly the client reads.
                stream.when_done(on_stream_done)

    def _submit(self, engine: Engine, max_prompt: int | None) -> None:
        """Submits every request, and cancels them all if a prompt is longer than .env.tune allows."""
        self._streams = engine.submit_all(self._requests)
        if not max_prompt:
            return
        longest = max(len(stream.prompt.ids) for stream in self._streams)
        if longest > max_prompt:
            self._cancel()
            request = self._requests[0]
            with_images = has_images(request.messages)
            raise too_long(max_prompt, longest, request.prompt_field, from_env_tune=True, has_images=with_images)

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._cancel()

    def _cancel(self) -> None:
        for stream in self._streams:
            stream.cancel()

    async def _send_whole(self, model: ResolvedModel, scope: Scope, receive: Receive, send: Send) -> None:
        events: list[list[Event]] = [[] for _ in self._streams]

        async def keep(index: int, event: Event) -> None:
            events[index].append(event)

        await self._read_streams(keep)
        if self._client_left:
            raise ClientDisconnect
        if self._failure:
            raise self._failure
        # Scores for a batch of long prompts are megabytes of JSON: too slow for the event loop.
        reply = await asyncio.to_thread(lambda: JSONResponse(self._writer.whole(model, self._streams, events)))
        await reply(scope, receive, send)

    async def _send_stream(self, model: ResolvedModel, scope: Scope, send: Send) -> None:
        async def emit(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def write(index: int, event: Event) -> None:
            if text := self._writer.write(index, event):
                await emit(text)

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                await emit(": keep-alive\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await emit(self._writer.open(model, self._streams))
        pinger = asyncio.create_task(keep_alive())
        try:
            await self._read_streams(write)
        finally:
            pinger.cancel()
        if self._client_left:
            raise ClientDisconnect
        if self._failure:
            error = to_api_error(self._failure)
            scope["log"]["error"] = error.code
            await emit(self._writer.fail(error, error_text(error, scope)), more=False)
        else:
            await emit(self._writer.close(), more=False)

    async def _read_streams(self, deliver: Callable[[int, Event], Awaitable[None]]) -> None:
        await asyncio.gather(*(self._read_stream(index, deliver) for index in range(len(self._streams))))

    async def _read_stream(self, index: int, deliver: Callable[[int, Event], Awaitable[None]]) -> None:
        """Measures and delivers one stream's events. A failure is kept for the reply, and cancels every stream."""
        stream = self._streams[index]
        meter = self._metrics.meter(stream.model, self._began)
        try:
            async for event in stream:
                if isinstance(event, Text | Reasoning | ToolCall):
                    meter.record_output()
                elif isinstance(event, Finish):
                    meter.record_finish(event)
                    self._finishes.append(event)
                    if event.reason == "cancelled":
                        raise EngineGone("The request was cancelled.")
                if not self._failure:
                    await deliver(index, event)
        except Exception as error:
            self._failure = self._failure or error
            self._cancel()
        finally:
            meter.close()

    def _log_fields(self, model: ResolvedModel) -> Json:
        """Returns the fields for the request's line in the log: counts and timings, and never a user's text."""
        summary: Json = {"model": self._streams[0].model}
        if model.warning:
            summary["asked_for"] = "unknown_model"
        finishes = self._finishes
        if finishes:
            summary |= {
                "prompt": sum(finish.usage.prompt_tokens for finish in finishes),
                "cached": sum(finish.usage.cached_tokens for finish in finishes),
                "output": sum(finish.usage.completion_tokens for finish in finishes),
                "finish": ",".join(sorted({finish.reason for finish in finishes})),
            }
            if any(finish.warning for finish in finishes):
                summary["warning"] = "in_reply"
            for phase in ("queue", "prefill", "decode"):
                summary[phase] = f"{max(getattr(finish.timing, phase) for finish in finishes):.3f}s"
        return summary
