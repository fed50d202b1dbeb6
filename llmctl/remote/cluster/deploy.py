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
from llmctl.remote.cluster.session import RaySession, last_line
from llmctl.remote.cluster.workers import Coordinator, Replica, mismatch_error
from llmctl.settings import Settings

_NO_ACCESS_LOG = {"enable_access_log": False, "log_level": "WARNING"}
_NEWS_SECONDS = 60  # How long the coordinator may take to hand over its news.


class Deployment:
    """A Ray Serve application of `count` replicas, with its coordinator."""

    def __init__(self, session: RaySession, name: str, count: int, reporter: Reporter) -> None:
        self._session = session
        self._name = name
        self._count = count
        self._reporter = reporter
        self._needs: dict[str, int] = {}  # What each replica takes, by Ray's name for the resource.
        self._coordinator: Any = None  # The actor lives for as long as this handle.

    def start(self, artifacts: Artifacts) -> tuple[Any, EngineInfo]:
        """Starts the replicas. Returns the handle that routes to them, and what each has loaded."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        needs = replica_needs(artifacts.settings, self._count, nodes)
        self._needs = needs
        if replicas_that_fit(nodes, needs) < self._count:
            if self._session.folder:  # A local cluster cannot grow.
                raise self._no_room_error()
            shortage = self._no_room_error().message
            self._reporter.warn(f"{shortage} Waiting {limits.RAY_PLACE_SECONDS} s for it to grow.")
        if "GPU" not in needs:
            device = "cpu" if artifacts.settings.device == "auto" else artifacts.settings.device
            artifacts.settings = replace(artifacts.settings, threads=needs["CPU"], device=device)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._coordinator = (
            ray.remote(Coordinator).options(name=self._name, num_cpus=0, scheduling_strategy=here).remote(artifacts)
        )
        running: futures.Future[Any] = futures.Future()
        threading.Thread(target=self._run_application, args=(running,), daemon=True).start()
        try:
            with self._reporter.task(f"Starting {counted(self._count, 'replica')}", self._count) as advance:
                info = self._wait_for_replicas(running, advance)
            return running.result(), info
        except (ray.exceptions.RayError, RuntimeError) as error:
            fix = f"Every node needs llmctl {__version__}, and memory for the model."
            raise EngineGone(f"Ray could not start the replicas: {last_line(error)}", fix) from error

    def stop(self) -> None:
        if self._coordinator:
            serve.delete(self._name, _blocking=False)

    def _run_application(self, running: futures.Future[Any]) -> None:
        """Has Serve run the application, which blocks until it is up, and puts its handle or its error in `running`."""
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

    def _wait_for_replicas(self, running: futures.Future[Any], advance: Any) -> EngineInfo:
        """Follows the replicas' news until all have loaded the same thing, and returns what that is.

        Placement has a time limit. A load has none, since it may download the base.
        """
        news: list[tuple[str, Any]] = []
        deadline = time.monotonic() + limits.RAY_PLACE_SECONDS
        is_over = False
        while not is_over:
            is_over = bool(futures.wait([running], POLL_SECONDS / 2).done)
            fresh = ray.get(self._coordinator.news_from.remote(len(news)), timeout=_NEWS_SECONDS)
            for kind, content in map(codec.decode, fresh):
                if kind == "failed":
                    raise LlmctlError(f"On a Ray worker: {content.message}", _worker_fix(content), code=content.code)
                if kind == "warning" and (kind, content) not in news:
                    self._reporter.warn(content)
                if kind == "loaded":
                    advance(1)
                news.append((kind, content))
            placed_count = sum(kind == "placed" for kind, _ in news)
            if placed_count < self._count and time.monotonic() > deadline:
                raise self._no_room_error()
        running.result()
        first, *others = (content for kind, content in news if kind == "loaded")
        for info in others:
            if info.fingerprint != first.fingerprint:
                raise mismatch_error(info)
        return first

    def _no_room_error(self) -> EngineGone:
        free, total = ray.available_resources(), ray.cluster_resources()
        needs = " and ".join(f"{count} {name}" for name, count in self._needs.items())
        has = " and ".join(f"{total.get(name, 0):g} {name} ({free.get(name, 0):g} free)" for name in self._needs)
        message = f"--replicas {self._count} needs {needs} for each, and the cluster has {has}."
        return EngineGone(message, "Ask for fewer --replicas or --threads, or add nodes.", code="no_resources")


def replica_needs(settings: Settings, count: int, nodes: list[dict[str, float]]) -> dict[str, int]:
    """Returns what each replica takes: a GPU where there are any, and otherwise as many cores as lets all fit."""
    if settings.device == "cuda" or (settings.device == "auto" and any(node.get("GPU") for node in nodes)):
        return {"GPU": 1, "CPU": settings.threads or 1}
    most_cores = int(max(node.get("CPU", 0) for node in nodes))
    fitting = (cores for cores in range(most_cores, 0, -1) if replicas_that_fit(nodes, {"CPU": cores}) >= count)
    return {"CPU": settings.threads or next(fitting, 1)}


def replicas_that_fit(nodes: list[dict[str, float]], needs: dict[str, int]) -> int:
    return sum(int(min(node.get(name, 0) // count for name, count in needs.items())) for node in nodes)


def _worker_fix(error: LlmctlError) -> str | None:
    """Returns the fix for a worker's error. A missing base has another fix on a cluster than on one machine."""
    if error.code in ("model_not_found", "base_not_found"):
        return "A base that is a folder must be at the same path on every node. A Hub id is downloaded by each."
    return error.fix
