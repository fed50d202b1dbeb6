"""llmctl.json, which keeps an adapter's record in its folder. It holds facts of training, and never an option."""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

from llmctl.adapters import find
from llmctl.adapters.trainer_log import end_digest
from llmctl.core import limits
from llmctl.core.errors import LlmctlError, Problem, RequestError
from llmctl.core.facts import SAVED_RECORD, Fact, Status
from llmctl.core.precision import Precision
from llmctl.core.request import Sampling
from llmctl.core.training import LossSettings, Resize, RopeScaling, RowFile, Split, TrainingRecord
from llmctl.files.folders import read_json, replacing, shown

VERSION = 1
_LONGEST_SIDE = math.isqrt(limits.IMAGE_PIXELS)
_COPY = "copy_of_runs_file"  # Marks the copy in a checkpoint, which is for when that is taken out of its run.
_ROW_FACTS = ("rows", "validation")
_OPTIONAL_IN_RESIZE = ("max_side", "side", "ignores_exif", "drops_alpha")  # Written only where they are set.
_WRITE_AGAIN = "Mend it, or delete it and run `llmctl inspect-adapter --save` again."

Check = Callable[[Any], bool]


def _is(*kinds: type) -> Check:
    return lambda value: type(value) in kinds


def _is_up_to(most: int) -> Check:
    return lambda value: type(value) is int and 0 < value <= most


def _or_null(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _values_of(check: Check) -> Check:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _object(*required: str, **fields: Check) -> Check:
    def check(value: Any) -> bool:
        has_keys = isinstance(value, dict) and set(required) <= value.keys() <= fields.keys()
        return has_keys and all(fields[name](item) for name, item in value.items())

    return check


def _is_sampling(value: Any) -> bool:
    try:
        Sampling(**value)
    except (TypeError, RequestError):
        return False
    return True


_TEXT, _MAYBE_TEXT, _MAYBE_SWITCH = _is(str), _or_null(_is(str)), _or_null(_is(bool))
_WORDS = _values_of(_MAYBE_TEXT)
TEMPLATE_FIELDS: dict[str, Check] = {
    **dict.fromkeys(("template", "jinja", "tool_format", "response_prefix"), _MAYBE_TEXT),
    "saved_template": _is(bool),
    "last_answer_only": _is(bool),
    "empty_thought": _MAYBE_SWITCH,
    "instruction_format": _or_null(_values_of(_TEXT)),
    "template_args": _is(dict),
    "stop_tokens": _list_of(_TEXT),
}
_SPLIT = _object(
    "part",
    "test_size",
    part=lambda value: value in ("train", "test"),
    test_size=lambda value: type(value) in (int, float) and 0 < value < 2**63,
    seed=_or_null(lambda value: type(value) is int and value >= 0),
    shuffle=_is(bool),
)
_ROWS = _list_of(
    _object(
        "name",
        name=_TEXT,
        path=_MAYBE_TEXT,
        columns=_WORDS,
        tags=_WORDS,
        notes_thinking=_is(bool),
        split=_or_null(_SPLIT),
    )
)
_VALUES: dict[str, Check] = {
    **dict.fromkeys(("trainer", "base", "revision"), _TEXT),
    "hub": lambda value: value in ("huggingface", "modelscope"),
    "precision": _object(
        "quant",
        quant=lambda value: value in ("nf4", "fp4", "int8", "none"),
        double_quant=_is(bool),
        skip_modules=_or_null(_list_of(_TEXT)),
    ),
    "template": _object(**TEMPLATE_FIELDS),
    "thinking": _MAYBE_SWITCH,
    "system": _MAYBE_TEXT,
    "rope": _or_null(_object("parameters", parameters=_is(dict), length=_or_null(_is(int)))),
    "earlier": _list_of(_TEXT),
    "resize": _object(
        **dict.fromkeys(("min_pixels", "min_side"), _or_null(_is_up_to(limits.IMAGE_PIXELS))),
        max_pixels=_or_null(_is_up_to(2**63)),
        size=_or_null(lambda value: _list_of(_is_up_to(_LONGEST_SIDE))(value) and len(value) in (1, 2)),
        filter=lambda value: value in ("bilinear", "bicubic", "lanczos"),
        options=_object(do_pan_and_scan=_is(bool), crop_to_patches=_is(bool)),
        qwen_bounds=_values_of(_is_up_to(2**63)),
        max_side=_or_null(_is_up_to(2**63)),
        side=lambda value: value in ("width", "height", "longer", "shorter"),
        ignores_exif=_is(bool),
        drops_alpha=_is(bool),
    ),
    "sampling": _is_sampling,
    "rows": _ROWS,
    "validation": _ROWS,
    "loss": _object(
        tokens=lambda value: value in ("all", "answers", None),
        eval_batch_size=_or_null(_is_up_to(2**63)),
        max_length=_or_null(_is_up_to(2**63)),
        packing=_MAYBE_SWITCH,
    ),
}


def read_saved(adapter: Path) -> tuple[TrainingRecord, TrainingRecord]:
    """What the adapter's folder keeps, and then its run's: what holds for these weights, and what is out of date."""
    own = Path(os.path.abspath(find.folder_of(adapter)))
    current, outdated = TrainingRecord(), TrainingRecord()
    run_file = find.run_of(own) / SAVED_RECORD
    for file in dict.fromkeys([own / SAVED_RECORD, run_file]):
        if not os.path.lexists(file):
            continue
        values = read_json(file)
        if values.get(_COPY) and os.path.lexists(run_file) and file != run_file:  # The run's may have been edited.
            continue
        record = from_json(values, file)
        if _is_current(values.get("weights"), file.parent):
            current = current.over(record)
        else:
            message = f"The weights have changed since {shown(file)} was saved, so it may be of an earlier training."
            fix = "Check it with `llmctl inspect-adapter`, and --save again."
            outdated = outdated.over(record).over(
                TrainingRecord(problems=(Problem("warning", "outdated_record", message, fix),))
            )
    return current, outdated


def from_json(values: Mapping[str, Any], file: Path) -> TrainingRecord:
    version, facts = values.get("version"), values.get("facts")
    if type(version) is int and version > VERSION:
        message = f"{shown(file)} is of version {version}, and this llmctl reads version {VERSION}."
        raise LlmctlError(message, "Install a newer llmctl, from where this one came.", code="newer_record")
    if version != VERSION or not isinstance(facts, dict):
        raise LlmctlError(f'{shown(file)} needs "version": 1 and "facts".', _WRITE_AGAIN, code="bad_record")
    known = {name: _fact(name, entry, file) for name, entry in facts.items() if name in _VALUES}
    unused = [*(values.keys() - {"version", "facts", "weights", _COPY}), *(facts.keys() - known.keys())]
    message = f"{shown(file)} holds {', '.join(sorted(unused))}, which is no fact of training and is not used."
    return TrainingRecord(**known, problems=(Problem("warning", "unknown_facts", message),) if unused else ())


def from_facts(facts: Mapping[str, Any]) -> TrainingRecord:
    """Returns the record that `to_json` was given, for facts that were kept somewhere else than in this file."""
    record = from_json({"version": VERSION, "facts": facts}, Path(SAVED_RECORD).absolute())
    return TrainingRecord(**{name: replace(fact, saved=False) for name, fact in record.facts().items()})  # type: ignore[arg-type]


def _fact(name: str, entry: Any, file: Path) -> Fact[Any]:
    is_fact = _object("value", value=_VALUES[name], status=lambda status: status in get_args(Status), source=_TEXT)
    if not is_fact(entry):
        raise LlmctlError(f'"{name}" in {shown(file)} is not as llmctl writes it.', _WRITE_AGAIN, code="bad_record")
    value = entry["value"]
    if name == "precision":
        value = Precision(**_with_tuples(value))
    elif name == "template":
        value = _with_tuples(value)
    elif name == "rope" and value:
        value = RopeScaling(**value)
    elif name == "resize":
        value = Resize(**_with_tuples(value))
    elif name == "earlier":
        value = tuple(str(_found(path, file.parent) or path) for path in value)
    elif name in _ROW_FACTS:
        value = tuple(_rows(rows, file.parent) for rows in value)
    elif name == "sampling":
        value = Sampling(**value)
    elif name == "loss":
        value = LossSettings(**value)
    return Fact(value, entry.get("status", "given"), entry.get("source", SAVED_RECORD), saved=True)


def _rows(values: dict[str, Any], folder: Path) -> RowFile:
    split = Split(**values["split"]) if values.get("split") else None
    return replace(RowFile(**values), path=_found(values.get("path"), folder), split=split)


def _with_tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def _found(path: str | None, folder: Path) -> Path | None:
    place = Path(os.path.normpath(folder / path)) if path else None
    return place if place and os.path.exists(place) else None


def to_json(record: TrainingRecord, folder: Path | None = None) -> dict[str, Any]:
    """Each fact as JSON values. Paths are relative to `folder`, so that a project can move as a whole."""

    def written(path: Path | str) -> str:
        is_relatable = folder and os.path.isabs(path) and Path(path).anchor == folder.anchor
        return Path(os.path.relpath(path, folder)).as_posix() if is_relatable else str(path)

    def plain_rows(rows: RowFile) -> dict[str, Any]:
        values = asdict(rows) | {"path": rows.path and written(rows.path)}
        if rows.split is None:
            del values["split"]
        return values

    def plain_resize(resize: Resize) -> dict[str, Any]:
        unset = [name for name in _OPTIONAL_IN_RESIZE if getattr(resize, name) == getattr(Resize(), name)]
        return {name: value for name, value in asdict(resize).items() if name not in unset}

    def plain(name: str, value: Any) -> Any:
        if name == "precision":
            return {field: getattr(value, field) for field in ("quant", "double_quant", "skip_modules")}
        if name in _ROW_FACTS:
            return [plain_rows(rows) for rows in value]
        if name == "sampling":
            return value.given()
        if name == "earlier":
            return [written(path) for path in value]
        if name == "resize":
            return plain_resize(value)
        return asdict(value) if isinstance(value, RopeScaling | LossSettings) else value

    facts = {
        name: {"value": plain(name, fact.value), "status": fact.status, "source": fact.source}
        for name, fact in record.facts().items()
    }
    return json.loads(json.dumps(facts, default=str))  # YAML has dates, which a template's variables may hold.


def is_storable(record: TrainingRecord) -> bool:
    """Whether every value is of the kind that this file holds."""
    return all(_VALUES[name](fact["value"]) for name, fact in to_json(record).items())


def encode(
    record: TrainingRecord, folder: Path | None = None, adapter: Path | None = None, *, is_copy: bool = False
) -> bytes:
    """Returns the file for `folder`. With an adapter, it also notes which weights it was saved for."""
    values: dict[str, Any] = {"version": VERSION}
    if is_copy:
        values[_COPY] = True
    if folder and adapter and (weights := find.weights_file(adapter)):
        file = Path(os.path.relpath(weights, folder)).as_posix()
        values["weights"] = {"file": file, "end_sha256": end_digest(weights)}
    values["facts"] = to_json(record, folder)
    return (json.dumps(values, ensure_ascii=False, indent=2) + "\n").encode(errors="backslashreplace")


def save(record: TrainingRecord, folder: Path, adapter: Path) -> Path:
    """Writes the record into a folder, and a copy into each checkpoint there that has no file of its own."""
    _write(folder / SAVED_RECORD, encode(record, folder, adapter))
    for checkpoint in filter(Path.is_dir, find.checkpoints(folder)):
        if not has_own_file(checkpoint):
            _write(checkpoint / SAVED_RECORD, encode(record, checkpoint, checkpoint, is_copy=True))
    return folder / SAVED_RECORD


def has_own_file(folder: Path) -> bool:
    """Whether a record was saved for this very folder. A copy of its run's does not count."""
    file = folder / SAVED_RECORD
    try:
        return not read_json(file).get(_COPY)
    except LlmctlError:
        return os.path.lexists(file)


def _write(file: Path, content: bytes) -> None:
    """Writes a file whole or not at all."""
    try:
        with replacing(file) as stream:
            stream.write(content)
    except OSError as error:
        raise LlmctlError(f"Cannot write {shown(file)}: {error.strerror}.", code="unwritable") from error


def _is_current(weights: Any, folder: Path) -> bool:
    """Whether the weights are still those that a file was saved for. Deleted ones say nothing: trainers do that."""
    file = folder / str(weights.get("file")) if isinstance(weights, dict) else None
    return not file or not os.path.isfile(file) or end_digest(file) == weights.get("end_sha256")
