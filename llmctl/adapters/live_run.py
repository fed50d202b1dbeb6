"""Reads a run that is still training: which of its saves are whole, and whether it has ended.

A trainer writes a checkpoint's files one by one, and may delete any checkpoint at any moment.
"""

import re
import time
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llmctl.adapters import find
from llmctl.adapters.progress import read_progress
from llmctl.adapters.trainer_log import TrainerLog, number, own_log
from llmctl.core.digest import digest
from llmctl.core.errors import LlmctlError
from llmctl.files.folders import children, read_json
from llmctl.files.tensors import open_tensors

FINAL = "final"
# How long a save's files must have been left alone. transformers writes its log last, so that shortens the wait.
QUIET_SECONDS = 5.0
QUIET_SECONDS_WITH_LOG = 1.0
FINAL_SAVE_SECONDS = 30.0  # How long a final save is waited for, after the checkpoint of the last step.
_COPY_SECONDS = 60  # Copying a run may write its checkpoints in any order, but within about this time.
# The files of a final save. The run's folder also has logs, and perhaps the report, which go on changing.
_FINAL_FILES = re.compile(r"adapter|added_tokens|chat_template|merges|special_tokens|tokenizer|training_args|vocab")


@dataclass(frozen=True, kw_only=True)
class Save:
    """A checkpoint or the final adapter, with what the trainer had last logged by then."""

    name: str
    path: str
    stamp: str  # Changes whenever one of its files does.
    is_whole: bool
    step: int | None = None
    train_loss: float | None = None
    eval_loss: float | None = None


@dataclass(frozen=True)
class RunState:
    """A run at one moment."""

    saves: list[Save]  # By step. The final adapter comes last, and only once the run has ended.
    has_ended: bool
    exists: bool = True


def read_run(folder: Path) -> RunState:
    """Returns the state of the run that a trainer writes, or is yet to write, in a folder."""
    if folder.is_file():
        raise LlmctlError(f"{folder} is a file.", "--checkpoints takes the folder that the trainer writes.")
    run = find.latest_swift_version([path for path in children(folder) if find.without_version(path) != path]) or folder
    checkpoints = find.checkpoints(run)
    saves = [_read_save(find.step_folder(path).name.replace("=", ""), path, _files_in(path)) for path in checkpoints]
    final = _read_save(FINAL, run, [file for file in children(run) if _FINAL_FILES.match(file.name)])
    has_ended = _has_ended(run, checkpoints, final)
    if has_ended and final.is_whole:
        saves.append(final)
    return RunState(saves, has_ended, exists=folder.exists())


def _has_ended(run: Path, checkpoints: list[Path], final: Save) -> bool:
    """Returns whether the trainer has written all that it will.

    A final adapter that is older than the latest checkpoint shows nothing: it is left from before the run was resumed.
    """
    if not checkpoints:
        return final.is_whole
    latest = _latest(checkpoints)
    final_lead = _weights_written(run) - _weights_written(latest)
    # mlx-lm writes the final adapter's file just before each of its checkpoints too.
    is_final_newer = final_lead > 0 if latest.is_file() else final_lead >= 0
    if final.is_whole and is_final_newer:
        return True
    is_final_on_its_way = find.weights_file(run) and _seconds_since(_weights_written(run)) < FINAL_SAVE_SECONDS
    has_waited = _seconds_since(_last_change(_files_in(latest))) >= FINAL_SAVE_SECONDS
    return _is_last_step(latest) and has_waited and not is_final_on_its_way


def _latest(checkpoints: list[Path]) -> Path:
    """Returns the checkpoint of the highest step, unless a new training in the same folder has written another."""
    newest = max(checkpoints, key=_weights_written)
    is_new_training = _weights_written(newest) > _weights_written(checkpoints[-1]) + _COPY_SECONDS
    return newest if is_new_training else checkpoints[-1]


def _is_last_step(checkpoint: Path) -> bool:
    """Returns whether training reached its last step at this checkpoint, or was stopped early there."""
    progress = read_progress(checkpoint)
    if progress.step and progress.max_steps and progress.finished:
        return True
    log = own_log(checkpoint)
    with suppress(LookupError, TypeError):
        return log is not None and log.state["stateful_callbacks"]["TrainerControl"]["args"]["should_training_stop"]
    return False


def _read_save(name: str, path: Path, files: list[Path]) -> Save:
    log = own_log(path) if name != FINAL else None
    quiet_seconds = QUIET_SECONDS_WITH_LOG if log else QUIET_SECONDS
    last_change = _last_change(files)
    return Save(
        name=name,
        path=str(path),
        stamp=digest([file.name for file in files], last_change),
        is_whole=_seconds_since(last_change) >= quiet_seconds and _is_readable(path, files),
        step=read_progress(path).step if name != FINAL else None,
        train_loss=_last_logged(log, "loss") if log else None,
        eval_loss=_last_logged(log, "eval_loss", at_step=log.step) if log else None,
    )


def _last_logged(log: TrainerLog, key: str, at_step: int | None = None) -> float | None:
    """Returns the last figure that was logged under a key, or with `at_step` only one of that very step."""
    entries = [entry for entry in log.entries(key) if at_step in (None, entry.get("step"))]
    return number(entries[-1][key]) if entries else None


def _is_readable(path: Path, files: list[Path]) -> bool:
    """Returns whether an adapter has its config and all of its weights, and none of its JSON files is cut short."""
    weights = find.weights_file(path)
    if not weights or (find.MLX_SNAPSHOT.fullmatch(weights.name) and weights != path):
        return False
    try:
        read_json(find.folder_of(path) / find.CONFIG)
        if not all(map(_is_closed_json, (file for file in files if file.suffix == ".json"))):
            return False
        if weights.suffix != ".safetensors":
            return zipfile.is_zipfile(weights)  # torch writes the archive's index last.
        return bool(open_tensors(weights))
    except (LlmctlError, OSError):
        return False


def _is_closed_json(file: Path) -> bool:
    """Returns whether a JSON file ends in a closing bracket. A tokenizer is too large to parse at every look."""
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - 16))
        return stream.read().rstrip().endswith((b"}", b"]"))


def _files_in(checkpoint: Path) -> list[Path]:
    return children(checkpoint) or [checkpoint]  # One of mlx-lm's is a single file.


def _weights_written(adapter: Path) -> float:
    """Returns when an adapter's weights were written, or 0 if it has none."""
    with suppress(OSError):
        if weights := find.weights_file(adapter):
            return weights.stat().st_mtime
    return 0


def _last_change(files: list[Path]) -> float:
    """Returns when any of the files last changed. A copy may keep a file's old mtime, but not its ctime."""
    try:
        statuses = [file.stat() for file in files if file.is_file()]
    except OSError:  # One is being deleted.
        return time.time()
    return max((max(status.st_mtime, status.st_ctime) for status in statuses), default=0)


def _seconds_since(moment: float) -> float:
    return abs(time.time() - moment)  # A network drive's clock may be far ahead.
