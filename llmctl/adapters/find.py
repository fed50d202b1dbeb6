"""Finds the folder, or the MiniMind file, that holds an adapter, and the run and checkpoints around it.

A run is the output folder of one training. It may hold a final save at its top, and checkpoints in subfolders.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from llmctl.bases.names import ADAPTER_WEIGHTS
from llmctl.bases.weights import has_weights
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.wording import some
from llmctl.files.folders import FolderWalk, children, shown

CONFIG = "adapter_config.json"
MLX_SNAPSHOT = re.compile(r"\d+_adapters\.safetensors")  # mlx-lm's checkpoints are files, named by their step.
_COUNT = r"(?:checkpoint|ckpt|epoch|(?:global_)?step|iter)[-_=]?"
# Matches checkpoint-30, epoch_1_step_200, checkpoint-epoch-2 and OpenRLHF's global_step30_hf.
_CHECKPOINT = re.compile(rf"(?:{_COUNT}(?:\d+[-_]?)?){{0,2}}{_COUNT}\d+(?:_hf)?")
# Where trainers put the adapter inside a checkpoint's folder, if not at its top.
_INNER_FOLDERS = (
    Path("actor/lora_adapter"),  # verl.
    Path("policy/lora_adapter"),
    Path("policy/weights/model"),  # NeMo RL.
    Path("model"),  # NeMo AutoModel.
    Path("lora_adapter"),
    Path("adapter_model"),  # The QLoRA script, and callbacks copied from it.
    Path("adapter"),
)
_MINIMIND_LORA = re.compile(r"lora_.+_\d+(_moe)?\.pth")
_PISSA_CONVERTED = "pissa_converted"  # LLaMA-Factory's copy of a PiSSA adapter that leaves the base alone.
SWIFT_CONVERTED = Path("converted/default")  # ms-swift's such copy, in each checkpoint.
_SWIFT_VERSION = re.compile(r"v(\d+)-\d{8}-\d{6}")  # ms-swift numbers the tries of one run.
_SWIFT_LINKS = ("last-checkpoint", "last", "best")  # Links to checkpoints, which copying turns into folders.
REFERENCE = "ref"  # TRL's frozen copy of the adapter that preference training started from.
# Trainers keep these copies of an adapter only to convert it to a plain LoRA.
_CONVERSION_FOLDERS = "initial_model|(pissa|corda|astra|olora)_(init|backup|converted)"
_SKIPPED = re.compile(rf"\..*|node_modules|__pycache__|site-packages|{_CONVERSION_FOLDERS}")
_LOCATE_DEPTH = 3  # How many levels below a named folder `locate` looks for runs.


def weights_file(path: Path) -> Path | None:
    """Returns the file of weights in an adapter's folder, or None if there is none. A file is returned as it is.

    An unfinished mlx-lm run may have only snapshots, of which the last is taken.
    """
    if os.path.isfile(path):
        return path
    for name in ADAPTER_WEIGHTS:
        if os.path.isfile(path / name):
            return path / name
    snapshots = _mlx_snapshots(path)
    return snapshots[-1] if snapshots else None


def folder_of(path: Path) -> Path:
    """Returns an adapter's folder: the path itself, or its parent if the adapter is a single file."""
    return path.parent if os.path.isfile(path) else path


def is_checkpoint(path: Path) -> bool:
    """Returns whether an adapter is a checkpoint and not a final save, going by the name of its folder or file."""
    return bool(_CHECKPOINT.fullmatch(step_folder(path).name) or MLX_SNAPSHOT.fullmatch(path.name))


def step_folder(path: Path) -> Path:
    """Returns the checkpoint's folder that holds this adapter in a subfolder, or else the path itself.

    For verl's global_step_30/actor/lora_adapter, that is global_step_30.
    """
    for inner in _INNER_FOLDERS:
        depth = len(inner.parts)
        if path.parts[-depth:] != inner.parts:
            continue
        outer = path.parents[depth - 1]
        if _CHECKPOINT.fullmatch(outer.name):
            is_a_run_itself = bool(checkpoints(path))
            return path if is_a_run_itself else outer
    return path


def _adapter_in_checkpoint(folder: Path) -> Path | None:
    """Returns where a checkpoint keeps its adapter's weights: in `folder` itself, or in a trainer's subfolder.

    Returns None if `folder` is not named as a checkpoint, or holds no weights.
    """
    if not _CHECKPOINT.fullmatch(folder.name) or not os.path.isdir(folder):
        return None
    places = (folder / inner for inner in (Path(), *_INNER_FOLDERS))
    return next((place for place in places if weights_file(place) and is_checkpoint(place)), None)


def run_of(path: Path) -> Path:
    """Returns the absolute folder of the training run that an adapter belongs to.

    That is the folder above a checkpoint, a link to a checkpoint or a converted copy. A final save is its own run.
    """
    path = Path(os.path.abspath(path))
    if path.parts[-2:] == SWIFT_CONVERTED.parts:
        return run_of(path.parents[1])
    is_inside_run = is_checkpoint(path) or path.name == _PISSA_CONVERTED or _is_swift_link(path)
    return step_folder(path).parent if is_inside_run else path


def without_version(run: Path) -> Path:
    """Returns the output folder that the trainer was given: the run's, or its parent if ms-swift added v0-DATE-TIME."""
    return run.parent if _SWIFT_VERSION.fullmatch(run.name) else run


def _is_swift_link(path: Path) -> bool:
    """Returns whether a folder is ms-swift's "last" or "best": a link to a checkpoint beside it, or a copy."""
    return path.name in _SWIFT_LINKS and os.path.isfile(path / "args.json") and bool(checkpoints(path.parent))


def _belongs_to_run(path: Path) -> bool:
    """Returns whether a subfolder of a run is a checkpoint or a copy of the run's adapter, and so no run of its own."""
    return is_checkpoint(path) or _is_swift_link(path) or path.name in (REFERENCE, SWIFT_CONVERTED.parts[0])


def quantised_word(path: Path) -> str | None:
    """Returns the word in the name of an adapter's run, such as "qlora", that suggests training on a 4-bit base.

    If the run has a generic name such as "final", the name of the folder above it is searched too.
    """
    run = run_of(path)
    has_generic_name = re.fullmatch(r"v\d+-.*|final.*|best|last|adapter", run.name)
    names = f"{run.name}/{run.parent.name}" if has_generic_name else run.name
    match = re.search(r"qlora|(?<!\d)4[-_]?bit", names, re.I)
    return match[0] if match else None


def checkpoints(run: Path) -> list[Path]:
    """Returns the adapters of a run's checkpoints in step order. Those of mlx-lm are files, and all others folders.

    A checkpoint that has no weights is left out.
    """
    adapters = filter(None, map(_adapter_in_checkpoint, children(run)))
    return sorted(adapters, key=_checkpoint_numbers) or _mlx_snapshots(run)


def _checkpoint_numbers(checkpoint: Path) -> list[int]:
    """Returns the numbers in a checkpoint's name: its step, or its epoch and then its step."""
    return [int(number) for number in re.findall(r"\d+", step_folder(checkpoint).name)]


def _mlx_snapshots(folder: Path) -> list[Path]:
    """Returns mlx-lm's checkpoint files in a folder. Their steps are padded with zeros, so they come in step order."""
    return [child for child in children(folder) if MLX_SNAPSHOT.fullmatch(child.name)]


def adapter_of(run: Path) -> Path | None:
    """Returns the adapter that stands for a run: its final save, or else its last checkpoint.

    If `run` is itself a checkpoint, the adapter inside it is returned. If there are no weights yet, the result is `run`
    if it has a config, and otherwise None.
    """
    if weights_file(run):
        return run
    if inner := _adapter_in_checkpoint(run):
        return inner
    if run_checkpoints := checkpoints(run):
        return run_checkpoints[-1]
    return run if os.path.isfile(run / CONFIG) else None


def runs_under(root: Path, depth: int = limits.SCAN_DEPTH) -> Iterator[tuple[Path, Path]]:
    """Yields each run at or below `root` together with its adapter, the shallowest first.

    The search goes `depth` levels down, and visits no folder twice. A MiniMind LoRA's file is both run and adapter.
    """
    if not os.path.isdir(root):
        return
    walk = FolderWalk([root], limits.SCANNED_FOLDERS)
    for folder, level in walk:
        adapter = adapter_of(folder)
        if adapter:
            yield folder, adapter
            # Links such as "best" and "LATEST" lead to these folders, and would show as runs of their own.
            walk.skip([adapter, *map(step_folder, checkpoints(folder))])
        if level >= depth:
            continue
        for child in children(folder):
            if _MINIMIND_LORA.fullmatch(child.name) and child.is_file():
                yield child, child
            elif _is_worth_searching(child) and not (adapter and _belongs_to_run(child)):
                walk.add(child, level + 1)


def _is_worth_searching(path: Path) -> bool:
    """Returns whether a path is a folder that may hold runs.

    Hidden folders, installed packages, Python environments and the copies kept for converting an adapter are not.
    """
    if _SKIPPED.fullmatch(path.name) or not os.path.isdir(path):
        return False
    return not os.path.exists(path / "pyvenv.cfg") and not os.path.exists(path / "conda-meta")


def locate(path: Path) -> Path:
    """Returns the one adapter that the user means by an existing path. Raises LlmctlError if there is none, or several.

    The path may be an adapter, a file in an adapter's folder, a run, or a folder with one run somewhere below it.
    """
    if path.is_file():
        if path.suffix == ".pth" or MLX_SNAPSHOT.fullmatch(path.name):
            return path
        if path.suffix == ".gguf" or not adapter_of(path.parent):
            raise _no_adapter_error(path)
        path = path.parent
    if weights_file(path / _PISSA_CONVERTED):
        return path / _PISSA_CONVERTED
    adapter_here = adapter_of(path)
    if adapter_here and weights_file(adapter_here):
        return adapter_here

    below = {run: adapter for run, adapter in runs_under(path, depth=_LOCATE_DEPTH) if run != path}
    with_weights = {run: adapter for run, adapter in below.items() if weights_file(adapter)}
    if latest := latest_swift_version(list(with_weights)):
        return with_weights[latest]
    if len(with_weights) > 1:
        message = f"{path} holds {len(with_weights)} adapters: {some(map(shown, with_weights))}."
        raise LlmctlError(message, "Name one; `llmctl adapters` lists them.", code="several_adapters")
    # An adapter that has no weights yet is the last resort. Reading it tells the user what is missing.
    for adapter in (*with_weights.values(), adapter_here, *below.values()):
        if adapter:
            return adapter
    raise _no_adapter_error(path)


def latest_swift_version(runs: list[Path]) -> Path | None:
    """Returns the run with the highest number, if all the runs are ms-swift's numbered tries in one output folder."""
    versions = {run: int(match[1]) for run in runs if (match := _SWIFT_VERSION.fullmatch(run.name))}
    parents = {run.parent for run in runs}
    if len(versions) != len(runs) or len(parents) != 1:
        return None
    return max(runs, key=lambda run: versions[run])


def _no_adapter_error(path: Path) -> LlmctlError:
    """Returns the error for a path that holds no adapter. It says so if the path is a GGUF file or a full model."""
    if path.suffix == ".gguf":
        return LlmctlError(f"{path} is a GGUF file.", "Name the folder that the trainer saved.", code="not_an_adapter")
    if has_weights(folder_of(path)):
        message = f"{folder_of(path)} is a full model, not an adapter."
        return LlmctlError(message, "Run it with --model.", code="full_model")
    message = f"There is no adapter in {path}: it has no {CONFIG} and no checkpoints."
    return LlmctlError(message, "`llmctl adapters` lists the adapters under a folder.", code="not_an_adapter")
