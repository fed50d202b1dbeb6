"""This process's connection to a Ray cluster, which for `local` it also starts."""

import asyncio
import logging
import os
import secrets
import shutil
import socket
import tempfile
import threading
from collections.abc import Coroutine
from concurrent import futures
from contextlib import ExitStack, suppress
from typing import Any, TypeVar
from unittest import mock

import psutil

from llmctl.core import limits
from llmctl.core.errors import EngineGone, UsageError
from llmctl.system import hardware

T = TypeVar("T")
LOCAL = "local"  # The address that starts a cluster on this machine.
_HIGHEST_PORT = 65535

_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_AUTO_CONNECT": "0"}
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system: take the loopback address, and look for no other.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_AUTH_MODE": "token",  # Loopback is open to this machine's other users.
}


class RaySession:
    """Runs Ray's calls on one thread, which never ends: a local cluster dies with the thread that started it."""

    def __init__(self, address: str, cpus: int, at_exit: ExitStack) -> None:
        """Joins the cluster at `address`, or starts a local one with at least `cpus`, if the machine has them."""
        self.address = address
        self.folder: str | None = None  # A local cluster's logs and sockets.
        if address == LOCAL:
            self.folder = tempfile.mkdtemp(prefix="ray")  # Short, as a socket's path must be.
            at_exit.callback(_end_cluster, self.folder)
        else:
            _check_address(address)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="llmctl-ray", daemon=True).start()
        try:
            self.run(self._connect(cpus), limits.RAY_CONNECT_SECONDS)
        except Exception as error:
            verb = "start a local Ray cluster" if address == LOCAL else f"join the Ray cluster at {address}"
            fix = None if address == LOCAL else "Run llmctl on one of its nodes, with the same Ray and Python."
            raise EngineGone(f"Could not {verb}: {last_line(error)}", fix) from error

    def start(self, work: Coroutine[Any, Any, T]) -> futures.Future[T]:
        """Starts a coroutine on the session's thread, without waiting for it."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T], seconds: float) -> T:
        """Runs a coroutine on the session's thread. Returns its result, or raises TimeoutError after `seconds`."""
        future = self.start(work)
        if not futures.wait([future], seconds).done:
            future.cancel()
            raise TimeoutError(f"no answer in {seconds:g} s.")
        return future.result()

    async def _connect(self, cpus: int) -> None:
        os.environ.update(_ENVIRONMENT)
        if self.folder:
            os.environ.update(_LOCAL_ENVIRONMENT)
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        import ray

        common = {"log_to_driver": False, "logging_level": logging.ERROR, "namespace": "llmctl"}
        if not self.folder:
            ray.init(self.address, **common)
            return
        # Even with the dashboard and usage statistics off, that process asks cloud metadata services where it runs.
        with mock.patch("ray._private.services.start_api_server", return_value=(None, None)):
            ray.init(
                LOCAL,
                num_cpus=max(hardware.cpu_threads(), min(cpus, os.cpu_count() or 1)),
                include_dashboard=False,
                object_store_memory=limits.RAY_STORE_BYTES,
                _temp_dir=self.folder,
                **common,
            )


def _end_cluster(folder: str) -> None:
    """Kills a local cluster and removes its folder. Its processes are this one's only descendants."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


def last_line(error: BaseException) -> str:
    """Returns the cause of one of Ray's errors, which is the last line of the traceback that it holds."""
    return f"{(str(error).strip() or type(error).__name__).splitlines()[-1]:.300}"


def _check_address(address: str) -> None:
    """Raises if the address is malformed or nothing listens there. Ray itself would try for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "/" in host or not host or not port.isdecimal() or int(port) > _HIGHEST_PORT:
        fix = "Give local, auto, or the head node's HOST:PORT. ray:// addresses cannot stream."
        raise UsageError(f"--ray cannot be {address!r}.", fix)
    try:
        socket.create_connection((host.strip("[]"), int(port)), limits.CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        message = f"Cannot reach a Ray cluster at {address}: {getattr(error, 'strerror', None) or error}."
        raise EngineGone(message, "Check the address that `ray start --head` printed.") from error
