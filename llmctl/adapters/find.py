"""From what the user named to the folder, or MiniMind file, that holds an adapter."""

import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from llmctl.bases.names import ADAPTER_WEIGHTS
from llmctl.bases.weights import has_weights
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.wording import some
from llmctl.files.folders import children, shown

CONFIG = "adapter_config.json"
MLX_SNAPSHOT = re.compile(r"\d+_adapters\.safetensors")
_COUNT = r"(?:checkpoint|ckpt|epoch|(?:global_)?step|iter)[-_=]?"
# Such as checkpoint-30, epoch_1_step_200, checkpoint-epoch-2 and OpenRLHF's global_step30_hf.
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
_CONVERTED = "pissa_converted"  # LLaMA-Factory's copy of a PiSSA adapter that leaves the base alone.
SWIFT_CONVERTED = Path("converted/default")  # ms-swift's, in each checkpoint.
_VERSION = re.compile(r"v(\d+)-\d{8}-\d{6}")  # ms-swift numbers the tries of one run.
_LINKS = ("last-checkpoint", "last", "best")  # ms-swift's links to checkpoints, which copying turns into folders.
REFERENCE = "ref"  # TRL's frozen copy of the adapter that preference training started from.
_STARTS = "initial_model|(pissa|corda|astra|olora)_(init|backup|converted)"  # Kept to convert an adapter with.
_SKIPPED = re.compile(rf"\..*|node_modules|__pycache__|site-packages|{_STARTS}")


def weights_file(path: Path) -> Path | None:
    """The weights of an adapter's folder. An unfinished mlx-lm run may have only snapshots."""
    if os.path.isfile(path):
        return path
    named = [path / name for name in ADAPTER_WEIGHTS if os.path.isfile(path / name)]
    return named[0] if named else next(reversed(_snapshots(path)), None)


def folder_of(path: Path) -> Path:
    return path.parent if os.path.isfile(path) else path


def is_checkpoint(path: Path) -> bool:
    return bool(_CHECKPOINT.fullmatch(step_folder(path).name) or MLX_SNAPSHOT.fullmatch(path.name))


def step_folder(path: Path) -> Path:
    """Returns the checkpoint's folder that holds this adapter in a subfolder, or else the path itself."""
    for inner in _INNER_FOLDERS:
        depth = len(inner.parts)
        if path.parts[-depth:] == inner.parts and _CHECKPOINT.fullmatch(path.parents[depth - 1].name):
            return path if checkpoints(path) else path.parents[depth - 1]
    return path


def _adapter_in(folder: Path) -> Path | None:
    """Returns the folder with the weights, if this is a checkpoint's folder that has any."""
    if not _CHECKPOINT.fullmatch(folder.name) or not os.path.isdir(folder):
        return None
    places = (folder / inner for inner in (Path(), *_INNER_FOLDERS))
    return next((place for place in places if weights_file(place) and is_checkpoint(place)), None)


def run_of(path: Path) -> Path:
    """The folder of the training run that an adapter belongs to."""
    path = Path(os.path.abspath(path))
    if path.parts[-2:] == SWIFT_CONVERTED.parts:
        return run_of(path.parents[1])
    is_in_run = is_checkpoint(path) or path.name == _CONVERTED or _is_link(path)
    return step_folder(path).parent if is_in_run else path


def without_version(run: Path) -> Path:
    """The output folder that the trainer was given."""
    return run.parent if _VERSION.fullmatch(run.name) else run


def _is_link(path: Path) -> bool:
    return path.name in _LINKS and os.path.isfile(path / "args.json") and bool(checkpoints(path.parent))


def _is_part(path: Path) -> bool:
    """Whether a folder in an adapter's or a run's belongs to it, and is no run of its own."""
    return is_checkpoint(path) or _is_link(path) or path.name in (REFERENCE, SWIFT_CONVERTED.parts[0])


def quantised_word(path: Path) -> str | None:
    """The word in a run's name, such as "qlora", that suggests training on a 4-bit base."""
    run = run_of(path)
    is_inner = re.fullmatch(r"v\d+-.*|final.*|best|last|adapter", run.name)
    word = re.search(r"qlora|(?<!\d)4[-_]?bit", f"{run.name}/{run.parent.name if is_inner else ''}", re.I)
    return word[0] if word else None


def checkpoints(run: Path) -> list[Path]:
    """A run's checkpoints that have weights, in step order."""
    saved = filter(None, map(_adapter_in, children(run)))
    return sorted(saved, key=_counts) or _snapshots(run)


def _counts(checkpoint: Path) -> list[int]:
    """Returns the numbers in a checkpoint's name: its step, or its epoch and then its step."""
    return [int(number) for number in re.findall(r"\d+", step_folder(checkpoint).name)]


def _snapshots(folder: Path) -> list[Path]:
    return [child for child in children(folder) if MLX_SNAPSHOT.fullmatch(child.name)]


def adapter_of(run: Path) -> Path | None:
    """The final save, else the last checkpoint, else a config that has no weights yet."""
    if weights_file(run):
        return run
    if inner := _adapter_in(run):
        return inner
    if saved := checkpoints(run):
        return saved[-1]
    return run if os.path.isfile(run / CONFIG) else None


def runs_under(root: Path, depth: int = limits.SCAN_DEPTH) -> Iterator[tuple[Path, Path]]:
    """Each run at or below `root` with its adapter, the shallowest first. A MiniMind LoRA's file is both."""
    queue = deque([(root, 0)] if os.path.isdir(root) else [])
    seen: set[str] = set()
    while queue and len(seen) < limits.SCANNED_FOLDERS:
        folder, level = queue.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        if adapter := adapter_of(folder):
            yield folder, adapter
            # Hides links such as "best" and "LATEST".
            seen.update(os.path.realpath(step_folder(saved)) for saved in checkpoints(folder))
            seen.add(os.path.realpath(adapter))
        if level < depth:
            entries = children(folder)
            yield from ((file, file) for file in entries if _MINIMIND_LORA.fullmatch(file.name) and file.is_file())
            inner = [child for child in entries if _is_searched(child)]
            queue.extend((child, level + 1) for child in inner if not (adapter and _is_part(child)))


def _is_searched(path: Path) -> bool:
    if _SKIPPED.fullmatch(path.name) or not os.path.isdir(path):
        return False
    return not os.path.exists(path / "pyvenv.cfg") and not os.path.exists(path / "conda-meta")


def locate(path: Path) -> Path:
    """The one adapter at or below an existing path."""
    if path.is_file():
        if path.suffix == ".pth" or MLX_SNAPSHOT.fullmatch(path.name):
            return path
        if path.suffix == ".gguf" or not adapter_of(path.parent):
            raise _no_adapter(path)
        path = path.parent
    if weights_file(path / _CONVERTED):
        return path / _CONVERTED
    own = adapter_of(path)
    if own and weights_file(own):
        return own
    nested = {run: adapter for run, adapter in runs_under(path, depth=3) if run != path}
    usable = {run: adapter for run, adapter in nested.items() if weights_file(adapter)}
    versions = {run: int(match[1]) for run in usable if (match := _VERSION.fullmatch(run.name))}
    if usable and len(versions) == len(usable) and len({run.parent for run in usable}) == 1:
        return usable[max(versions, key=versions.__getitem__)]
    if len(usable) > 1:
        message = f"{path} holds {len(usable)} adapters: {some(map(shown, usable))}."
        raise LlmctlError(message, "Name one; `llmctl adapters` lists them.", code="several_adapters")
    if found := next(iter(usable.values()), own) or next(iter(nested.values()), None):
        return found
    raise _no_adapter(path)


def _no_adapter(path: Path) -> LlmctlError:
    if path.suffix == ".gguf":
        return LlmctlError(f"{path} is a GGUF file.", "Name the folder that the trainer saved.", code="not_an_adapter")
    if has_weights(folder_of(path)):
        message = f"{folder_of(path)} is a full model, not an adapter."
        return LlmctlError(message, "Run it with --model.", code="full_model")
    message = f"There is no adapter in {path}: it has no {CONFIG} and no checkpoints."
    return LlmctlError(message, "`llmctl adapters` lists the adapters under a folder.", code="not_an_adapter")
