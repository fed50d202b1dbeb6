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
from llmctl.remote.connection import AgentConnection
from llmctl.remote.peer import Peer
from llmctl.remote.piped import open_piped
from llmctl.settings import REMOTE_FIELDS, Settings

# As scp does: what a config sets up for logins would break a pipe, or open ports.
_PIPE_ONLY = ("-T", "-x", "-oClearAllForwardings=yes", "-oRemoteCommand=none", "-oPermitLocalCommand=no")
_SSH_FAILED = 255  # ssh's own exit status. Any other is that of the host's command.
_NOT_RUNNABLE = (126, 127)  # A POSIX shell's statuses for a command that it cannot run, or cannot find.
_NOT_FOUND_ON_WINDOWS = "is not recognized"  # Its shells have no status for that, and say this.
_NAME_IT = "Install it there, or name it with --ssh-command, as in --ssh-command .venv/bin/llmctl."
_SAME_VERSION = f"Install llmctl {__version__} there, or name another with --ssh-command."


class SshConnection(AgentConnection):
    """A connection to llmctl on the host that the settings name."""

    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        super().__init__(_SshPeer(settings), reporter)

    def open_engine(self, settings: Settings) -> Engine:
        self.reporter.note(f"Connected to {settings.ssh}.")
        return open_piped(self, "open", settings)

    def call(self, name: str, *args: Any) -> Any:
        """Makes a call on the host. There the model is local, so settings lose the fields that name a machine."""
        unset: dict[str, Any] = dict.fromkeys(REMOTE_FIELDS)
        return super().call(name, *(replace(arg, **unset) if isinstance(arg, Settings) else arg for arg in args))


class _SshPeer(Peer):
    """The system's ssh, running `llmctl --stdio` on a host."""

    def __init__(self, settings: Settings) -> None:
        self._host = settings.ssh or ""
        self._command = settings.ssh_command or "llmctl"
        # The host's shell sees the user's own --ssh-command and one fixed word. All else travels on stdin.
        super().__init__([*_ssh_command_line(settings), "--", self._host, f"{self._command} --stdio"])

    def start_error(self, version: str | None) -> EngineGone:
        host = self._host
        status = self.process.returncode
        stderr = self.stderr_tail()
        if version is not None:
            return EngineGone(f"{host} has llmctl {version:.40}, and this is {__version__}.", _SAME_VERSION)
        if status is None:
            message = f"llmctl on {host} did not answer within {limits.SSH_START_SECONDS} s.{stderr}"
            return EngineGone(message, "The login must not wait for input, and `conda run` needs --no-capture-output.")
        if status == _SSH_FAILED:
            return EngineGone(f"ssh could not log in to {host}.{stderr}", f"Check that `ssh {host}` works.")
        if status in _NOT_RUNNABLE or _NOT_FOUND_ON_WINDOWS in stderr:
            return EngineGone(f"{self._command} was not found on {host}.{stderr}", _NAME_IT)
        message = f"{self._command} on {host} did not start as llmctl {__version__} does (exit {status}).{stderr}"
        return EngineGone(message, _SAME_VERSION)

    def lost_error(self, silent: bool) -> EngineGone:
        lost = f"The connection to {self._host} was lost"
        if silent:
            return EngineGone(f"{lost}: nothing came for {limits.SSH_SILENCE_SECONDS} s.")
        return EngineGone(f"{lost}, or llmctl was stopped there.{self.stderr_tail()}")


def _ssh_command_line(settings: Settings) -> list[str]:
    """Returns the ssh program with its options, to which the host and its command are still to be added."""
    program = shutil.which("ssh")
    if not program:
        raise EngineGone("--ssh needs the OpenSSH client, and there is no ssh on the PATH.", "Install OpenSSH.")
    line = [program, *_PIPE_ONLY]
    if settings.ssh_config:
        config = os.path.expanduser(settings.ssh_config)
        if not os.path.exists(config):
            raise UsageError(f"--ssh-config: there is no file {settings.ssh_config}.")
        line += ["-F", config]
    # A timeout of the user's own stands; without one, ssh would wait minutes for a host that is down.
    resolved = subprocess.run([*line, "-G", "--", settings.ssh or ""], stdin=subprocess.DEVNULL, capture_output=True)
    if b"connecttimeout none" in resolved.stdout:
        line.append(f"-oConnectTimeout={limits.CONNECT_SECONDS}")
    return line
