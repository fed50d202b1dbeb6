"""Memory and time of other processes."""

import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from support.cli import COMMAND

MIB = 1 << 20
CAP = 512 * MIB
CAPPED = ["prlimit", f"--data={CAP}", *COMMAND]
# A child's own peak starts from its parent's size, so a small parent stands between it and pytest.
_REPORT = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(os.waitstatus_to_exitcode(status), usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)
"""


@dataclass
class Run:
    code: int
    said: str
    peak: float  # MiB
    cpu: float  # Seconds, which other work on the machine changes less than it does the clock's.


def measured(*args, cwd=None, program=COMMAND):
    command = [sys.executable, "-S", "-c", _REPORT, *program, *map(str, args)]
    done = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
    code, peak, cpu = done.stdout.split()
    return Run(int(code), " ".join(done.stderr.split()), float(peak), float(cpu))


def memory(process, field="VmRSS"):
    """In MiB. VmHWM is the peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text("ascii"))[1]) / 1024


def cpu(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def timed(call, *args, **options):
    began = time.perf_counter()
    return call(*args, **options), time.perf_counter() - began
