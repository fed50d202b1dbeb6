"""A contender in a process of its own, so that its memory is its own, and so that another Python can run it."""

import importlib
import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self


class Child:
    """Makes a `module.Class` there from the arguments. `child.method(...)` then calls it."""

    def __init__(self, class_path: str, *arguments: object, python: str = sys.executable) -> None:
        started = time.perf_counter()
        self._process = subprocess.Popen([python, __file__, class_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._call("__init__", arguments)
        self.load_seconds = time.perf_counter() - started

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self._call(method, arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.communicate()

    def peak_gb(self) -> float:
        """Resident memory, mapped files included."""
        status = Path(f"/proc/{self._process.pid}/status").read_text(encoding="ascii")
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e9

    def _call(self, method: str, arguments: tuple[object, ...]) -> Any:
        pickle.dump((method, arguments), self._process.stdin)
        self._process.stdin.flush()
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            raise SystemExit(f"{self._process.args[-1]} failed in {method}; its error is above.") from None


def _serve(class_path: str) -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What a library prints must not land among the replies.
    module, name = class_path.split(".")
    contender = getattr(importlib.import_module(module), name)(*pickle.load(sys.stdin.buffer)[1])
    pickle.dump(None, replies)
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(contender, method)(*arguments), replies)


if __name__ == "__main__":
    _serve(sys.argv[1])
