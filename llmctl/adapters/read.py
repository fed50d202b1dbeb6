"""Reads an adapter's files into an Adapter, and collects whatever is wrong with them."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llmctl.adapters import checks, convert, find, keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.head import split_head
from llmctl.adapters.peft_config import clean_config, format_of, rewriting_init
from llmctl.adapters.second_file import second_files, with_second_files
from llmctl.adapters.trainers import unsloth
from llmctl.bases.names import ADAPTER_WEIGHTS, VALUE_HEADS
from llmctl.core.errors import LlmctlError, Problem, as_problem, has_errors
from llmctl.files.folders import check_is_data, read_json, shown, unreadable
from llmctl.files.tensors import Tensor, open_tensors

_EMPTY_PICKLE_BYTES = 1400  # torch saves an empty dict in less, and any LoRA in more.
_HEAD_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_CUT_OFF_CODES = ("empty_file", "truncated")


@dataclass
class ReadResult:
    """An adapter and its problems. A broken adapter keeps as much of its config and tensors as could be read."""

    adapter: Adapter
    problems: list[Problem] = field(default_factory=list)


def recorded_config(path: Path) -> dict[str, Any]:
    """Returns an adapter's adapter_config.json as the trainer wrote it, or an empty dict if there is none to read."""
    try:
        return {} if path.suffix == ".pth" else read_json(_config_file(path))
    except (LlmctlError, OSError):
        return {}


def _config_file(path: Path) -> Path:
    """Returns the path of an adapter's adapter_config.json. A checkpoint that has none takes its run's."""
    in_own_folder = find.folder_of(path) / find.CONFIG
    if in_own_folder.exists() or not find.is_checkpoint(path):
        return in_own_folder
    return find.step_folder(path).parent / find.CONFIG


def read_adapter(name: str, path: Path, *, quick: bool = False) -> ReadResult:
    """Reads and checks the adapter at `path`. Faults in its files are not raised, but returned among the problems.

    `quick` reads only the config and a safetensors header, so the values are not checked and there is no digest.
    """
    result = ReadResult(Adapter(name=name, path=path, format="unknown", config={}, tensors={}, digest=""))
    try:
        _read_into(result, quick)
    except LlmctlError as error:
        result.problems.append(as_problem(error))
    except OSError as error:
        result.problems.append(as_problem(unreadable(Path(error.filename or path), error)))
    if has_errors(result.problems) and not os.path.exists(path):  # Trainers delete old checkpoints at any moment.
        message = f"{shown(path)} was deleted while it was being read."
        result.problems = [Problem("error", "unreadable", message, "Try again, or name a later checkpoint.")]
    result.problems = [_with_checkpoint_hint(problem, path) for problem in result.problems]
    return result


def _read_into(result: ReadResult, quick: bool) -> None:
    """Reads an adapter step by step into `result`, so that what was read is kept if a later step raises."""
    path = result.adapter.path
    file_format, recorded = _read_format_and_config(path)
    result.adapter = replace(result.adapter, format=file_format)

    saved_tensors = None
    try:
        saved_tensors = _open_weights(path, quick)
    except LlmctlError as error:  # The config is still worth showing.
        result.problems.append(as_problem(error))

    config, tensors = _to_peft_form(file_format, recorded, saved_tensors or {})
    if config.get("task_type") in _HEAD_TASKS or any(map(keys.HEAD_KEY.search, tensors)):
        try:
            config, tensors, head = split_head(config, tensors)
            result.adapter = replace(result.adapter, head=head)
        except LlmctlError as error:
            result.problems.append(as_problem(error))
    config, tensors, problems = _clean_and_convert(path, config, tensors, quick)
    result.problems += problems
    result.adapter = replace(result.adapter, config=config, tensors=tensors)

    if tensors and file_format == "peft":
        if config["peft_type"] == "LORA":
            tensors, problems = unsloth.in_pefts_layout(recorded, config, tensors)
            result.problems += problems
        tensors = with_second_files(path, tensors, quick=quick)
        result.adapter = replace(result.adapter, tensors=tensors)

    if saved_tensors is not None:
        result.problems += checks.check_shapes(config, tensors)
    if tensors and not quick:
        digest, problems = checks.scan_values(config, {**tensors, **result.adapter.head})
        result.problems += problems
        result.adapter = replace(result.adapter, digest=digest)


def _read_format_and_config(path: Path) -> tuple[str, dict[str, Any]]:
    """Returns an adapter's format ("peft", "mlx" or "minimind") and its adapter_config.json, which MiniMind lacks."""
    if path.suffix == ".pth" and path.is_file():
        return "minimind", {}
    file = _config_file(path)
    if not file.exists():
        message = f"{path} has weights but no {find.CONFIG}, which holds their scale and base."
        raise LlmctlError(message, "Copy it from the training run.", code="no_config")
    recorded = read_json(file)
    return format_of(recorded), recorded


def _to_peft_form(file_format: str, recorded: dict[str, Any], saved_tensors: dict[str, Tensor]) -> convert.Converted:
    """Returns an adapter's config and tensors as peft would have saved them, whichever library did."""
    if file_format == "minimind":
        return convert.from_minimind(saved_tensors)
    if file_format == "mlx":
        return convert.from_mlx(recorded, saved_tensors)
    config = {name: value for name, value in recorded.items() if name not in unsloth.MARKS}
    return convert.from_tinker(config, keys.normalise(saved_tensors))


def _clean_and_convert(
    path: Path, config: dict[str, Any], tensors: dict[str, Tensor], quick: bool
) -> tuple[dict[str, Any], dict[str, Tensor], list[Problem]]:
    """Returns a config that the installed peft accepts, the tensors for it, and the config's problems.

    An adapter that would rewrite its base, such as PiSSA, is converted to a plain LoRA if its run kept the files for
    that. A quick read does not convert, but leaves out the error that converting would cure.
    """
    config, problems = clean_config(config, tensors)
    if quick:
        if _plain_lora_files(path):
            problems = [problem for problem in problems if problem.code != "needs_conversion"]
    elif plain_lora := _as_plain_lora(path, config, tensors):
        init = rewriting_init(config)
        plain_config, tensors = plain_lora
        config, problems = clean_config(plain_config, tensors)
        message = f"The {init} adapter is run as a plain LoRA of twice the rank, using its saved start."
        problems.append(Problem("note", "converted", message))
    return config, tensors, problems


def _as_plain_lora(path: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> convert.Converted | None:
    """Returns a PiSSA-like adapter as a plain LoRA that leaves the base alone, or None if that cannot be done.

    It takes either ms-swift's converted copy, or the adapter as it was before training, which some runs keep.
    """
    init = rewriting_init(config)
    if init in (None, "loftq") or not tensors:  # LoftQ also quantises the base, which no LoRA can stand for.
        return None
    if converted_file := find.weights_file(path / find.SWIFT_CONVERTED):
        plain_config = read_json(converted_file.with_name(find.CONFIG)) | {"init_lora_weights": True}
        converted = keys.normalise(open_tensors(converted_file))
        return plain_config, {key: tensor for key, tensor in converted.items() if not keys.HEAD_KEY.search(key)}
    if initial_file := _initial_weights_file(path, init):
        return convert.without_initial(config, tensors, keys.normalise(open_tensors(initial_file)))
    return None


def _initial_weights_file(path: Path, init: str | None) -> Path | None:
    """Returns the file in which the run kept the adapter as it was before training, as in pissa_init/, or None."""
    run = find.run_of(path)
    return find.weights_file(run / f"{init}_init") or find.weights_file(run / "initial_model")


def companion_files(path: Path) -> list[Path]:
    """Returns the files that reading an adapter needs, besides its own config and weights."""
    value_heads = [file for name in VALUE_HEADS if (file := find.folder_of(path) / name).is_file()]
    return [*_plain_lora_files(path), *second_files(path), *value_heads]


def _plain_lora_files(path: Path) -> list[Path]:
    """Returns the files with which a PiSSA-like adapter is converted to a plain LoRA. Other adapters have none."""
    init = rewriting_init(recorded_config(path))
    if not init:
        return []
    if converted_file := find.weights_file(path / find.SWIFT_CONVERTED):
        return [converted_file, converted_file.with_name(find.CONFIG)]
    initial_file = _initial_weights_file(path, init)
    return [initial_file] if initial_file else []


def _open_weights(path: Path, quick: bool) -> dict[str, Tensor] | None:
    """Returns the tensors in an adapter's file of weights, unread. Raises LlmctlError if it is missing or damaged.

    Opening a pickle imports torch, so `quick` opens none: it returns {} for a pickle too small to hold a LoRA, and
    None, meaning unknown, for any other.
    """
    file = find.weights_file(path)
    if not file:
        message = f"{path} has a config but no weights ({ADAPTER_WEIGHTS[0]})."
        raise LlmctlError(message, "Wait for training to save, or copy the file here.", code="no_weights")
    if quick and file.suffix != ".safetensors":
        check_is_data(file)
        return {} if file.stat().st_size < _EMPTY_PICKLE_BYTES else None
    return open_tensors(file)


def is_cut_off(path: Path) -> bool:
    """Returns whether an adapter's weights file ends early, as it does during a save and after a trainer was killed."""
    try:
        _open_weights(path, quick=True)
    except LlmctlError as error:
        return error.code in _CUT_OFF_CODES
    except OSError:
        return False
    return False


def _with_checkpoint_hint(problem: Problem, path: Path) -> Problem:
    """Returns a problem about a bad save with a fix that names the run's latest checkpoint whose header is sound.

    Any other problem is returned as it is, and so is this one if the run has no such checkpoint.
    """
    if problem.code not in (*_CUT_OFF_CODES, "empty_weights", "ungathered"):
        return problem
    for checkpoint in reversed(find.checkpoints(find.run_of(path))):
        try:
            if checkpoint.samefile(path):
                continue
            tensors = _open_weights(checkpoint, quick=True)
        except (LlmctlError, OSError):
            continue
        is_unopened_pickle = tensors is None
        # With no method named, only the checks that hold for every method are made.
        if is_unopened_pickle or not checks.check_shapes({"peft_type": ""}, tensors or {}):
            return replace(problem, fix=f"Use the checkpoint {shown(checkpoint)}, which has weights.")
    return problem
