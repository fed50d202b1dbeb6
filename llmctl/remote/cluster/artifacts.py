"""What a worker needs of this machine's files: the adapters, and a tokenizer or template that was named."""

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
from llmctl.planning.restoring import locate_earlier
from llmctl.prompts import formats
from llmctl.settings import REMOTE_FIELDS, Settings
from llmctl.settings.intent import with_intent

_FOLDERS_KEPT = 4  # A run's name can say that it was trained in 4 bits.


@dataclass
class Artifacts:
    """Files by relative path, and settings that refer to them. The base is not among them."""

    settings: Settings
    adapters: dict[str, str] = field(default_factory=dict)  # Paths by name.
    paths: dict[str, str] = field(default_factory=dict)  # By the name of a setting.
    files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def pack(cls, plan: Plan, settings: Settings) -> "Artifacts":
        base = plan.base
        # An id alone would lose the revision or the hub that the adapter records.
        is_recorded = base.hub and not plan.settings.model and (base.revision or base.hub != "huggingface")
        model = None if is_recorded else base.resolved
        local = replace(settings, model=model, trained_with=(), **dict.fromkeys(REMOTE_FIELDS))  # type: ignore[arg-type]
        artifacts = cls(with_intent(local, origin=None))
        for number, adapter in enumerate(plan.adapters):
            artifacts.adapters[adapter.name] = artifacts._add(str(number), adapter.path, _adapter_files(adapter.path))
            if adapter.format != "minimind":
                artifacts._add_record(plan.models[adapter.name].record, adapter, f"{number}-earlier")
        if plan.models[BASE].record.facts():
            artifacts.files[SAVED_RECORD] = saved.encode(replace(plan.models[BASE].record, rows=None))
        if settings.tokenizer and (path := as_path(settings.tokenizer)).exists():
            artifacts.paths["tokenizer"] = artifacts._add("tokenizer", path, _small_files(find.folder_of(path)))
        if not formats.find(settings.template) and settings.template != "auto":  # noqa: SIM102
            if (path := as_path(settings.template)).exists():
                artifacts.paths["template"] = artifacts._add("template", path, _small_files(path) or [path])
        return artifacts

    def unpack(self, folder: Path) -> Settings:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        adapters = tuple(f"{name}={folder / path}" for name, path in self.adapters.items())
        paths = {name: str(folder / path) for name, path in self.paths.items()}
        trained_with = (str(folder / SAVED_RECORD),) if SAVED_RECORD in self.files else ()
        return replace(self.settings, adapters=adapters, trained_with=trained_with, **paths)  # type: ignore[arg-type]

    def _add_record(self, record: TrainingRecord, adapter: Adapter, prefix: str) -> None:
        """The config and the rows stay here. What they showed travels as llmctl.json, with any earlier adapters."""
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
        """Returns where `named` is in the artifacts."""
        above = Path(os.path.abspath(named)).parents[:_FOLDERS_KEPT][-1]

        def place(path: Path) -> str:
            return f"{prefix}/{Path(os.path.abspath(path)).relative_to(above).as_posix()}"

        self.files |= {place(file): file.read_bytes() for file in files}
        return place(named)


def _adapter_files(path: Path) -> list[Path]:
    """No optimizer states, checkpoints or merged weights; from the folder above, only a trainer's records."""
    if path.suffix == ".pth":
        return [path]
    folder = Path(os.path.abspath(find.folder_of(path)))
    records = [place / name for place in (folder, folder.parent) for name in SIDE_FILE_NAMES]
    files = (find.weights_file(path), *_small_files(folder), *records, *companion_files(path))
    return [file for file in files if file and file.is_file()]


def _small_files(folder: Path) -> list[Path]:
    files = [*children(folder), *children(folder / "additional_chat_templates")]
    return [file for file in files if file.suffix in SMALL_FILES and file.is_file()]
