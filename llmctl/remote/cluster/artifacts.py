"""Packs what a worker needs of this machine's files: the adapters, and a tokenizer or template that was named."""

import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from llmctl.adapters import find, saved
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.read import companion_files
from llmctl.adapters.record import SIDE_FILE_NAMES
from llmctl.bases.hub import SMALL_FILES
from llmctl.core.errors import LlmctlError
from llmctl.core.facts import SAVED_RECORD
from llmctl.core.reporter import SILENT
from llmctl.core.request import BASE
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import as_path, children
from llmctl.plan import Plan
from llmctl.planning.stacking import locate_earlier
from llmctl.prompts import formats
from llmctl.settings import REMOTE_FIELDS, Settings
from llmctl.settings.intent import with_intent

# How many of the folders above an adapter keep their names. A run's name can say that it was trained in 4 bits.
_FOLDERS_KEPT = 4


@dataclass
class Artifacts:
    """Files by relative path, and settings that refer to them. The base is not among them."""

    settings: Settings
    adapters: dict[str, str] = field(default_factory=dict)  # Relative paths, by the adapter's name.
    paths: dict[str, str] = field(default_factory=dict)  # Relative paths, by the name of a setting.
    files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def pack(cls, plan: Plan, settings: Settings) -> "Artifacts":
        """Reads the files that a plan needs, and rewrites its settings for a worker."""
        base = plan.base
        # An id alone would lose the revision or the hub that the adapter records, so the worker reads that record.
        needs_record = base.hub and not plan.settings.model and (base.revision or base.hub != "huggingface")
        model = None if needs_record else base.resolved
        local = replace(settings, model=model, trained_with=(), **dict.fromkeys(REMOTE_FIELDS))  # type: ignore[arg-type]
        artifacts = cls(with_intent(local, origin=None))
        for number, adapter in enumerate(plan.adapters):
            artifacts.adapters[adapter.name] = artifacts._add(str(number), adapter.path, _adapter_files(adapter.path))
            if adapter.format != "minimind":
                artifacts._add_record(plan.models[adapter.name].record, adapter, f"{number}-earlier")
        if plan.models[BASE].record.facts():
            artifacts.files[SAVED_RECORD] = saved.encode(replace(plan.models[BASE].record, rows=None))
        artifacts._add_tokenizer_and_template(settings)
        return artifacts

    def unpack(self, folder: Path) -> Settings:
        """Writes the files under a worker's folder, and returns settings that name them there."""
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        adapters = tuple(f"{name}={folder / path}" for name, path in self.adapters.items())
        paths = {name: str(folder / path) for name, path in self.paths.items()}
        trained_with = (str(folder / SAVED_RECORD),) if SAVED_RECORD in self.files else ()
        return replace(self.settings, adapters=adapters, trained_with=trained_with, **paths)  # type: ignore[arg-type]

    def _add_tokenizer_and_template(self, settings: Settings) -> None:
        """Adds the files of --tokenizer and --template, where those name a path on this machine."""
        if settings.tokenizer and as_path(settings.tokenizer).exists():
            path = as_path(settings.tokenizer)
            self.paths["tokenizer"] = self._add("tokenizer", path, _small_files(find.folder_of(path)))
        is_built_in = settings.template == "auto" or formats.find(settings.template)
        if not is_built_in and as_path(settings.template).exists():
            path = as_path(settings.template)
            self.paths["template"] = self._add("template", path, _small_files(path) or [path])

    def _add_record(self, record: TrainingRecord, adapter: Adapter, prefix: str) -> None:
        """Adds an adapter's facts of training as its llmctl.json, and any earlier adapters that it is stacked on.

        The trainer's config and the rows, from which the facts came, stay on this machine.
        """
        place = self.adapters[adapter.name]
        folder = posixpath.dirname(place) if adapter.path.is_file() else place
        if record.earlier:
            with suppress(LlmctlError):  # Then they are merged into the base, or the plan has said what is wrong.
                paths = [locate_earlier(path, adapter, SILENT) for path in record.earlier.value]
                places = [self._add(f"{prefix}-{n}", path, _adapter_files(path)) for n, path in enumerate(paths)]
                relative = tuple(posixpath.relpath(place, folder) for place in places)
                record = replace(record, earlier=replace(record.earlier, value=relative))
        self.files[f"{folder}/{SAVED_RECORD}"] = saved.encode(replace(record, rows=None))

    def _add(self, prefix: str, named: Path, files: list[Path]) -> str:
        """Adds files under `prefix`, and returns the relative path that `named`, a file or their folder, has there."""
        above = Path(os.path.abspath(named)).parents[:_FOLDERS_KEPT][-1]

        def place(path: Path) -> str:
            return f"{prefix}/{Path(os.path.abspath(path)).relative_to(above).as_posix()}"

        self.files |= {place(file): file.read_bytes() for file in files}
        return place(named)


def _adapter_files(path: Path) -> list[Path]:
    """Returns the files that loading an adapter needs.

    Optimizer states, checkpoints and merged weights stay. From the folder above, only a trainer's records go.
    """
    if path.suffix == ".pth":
        return [path]
    folder = Path(os.path.abspath(find.folder_of(path)))
    records = [place / name for place in (folder, folder.parent) for name in SIDE_FILE_NAMES]
    files = (find.weights_file(path), *_small_files(folder), *records, *companion_files(path))
    return [file for file in files if file and file.is_file()]


def _small_files(folder: Path) -> list[Path]:
    """Returns a folder's configs, tokenizer files and templates."""
    files = [*children(folder), *children(folder / "additional_chat_templates")]
    return [file for file in files if file.suffix in SMALL_FILES and file.is_file()]
