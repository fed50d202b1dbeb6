"""Starts Ray's driver in a child process: it logs, takes signals, and ends without a word if the cluster goes."""

import sys

from llmctl.core.errors import EngineGone
from llmctl.core.reporter import Reporter
from llmctl.engine.base import Engine
from llmctl.remote.connection import AgentConnection
from llmctl.remote.peer import Peer
from llmctl.remote.piped import open_piped
from llmctl.settings.intent import LoadSettings

COMMAND = [sys.executable, "-P", "-m", "llmctl"]


def open_ray(settings: LoadSettings, reporter: Reporter, serving: bool) -> Engine:
    """Starts the driver's process, and returns the engine that it opens on the cluster."""
    return open_piped(AgentConnection(_Driver(), reporter), "open_ray", settings, serving, serving=serving)


class _Driver(Peer):
    """This machine's own `llmctl --stdio`, in which a RayEngine runs."""

    exit_seconds = 20

    def __init__(self) -> None:
        super().__init__([*COMMAND, "--stdio"])

    def start_error(self, version: str | None) -> EngineGone:
        return EngineGone(f"The process that drives Ray did not start.{self.stderr_tail()}")

    def lost_error(self, silent: bool) -> EngineGone:
        return EngineGone(f"The connection to the Ray cluster was lost.{self.stderr_tail(1)}", "Check its head node.")
