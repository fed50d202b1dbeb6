"""Asks Ray Serve for the replicas, and waits until they have loaded or cannot."""

import threading
import time
from concurrent import futures
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from llmctl import __version__
from llmctl.core import limits
from llmctl.core.errors import EngineGone, LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.wording import counted
from llmctl.engine.base import EngineInfo
from llmctl.engine.stream import POLL_SECONDS
from llmctl.remote import codec
from llmctl.remote.cluster.artifacts import Artifacts
from llmctl.remote.cluster.session import Session, cause
from llmctl.remote.cluster.workers import Coordinator, Replica, unlike
from llmctl.settings import Settings

_NO_ACCESS_LOG = {"enable_access_log": False, "log_level": "WARNING"}


class Deployment:
    def __init__(self, session: Session, name: str, count: int, reporter: Reporter) -> None:
        self._session, self._name, self._count, self._reporter = session, name, count, reporter
        self._needs: dict[str, int] = {}
        self._coordinator: Any = None  # The actor lives for as long as this handle.

    def start(self, artifacts: Artifacts) -> tuple[Any, EngineInfo]:
        """The handle that routes to the replicas, and what each has loaded."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._needs = needs = replica_needs(artifacts.settings, self._count, nodes)
        if room(nodes, needs) < self._count:
            if self._session.folder:
                raise self._no_room()
            self._reporter.warn(f"{self._no_room().message} Waiting {limits.RAY_PLACE_SECONDS} s for it to grow.")
        if "GPU" not in needs:
            device = "cpu" if artifacts.settings.device == "auto" else artifacts.settings.device
            artifacts.settings = replace(artifacts.settings, threads=needs["CPU"], device=device)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._coordinator = (
            ray.remote(Coordinator).options(name=self._name, num_cpus=0, scheduling_strategy=here).remote(artifacts)
        )
        running: futures.Future[Any] = futures.Future()
        threading.Thread(target=self._run, args=(running,), daemon=True).start()
        try:
            with self._reporter.task(f"Starting {counted(self._count, 'replica')}", self._count) as advance:
                info = self._follow(running, advance)
            return running.result(), info
        except (ray.exceptions.RayError, RuntimeError) as error:
            fix = f"Every node needs llmctl {__version__}, and memory for the model."
            raise EngineGone(f"Ray could not start the replicas: {cause(error)}", fix) from error

    def stop(self) -> None:
        if self._coordinator:
            serve.delete(self._name, _blocking=False)

    def _run(self, running: futures.Future[Any]) -> None:
        deployment = serve.deployment(
            Replica,
            num_replicas=self._count,
            ray_actor_options={"num_cpus": self._needs["CPU"], "num_gpus": self._needs.get("GPU", 0)},
            max_ongoing_requests=limits.RAY_REPLICA_REQUESTS,  # The engine has its own queue, and the front its limit.
            health_check_period_s=2,
            graceful_shutdown_wait_loop_s=0.1,
            logging_config=_NO_ACCESS_LOG,
        )
        try:
            serve.start(proxy_location="Disabled")
            app = deployment.bind(self._name, __version__, self._session.folder)
            running.set_result(serve.run(app, name=self._name, route_prefix=None))
        except Exception as error:
            running.set_exception(error)

    def _follow(self, running: futures.Future[Any], advance: Any) -> EngineInfo:
        """Placement has a time limit. A load has none, since it may download the base."""
        news: list[tuple[str, Any]] = []
        deadline, is_over = time.monotonic() + limits.RAY_PLACE_SECONDS, False
        while not is_over:
            is_over = bool(futures.wait([running], POLL_SECONDS / 2).done)
            for kind, content in map(codec.decode, ray.get(self._coordinator.news.remote(len(news)), timeout=60)):
                if kind == "failed":
                    raise LlmctlError(f"On a Ray worker: {content.message}", _worker_fix(content), code=content.code)
                if kind == "warning" and (kind, content) not in news:
                    self._reporter.warn(content)
                advance(kind == "loaded")
                news.append((kind, content))
            if sum(kind == "placed" for kind, _ in news) < self._count and time.monotonic() > deadline:
                raise self._no_room()
        running.result()
        first, *others = (content for kind, content in news if kind == "loaded")
        if odd := next((info for info in others if info.fingerprint != first.fingerprint), None):
            raise unlike(odd)
        return first

    def _no_room(self) -> EngineGone:
        free, total = ray.available_resources(), ray.cluster_resources()
        each = " and ".join(f"{count} {name}" for name, count in self._needs.items())
        has = " and ".join(f"{total.get(name, 0):g} {name} ({free.get(name, 0):g} free)" for name in self._needs)
        message = f"--replicas {self._count} needs {each} for each, and the cluster has {has}."
        return EngineGone(message, "Ask for fewer --replicas or --threads, or add nodes.", code="no_resources")


def replica_needs(settings: Settings, count: int, nodes: list[dict[str, float]]) -> dict[str, int]:
    """A GPU each where there are any; else as many cores each as lets all fit."""
    if settings.device == "cuda" or (settings.device == "auto" and any(node.get("GPU") for node in nodes)):
        return {"GPU": 1, "CPU": settings.threads or 1}
    sizes = range(int(max(node.get("CPU", 0) for node in nodes)), 0, -1)
    return {"CPU": settings.threads or next((size for size in sizes if room(nodes, {"CPU": size}) >= count), 1)}


def room(nodes: list[dict[str, float]], needs: dict[str, int]) -> int:
    return sum(int(min(node.get(name, 0) // count for name, count in needs.items())) for node in nodes)


def _worker_fix(error: LlmctlError) -> str | None:
    if error.code in ("model_not_found", "base_not_found"):
        return "A base that is a folder must be at the same path on every node. A Hub id is downloaded by each."
    return error.fix
