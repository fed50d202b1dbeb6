"""Runs the self-check in child processes, so that a crash in C or a hang is only one backend's fault."""

import json
import queue
import subprocess
import sys
import tempfile
import threading
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from llmctl.core import limits
from llmctl.core.errors import summary
from llmctl.core.reporter import SILENT, Reporter
from llmctl.planning.selfcheck.spec import CheckSpec
from llmctl.planning.selfcheck.verdict import BACKENDS, Backend, BackendResult, CardVerdict

COMMAND = [sys.executable, "-P", "-m", "llmctl.planning.selfcheck"]


class _NoReply(Exception):
    """The child crashed or hung. The message completes "it …"."""


class _NotStarted(Exception):
    """The check failed before it reached a backend."""

    def __init__(self, cause: str, fix: str | None = None) -> None:
        self.result = BackendResult("unchecked", f"could not be checked: {cause.removesuffix('.')}", fix)


def check(spec: CheckSpec, reporter: Reporter = SILENT, label: str = "Checking the card") -> CardVerdict:
    """Checks the backends in turn, until one passes or the check itself cannot start."""
    results: dict[Backend, BackendResult] = {}
    with reporter.task(label):
        backend = BACKENDS[0]
        try:
            with tempfile.TemporaryDirectory(prefix="llmctl-check-", ignore_cleanup_errors=True) as folder:
                Path(folder, "spec.json").write_text(json.dumps(asdict(spec)), encoding="utf-8")
                for backend in BACKENDS:
                    results[backend] = _check_in_child(Path(folder), backend)
                    if results[backend].status == "passed":
                        break
        except _NotStarted as failure:
            results[backend] = failure.result
        except OSError as error:
            results[backend] = _NotStarted(summary(error)).result
    return CardVerdict(results)


def _check_in_child(folder: Path, backend: Backend) -> BackendResult:
    """Checks one backend in a process of its own, since a fault may leave CUDA in no state to go on."""
    with closing(_Child(folder, backend)) as child:
        try:
            start = child.next_reply(limits.SELF_CHECK_START_SECONDS)
        except _NoReply as failure:
            raise _NotStarted(f"the set-up {failure}") from None
        if "fault" in start:
            raise _NotStarted(start["fault"], start["fix"])
        try:
            return BackendResult(**child.next_reply(limits.SELF_CHECK_SECONDS))
        except _NoReply as failure:
            return BackendResult("failed", str(failure))


def last_line(log: bytes) -> str:
    """Returns the line with which a process's log ends, shortened and with no full stop."""
    return log.decode(errors="replace").strip().rpartition("\n")[2].rstrip(".")[:300]


class _Child:
    """A process that checks one backend.

    It writes two JSON objects, a line each. The first is empty once the reference is computed, or has the `fault` and
    the `fix` of a library that cannot be imported. The second is the BackendResult.
    """

    def __init__(self, folder: Path, backend: Backend) -> None:
        self._log = folder / "log"
        self._lines = queue.SimpleQueue[bytes]()
        command = [*COMMAND, str(folder), backend]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log)
        threading.Thread(target=self._read_lines, args=[self._process.stdout], daemon=True).start()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def next_reply(self, seconds: float) -> dict[str, Any]:
        try:
            line = self._lines.get(timeout=seconds)
        except queue.Empty:
            raise _NoReply(f"did not end in {seconds:g} s") from None
        if not line.endswith(b"\n"):
            cause = last_line(self._log.read_bytes())
            raise _NoReply(f"crashed ({cause})" if cause else "crashed")
        return dict(json.loads(line))

    def _read_lines(self, output: IO[bytes]) -> None:
        """Queues each reply, and then an empty line for the end of the output."""
        with output:
            for line in output:
                if line.startswith(b"{"):  # A library may print too.
                    self._lines.put(line)
        self._lines.put(b"")
