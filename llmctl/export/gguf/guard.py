"""Runs a program, and ends it and its children as soon as standard input closes.

export holds the other end of that pipe, and the system closes it however export ends, even by SIGKILL.
This file is run as a script, and imports nothing of llmctl.
"""

import os
import subprocess
import sys
import threading
from contextlib import suppress

import psutil


def main(command: list[str]) -> None:
    try:
        program = psutil.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(error.strerror)
    ending = threading.Lock()
    threading.Thread(target=_end_when_input_closes, args=(program, ending), daemon=True).start()
    code = program.wait()
    with ending:
        sys.exit(bool(code))


def _end_when_input_closes(program: psutil.Popen, ending: "threading.Lock") -> None:
    os.read(sys.stdin.fileno(), 1)
    with ending, suppress(psutil.NoSuchProcess):
        program.suspend()  # Ollama runs a model in a child, and must not start another meanwhile.
        for process in (*program.children(recursive=True), program):
            with suppress(psutil.NoSuchProcess):
                process.kill()


if __name__ == "__main__":
    main(sys.argv[1:])
