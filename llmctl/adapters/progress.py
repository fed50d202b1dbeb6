"""How far a training run has come."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmctl.adapters import find
from llmctl.errors import LlmctlError
from llmctl.folders import read_json

_LAST_LOGS = 3


@dataclass(frozen=True)
class Progress:
    step: int | None = None
    max_steps: int | None = None
    epoch: float | None = None
    loss: float | None = None
    best: Path | None = None

    @property
    def finished(self) -> bool:
        return self.step is None or not self.max_steps or self.step >= self.max_steps


def read_progress(path: Path) -> Progress:
    """From trainer_state.json. A final save usually has none, and its last checkpoint then names the best one."""
    run = find.run_of(path)
    saved = find.checkpoints(run)
    file = find.weights_file(path)
    if file and find.MLX_SNAPSHOT.fullmatch(file.name):
        iterations = _number(_state(file.parent, find.CONFIG).get("iters"))
        return Progress(int(file.name.split("_")[0]), iterations)
    state = _state(path)
    named = state.get("best_model_checkpoint") or (_state(saved[-1]).get("best_model_checkpoint") if saved else None)
    name = re.split(r"[\\/]", str(named).rstrip("\\/"))[-1]  # The folders above it may be another machine's.
    history = state.get("log_history")
    losses = (
        [row["loss"] for row in history if isinstance(row, dict) and "loss" in row] if isinstance(history, list) else []
    )
    return Progress(
        step=_number(state.get("global_step")),
        max_steps=_number(state.get("max_steps")),
        epoch=_number(state.get("epoch")),
        loss=_number(losses[-1]) if losses else None,
        best=next((checkpoint for checkpoint in saved if checkpoint.name == name), None),
    )


def logged_loss(path: Path) -> float | None:
    """About where the training loss ended: the highest of the last few, which are each of a few batches."""
    run = find.run_of(path)
    state = _state(path) or (_state(saved[-1]) if (saved := find.checkpoints(run)) and path.samefile(run) else {})
    history = state.get("log_history")
    rows = [row for row in history if isinstance(row, dict)] if isinstance(history, list) else []
    for name in ("loss", "train_loss"):  # A run that is shorter than logging_steps logs only its mean.
        if losses := [row[name] for row in rows if _number(row.get(name)) is not None]:
            is_preference = any(key.startswith("reward") for row in rows for key in row)  # Another kind of loss.
            return None if is_preference else max(losses[-_LAST_LOGS:])
    return None


def _state(folder: Path, name: str = "trainer_state.json") -> dict[str, Any]:
    with contextlib.suppress(LlmctlError):
        return read_json(folder / name)
    return {}


def _number(value: Any) -> Any:
    return value if isinstance(value, int | float) and abs(value) < float("inf") else None
