"""What runs on the cluster: the engine replicas, and the actor that ties them to the command that wants them."""

import asyncio
import ipaddress
import os
import sys
import tempfile
import threading
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray import serve

from llmctl import __version__, loader
from llmctl.core.errors import EngineGone, LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Request
from llmctl.engine.base import Engine, EngineInfo
from llmctl.engine.stream import Stream
from llmctl.planning.planner import make_plan
from llmctl.remote import codec
from llmctl.remote.cluster.artifacts import Artifacts

_WATCH_SECONDS = 2


class Coordinator:
    """The actor between the command and its replicas, which dies with the command.

    It holds the artifacts for the replicas, restarted ones too, and their news for the command.
    """

    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self._news: list[bytes] = []

    def artifacts(self) -> Artifacts:
        return self._artifacts

    def add_news(self, item: bytes) -> None:
        self._news.append(item)

    def news_from(self, start: int) -> list[bytes]:
        return self._news[start:]


class Replica(Reporter):
    """One engine on a worker. It returns everything in the codec's form, since pickling would drop an error's code.

    It is also its engine's Reporter, and passes the warnings on as news.
    """

    def __init__(self, app: str, version: str, local_folder: str | None) -> None:
        self._coordinator = ray.get_actor(app, namespace="llmctl")
        self._folder = tempfile.TemporaryDirectory(prefix="llmctl-", dir=local_folder)
        if local_folder or ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
            _listen_on_loopback()
        if not local_folder:
            threading.Thread(target=self._leave_with_coordinator, args=(app,), daemon=True).start()
        self._post_news("placed", os.getpid())
        try:
            self._engine = self._load(version)
        except LlmctlError as error:
            self._post_news("failed", error)
            raise
        self._post_news("loaded", self._engine.info)

    def _load(self, version: str) -> Engine:
        if version != __version__:
            raise LlmctlError(f"It has llmctl {__version__}.", f"Install llmctl {version} on every node.")
        artifacts = ray.get(self._coordinator.artifacts.remote())
        return loader.load(make_plan(artifacts.unpack(Path(self._folder.name)), self), self)

    async def answer(self, encoded_request: bytes, fingerprint: str, whole: bool) -> AsyncIterator[bytes]:
        """Yields a request's model and prompt, or its refusal, and then lists of its events.

        With `whole`, the events are held until the answer has ended.
        """
        try:
            stream = await asyncio.to_thread(self._submit, codec.decode(encoded_request), fingerprint)
        except LlmctlError as error:
            yield codec.encode(error)
            return
        with stream:
            yield codec.encode((stream.model, stream.prompt))
            if whole:  # Waking for each token would take the GIL from the engine.
                ended = asyncio.Event()
                loop = asyncio.get_running_loop()
                stream.when_done(lambda _: loop.call_soon_threadsafe(ended.set))  # type: ignore[arg-type]
                await ended.wait()
            async for events in _event_batches(stream):
                yield codec.encode(events)

    async def call(self, name: str, args: bytes) -> bytes:
        """Calls a method of the engine by name, and returns its result or its error."""
        try:
            return codec.encode(await asyncio.to_thread(getattr(self._engine, name), *codec.decode(args)))
        except LlmctlError as error:
            return codec.encode(error)

    def warn(self, text: str) -> None:
        self._post_news("warning", text)

    def _submit(self, request: Request, fingerprint: str) -> Stream:
        if self._engine.info.fingerprint != fingerprint:
            raise mismatch_error(self._engine.info)
        return self._engine.submit(request)

    def _post_news(self, kind: str, content: Any) -> None:
        """Tells the command of a step: "placed", "warning", "failed" or "loaded"."""
        ray.get(self._coordinator.add_news.remote(codec.encode((kind, content))))

    def _leave_with_coordinator(self, app: str) -> None:
        """Waits for the coordinator to die, and then deletes the application.

        Serve's applications outlive their command, and a command that was killed cannot give its GPUs back.
        """
        with suppress(ray.exceptions.ActorDiedError):
            while True:
                with suppress(ray.exceptions.ActorUnavailableError):
                    ray.get(self._coordinator.news_from.remote(sys.maxsize))  # Only to see that it lives.
                time.sleep(_WATCH_SECONDS)
        serve.delete(app, _blocking=False)

    def __del__(self) -> None:
        self._folder.cleanup()


def mismatch_error(info: EngineInfo) -> EngineGone:
    """Returns the error for a replica that has loaded something other than the rest have."""
    message = f"The replicas differ: one loaded {info.base_path} with --quant {info.quant} on {info.device}."
    return EngineGone(message, "Give every node the same base, and set --quant and --dtype.")


async def _event_batches(stream: Stream) -> AsyncIterator[list[Any]]:
    """Yields all the events that have come since the last batch, since Ray's cost is for each message."""
    held: list[Any] = []
    arrived = asyncio.Event()

    async def collect() -> None:
        try:
            async for event in stream:
                held.append(event)
                arrived.set()
        except LlmctlError as error:
            held.append(error)
        arrived.set()

    collecting = asyncio.create_task(collect())
    while held or not collecting.done():
        await arrived.wait()
        arrived.clear()
        if held:
            batch = held.copy()
            held.clear()
            yield batch


def _listen_on_loopback() -> None:
    """Keeps to loopback the gRPC port that Serve opens once this replica is built.

    Serve would open it on every address, and has no setting against that.
    """
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))
