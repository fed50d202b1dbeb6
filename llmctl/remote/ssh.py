"""--ssh: the system's ssh, running llmctl on a host, and what to tell the user when it does not."""

import os
import shutil
import subprocess
from dataclasses import replace
from typing import Any

from llmctl import __version__
from llmctl.core import limits
from llmctl.core.errors import EngineGone, UsageError
from llmctl.core.reporter import Reporter
from llmctl.engine.base import Engine
from llmctl.remote.connection import Connection
from llmctl.remote.peer import Peer
from llmctl.remote.piped import open_piped
from llmctl.settings import REMOTE_FIELDS, Settings

# As scp does: what a config sets up for logins would break a pipe, or open ports.
_PIPE_ONLY = ("-T", "-x", "-oClearAllForwardings=yes", "-oRemoteCommand=none", "-oPermitLocalCommand=no")
_SSH_FAILED = 255
_NAME_IT = "Install it there, or name it with --ssh-command, as in --ssh-command .venv/bin/llmctl."
_SAME_VERSION = f"Install llmctl {__version__} there, or name another with --ssh-command."


class SshConnection(Connection):
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        super().__init__(Ssh(settings), reporter)

    def open_engine(self, settings: Settings) -> Engine:
        self.reporter.note(f"Connected to {settings.ssh}.")
        return open_piped(self, "open", settings)

    def call(self, name: str, *args: Any) -> Any:
        """To the host the model is local, so settings travel without the fields that name another machine."""
        unset: dict[str, Any] = dict.fromkeys(REMOTE_FIELDS)
        return super().call(name, *(replace(arg, **unset) if isinstance(arg, Settings) else arg for arg in args))


class Ssh(Peer):
    def __init__(self, settings: Settings) -> None:
        self._host = settings.ssh or ""
        self._command = settings.ssh_command or "llmctl"
        # The host's shell sees the user's own --ssh-command and one fixed word. All else travels on stdin.
        super().__init__([*_ssh(settings), "--", self._host, f"{self._command} --stdio"])

    def not_started(self, version: str | None) -> EngineGone:
        host, status, said = self._host, self.process.returncode, self.last_words()
        if version is not None:
            return EngineGone(f"{host} has llmctl {version:.40}, and this is {__version__}.", _SAME_VERSION)
        if status is None:
            message = f"llmctl on {host} did not answer within {limits.SSH_START_SECONDS} s.{said}"
            return EngineGone(message, "The login must not wait for input, and `conda run` needs --no-capture-output.")
        if status == _SSH_FAILED:
            return EngineGone(f"ssh could not log in to {host}.{said}", f"Check that `ssh {host}` works.")
        if status in (126, 127) or "is not recognized" in said:
            return EngineGone(f"{self._command} was not found on {host}.{said}", _NAME_IT)
        message = f"{self._command} on {host} did not start as llmctl {__version__} does (exit {status}).{said}"
        return EngineGone(message, _SAME_VERSION)

    def lost(self, silent: bool) -> EngineGone:
        lost = f"The connection to {self._host} was lost"
        if silent:
            return EngineGone(f"{lost}: nothing came for {limits.SSH_SILENCE_SECONDS} s.")
        return EngineGone(f"{lost}, or llmctl was stopped there.{self.last_words()}")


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
