"""The one base under all the adapters."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.listing import recorded_base
from llmctl.adapters.read import read_adapter, recorded_config
from llmctl.bases import names
from llmctl.bases.base import Base
from llmctl.bases.config import float_original
from llmctl.bases.identity import same_weights
from llmctl.bases.resolve import Resolved, minimind_base, resolve_given, resolve_recorded
from llmctl.bases.weights import has_weights
from llmctl.core.errors import LlmctlError, Problem, as_problem
from llmctl.core.training import TrainingRecord


@dataclass
class AdapterFiles:
    """An adapter with all that its folder says."""

    adapter: Adapter
    recorded: dict[str, Any]  # adapter_config.json as written.
    record: TrainingRecord
    problems: list[Problem]  # Of its config and weights.

    @classmethod
    def read(cls, name: str, path: Path, record: TrainingRecord) -> "AdapterFiles":
        reading = read_adapter(name, path.absolute())
        return cls(reading.adapter, recorded_config(path), record, reading.problems)

    @property
    def base(self) -> str | None:
        return recorded_base(self.recorded) or (self.record.base.value if self.record.base else None)


def choose_base(model: str | None, sources: Sequence[AdapterFiles]) -> tuple[Base, str, list[Problem]]:
    first = next((source for source in sources if source.base), sources[0] if sources else None)
    recorded = first.base if first else None
    try:
        if model:
            base, reason = resolve_given(model)
        else:
            base, reason = _resolve(first) if first else (Base(), "unknown")
    except LlmctlError as error:
        return Base(recorded=recorded), "unknown", [as_problem(error)]
    base = replace(base, recorded=recorded, suggestion=base.suggestion or float_original(base))
    if not base.resolved:
        is_legible = first and first.adapter.format != "unknown"
        return base, reason, [_missing(base)] if is_legible else []
    others = [source for source in sources if model or source is not first]
    return base, reason, [problem for source in others for problem in check_same_base(source, base, given=bool(model))]


def _resolve(source: AdapterFiles) -> Resolved:
    """adapter_config.json first; where its base is not to be found, the trainer's side files."""
    if source.adapter.format == "minimind":
        return minimind_base(source.adapter.path)
    record, folder = source.record, find.folder_of(source.adapter.path)
    hub = record.hub.value if record.hub else "huggingface"
    revision = source.recorded.get("revision")
    if not isinstance(revision, str) or revision == "unsloth":  # Unsloth's mark.
        revision = record.revision.value if record.revision and record.revision.value != "main" else None
    texts = dict.fromkeys(text for text in (recorded_base(source.recorded), record.base and record.base.value) if text)
    tries = [resolve_recorded(text, folder, revision or None, hub) for text in texts]
    if record.base and record.base.source == "--model":  # Saved, in order to overrule the others.
        tries.insert(0, (resolve_recorded(record.base.value, folder)[0], record.base.reason))
    ranked = sorted(tries, key=lambda found: (not found[0].resolved, not found[0].suggestion))
    return ranked[0] if ranked else (Base(), "the adapter's files do not name it")


def _missing(base: Base) -> Problem:
    fix = "Name it with --model FOLDER_OR_ID."
    if not base.recorded:
        return Problem("error", "no_base", "The adapter's files do not say which base it was trained on.", fix)
    if base.suggestion:
        fix = f"Going by its name, try --model {base.suggestion} (a guess)."
    return Problem("error", "base_not_found", f"The base, recorded as {base.recorded}, is not on this machine.", fix)


def is_own_base(source: AdapterFiles, base: Base) -> bool:
    """Whether the adapter's files name this base, as far as they name any."""
    return _was_trained_on(source, base, [base.resolved or ""])


def _was_trained_on(source: AdapterFiles, base: Base, base_names: list[str]) -> bool:
    """The weights tell, if the adapter's own base is on this machine too. Otherwise only the names can."""
    if not source.base:
        return True
    own, _ = _resolve(source)
    if own.folder and base.folder and (is_same := same_weights(own.folder, base.folder)) is not None:
        return is_same
    own_names = filter(None, (source.base, own.resolved))
    return any(names.same_model(one, other) for one in own_names for other in base_names)


def check_config_base(source: AdapterFiles) -> list[Problem]:
    """A config that names another base is of another training, or was edited since."""
    written, fact = recorded_base(source.recorded), source.record.base
    if not written or not fact or fact.status != "given" or fact.saved or names.same_model(written, fact.value):
        return []
    message = f"{fact.source} trains on {fact.value}, but {source.adapter.name} was trained on {written}."
    return [Problem("warning", "other_config", message, "Check that it is the config of this training.")]


def check_same_base(source: AdapterFiles, base: Base, *, given: bool) -> list[Problem]:
    """Refuses an adapter that was trained on another base. If the user has `given` this base, it only warns."""
    name, own = source.adapter.name, os.path.realpath(find.folder_of(source.adapter.path))
    if base.folder and has_weights(base.folder):
        folder = Path(os.path.realpath(base.folder))
        if str(folder) == own or (folder.name == "merged" and folder.parent.samefile(find.run_of(Path(own)))):
            message = f"{base.resolved} already has {name} merged into it, which would apply it twice."
            return [Problem("error", "merged_base", message, "Leave out either --adapter or --model.")]
    base_names = [base.resolved or ""]
    if base.recorded and not given:  # The base was found by that name.
        base_names.append(base.recorded)
    if _was_trained_on(source, base, base_names):
        return []
    if given:
        message = f"{name} was trained on {source.base}, but runs on {base.resolved}."
        fix = "Unless they are the same model, it will not behave as trained."
        return [Problem("warning", "other_base", message, fix)]
    message = f"{name} was trained on {source.base}, and the base here is {base.resolved}."
    fix = f"Run it by itself. To put it on this base all the same, start with --model {base.resolved}."
    return [Problem("error", "other_base", message, fix)]
