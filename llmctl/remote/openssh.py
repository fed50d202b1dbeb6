"""The system's ssh, running llmctl on a host, and what to tell the user when it does not."""

import os
import queue
import shutil
import signal
import subprocess
import threading
import time
from collections import deque
from contextlib import suppress
from typing import IO, Any

from llmctl import __version__, limits
from llmctl.errors import EngineGone, UsageError
from llmctl.remote.channel import GREETING
from llmctl.remote.stream import POLL_SECONDS
from llmctl.settings import Settings

# As scp does: what a config sets up for logins would break a pipe, or open ports.
_PIPE_ONLY = ("-T", "-x", "-oClearAllForwardings=yes", "-oRemoteCommand=none", "-oPermitLocalCommand=no")
_SSH_FAILED = 255
_EXIT_SECONDS = 3
_NAME_IT = "Install it there, or name it with --ssh-command, as in --ssh-command .venv/bin/llmctl."
_SAME_VERSION = f"Install llmctl {__version__} there, or name another with --ssh-command."


class OpenSsh:
    """Once made, llmctl of this version is listening on `stdin` and `stdout`."""

    def __init__(self, settings: Settings) -> None:
        self.host = settings.ssh or ""
        self._command = settings.ssh_command or "llmctl"
        self._said: deque[str] = deque(maxlen=limits.SSH_ERROR_LINES)
        # The host's shell sees the user's own --ssh-command and one fixed word. All else travels on stdin.
        line = [*_ssh(settings), "--", self.host, f"{self._command} --stdio"]
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._process: Any = subprocess.Popen(line, **pipes, **_deaf_to_ctrl_c())
        self.stdin: IO[bytes] = self._process.stdin
        self.stdout: IO[bytes] = self._process.stdout
        self._listener = threading.Thread(target=self._keep_stderr, daemon=True)
        self._listener.start()
        try:
            self._await_greeting()
        except BaseException:
            self._process.terminate()
            self.stdin.close()
            self.stop()
            raise
        self._said.clear()

    def stop(self, patience: float = _EXIT_SECONDS) -> None:
        try:
            self._process.wait(patience)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._listener.join(POLL_SECONDS)

    def lost(self, silent: bool) -> EngineGone:
        """Ends ssh, and says why the connection is over."""
        self.stop(0 if silent else _EXIT_SECONDS)
        if silent:
            return EngineGone(
                f"The connection to {self.host} was lost: nothing came for {limits.SSH_SILENCE_SECONDS} s."
            )
        message = f"The connection to {self.host} was lost, or llmctl was stopped there.{self._quoted()}"
        return EngineGone(message, "If it ran out of memory, lower --max-batch." * (self._process.returncode == 137))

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
                    raise self._never_started()
                raise EngineGone(f"{self.host} has llmctl {version:.40}, and this is {__version__}.", _SAME_VERSION)
        message = f"llmctl on {self.host} did not answer within {limits.SSH_START_SECONDS} s.{self._quoted()}"
        raise EngineGone(message, "The login must not wait for input, and `conda run` needs --no-capture-output.")

    def _never_started(self) -> EngineGone:
        self.stop()
        status, said = self._process.returncode, self._quoted()
        if status == _SSH_FAILED:
            return EngineGone(f"ssh could not log in to {self.host}.{said}", f"Check that `ssh {self.host}` works.")
        if status in (126, 127) or "is not recognized" in said:
            return EngineGone(f"{self._command} was not found on {self.host}.{said}", _NAME_IT)
        message = f"{self._command} on {self.host} did not start as llmctl {__version__} does (exit {status}).{said}"
        return EngineGone(message, _SAME_VERSION)

    def _keep_stderr(self) -> None:
        with self._process.stderr as lines:
            for line in lines:
                if text := line.decode(errors="replace").strip():
                    self._said.append(f"\n  {text:.300}")

    def _quoted(self) -> str:
        return "".join(list(self._said))


def _ssh(settings: Settings) -> list[str]:
    if not (program := shutil.which("ssh")):
        raise EngineGone("--ssh needs the OpenSSH client, and there is no ssh on the PATH.", "Install OpenSSH.")
    line = [program, *_PIPE_ONLY]
    if settings.ssh_config:
        if not os.path.exists(config := os.path.expanduser(settings.ssh_config)):
            raise UsageError(f"--ssh-config: there is no file {settings.ssh_config}.")
        line += ["-F", config]
    # A timeout of the user's own stands; without one, ssh would wait minutes for a host that is down.
    options = subprocess.run([*line, "-G", "--", settings.ssh or ""], stdin=subprocess.DEVNULL, capture_output=True)
    is_unset = b"connecttimeout none" in options.stdout
    return line + [f"-oConnectTimeout={limits.CONNECT_SECONDS}"] * is_unset


def _deaf_to_ctrl_c() -> dict[str, Any]:
    """Ctrl-C ends an answer, not the connection. ssh keeps the terminal, where it may ask for a password."""
    if os.name == "nt":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}  # type: ignore[attr-defined]
    return {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)}
