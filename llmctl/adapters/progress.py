"""Reads how far a training run has come."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmctl.adapters import find
from llmctl.adapters.trainer_log import STATE, number
from llmctl.core.errors import LlmctlError
from llmctl.files.folders import read_json


@dataclass(frozen=True)
class Progress:
    """Where training stood when an adapter was saved. A field is None if the run's files do not give it."""

    step: int | None = None
    max_steps: int | None = None
    epoch: float | None = None
    loss: float | None = None  # The last training loss that was logged.
    best: Path | None = None  # The checkpoint that the trainer judged best.

    @property
    def finished(self) -> bool:
        """Returns whether training reached its last step. With no steps on record, it is taken to have done so."""
        return self.step is None or not self.max_steps or self.step >= self.max_steps


def read_progress(path: Path) -> Progress:
    """Returns how far training had come at this adapter, by its trainer_state.json or an mlx-lm snapshot's name."""
    weights = find.weights_file(path)
    if weights and find.MLX_SNAPSHOT.fullmatch(weights.name):
        mlx_arguments = _json_or_empty(weights.parent / find.CONFIG)
        return Progress(step=int(weights.name.split("_")[0]), max_steps=number(mlx_arguments.get("iters")))
    state = _json_or_empty(path / STATE)
    history = state.get("log_history")
    entries = history if isinstance(history, list) else []
    losses = [entry["loss"] for entry in entries if isinstance(entry, dict) and "loss" in entry]
    return Progress(
        step=number(state.get("global_step")),
        max_steps=number(state.get("max_steps")),
        epoch=number(state.get("epoch")),
        loss=number(losses[-1]) if losses else None,
        best=_best_checkpoint(find.run_of(path), state),
    )


def _best_checkpoint(run: Path, state: dict[str, Any]) -> Path | None:
    """Returns the run's checkpoint that a trainer's state names as the best, or None if there is no such checkpoint.

    A final save usually has no state, and then that of the run's last checkpoint is asked.
    """
    checkpoints = find.checkpoints(run)
    recorded_path = state.get("best_model_checkpoint")
    if not recorded_path and checkpoints:
        recorded_path = _json_or_empty(checkpoints[-1] / STATE).get("best_model_checkpoint")
    # Only the last part is compared, since the folders above it may be another machine's.
    name = re.split(r"[\\/]", str(recorded_path).rstrip("\\/"))[-1]
    return next((checkpoint for checkpoint in checkpoints if checkpoint.name == name), None)


def _json_or_empty(file: Path) -> dict[str, Any]:
    """Returns the object in a JSON file, or an empty one if the file is missing or damaged."""
    with contextlib.suppress(LlmctlError):
        return read_json(file)
    return {}
