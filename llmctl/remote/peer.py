"""A child process with `llmctl --stdio` at the far end of its pipes."""

import os
import queue
import signal
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from typing import IO, Any, cast

from llmctl import __version__
from llmctl.core import limits
from llmctl.core.errors import EngineGone
from llmctl.engine.stream import POLL_SECONDS
from llmctl.remote.channel import GREETING


class Peer(ABC):
    """Starts the process, and waits until llmctl of this version is listening on `stdin` and `stdout`."""

    exit_seconds: float = 3

    def __init__(self, command: list[str]) -> None:
        self._said: deque[str] = deque(maxlen=limits.SSH_ERROR_LINES)
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = cast(Any, subprocess.Popen(command, **pipes, **_deaf_to_ctrl_c()))
        self.stdin: IO[bytes] = self.process.stdin
        self.stdout: IO[bytes] = self.process.stdout
        self._listener = threading.Thread(target=self._keep_stderr, daemon=True)
        self._listener.start()
        try:
            self._await_greeting()
        except BaseException:
            self.process.terminate()
            self.stdin.close()
            self.stop()
            raise
        self._said.clear()

    @abstractmethod
    def not_started(self, version: str | None) -> EngineGone:
        """Why there is no llmctl of ours: it has another `version`, or the process has ended, or it is still silent."""

    @abstractmethod
    def lost(self, silent: bool) -> EngineGone:
        """Why it ended after it had started."""

    def stop(self, at_once: bool = False) -> None:
        try:
            self.process.wait(0 if at_once else self.exit_seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._listener.join(POLL_SECONDS)

    def last_words(self, lines: int = limits.SSH_ERROR_LINES) -> str:
        """The end of its stderr, as indented lines."""
        return "".join(list(self._said)[-lines:])

    def _await_greeting(self) -> None:
        found: queue.SimpleQueue[str | None] = queue.SimpleQueue()

        def read() -> None:
            lines = (line.partition(GREETING)[2] for line in self.stdout if GREETING in line)
            found.put(next((line.decode(errors="replace").strip() for line in lines), None))

        threading.Thread(target=read, daemon=True).start()
        deadline = time.monotonic() + limits.SSH_START_SECONDS
        while time.monotonic() < deadline:
            with suppress(queue.Empty):
                if (version := found.get(timeout=POLL_SECONDS)) == __version__:
                    return
                if version is None:
                    self.stop()
                raise self.not_started(version)
        raise self.not_started(None)

    def _keep_stderr(self) -> None:
        with self.process.stderr as lines:
            for line in lines:
                if text := line.decode(errors="replace").strip():
                    self._said.append(f"\n  {text:.300}")


def _deaf_to_ctrl_c() -> dict[str, Any]:
    """Ctrl-C ends an answer, not the connection. The child keeps the terminal, where ssh may ask for a password."""
    if os.name == "nt":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}  # type: ignore[attr-defined]
    return {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)}
