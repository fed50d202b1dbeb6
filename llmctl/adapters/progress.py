"""How far a training run has come."""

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
        iterations = number(_state(file.parent, find.CONFIG).get("iters"))
        return Progress(int(file.name.split("_")[0]), iterations)
    state = _state(path)
    named = state.get("best_model_checkpoint") or (_state(saved[-1]).get("best_model_checkpoint") if saved else None)
    name = re.split(r"[\\/]", str(named).rstrip("\\/"))[-1]  # The folders above it may be another machine's.
    history = state.get("log_history")
    losses = (
        [row["loss"] for row in history if isinstance(row, dict) and "loss" in row] if isinstance(history, list) else []
    )
    return Progress(
        step=number(state.get("global_step")),
        max_steps=number(state.get("max_steps")),
        epoch=number(state.get("epoch")),
        loss=number(losses[-1]) if losses else None,
        best=next((checkpoint for checkpoint in saved if checkpoint.name == name), None),
    )


def _state(folder: Path, name: str = STATE) -> dict[str, Any]:
    with contextlib.suppress(LlmctlError):
        return read_json(folder / name)
    return {}
