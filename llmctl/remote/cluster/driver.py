"""Ray's driver runs in a child: it logs, takes signals, and ends its process without a word if the cluster goes."""

import sys

from llmctl.core.errors import EngineGone
from llmctl.core.reporter import Reporter
from llmctl.engine.base import Engine
from llmctl.remote.connection import Connection
from llmctl.remote.peer import Peer
from llmctl.remote.piped import open_piped
from llmctl.settings.intent import LoadSettings

COMMAND = [sys.executable, "-P", "-m", "llmctl"]


def open_ray(settings: LoadSettings, reporter: Reporter, serving: bool) -> Engine:
    return open_piped(Connection(_Driver(), reporter), "open_ray", settings, serving, serving=serving)


class _Driver(Peer):
    exit_seconds = 20

    def __init__(self) -> None:
        super().__init__([*COMMAND, "--stdio"])

    def not_started(self, version: str | None) -> EngineGone:
        return EngineGone(f"The process that drives Ray did not start.{self.last_words()}")

    def lost(self, silent: bool) -> EngineGone:
        return EngineGone(f"The connection to the Ray cluster was lost.{self.last_words(1)}", "Check its head node.")
