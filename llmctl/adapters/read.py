"""An adapter's files as an Adapter, with whatever is wrong with them."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llmctl.adapters import checks, convert, find, keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.peft_config import clean_config, format_of, rewriting_init
from llmctl.adapters.second_file import second_files, with_second_files
from llmctl.adapters.trainers import unsloth
from llmctl.bases.names import ADAPTER_WEIGHTS
from llmctl.core.errors import LlmctlError, Problem, as_problem, has_errors
from llmctl.files.folders import check_is_data, read_json, shown, unreadable
from llmctl.files.tensors import Tensor, open_tensors

_EMPTY_PICKLE_BYTES = 1400  # torch saves an empty dict in less, and any LoRA in more.
_CUT_OFF = ("empty_file", "truncated")


@dataclass
class Reading:
    """A broken adapter keeps as much of its config and tensors as could be read."""

    adapter: Adapter
    problems: list[Problem] = field(default_factory=list)


def recorded_config(path: Path) -> dict[str, Any]:
    """adapter_config.json as the trainer wrote it; empty if there is none to read."""
    try:
        return {} if path.suffix == ".pth" else read_json(_config_file(path))
    except (LlmctlError, OSError):
        return {}


def _config_file(path: Path) -> Path:
    own = find.folder_of(path) / find.CONFIG
    return own if own.exists() or not find.is_checkpoint(path) else find.step_folder(path).parent / find.CONFIG


def read_adapter(name: str, path: Path, *, quick: bool = False) -> Reading:
    """`quick` reads only the config and a safetensors header."""
    reading = Reading(Adapter(name=name, path=path, format="unknown", config={}, tensors={}, digest=""))
    try:
        _read(reading, quick)
    except LlmctlError as error:
        reading.problems.append(as_problem(error))
    except OSError as error:
        reading.problems.append(as_problem(unreadable(Path(error.filename or path), error)))
    if has_errors(reading.problems) and not os.path.exists(path):  # Trainers delete old checkpoints at any moment.
        message = f"{shown(path)} was deleted while it was being read."
        reading.problems = [Problem("error", "unreadable", message, "Try again, or name a later checkpoint.")]
    reading.problems = [_with_way_out(problem, path) for problem in reading.problems]
    return reading


def _read(reading: Reading, quick: bool) -> None:
    path = reading.adapter.path
    native = path.suffix == ".pth" and path.is_file()
    if not native and not _config_file(path).exists():
        message = f"{path} has weights but no {find.CONFIG}, which holds their scale and base."
        raise LlmctlError(message, "Copy it from the training run.", code="no_config")
    recorded = {} if native else read_json(_config_file(path))
    kind = "minimind" if native else format_of(recorded)
    reading.adapter = replace(reading.adapter, format=kind)
    saved = None
    try:
        saved = _open_weights(path, quick)
    except LlmctlError as error:  # The config is still worth showing.
        reading.problems.append(as_problem(error))
    if kind == "peft":
        config = {name: value for name, value in recorded.items() if name not in unsloth.MARKS}
        config, tensors = convert.from_tinker(config, keys.normalise(saved or {}))
    else:
        config, tensors = convert.from_minimind(saved or {}) if native else convert.from_mlx(recorded, saved or {})
    config, problems = clean_config(config, tensors)
    if not quick and (plain := _as_plain_lora(path, config, tensors)):
        message = (
            f"The {rewriting_init(config)} adapter is run as a plain LoRA of twice the rank, using its saved start."
        )
        tensors = plain[1]
        config, problems = clean_config(plain[0], tensors)
        problems.append(Problem("note", "converted", message))
    if quick and _plain_lora_files(path):
        problems = [problem for problem in problems if problem.code != "needs_conversion"]
    reading.problems += problems
    reading.adapter = replace(reading.adapter, config=config, tensors=tensors)
    if tensors and kind == "peft":
        if config["peft_type"] == "LORA":
            tensors, problems = unsloth.in_pefts_layout(recorded, config, tensors)
            reading.problems += problems
        tensors = with_second_files(path, tensors, quick=quick)
        reading.adapter = replace(reading.adapter, tensors=tensors)
    if saved is not None:
        reading.problems += checks.check_shapes(config, tensors)
    if tensors and not quick:
        digest, problems = checks.scan_values(config, tensors)
        reading.problems += problems
        reading.adapter = replace(reading.adapter, digest=digest)


def _as_plain_lora(path: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> convert.Converted | None:
    """Possible where the run kept the adapter as it was before training, as in pissa_init, or a converted copy."""
    init = rewriting_init(config)
    if init in (None, "loftq") or not tensors:
        return None
    if converted := find.weights_file(path / find.SWIFT_CONVERTED):
        plain = read_json(converted.with_name(find.CONFIG)) | {"init_lora_weights": True}
        return plain, keys.normalise(open_tensors(converted))
    start = _start_of(path, init)
    return convert.without_initial(config, tensors, keys.normalise(open_tensors(start))) if start else None


def _start_of(path: Path, init: str | None) -> Path | None:
    starts = (find.weights_file(find.run_of(path) / name) for name in (f"{init}_init", "initial_model"))
    return next(filter(None, starts), None)


def companion_files(path: Path) -> list[Path]:
    """Returns the files of weights that reading an adapter needs, besides its own."""
    return [*_plain_lora_files(path), *second_files(path)]


def _plain_lora_files(path: Path) -> list[Path]:
    """The files outside an adapter's own that make a plain LoRA of it."""
    if not (init := rewriting_init(recorded_config(path))):
        return []
    converted = find.weights_file(path / find.SWIFT_CONVERTED)
    files = [converted, converted.with_name(find.CONFIG)] if converted else [_start_of(path, init)]
    return [file for file in files if file]


def _open_weights(path: Path, quick: bool) -> dict[str, Tensor] | None:
    file = find.weights_file(path)
    if not file:
        message = f"{path} has a config but no weights ({ADAPTER_WEIGHTS[0]})."
        raise LlmctlError(message, "Wait for training to save, or copy the file here.", code="no_weights")
    if quick and file.suffix != ".safetensors":
        check_is_data(file)
        return {} if file.stat().st_size < _EMPTY_PICKLE_BYTES else None
    return open_tensors(file)


def is_cut_off(path: Path) -> bool:
    """Whether the weights end early, as they do while they are saved and after a trainer was killed."""
    try:
        _open_weights(path, quick=True)
    except LlmctlError as error:
        return error.code in _CUT_OFF
    except OSError:
        return False
    return False


def _with_way_out(problem: Problem, path: Path) -> Problem:
    """Point from a bad save to the latest checkpoint whose header is sound."""
    if problem.code not in (*_CUT_OFF, "empty_weights", "ungathered"):
        return problem
    for other in reversed(find.checkpoints(find.run_of(path))):
        try:
            tensors = _open_weights(other, quick=True)
            is_other = not other.samefile(path)
        except (LlmctlError, OSError):
            continue
        if is_other and (tensors is None or not checks.check_shapes({"peft_type": ""}, tensors)):
            return replace(problem, fix=f"Use the checkpoint {shown(other)}, which has weights.")
    return problem
