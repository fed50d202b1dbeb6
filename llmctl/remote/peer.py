"""A child process with `llmctl --stdio` at the far end of its pipes."""

import os
import queue
import signal
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from typing import IO, Any, cast

from llmctl import __version__
from llmctl.core import limits
from llmctl.core.errors import EngineGone
from llmctl.engine.stream import POLL_SECONDS
from llmctl.remote.channel import GREETING


class Peer(ABC):
    """A child process. Making one starts it, and waits until llmctl of this version listens on its pipes."""

    exit_seconds: float = 3  # How long it may take to end by itself, before it is killed.

    def __init__(self, command: list[str]) -> None:
        self._stderr_lines: deque[str] = deque(maxlen=limits.SSH_ERROR_LINES)
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = cast(Any, subprocess.Popen(command, **pipes, **_ctrl_c_ignoring_options()))
        self.stdin: IO[bytes] = self.process.stdin
        self.stdout: IO[bytes] = self.process.stdout
        self._stderr_reader = threading.Thread(target=self._keep_stderr, daemon=True)
        self._stderr_reader.start()
        try:
            self._await_greeting()
        except BaseException:
            self.process.terminate()
            self.stdin.close()
            self.stop()
            raise
        self._stderr_lines.clear()

    @abstractmethod
    def start_error(self, version: str | None) -> EngineGone:
        """Returns the error for a failed start.

        `version` is that of another llmctl that answered. It is None if the process has ended, or is still silent.
        """

    @abstractmethod
    def lost_error(self, silent: bool) -> EngineGone:
        """Returns the error for a peer that was lost after its start. `silent` means that its heartbeats stopped."""

    def stop(self, at_once: bool = False) -> None:
        """Waits for the process to end, and kills it if it does not."""
        try:
            self.process.wait(0 if at_once else self.exit_seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._stderr_reader.join(POLL_SECONDS)

    def stderr_tail(self, lines: int = limits.SSH_ERROR_LINES) -> str:
        """Returns the last lines of the process's stderr, each indented and after a newline."""
        return "".join(list(self._stderr_lines)[-lines:])

    def _await_greeting(self) -> None:
        """Returns once llmctl of this version has greeted. Raises if another has, or none does in time."""
        versions: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=lambda: versions.put(self._read_version()), daemon=True).start()
        deadline = time.monotonic() + limits.SSH_START_SECONDS
        while time.monotonic() < deadline:
            try:
                version = versions.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if version == __version__:
                return
            if version is None:
                self.stop()  # So that the error can go by its exit status.
            raise self.start_error(version)
        raise self.start_error(None)

    def _read_version(self) -> str | None:
        """Reads up to the greeting, and returns the version that it names. Returns None if the output ends first."""
        for line in self.stdout:
            if GREETING in line:
                return line.partition(GREETING)[2].decode(errors="replace").strip()
        return None

    def _keep_stderr(self) -> None:
        with self.process.stderr as lines:
            for line in lines:
                if text := line.decode(errors="replace").strip():
                    self._stderr_lines.append(f"\n  {text:.300}")


def _ctrl_c_ignoring_options() -> dict[str, Any]:
    """Returns the options of Popen that make a child ignore Ctrl-C, which ends an answer and not the connection.

    The child keeps the terminal, where ssh may ask for a password.
    """
    if os.name == "nt":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}  # type: ignore[attr-defined]
    return {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)}
