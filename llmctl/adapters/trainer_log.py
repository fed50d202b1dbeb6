"""Reads what the log in trainer_state.json shows of a run's rows: their number, their length and their loss."""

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
_DIGESTED_BYTES = 1 << 16  # So much of the end of a weights file tells one training from another.
_LAST_LOSSES = 3
_USUAL_BATCH_SIZES = (8, 1, 2, 4, 16, 32, 64, 128)  # The first is transformers' default.
_RATE_ROUNDING = 0.0005  # Rates are logged to three places.
_SLOWEST_EXACT_RATE = 100 * _RATE_ROUNDING  # In a slower rate, that rounding is over 1%.
_ROWS_TOLERANCE = 0.01  # As a share of the rows.
_STEPS_TOLERANCE = 0.01  # In steps, since the logged epoch is rounded.

Entry = dict[str, Any]  # One item of log_history.


@dataclass(frozen=True)
class Evaluation:
    """One pass of the trainer over its validation rows."""

    step: int
    loss: float
    seconds: float | None
    rows_per_second: float | None
    batches_per_second: float | None

    def could_be_of(self, rows: int) -> bool:
        """Returns whether the logged speed and duration multiply to this many validation rows."""
        return self._fits_rate(rows, self.rows_per_second)

    @property
    def rows(self) -> int | None:
        """Returns the number of validation rows by the logged speed and duration, or None if either is missing."""
        return round(self.seconds * self.rows_per_second) if self.seconds and self.rows_per_second else None

    def batch_size(self, rows: int) -> int:
        """Returns a batch size that splits this many rows into the logged number of batches.

        The usual sizes are tried first. If no size fits, transformers' default is returned.
        """
        sizes = (*_USUAL_BATCH_SIZES, *range(3, rows + 1))
        fitting = (size for size in sizes if self._fits_rate(math.ceil(rows / size), self.batches_per_second))
        return next(fitting, _USUAL_BATCH_SIZES[0])

    def _fits_rate(self, count: int, per_second: float | None) -> bool:
        """Returns whether this logged rate, over the evaluation's duration, comes to `count` but for rounding."""
        if not self.seconds or not per_second:
            return False
        rounding_error = _RATE_ROUNDING * (self.seconds + per_second)
        return abs(self.seconds * per_second - count) < 0.5 + rounding_error


@dataclass(frozen=True)
class TrainerLog:
    """The trainer_state.json of a checkpoint, which holds the whole log up to that checkpoint."""

    folder: Path
    state: dict[str, Any]

    def entries(self, key: str) -> list[Entry]:
        """Returns the log's entries that have a number under this key."""
        history = self.state.get("log_history")
        entries = history if isinstance(history, list) else []
        return [entry for entry in entries if isinstance(entry, dict) and number(entry.get(key)) is not None]

    @property
    def step(self) -> int | None:
        """Returns the number of steps that had been trained when this checkpoint was saved, if the log gives it."""
        return number(self.state.get("global_step"))

    @property
    def identity(self) -> str:
        """Returns a digest that all checkpoints of one run share, wherever they are copied, and no other run has.

        It is made from the run's first logged step and its length. If no step was logged, the weights stand in.
        """
        first_step = self.entries("grad_norm")[:1] or end_digest(self.folder)
        return hashlib.sha256(json.dumps([first_step, self.state.get("max_steps")]).encode()).hexdigest()

    @property
    def is_preference(self) -> bool:
        """Returns whether the run learned from preferences or rewards. Its loss and tokens are then not its rows'."""
        return any("reward" in key for entry in self.entries("step") for key in entry)

    @property
    def last_loss(self) -> float | None:
        """Returns about where the training loss ended: the highest of the last few, since each covers few batches.

        Returns None for a run on preferences, and for one that logged no loss.
        """
        if self.is_preference:
            return None
        # A run that is shorter than logging_steps logs only its mean.
        key = "loss" if self.entries("loss") else "train_loss"
        return max((entry[key] for entry in self.entries(key)[-_LAST_LOSSES:]), default=None)

    @property
    def evaluations(self) -> list[Evaluation]:
        """Returns the logged passes over the validation rows, in order. A run on preferences has none that count."""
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
        """Returns how many optimiser steps make an epoch, or None if the state lacks its step or its epoch."""
        epoch = number(self.state.get("epoch"))
        return self.step / epoch if self.step and epoch and epoch > 0 else None

    def could_be_of(self, rows: int) -> bool:
        """Returns whether training on this many rows would have logged these steps and epochs.

        The log has the batch size of one device, but not how many batches made a step, so each usual number is tried.
        """
        batch_size = number(self.state.get("train_batch_size"))
        steps_per_epoch = self.steps_per_epoch
        if not rows or not steps_per_epoch or not batch_size or batch_size < 1:
            return False
        if reported_rows := self._rows_by_summary():
            rows_per_step = reported_rows / steps_per_epoch
            if abs(rows - reported_rows) > reported_rows * _ROWS_TOLERANCE + rows_per_step:
                return False
        batches = math.ceil(rows / batch_size)
        for batches_per_step in limits.BATCHES_PER_STEP:
            # An epoch's last, short step is counted in some releases of transformers and not in others.
            fewest_steps = batches // batches_per_step
            most_steps = math.ceil(batches / batches_per_step)
            if fewest_steps - _STEPS_TOLERANCE <= steps_per_epoch <= most_steps + _STEPS_TOLERANCE:
                return True
        return False

    def _rows_by_summary(self) -> float | None:
        """Returns the rows in an epoch, from the speed and duration in the summary that ends a finished run's log.

        Returns None if there is no summary, the run stopped early, or the speed is rounded too coarsely to tell.
        """
        summaries = self.entries("train_samples_per_second")
        if not summaries or self.step != self.state.get("max_steps"):
            return None
        rows_per_second = summaries[-1]["train_samples_per_second"]
        seconds = number(summaries[-1].get("train_runtime"))
        if not seconds or rows_per_second <= _SLOWEST_EXACT_RATE:
            return None
        return seconds * rows_per_second / self.state["epoch"]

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
        for index, ((_, tokens_before), (_, tokens_after)) in enumerate(pairwise(counts)):
            if tokens_after < tokens_before:  # The count starts again when a run is resumed.
                counts = counts[: index + 1]
                break
        if not counts:
            return None
        at_epoch_ends = [(epochs, tokens) for epochs, tokens in counts if float(epochs).is_integer()]
        epochs, tokens = at_epoch_ends[0] if at_epoch_ends else counts[-1]
        return tokens / epochs, epochs


def own_log(folder: Path) -> TrainerLog | None:
    """Returns the log in this folder's own trainer_state.json, or None if that file is missing or damaged."""
    with suppress(LlmctlError):
        return TrainerLog(folder, read_json(folder / STATE))
    return None


def log_of(adapter: Path) -> TrainerLog | None:
    """Returns the log of the training that made an adapter, or None if there is none to be found.

    A final save has no log of its own. It takes that of a nearby run, if one of the run's checkpoints has its weights.
    """
    folder = find.folder_of(adapter).absolute()
    if log := own_log(folder):
        return log
    for run in _possible_runs(folder):
        checkpoints = find.checkpoints(run)
        log = own_log(checkpoints[-1]) if checkpoints else None
        if not log:
            continue
        # Older trainers write no checkpoint at the last step, so the final weights in such a run match no checkpoint.
        trained_past_last_checkpoint = run == folder and log.step != log.state.get("max_steps")
        if trained_past_last_checkpoint or end_digest(folder) in map(end_digest, reversed(checkpoints)):
            return log
    return None


def _possible_runs(folder: Path) -> Iterator[Path]:
    """Yields where a final save's checkpoints may be: inside it, around it (out/final), or next to it (outputs/)."""
    yield folder
    yield folder.parent
    yield from islice(filter(Path.is_dir, children(folder.parent)), limits.SIBLING_RUNS)


def end_digest(adapter: Path) -> str | None:
    """Returns a digest of the last bytes of an adapter's weights, which tell one training from another.

    Returns None if there are no weights to read.
    """
    weights = find.weights_file(adapter)
    if not weights:
        return None
    try:
        with weights.open("rb") as stream:
            stream.seek(max(0, weights.stat().st_size - _DIGESTED_BYTES))
            return hashlib.sha256(stream.read()).hexdigest()
    except OSError:  # A trainer deletes its old checkpoints.
        return None


def number(value: Any) -> Any:
    """Returns a logged value if it is a plausible number, and None for anything else, such as text, NaN or 1e300."""
    is_plausible = isinstance(value, int | float) and (value == 0 or 1e-30 < abs(value) < 1e30)
    return value if is_plausible else None
