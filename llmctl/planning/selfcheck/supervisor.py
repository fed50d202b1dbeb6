"""Runs the self-check's child. Whatever happens there, a crash in C or a hang included, is one rung's fault."""

import json
import queue
import subprocess
import sys
import tempfile
import threading
from dataclasses import asdict
from pathlib import Path
from typing import IO

from llmctl.core import limits
from llmctl.core.reporter import SILENT, Reporter
from llmctl.planning.selfcheck.trial import Trial
from llmctl.planning.selfcheck.verdict import RUNGS, Result, Verdict

COMMAND = [sys.executable, "-P", "-m", "llmctl.planning.selfcheck.child"]


class _Failed(Exception):
    pass


def check(trial: Trial, reporter: Reporter = SILENT, label: str = "Checking the card") -> Verdict:
    results: dict[str, Result] = {}
    with reporter.task(label, len(RUNGS) + 1) as advance:
        try:
            with tempfile.TemporaryDirectory(prefix="llmctl-check-", ignore_cleanup_errors=True) as folder:
                Path(folder, "trial.json").write_text(json.dumps(asdict(trial)), encoding="utf-8")
                while left := [rung for rung in RUNGS if rung not in results]:
                    with _Child(Path(folder), left) as child:
                        child.reply(limits.SELF_CHECK_START_SECONDS)
                        advance(not results)
                        for rung in left:
                            results[rung] = child.result()
                            advance(1)
                            if results[rung].fault:  # CUDA may be left in no state to go on.
                                break
        except (_Failed, OSError) as error:
            unchecked = Result(f"could not be checked: the set-up {error}", may_pass=True)
            results = {rung: results.get(rung, unchecked) for rung in RUNGS}
    return Verdict(results)


def last_words(log: bytes) -> str:
    """The line with which a process ended."""
    return log.decode(errors="replace").strip().rpartition("\n")[2].rstrip(".")[:300]


class _Child:
    """It writes a line once it is ready, and then one for each rung."""

    def __init__(self, folder: Path, rungs: list[str]) -> None:
        self._log, self._lines = folder / "log", queue.SimpleQueue[bytes]()
        with self._log.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": log}
            self._process = subprocess.Popen([*COMMAND, str(folder), *rungs], **streams)  # type: ignore[call-overload]
        threading.Thread(target=self._listen, args=[self._process.stdout], daemon=True).start()

    def __enter__(self) -> "_Child":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def result(self) -> Result:
        try:
            return Result(**json.loads(self.reply(limits.SELF_CHECK_SECONDS)))
        except _Failed as error:
            return Result(str(error))

    def reply(self, seconds: float) -> bytes:
        try:
            line = self._lines.get(timeout=seconds)
        except queue.Empty:
            raise _Failed(f"did not end in {seconds:g} s") from None
        if not line.endswith(b"\n"):
            last = last_words(self._log.read_bytes())
            raise _Failed(f"crashed ({last})" if last else "crashed")
        return line

    def _listen(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                if line.startswith(b"{"):  # A library may print too.
                    self._lines.put(line)
        self._lines.put(b"")
