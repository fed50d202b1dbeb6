"""However an export is stopped, the programs that it started end too."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support.cli import COMMAND

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It needs a shell script and process groups.")

# It never gets ready, has a child as Ollama does, and ignores the signals that it can.
SERVER = "#!/bin/sh\ntrap '' INT TERM HUP\nsleep 300 &\necho $$ $! > pids.part\nmv pids.part pids\nwait\n"


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("name", "to_group"), [("SIGTERM", False), ("SIGHUP", True), ("SIGINT", True), ("SIGKILL", True)]
)
def test_a_stopped_export_leaves_no_server(tiny_adapter, tmp_path, name, to_group):
    def hear_signals():  # A background job inherits some as ignored.
        for each in (signal.SIGINT, signal.SIGHUP):
            signal.signal(each, signal.SIG_DFL)

    (tmp_path / "llama-server").write_text(SERVER, encoding="utf-8")
    (tmp_path / "llama-server").chmod(0o755)
    (tmp_path / "rows.txt").write_text("Hi\n", encoding="utf-8")
    command = [*COMMAND, "export", "-a", tiny_adapter, "-o", "out/m.gguf", "--check", "rows.txt"]
    env = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    number = getattr(signal, name)
    with subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True, preexec_fn=hear_signals) as export:
        wait_until(lambda: (tmp_path / "pids").exists() or export.poll() is not None)
        (os.killpg if to_group else os.kill)(export.pid, number)
    pids = [int(pid) for pid in (tmp_path / "pids").read_text(encoding="utf-8").split()]
    wait_until(lambda: all(map(has_ended, pids)))
    left = [path.name for path in (tmp_path / "out").iterdir()]
    assert (export.returncode, left) == ((-number, [".m.gguf.exporting"]) if name == "SIGKILL" else (128 + number, []))
