"""Reads and writes llmctl.json, which keeps an adapter's record in its folder: facts of training, never an option."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from llmctl.adapters import find
from llmctl.adapters.trainer_log import end_digest
from llmctl.core.errors import LlmctlError, Problem, RequestError
from llmctl.core.facts import SAVED_RECORD, Fact
from llmctl.core.precision import Precision
from llmctl.core.request import Sampling
from llmctl.core.training import HeadInput, LossSettings, Resize, RopeScaling, RowFile, Split, TrainingRecord
from llmctl.files.folders import read_json, replacing, shown

VERSION = 1
_COPY_MARK = "copy_of_runs_file"  # Marks the copy in a checkpoint, which serves once that is taken out of its run.
_TOP_LEVEL_KEYS = {"version", "facts", "weights", _COPY_MARK}
_FACT_NAMES = {field.name for field in fields(TrainingRecord)} - {"problems"}
# These are written only where they are set.
_OPTIONAL_IN_RESIZE = ("max_side", "side", "ignores_exif", "drops_alpha", "keeps_mode", "scales_by_height")
_WRITE_AGAIN = "Mend it, or delete it and run `llmctl inspect-adapter --save` again."


def read_saved(adapter: Path) -> tuple[TrainingRecord, TrainingRecord]:
    """Reads the llmctl.json of an adapter's folder and that of its run, and returns the current and the outdated facts.

    A file is outdated if the weights that it was saved for have changed since; the second record then has a warning.
    Where both files give a fact, the adapter's own wins. Raises LlmctlError for a file that is damaged or too new.
    """
    folder = Path(os.path.abspath(find.folder_of(adapter)))
    run_file = find.run_of(folder) / SAVED_RECORD
    current = TrainingRecord()
    outdated = TrainingRecord()
    for file in dict.fromkeys([folder / SAVED_RECORD, run_file]):
        if not os.path.lexists(file):
            continue
        values = read_json(file)
        if values.get(_COPY_MARK) and file != run_file and os.path.lexists(run_file):
            continue  # The run's file may have been edited since this copy of it was made.
        record = from_json(values, file)
        if _are_weights_unchanged(values.get("weights"), file.parent):
            current = current.over(record)
        else:
            message = f"The weights have changed since {shown(file)} was saved, so it may be of an earlier training."
            fix = "Check it with `llmctl inspect-adapter`, and --save again."
            warning = TrainingRecord(problems=(Problem("warning", "outdated_record", message, fix),))
            outdated = outdated.over(record).over(warning)
    return current, outdated


def _are_weights_unchanged(weights: Any, folder: Path) -> bool:
    """Returns whether the weights file that an llmctl.json notes under "weights" still has the digest noted there.

    Weights that were deleted count as unchanged, since trainers delete old checkpoints.
    """
    if not isinstance(weights, dict):
        return True
    file = folder / str(weights.get("file"))
    return not os.path.isfile(file) or end_digest(file) == weights.get("end_sha256")


def from_json(values: Mapping[str, Any], file: Path) -> TrainingRecord:
    """Returns the record in a parsed llmctl.json, with a warning if the file holds anything that is no known fact.

    Raises LlmctlError for a file of another version, and one that names the fact for a value of the wrong shape.
    """
    version = values.get("version")
    entries = values.get("facts")
    if type(version) is int and version > VERSION:
        message = f"{shown(file)} is of version {version}, and this llmctl reads version {VERSION}."
        raise LlmctlError(message, "Install a newer llmctl, from where this one came.", code="newer_record")
    if version != VERSION or not isinstance(entries, dict):
        raise LlmctlError(f'{shown(file)} needs "version": 1 and "facts".', _WRITE_AGAIN, code="bad_record")

    facts: dict[str, Any] = {}
    for name, entry in entries.items():
        if name not in _FACT_NAMES:
            continue
        _check_fact(name, entry, file)
        facts[name] = replace(_fact_from_json(name, entry, file), saved=True)

    unused = sorted([*(values.keys() - _TOP_LEVEL_KEYS), *(entries.keys() - _FACT_NAMES)])
    if not unused:
        return TrainingRecord(**facts)
    message = f"{shown(file)} holds {', '.join(unused)}, which is no fact of training and is not used."
    return TrainingRecord(**facts, problems=(Problem("warning", "unknown_facts", message),))


def from_facts(entries: Mapping[str, Any], *, is_intact: bool = False) -> TrainingRecord:
    """Returns the record that `to_json` was given, for facts that were kept in llmctl's cache or a batch's record.

    Raises LlmctlError for a fact of the wrong shape. `is_intact` says that a checksum has shown the facts to be as
    they were written. They are then not checked again, which spares a warm start the import of the schema.
    """
    file = Path(SAVED_RECORD).absolute()  # Relative paths in the facts start from the working folder.
    facts: dict[str, Any] = {}
    for name in _FACT_NAMES:
        if name in entries:
            if not is_intact:
                _check_fact(name, entries[name], file)
            facts[name] = _fact_from_json(name, entries[name], file)
    return TrainingRecord(**facts)


def _check_fact(name: str, entry: Any, file: Path) -> None:
    """Raises LlmctlError if an entry of a file's "facts" lacks the shape that the fact of this name must have."""
    from llmctl.adapters.saved_schema import is_valid_fact

    if not is_valid_fact(name, entry):
        raise _bad_fact_error(name, file)


def _fact_from_json(name: str, entry: Any, file: Path) -> Fact[Any]:
    """Builds the Fact for one entry of a file's "facts". An entry with no status counts as given by the user."""
    try:
        value = _value_from_json(name, entry["value"], file.parent)
    except (AttributeError, KeyError, TypeError, RequestError) as error:
        raise _bad_fact_error(name, file) from error
    return Fact(value, entry.get("status", "given"), entry.get("source", SAVED_RECORD))


def _bad_fact_error(name: str, file: Path) -> LlmctlError:
    """Returns the error for a fact in `file` whose value has the wrong shape."""
    return LlmctlError(f'"{name}" in {shown(file)} is not as llmctl writes it.', _WRITE_AGAIN, code="bad_record")


def _value_from_json(name: str, value: Any, folder: Path) -> Any:
    """Turns the JSON value of the fact `name` into the type that TrainingRecord holds. Paths start from `folder`."""
    match name:
        case "precision":
            return Precision(**_lists_to_tuples(value))
        case "template":
            return _lists_to_tuples(value)
        case "rope" if value:
            return RopeScaling(**value)
        case "resize":
            return Resize(**_lists_to_tuples(value))
        case "earlier":  # An adapter that is not on this machine keeps its name, which may be a Hub id.
            return tuple(str(_existing_path(path, folder) or path) for path in value)
        case "rows" | "validation":
            return tuple(_row_file_from_json(row_file, folder) for row_file in value)
        case "sampling":
            return Sampling(**value)
        case "loss":
            return LossSettings(**value)
        case "head_input":
            return HeadInput(**value)
        case "labels":
            return tuple(value)
    return value


def _row_file_from_json(values: dict[str, Any], folder: Path) -> RowFile:
    """Builds a RowFile from its JSON object. Its path starts from `folder`, and is None if the file is not there."""
    split = Split(**values["split"]) if values.get("split") else None
    return replace(RowFile(**values), path=_existing_path(values.get("path"), folder), split=split)


def _lists_to_tuples(values: dict[str, Any]) -> dict[str, Any]:
    """Returns a JSON object with each list among its values made a tuple, as the record's frozen classes hold them."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def _existing_path(written: str | None, folder: Path) -> Path | None:
    """Returns a path that was written relative to `folder`, or None if nothing is there."""
    if not written:
        return None
    path = Path(os.path.normpath(folder / written))
    return path if os.path.exists(path) else None


def to_json(record: TrainingRecord, folder: Path | None = None) -> dict[str, Any]:
    """Returns each fact of a record as a JSON object of its value, status and source.

    With a `folder`, paths are written relative to it, so that a project can move as a whole.
    """
    entries = {
        name: {"value": _value_to_json(name, fact.value, folder), "status": fact.status, "source": fact.source}
        for name, fact in record.facts().items()
    }
    # The round trip makes lists of tuples, and text of YAML's dates, which a template's variables may hold.
    return json.loads(json.dumps(entries, default=str))


def _value_to_json(name: str, value: Any, folder: Path | None) -> Any:
    """Returns the value of the fact `name` in the form that llmctl.json holds, with paths relative to `folder`."""
    match name:
        case "precision":
            return {field: getattr(value, field) for field in ("quant", "double_quant", "skip_modules")}
        case "rows" | "validation":
            return [_row_file_to_json(row_file, folder) for row_file in value]
        case "sampling":
            return value.given()
        case "earlier":
            return [_relative_path(path, folder) for path in value]
        case "resize":
            unset = [field for field in _OPTIONAL_IN_RESIZE if getattr(value, field) == getattr(Resize(), field)]
            return {field: setting for field, setting in asdict(value).items() if field not in unset}
        case "rope" | "loss" | "head_input" if value:
            return asdict(value)
    return value


def _row_file_to_json(row_file: RowFile, folder: Path | None) -> dict[str, Any]:
    """Returns a RowFile as a JSON object, with its path relative to `folder`, and no "split" unless it has one."""
    values = asdict(row_file)
    values["path"] = _relative_path(row_file.path, folder) if row_file.path else None
    if row_file.split is None:
        del values["split"]
    return values


def _relative_path(path: Path | str, folder: Path | None) -> str:
    """Returns an absolute path relative to `folder`, with forward slashes.

    The path is left as it is if there is no folder, if it is not absolute, or if it is on another drive.
    """
    if folder and os.path.isabs(path) and Path(path).anchor == folder.anchor:
        return Path(os.path.relpath(path, folder)).as_posix()
    return str(path)


def is_storable(record: TrainingRecord) -> bool:
    """Returns whether every fact of a record has a value that llmctl.json could hold, and so be read back."""
    from llmctl.adapters.saved_schema import is_valid_fact

    return all(is_valid_fact(name, entry) for name, entry in to_json(record).items())


def encode(
    record: TrainingRecord, folder: Path | None = None, adapter: Path | None = None, *, is_copy: bool = False
) -> bytes:
    """Returns the bytes of an llmctl.json that holds `record` and is to lie in `folder`.

    With an `adapter`, the file notes which weights it was saved for. `is_copy` marks a checkpoint's copy of its run's.
    """
    values: dict[str, Any] = {"version": VERSION}
    if is_copy:
        values[_COPY_MARK] = True
    weights = find.weights_file(adapter) if adapter else None
    if folder and weights:
        file = Path(os.path.relpath(weights, folder)).as_posix()
        values["weights"] = {"file": file, "end_sha256": end_digest(weights)}
    values["facts"] = to_json(record, folder)
    return (json.dumps(values, ensure_ascii=False, indent=2) + "\n").encode(errors="backslashreplace")


def save(record: TrainingRecord, folder: Path, adapter: Path) -> Path:
    """Writes an adapter's record into a folder's llmctl.json, and returns that file's path.

    Each checkpoint in the folder gets a copy, unless a record was saved for that checkpoint itself.
    """
    _write(folder / SAVED_RECORD, encode(record, folder, adapter))
    for checkpoint in filter(Path.is_dir, find.checkpoints(folder)):
        if not has_own_file(checkpoint):
            _write(checkpoint / SAVED_RECORD, encode(record, checkpoint, checkpoint, is_copy=True))
    return folder / SAVED_RECORD


def has_own_file(folder: Path) -> bool:
    """Returns whether a folder has an llmctl.json that is no copy of its run's. A damaged file counts as its own."""
    file = folder / SAVED_RECORD
    try:
        return not read_json(file).get(_COPY_MARK)
    except LlmctlError:
        return os.path.lexists(file)


def _write(file: Path, content: bytes) -> None:
    """Writes a file whole or not at all. Raises LlmctlError that names the file if that fails."""
    try:
        with replacing(file) as stream:
            stream.write(content)
    except OSError as error:
        raise LlmctlError(f"Cannot write {shown(file)}: {error.strerror}.", code="unwritable") from error
