"""Shows notes, warnings and progress to somebody who calls llmctl from a notebook or a script."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llmctl.api.open import check_reporter
from llmctl.core.reporter import Reporter
from llmctl.core.safe_text import safe


class StderrReporter(Reporter):
    """Writes to stderr. A terminal or a notebook gets progress bars, and a log gets one line for each task."""

    def note(self, text: str) -> None:
        print(safe(text), file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        # Not Python's warnings: a training script often turns them off, and they are shown only once.
        self.note(f"warning: {text}")

    @contextmanager
    def task(self, label: str, total: int | None = None, unit: str = "") -> Iterator[Callable[[int], None]]:
        is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        if not is_watched or not total:
            self.note(f"{label}...")
            yield lambda amount: None
            return
        from tqdm import tqdm  # Its bar of text needs no widgets, so it works in any notebook.

        is_bytes = unit == "B"
        with tqdm(desc=safe(label), total=total, unit=unit if is_bytes else f" {unit}", unit_scale=is_bytes) as bar:

            def advance(amount: int) -> None:
                bar.update(amount)

            yield advance


def reporter_or_stderr(reporter: Reporter | None) -> Reporter:
    """Returns the caller's reporter, or one that writes to stderr if the caller gave none."""
    if reporter is None:
        return StderrReporter()
    check_reporter(reporter)
    return reporter
