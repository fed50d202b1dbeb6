"""A real sshd on a free loopback port, with throw-away keys and configs of its own."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from support.cli import COMMAND
from support.server import wait_for

SSHD = shutil.which("sshd", path=f"{os.environ.get('PATH')}{os.pathsep}/usr/sbin")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Sshd:
    """The config knows `box`; `jumped` reaches it through itself, `locked` has a passphrase, `stranger` a wrong key."""

    config: Path
    home: Path
    port: int

    def options(self, host="box", program=COMMAND, before=""):
        command = f"cd {shlex.quote(str(self.home))}; {before} {shlex.join(program)}"
        return ["--ssh", host, "--ssh-config", str(self.config), "--ssh-command", command]


@contextmanager
def running_sshd(folder):
    if not SSHD or not shutil.which("ssh"):
        pytest.skip("needs OpenSSH's server and client (Debian: openssh-server)")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # sshd's empty jail, which its service would make.
    for name, phrase in {"host": "", "user": "", "locked": "open sesame", "stranger": ""}.items():
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-a", "1", "-N", phrase, "-f", folder / name], check=True)
    port, home = free_port(), folder / "home"
    home.mkdir()
    (folder / "authorized").write_bytes((folder / "user.pub").read_bytes() + (folder / "locked.pub").read_bytes())
    (folder / "known").write_bytes(f"[127.0.0.1]:{port} ".encode() + (folder / "host.pub").read_bytes())
    passed = {name: os.environ[name] for name in ("LLMCTL_CACHE", "OMP_NUM_THREADS", "HF_HOME") if name in os.environ}
    variables = " ".join(f'"{name}={value}"' for name, value in (passed | {"HOME": home}).items())
    (folder / "sshd_config").write_text(
        f"""ListenAddress 127.0.0.1:{port}
HostKey "{folder}/host"
AuthorizedKeysFile "{folder}/authorized"
AuthenticationMethods publickey
PidFile none
StrictModes no
PermitUserRC no
SetEnv {variables}
""",
        encoding="utf-8",
    )
    (folder / "config").write_text(
        f"""Host jumped
    ProxyJump box
Host locked stranger
    IdentityFile "{folder}/%n"
Host box jumped unknown
    IdentityFile "{folder}/user"
Host unknown
    UserKnownHostsFile /dev/null
Host closed
    Port {free_port()}
Host *
    HostName 127.0.0.1
    Port {port}
    User {getpass.getuser()}
    IdentitiesOnly yes
    IdentityAgent none
    KexAlgorithms curve25519-sha256
    UserKnownHostsFile "{folder}/known"
    GlobalKnownHostsFile /dev/null
    StrictHostKeyChecking yes
    UpdateHostKeys no
""",
        encoding="utf-8",
    )
    process = subprocess.Popen([SSHD, "-D", "-f", folder / "sshd_config", "-E", folder / "log"])

    def is_listening():
        assert process.poll() is None, (folder / "log").read_text(encoding="utf-8")
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    try:
        wait_for(is_listening)
        yield Sshd(folder / "config", home, port)
    finally:
        process.terminate()
        process.wait()
