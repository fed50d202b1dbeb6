"""The adapters under a folder."""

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


@dataclass(frozen=True)
class Run:
    folder: Path
    adapter: Path
    saved: float  # When its weights, or else its config, were written.


def newest_first(found: Iterable[tuple[Path, Path]]) -> list[Run]:
    runs = {}
    for folder, adapter in found:
        with suppress(OSError):  # A trainer has just deleted it.
            saved = (find.weights_file(adapter) or adapter).stat().st_mtime
            runs[os.path.realpath(adapter)] = Run(folder, adapter, saved)
    return sorted(runs.values(), key=lambda run: run.saved, reverse=True)


def nearby_runs() -> list[Run]:
    """The runs in the working folder, and below the folders that trainers write to."""
    deeper = [run for name in OUTPUT_FOLDERS for run in find.runs_under(Path(name))]
    return newest_first([*find.runs_under(Path(), depth=1), *deeper])


def why_unfinished(adapter: Path) -> str | None:
    """Returns what shows that training, or its last save, has not ended; None if nothing does."""
    if not find.weights_file(adapter):
        return "no weights yet"
    if find.is_checkpoint(adapter) and is_cut_off(adapter):
        return "its last checkpoint is cut off"
    progress = read_progress(adapter)
    if progress.step is None and find.is_checkpoint(adapter):
        # The state is the last file of a checkpoint to be written.
        others = (read_progress(other) for other in find.checkpoints(find.run_of(adapter))[-2:])
        if not all(other.finished for other in others):
            return "its last checkpoint is incomplete"
    return None if progress.finished else f"step {progress.step} of {progress.max_steps}"


def run_by_id(name: str) -> Path:
    """An id is the name of a run's folder anywhere below the working folder."""
    folders = [folder for folder, _ in find.runs_under(Path())]
    matches = [folder for folder in folders if folder.name == name]
    if len(matches) > 1:
        message = f"{len(matches)} adapters are named {name}."
        raise LlmctlError(message, f"Give its path: {' or '.join(map(str, matches[:3]))}.", code="several_adapters")
    if not matches:
        close = difflib.get_close_matches(name, [folder.name for folder in folders if len(folder.parts) > 1])
        raise not_found("adapter", name, "`llmctl adapters` lists the adapters here.", close)
    return matches[0]


def list_adapters(root: Path) -> list[dict[str, Any]]:
    """Rows of JSON values, newest first, whatever their state. Only configs and headers are read."""
    if not os.path.isdir(root):
        raise not_found("folder", str(root), "Name a folder that holds training runs.")
    here = list(find.runs_under(Path())) if not os.path.isabs(shown(root)) else []
    counts = Counter(folder.name for folder, _ in here)
    short = {shown(folder): folder.name for folder, _ in here if counts[folder.name] == 1}
    rows = []
    for run in newest_first(find.runs_under(root)):
        name = short.get(shown(run.folder))
        rows.append(_row(run, name if name and not os.path.exists(name) else shown(run.folder)))
    return rows


def _row(run: Run, name: str) -> dict[str, Any]:
    reading, recorded = read_adapter(name, run.adapter, quick=True), recorded_config(run.adapter)
    record = read_record(run.adapter, recorded)
    unfinished = why_unfinished(run.adapter)
    fault = next((p.message for p in reading.problems if p.severity == "error" and p.code not in _NOT_FAULTS), None)
    base = recorded_base(recorded) or (record.base and record.base.value)
    return {
        "id": name,
        "path": os.path.abspath(run.adapter),
        "base": base,
        "peft_type": reading.adapter.config.get("peft_type"),
        "method": method_of(reading.adapter, record),
        "task_type": recorded.get("task_type") if isinstance(recorded.get("task_type"), str) else None,
        "time": datetime.fromtimestamp(run.saved).astimezone().isoformat(timespec="seconds"),
        "state": "broken" if fault else "unfinished" if unfinished else "finished",
        "detail": fault or unfinished,
    }


_NOT_FAULTS = ("no_weights", "classifier")  # A classifier is a sound adapter, though not one for llmctl.


def recorded_base(recorded: dict[str, Any]) -> str | None:
    base = recorded.get("base_model_name_or_path")
    if "lora_parameters" in recorded:
        base = recorded.get("model") or base
    return base if isinstance(base, str) and base.strip() else None


def method_of(adapter: Adapter, record: TrainingRecord) -> str | None:
    """The name that people use: "qlora", "dora", "ia3" and so on."""
    config = adapter.config
    if config.get("peft_type") != "LORA":
        return config.get("peft_type", "").lower() or None
    by_name = names.float_twin(str(config.get("base_model_name_or_path"))) or find.quantised_word(adapter.path)
    quantised = record.precision.value.quant != "none" if record.precision else by_name
    method = "dora" if config.get("use_dora") else "lora"
    return f"q{method}" if quantised else "rslora" if method == "lora" and config.get("use_rslora") else method
