"""What the log in trainer_state.json shows of a run's rows: how many there were, how long, and what loss they had."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from llmctl.adapters import find
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.files.folders import children, read_json

STATE = "trainer_state.json"
_WEIGHTS_END = 1 << 16  # In bytes.
_LAST_LOSSES = 3
_USUAL_BATCH_SIZES = (8, 1, 2, 4, 16, 32, 64, 128)  # The first is transformers' default.
_ROUNDING = 0.0005  # Rates are logged to three places.

Entry = dict[str, Any]


@dataclass(frozen=True)
class Evaluation:
    """One pass of the trainer over its validation rows."""

    step: int
    loss: float
    seconds: float | None
    rows_per_second: float | None
    batches_per_second: float | None

    def could_be_of(self, rows: int) -> bool:
        """Whether the logged speed and duration multiply to this many rows."""
        return self._is_count(rows, self.rows_per_second)

    @property
    def rows(self) -> int | None:
        return round(self.seconds * self.rows_per_second) if self.seconds and self.rows_per_second else None

    def batch_size(self, rows: int) -> int:
        """Returns a batch size that makes the logged number of batches of these rows. The usual ones come first."""
        sizes = (*_USUAL_BATCH_SIZES, *range(3, rows + 1))
        fitting = (size for size in sizes if self._is_count(math.ceil(rows / size), self.batches_per_second))
        return next(fitting, _USUAL_BATCH_SIZES[0])

    def _is_count(self, count: int, per_second: float | None) -> bool:
        if not self.seconds or not per_second:
            return False
        error = _ROUNDING * (self.seconds + per_second)
        return abs(self.seconds * per_second - count) < 0.5 + error


@dataclass(frozen=True)
class TrainerLog:
    """The trainer_state.json of a checkpoint, which holds the whole log up to that checkpoint."""

    folder: Path
    state: dict[str, Any]

    def entries(self, key: str) -> list[Entry]:
        """Returns the log's entries that have a number under this key."""
        history = self.state.get("log_history")
        rows = history if isinstance(history, list) else []
        return [row for row in rows if isinstance(row, dict) and number(row.get(key)) is not None]

    @property
    def step(self) -> int | None:
        return number(self.state.get("global_step"))

    @property
    def identity(self) -> str:
        """Returns a digest that all checkpoints of one run share, wherever they are copied, and no other run has."""
        start = self.entries("grad_norm")[:1] or end_digest(self.folder)
        return hashlib.sha256(json.dumps([start, self.state.get("max_steps")]).encode()).hexdigest()

    @property
    def is_preference(self) -> bool:
        """Whether the run learned from preferences or rewards. Its loss and tokens are then not those of its rows."""
        return any("reward" in key for entry in self.entries("step") for key in entry)

    @property
    def last_loss(self) -> float | None:
        """Returns about where the training loss ended: the highest of the last few, each of a few batches."""
        if self.is_preference:
            return None
        # A run that is shorter than logging_steps logs only its mean.
        key = "loss" if self.entries("loss") else "train_loss"
        return max((entry[key] for entry in self.entries(key)[-_LAST_LOSSES:]), default=None)

    @property
    def evaluations(self) -> list[Evaluation]:
        if self.is_preference:
            return []
        return [
            Evaluation(
                step=entry["step"],
                loss=entry["eval_loss"],
                seconds=number(entry.get("eval_runtime")),
                rows_per_second=number(entry.get("eval_samples_per_second")),
                batches_per_second=number(entry.get("eval_steps_per_second")),
            )
            for entry in self.entries("eval_loss")
            if number(entry.get("step")) is not None and entry["eval_loss"] > 0
        ]

    @property
    def steps_per_epoch(self) -> float | None:
        epoch = number(self.state.get("epoch"))
        return self.step / epoch if self.step and epoch and epoch > 0 else None

    def could_be_of(self, rows: int) -> bool:
        """Whether training on this many rows would have logged these steps and epochs.

        The log has the batch size of one device, but not how many batches made a step. So any usual number may have.
        """
        batch_size = number(self.state.get("train_batch_size"))
        if not rows or not self.steps_per_epoch or not batch_size or batch_size < 1:
            return False
        if (reported := self._reported_rows()) and abs(rows - reported) > reported * (0.01 + 1 / self.steps_per_epoch):
            return False
        batches = math.ceil(rows / batch_size)
        # An epoch's last, short step is counted in some releases of transformers and not in others.
        return any(
            batches // per_step - 0.01 <= self.steps_per_epoch <= math.ceil(batches / per_step) + 0.01
            for per_step in limits.BATCHES_PER_STEP
        )

    def _reported_rows(self) -> float | None:
        """Returns the rows of an epoch by the summary that ends a finished run's log, if it is exact enough to tell."""
        for summary in self.entries("train_samples_per_second")[-1:]:
            rate = summary["train_samples_per_second"]
            seconds = number(summary.get("train_runtime"))
            if seconds and rate > 100 * _ROUNDING and self.step == self.state.get("max_steps"):
                return seconds * rate / self.state["epoch"]
        return None

    def tokens_per_epoch(self) -> tuple[float, float] | None:
        """Returns the tokens in all the training rows by TRL's running count, and how many epochs that count spans.

        A count that was logged at the end of an epoch is exact. Any other is that of the rows drawn so far.
        """
        if self.is_preference:
            return None
        counts = [
            (entry["epoch"], entry[key])
            for key in ("num_tokens", "eval_num_tokens")  # Both are the count of training's tokens so far.
            for entry in self.entries(key)
            if (number(entry.get("epoch")) or 0) > 0
        ]
        counts.sort()
        for index, ((_, earlier), (_, later)) in enumerate(pairwise(counts)):
            if later < earlier:  # The count starts again when a run is resumed.
                counts = counts[: index + 1]
                break
        if not counts:
            return None
        epochs, tokens = next((count for count in counts if float(count[0]).is_integer()), counts[-1])
        return tokens / epochs, epochs


def own_log(folder: Path) -> TrainerLog | None:
    """Returns the log that lies in this very folder."""
    with suppress(LlmctlError):
        return TrainerLog(folder, read_json(folder / STATE))
    return None


def log_of(adapter: Path) -> TrainerLog | None:
    """Returns the log of the training that made an adapter.

    A final save has none of its own. It takes that of the checkpoints beside it, if one of those has its weights.
    """
    folder = find.folder_of(adapter).absolute()
    if log := own_log(folder):
        return log
    for run in _runs_beside(folder):
        checkpoints = find.checkpoints(run)
        if not checkpoints or not (log := own_log(checkpoints[-1])):
            continue
        # Older trainers write no checkpoint at the last step, so the final weights there are new.
        went_on = run == folder and log.step != log.state.get("max_steps")
        if went_on or end_digest(folder) in map(end_digest, reversed(checkpoints)):
            return log
    return None


def _runs_beside(folder: Path) -> Iterator[Path]:
    """Yields where a final save's checkpoints may be: inside it, around it (out/final), or next to it (outputs/)."""
    yield folder
    yield folder.parent
    yield from islice(filter(Path.is_dir, children(folder.parent)), limits.SIBLING_RUNS)


def end_digest(adapter: Path) -> str | None:
    """Returns a digest of the last bytes of an adapter's weights, which tell one training from another."""
    weights = find.weights_file(adapter)
    if not weights:
        return None
    try:
        with weights.open("rb") as stream:
            stream.seek(max(0, weights.stat().st_size - _WEIGHTS_END))
            return hashlib.sha256(stream.read()).hexdigest()
    except OSError:  # A trainer deletes its old checkpoints.
        return None


def number(value: Any) -> Any:
    """Returns a number as it is, and None for anything else, such as NaN or a size that no log has."""
    is_usual = isinstance(value, int | float) and (value == 0 or 1e-30 < abs(value) < 1e30)
    return value if is_usual else None
