"""Lists the training runs under a folder, with the state of each one's adapter."""

import difflib
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.progress import read_progress
from llmctl.adapters.read import is_cut_off, read_adapter, recorded_config
from llmctl.adapters.record import read_record
from llmctl.bases import names
from llmctl.core.errors import LlmctlError
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import not_found, shown

OUTPUT_FOLDERS = ("out", "output", "outputs", "saves", "adapters")
# A run may not have saved yet, and a token classifier is a sound adapter, though not one for llmctl.
_NOT_FAULTS = ("no_weights", "classifier")


@dataclass(frozen=True)
class Run:
    """A training run that was found on disk, with the adapter that stands for it."""

    folder: Path
    adapter: Path  # Its final save, or else its last checkpoint.
    saved: float  # When the adapter's weights, or else its folder, were last changed.


def newest_first(pairs: Iterable[tuple[Path, Path]]) -> list[Run]:
    """Turns pairs of a run's folder and its adapter into records, the latest save first and each adapter once."""
    runs = {}
    for folder, adapter in pairs:
        with suppress(OSError):  # A trainer may have just deleted the checkpoint.
            saved_at = (find.weights_file(adapter) or adapter).stat().st_mtime
            runs[os.path.realpath(adapter)] = Run(folder, adapter, saved_at)
    return sorted(runs.values(), key=lambda run: run.saved, reverse=True)


def nearby_runs() -> list[Run]:
    """Returns the runs in the working folder, its subfolders and below the usual output folders, the newest first."""
    in_output_folders = [run for name in OUTPUT_FOLDERS for run in find.runs_under(Path(name))]
    return newest_first([*find.runs_under(Path(), depth=1), *in_output_folders])


def why_unfinished(adapter: Path) -> str | None:
    """Returns a phrase that says why an adapter's training or its last save seems unfinished, or None if it ended."""
    if not find.weights_file(adapter):
        return "no weights yet"
    if find.is_checkpoint(adapter) and is_cut_off(adapter):
        return "its last checkpoint is cut off"
    progress = read_progress(adapter)
    if progress.step is None and find.is_checkpoint(adapter):
        # trainer_state.json is the last file of a checkpoint to be written, and this checkpoint lacks it. That is
        # telling if the checkpoint before has one, and there were steps still to go.
        last_two = find.checkpoints(find.run_of(adapter))[-2:]
        if not all(read_progress(checkpoint).finished for checkpoint in last_two):
            return "its last checkpoint is incomplete"
    return None if progress.finished else f"step {progress.step} of {progress.max_steps}"


def run_by_id(name: str) -> Path:
    """Returns the folder of the run with this id, which is the name of its folder anywhere below the working folder.

    Raises LlmctlError if no run has that name, or several do.
    """
    folders = [folder for folder, _ in find.runs_under(Path())]
    matches = [folder for folder in folders if folder.name == name]
    if len(matches) > 1:
        message = f"{len(matches)} adapters are named {name}."
        raise LlmctlError(message, f"Give its path: {' or '.join(map(str, matches[:3]))}.", code="several_adapters")
    if not matches:
        similar_names = difflib.get_close_matches(name, [folder.name for folder in folders if len(folder.parts) > 1])
        raise not_found("adapter", name, "`llmctl adapters` lists the adapters here.", similar_names)
    return matches[0]


def list_adapters(root: Path) -> list[dict[str, Any]]:
    """Returns a row of JSON values for each run under `root`, the newest first, even if it is unfinished or broken.

    Only configs and headers are read. A row's id is the name of the run's folder if that is enough to find it from the
    working folder, and otherwise its path.
    """
    if not os.path.isdir(root):
        raise not_found("folder", str(root), "Name a folder that holds training runs.")
    is_outside_working_folder = os.path.isabs(shown(root))
    short_ids = {} if is_outside_working_folder else _short_ids()
    rows = []
    for run in newest_first(find.runs_under(root)):
        path = shown(run.folder)
        rows.append(_describe_run(run, short_ids.get(path, path)))
    return rows


def _short_ids() -> dict[str, str]:
    """Maps the path of each run below the working folder to its folder's name, where that name is unambiguous.

    A name is ambiguous if another run has it, or if it is also a path from the working folder.
    """
    folders = [folder for folder, _ in find.runs_under(Path())]
    name_counts = Counter(folder.name for folder in folders)
    return {
        shown(folder): folder.name
        for folder in folders
        if folder.name and name_counts[folder.name] == 1 and not os.path.exists(folder.name)
    }


def _describe_run(run: Run, run_id: str) -> dict[str, Any]:
    """Returns one run's row for `llmctl adapters`: its base, method, time and state, with the cause of a bad state."""
    result = read_adapter(run_id, run.adapter, quick=True)
    recorded = recorded_config(run.adapter)
    record = read_record(run.adapter, recorded)

    faults = [problem for problem in result.problems if problem.severity == "error" and problem.code not in _NOT_FAULTS]
    detail = faults[0].message if faults else why_unfinished(run.adapter)
    if faults:
        state = "broken"
    elif detail:
        state = "unfinished"
    else:
        state = "finished"

    base = recorded_base(recorded)
    if not base and record.base:
        base = record.base.value
    task_type = recorded.get("task_type")
    return {
        "id": run_id,
        "path": os.path.abspath(run.adapter),
        "base": base,
        "peft_type": result.adapter.config.get("peft_type"),
        "method": method_of(result.adapter, record),
        "task_type": task_type if isinstance(task_type, str) else None,
        "time": datetime.fromtimestamp(run.saved).astimezone().isoformat(timespec="seconds"),
        "state": state,
        "detail": detail,
    }


def recorded_base(recorded: dict[str, Any]) -> str | None:
    """Returns the base model's id or path as the values of an adapter_config.json give it, or None if they do not."""
    base = recorded.get("base_model_name_or_path")
    if "lora_parameters" in recorded:  # mlx-lm wrote this config, and has its own name for the setting.
        base = recorded.get("model") or base
    return base if isinstance(base, str) and base.strip() else None


def method_of(adapter: Adapter, record: TrainingRecord) -> str | None:
    """Returns the name that people use for an adapter's training method: "qlora", "dora", "ia3" and so on.

    If the record does not say whether the base was quantised, the names of the base and of the run decide.
    """
    config = adapter.config
    if config.get("peft_type") != "LORA":
        return config.get("peft_type", "").lower() or None
    if record.precision:
        was_quantised = record.precision.value.quant != "none"
    else:
        has_4bit_base = names.unquantised_id(str(config.get("base_model_name_or_path")))
        was_quantised = bool(has_4bit_base or find.quantised_word(adapter.path))
    if config.get("use_dora"):
        return "qdora" if was_quantised else "dora"
    if was_quantised:
        return "qlora"
    return "rslora" if config.get("use_rslora") else "lora"
