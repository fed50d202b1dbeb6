"""The application, and the uvicorn server that runs it."""

import asyncio
import signal
import socket
import time
from types import FrameType
from typing import NoReturn

import uvicorn
from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from llmctl.core import limits
from llmctl.serve import adapters, anthropic, classify, models, openai, page, responses, tokens
from llmctl.serve.connections import ACCEPTED_AT_ONCE, TimedConnection, connection_limit
from llmctl.serve.errors import log
from llmctl.serve.guards import Guard
from llmctl.serve.host import Host
from llmctl.serve.listener import BACKLOG
from llmctl.serve.metrics import Metrics
from llmctl.settings.server import ServerSettings

_IMAGE_READERS = 2  # Requests with images wait for each other, and must not take all the threads from text.
_TICKS_PER_SECOND = 10  # How often uvicorn calls `on_tick`, and how often a shutdown looks for a second signal.
_FLUSH_SECONDS = 2  # At shutdown, how long clients have to read the errors that ended their requests.
_UVICORN_GRACE_SECONDS = 5  # uvicorn waits this much longer than llmctl does, so that llmctl ends the requests.


def create_app(
    host: Host,
    options: ServerSettings,
    labels: dict[str, str] | None = None,
    max_prompt: int | None = None,
    *,
    is_private: bool = False,
) -> FastAPI:
    """Returns the application, with every route behind the Guard.

    `labels` and `max_prompt` are from .env.tune. Only a server that `is_private` drafts from earlier answers.
    """
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _pass_to_guard})
    state = app.state
    state.host = host
    state.options = options
    state.labels = labels or {}
    state.max_prompt = max_prompt
    state.is_private = is_private
    state.metrics = Metrics()
    state.changing_adapters = asyncio.Lock()
    state.reading_images = asyncio.Semaphore(_IMAGE_READERS)
    for module in (openai, responses, anthropic, classify, tokens, models, adapters, page):
        app.include_router(module.router)
    app.add_middleware(Guard, options=options)
    if options.cors_origin:  # Outside the guard: a preflight carries no key, and errors need the headers too.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.cors_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After", "x-request-id"],
        )
    return app


async def _pass_to_guard(http: Request, error: Exception) -> NoReturn:
    """Raises an HTTPException again, so that the Guard words the reply and FastAPI does not."""
    raise error


class Server(uvicorn.Server):
    """A uvicorn server that answers while the model loads.

    A first signal lets running requests finish, a second ends them, and a third exits at once.
    """

    def __init__(self, app: FastAPI) -> None:
        TimedConnection.limit = connection_limit(app.state.options.max_queue)
        config = uvicorn.Config(
            app,
            http=TimedConnection,  # It is built on h11: httptools, which uvicorn prefers, buffers headers without end.
            backlog=ACCEPTED_AT_ONCE,
            h11_max_incomplete_event_size=2 * limits.HEADER_BYTES,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=limits.IDLE_SECONDS,
            timeout_graceful_shutdown=limits.SHUTDOWN_SECONDS + _UVICORN_GRACE_SECONDS,
        )
        super().__init__(config)
        self._host: Host = app.state.host
        self._signals: list[int] = []

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        loading = asyncio.create_task(self._load())
        try:
            await super().serve(sockets)
        finally:
            loading.cancel()
            self._host.close()
        if loading.done():
            loading.result()  # Raises the error of a load that failed.
        if signal.SIGINT in self._signals:
            raise KeyboardInterrupt

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio takes one number for the kernel's queue and for its own bursts.
            listener.listen(BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SECOND == 0:
            for connection in self._connections():
                connection.enforce_time_limits(time.monotonic())
        return await super().on_tick(counter)

    def _connections(self) -> list[TimedConnection]:
        return [connection for connection in self.server_state.connections if isinstance(connection, TimedConnection)]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._host.loaded and self._host.loaded.busy:
            log.info("Stopping once the running requests finish. Press Ctrl-C to end them now.")
        ending = asyncio.create_task(self._end_requests())
        await super().shutdown(sockets)
        ending.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._signals.append(sig)
        self.should_exit = True
        self.force_exit = len(self._signals) > 2

    async def _load(self) -> None:
        try:
            await self._host.start()
        except Exception:
            self.should_exit = True
            raise

    async def _end_requests(self) -> None:
        """Ends the running requests, once their time is up or a second signal comes.

        Closing the engine ends each stream with an error, so no client takes a cut answer for a whole one.
        """
        for _ in range(limits.SHUTDOWN_SECONDS * _TICKS_PER_SECOND):
            if len(self._signals) > 1:
                break
            await asyncio.sleep(1 / _TICKS_PER_SECOND)
        await asyncio.to_thread(self._host.close)
        await asyncio.sleep(_FLUSH_SECONDS)
        for connection in self._connections():  # The clients of those that are left are not reading.
            connection.drop()
