"""Chooses the one base that all the adapters of a load share, and checks that each was trained on it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llmctl.adapters import find
from llmctl.adapters.listing import recorded_base
from llmctl.bases import names
from llmctl.bases.base import Base
from llmctl.bases.identity import same_weights
from llmctl.bases.resolve import minimind_base, resolve_given, resolve_recorded
from llmctl.bases.weights import has_weights
from llmctl.core.errors import LlmctlError, Problem, as_problem
from llmctl.planning.adapter_files import AdapterFiles
from llmctl.planning.findings import Findings


def choose_base(model_option: str | None, adapters: Sequence[AdapterFiles], findings: Findings) -> Base:
    """Returns the base to load: the one that --model names, or else the one that the adapters' files name.

    Adds a problem if that base cannot be found, or if an adapter was trained on another.
    """
    deciding = _deciding_adapter(adapters)
    recorded_name = deciding.base_name if deciding else None
    try:
        if model_option:
            base, reason = resolve_given(model_option)
        elif deciding:
            base, reason = _find_trained_base(deciding)
        else:
            base = Base()
            reason = "unknown"
    except LlmctlError as error:
        findings.explain("base", "unknown")
        findings.add(as_problem(error))
        return Base(recorded=recorded_name)

    findings.explain("base", reason)
    base = replace(base, recorded=recorded_name)
    if not base.resolved:
        if deciding and deciding.adapter.format != "unknown":  # An unreadable adapter has its own error already.
            findings.add(_missing_base_error(base))
        return base
    for files in adapters:
        if model_option or files is not deciding:
            findings.add(*check_same_base(files, base, is_base_given=bool(model_option)))
    return base


def _deciding_adapter(adapters: Sequence[AdapterFiles]) -> AdapterFiles | None:
    """Returns the adapter whose base is loaded when no --model is given: the first that names one, else the first."""
    for files in adapters:
        if files.base_name:
            return files
    return adapters[0] if adapters else None


def _find_trained_base(files: AdapterFiles) -> tuple[Base, str]:
    """Looks for the base that an adapter was trained on. Returns it, and the reason to show the user.

    The names are tried in this order: a --model that was saved in llmctl.json, adapter_config.json, the trainer's other
    files. The first that is found wins. If none is, the result has no `resolved`, but may have a `suggestion`.
    """
    if files.adapter.format == "minimind":
        return minimind_base(files.adapter.path)
    record = files.record
    folder = find.folder_of(files.adapter.path)
    hub = record.hub.value if record.hub else "huggingface"
    base_names = [recorded_base(files.written_config), record.base.value if record.base else None]
    candidates = [
        resolve_recorded(name, folder, _trained_revision(files), hub) for name in dict.fromkeys(base_names) if name
    ]
    if record.base and record.base.source == "--model":
        saved_base, _ = resolve_recorded(record.base.value, folder)
        candidates.insert(0, (saved_base, record.base.reason))
    if not candidates:
        return Base(), "the adapter's files do not name it"
    resolved_first = sorted(candidates, key=lambda candidate: (not candidate[0].resolved, not candidate[0].suggestion))
    return resolved_first[0]


def _trained_revision(files: AdapterFiles) -> str | None:
    """Returns the Hub revision of the base that an adapter was trained on, or None for the default revision."""
    written = files.written_config.get("revision")
    if isinstance(written, str) and written != "unsloth":  # Unsloth writes its own name there, as a mark.
        return written or None
    recorded = files.record.revision
    if recorded and recorded.value != "main":
        return recorded.value or None
    return None


def _missing_base_error(base: Base) -> Problem:
    """Returns the error for a base that the adapter's files do not name, or that is not where they say."""
    fix = "Name it with --model FOLDER_OR_ID."
    if not base.recorded:
        return Problem("error", "no_base", "The adapter's files do not say which base it was trained on.", fix)
    if base.suggestion:
        fix = f"Going by its name, try --model {base.suggestion} (a guess)."
    return Problem("error", "base_not_found", f"The base, recorded as {base.recorded}, is not on this machine.", fix)


def was_trained_on(files: AdapterFiles, base: Base, also_known_as: str | None = None) -> bool:
    """Returns whether an adapter was trained on this base. An adapter that names no base is taken to have been.

    If the base that the adapter names is on this machine too, the two are compared by their weights. Otherwise they are
    compared by name, and `also_known_as` is a second name for `base`.
    """
    if not files.base_name:
        return True
    trained_base, _ = _find_trained_base(files)
    if trained_base.folder and base.folder:
        has_same_weights = same_weights(trained_base.folder, base.folder)
        if has_same_weights is not None:
            return has_same_weights
    trained_names = [name for name in (files.base_name, trained_base.resolved) if name]
    base_names = [base.resolved or ""]
    if also_known_as:
        base_names.append(also_known_as)
    return any(names.same_model(trained_name, base_name) for trained_name in trained_names for base_name in base_names)


def check_same_base(files: AdapterFiles, base: Base, *, is_base_given: bool) -> list[Problem]:
    """Returns an error if an adapter was trained on another base, or only a warning if the user chose this base.

    A base that has the adapter merged into it already is always an error.
    """
    name = files.adapter.name
    if _has_adapter_merged_in(base, files.adapter.path):
        message = f"{base.resolved} already has {name} merged into it, which would apply it twice."
        return [Problem("error", "merged_base", message, "Leave out either --adapter or --model.")]
    # A base that the user did not choose was found by the name that an adapter recorded, so that name is its own.
    if was_trained_on(files, base, also_known_as=None if is_base_given else base.recorded):
        return []
    if is_base_given:
        message = f"{name} was trained on {files.base_name}, but runs on {base.resolved}."
        fix = "Unless they are the same model, it will not behave as trained."
        return [Problem("warning", "other_base", message, fix)]
    message = f"{name} was trained on {files.base_name}, and the base here is {base.resolved}."
    fix = f"Run it by itself. To put it on this base all the same, start with --model {base.resolved}."
    return [Problem("error", "other_base", message, fix)]


def _has_adapter_merged_in(base: Base, adapter_path: Path) -> bool:
    """Returns whether the base's weights lie where trainers save a merged model: beside the adapter, or in merged/."""
    if not base.folder or not has_weights(base.folder):
        return False
    base_folder = Path(os.path.realpath(base.folder))
    adapter_folder = Path(os.path.realpath(find.folder_of(adapter_path)))
    if base_folder == adapter_folder:
        return True
    return base_folder.name == "merged" and base_folder.parent.samefile(find.run_of(adapter_folder))
