"""Runs a benchmark's cases in turn, and prints their tables and targets."""

import argparse
import time
from collections.abc import Callable
from typing import Protocol

from report import Report, Verdicts


class CaseRun(Protocol):
    """One case's measurements."""

    report: Report

    def prepare(self) -> None: ...

    def measure(self) -> None: ...

    def verdicts(self) -> Verdicts: ...


def run_cases(cases: dict[str, Callable[[], CaseRun]], options: argparse.Namespace) -> None:
    """Prepares each named case and, unless --prepare is given, measures it."""
    verdicts = []
    for name, make_run in cases.items():
        started = time.perf_counter()
        run = make_run()
        run.prepare()
        if options.prepare:
            continue
        run.measure()
        heading = f"{name}, {options.threads} threads ({time.perf_counter() - started:.0f} s)"
        print(f"\n### {heading}\n\n{run.report.table()}", flush=True)
        verdicts += [f"- {'Met' if is_met else 'MISSED'}: {name}, {figure}" for is_met, figure in run.verdicts()]
    if verdicts:
        print("\n### Targets\n", *verdicts, sep="\n")
