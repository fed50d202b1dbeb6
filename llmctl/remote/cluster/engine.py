"""The engine in front of the replicas. It lives in the driver's process, and ends with it."""

import asyncio
import uuid
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from llmctl import loader
from llmctl.core import limits
from llmctl.core.errors import EngineGone, LlmctlError, RequestError, UsageError, has_errors
from llmctl.core.reporter import Reporter, throttled
from llmctl.core.request import Request, check_request
from llmctl.engine.base import Engine
from llmctl.engine.stream import Stream
from llmctl.plan import Plan
from llmctl.planning.planner import make_plan
from llmctl.remote import codec
from llmctl.remote.cluster.artifacts import Artifacts
from llmctl.remote.cluster.session import LOCAL, RaySession, last_line
from llmctl.remote.forwarding import ADAPTER_CALLS, ENGINE_CALLS, forwards
from llmctl.remote.stream import RemoteStream
from llmctl.settings.intent import LoadSettings, with_intent

_CHECK_CLUSTER = "Check that the cluster is up, and that its nodes have the memory."


@forwards(ENGINE_CALLS)
class RayEngine(Engine):
    """Spreads requests over replicas. Unless `serving`, an answer comes whole: that is cheaper, and can be retried."""

    def __init__(self, settings: LoadSettings, serving: bool, reporter: Reporter, at_exit: ExitStack) -> None:
        self._warn = throttled(reporter.warn)
        self._serving = serving
        self._at_exit = at_exit
        plan = _plan_here(settings, reporter)
        count = settings.replicas or 1
        with reporter.task("Starting Ray" if settings.ray == LOCAL else "Joining the Ray cluster"):
            self._session = RaySession(settings.ray or LOCAL, count * (settings.threads or 1), at_exit)
            from llmctl.remote.cluster.deploy import Deployment  # It imports Ray, so the session comes first.

        self._deployment = Deployment(self._session, f"llmctl-{uuid.uuid4().hex[:12]}", count, reporter)
        if settings.ray != LOCAL:
            at_exit.callback(self._deployment.stop)
        self._handle, info = self._deployment.start(Artifacts.pack(plan, settings))
        self._answer = self._handle.options(method_name="answer", stream=True)
        local_paths = {adapter.name: str(adapter.path) for adapter in plan.adapters}
        adapters = tuple(replace(adapter, path=local_paths[adapter.name]) for adapter in info.adapters)
        self._info = replace(info, adapters=adapters, max_batch=info.max_batch * count)

    def submit(self, request: Request) -> Stream:
        check_request(request)
        stream = RemoteStream(request.model or self._info.default)
        stream.abort = self._session.start(self._run(codec.encode(request), stream)).cancel
        return stream

    def close(self) -> None:
        self._at_exit.close()

    async def _run(self, encoded_request: bytes, stream: RemoteStream) -> None:
        """Runs a request to its end. If its replica dies, it runs again, unless part of it has been passed on."""
        for tries in range(limits.RAY_RETRIES + 1):
            try:
                await self._attempt(encoded_request, stream)
            except LlmctlError as error:
                stream.put(error)
            except TimeoutError:
                stream.put(EngineGone(f"No replica has answered for {limits.RAY_RESTART_SECONDS} s.", _CHECK_CLUSTER))
            except Exception as error:
                if tries == limits.RAY_RETRIES or not stream.rewind():
                    stream.put(EngineGone(f"A Ray worker was lost: {last_line(error)}", _CHECK_CLUSTER))
                else:
                    self._warn("A Ray worker was lost. Its requests run again.")
            if stream.done:
                return
            await asyncio.sleep(limits.RAY_RETRY_SECONDS * tries)

    async def _attempt(self, encoded_request: bytes, stream: RemoteStream) -> None:
        """Sends a request to a replica, and adds what comes back to the stream."""
        replies = self._answer.remote(encoded_request, self._info.fingerprint, not self._serving)
        try:
            async with asyncio.timeout(limits.RAY_RESTART_SECONDS):
                stream.accept(*_decode_or_raise(await anext(replies)))
            async for reply in replies:
                stream.add(*codec.decode(reply))
        except TimeoutError:
            replies.cancel()
            raise
        except asyncio.CancelledError:  # By the stream's reader, or else by Ray.
            replies.cancel()
        if not stream.done:
            raise ConnectionError("Its answer ended early.")

    def _call(self, name: str, *args: Any) -> Any:
        """Has any one replica answer a call. Adapters cannot be changed that way."""
        if name in ADAPTER_CALLS:
            route = name.replace("_", "_lora_")
            message = f"/v1/{route} cannot be used with --ray, since it would reach only one replica."
            fix = "Start the server with an --adapter for each."
            raise RequestError(message, fix, code="unsupported", subcode="fixed_adapters", values=[route])

        async def ask() -> bytes:
            return await self._handle.call.remote(name, codec.encode(args))

        try:
            reply = self._session.run(ask(), limits.RAY_RESTART_SECONDS)
        except Exception as error:
            raise EngineGone(f"A Ray worker was lost: {last_line(error)}", _CHECK_CLUSTER) from error
        return _decode_or_raise(reply)


def _plan_here(settings: LoadSettings, reporter: Reporter) -> Plan:
    """Plans the load here, to find its files and their faults. Each worker plans again, for its own hardware."""
    if ":" in settings.device:
        raise UsageError(f"--device {settings.device} cannot apply with --ray: Ray picks the cards.", "Give cuda.")
    if settings.intent.begun:  # The workers get what is found here, so that must be what the batch began with.
        settings = with_intent(settings, begun=replace(settings.intent.begun, is_followed=True))
    plan = make_plan(replace(settings, device="cpu", runner="auto", dtype="auto"), reporter)
    plan = replace(plan, problems=tuple(problem for problem in plan.problems if problem.severity != "warning"))
    if settings.ray == LOCAL or has_errors(plan.problems):
        return loader.prepare(plan, reporter)  # Raises, or downloads the base once for all replicas.
    for line in loader.introduction(plan):
        reporter.note(line)
    return plan


def _decode_or_raise(reply: bytes) -> Any:
    value = codec.decode(reply)
    if isinstance(value, LlmctlError):
        raise value
    return value
