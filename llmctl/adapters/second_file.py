"""Reads the weights that were trained whole and saved beside a LoRA, in a second file that peft does not read."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from llmctl.adapters import find, keys
from llmctl.bases.names import SECOND_WEIGHTS, SWIFTS_TOWER
from llmctl.core.errors import LlmctlError
from llmctl.files.folders import check_is_data, children, read_json, shown
from llmctl.files.tensors import Tensor, open_tensors

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
# Files with these names are no second file:
# the adapter itself, whole or merged models, a trainer's state, and a value head, which text does not need.
_ACCOUNTED_FOR = re.compile(
    r"(\d+_)?adapter|((pytorch|hf|ft)[-_])?model|consolidated|merged|.*(optim|scheduler|scaler|state|args)|value_head"
)
# Both safetensors and torch's pickles start with their tensors' names, as plain text.
_HEADER_BYTES = 1 << 16
_MODEL_TENSOR_NAME = re.compile(
    rb"(?<![\w.])(base_model|model|language_model|visual|vision_\w+|\w*projector|lm_head)\.[\w.]*(weight|bias)"
)


def second_files(path: Path) -> list[Path]:
    """Returns the files beside an adapter that hold more of a model's weights, whether or not they can be applied."""
    if path.suffix == ".pth":
        return []
    files = [file for file in children(find.folder_of(path)) if file.suffix in _SUFFIXES]
    return [file for file in files if file.name in SECOND_WEIGHTS or _holds_more_weights(file)]


def _holds_more_weights(file: Path) -> bool:
    """Returns whether a file of an unfamiliar name holds a model's weights, going by the tensor names at its start.

    A file that mentions LoRA there is another adapter, and does not count.
    """
    if _ACCOUNTED_FOR.match(file.name):
        return False
    with suppress(OSError), file.open("rb") as stream:
        start = stream.read(_HEADER_BYTES)
        return bool(_MODEL_TENSOR_NAME.search(start)) and b"lora" not in start.lower()
    return False


def with_second_files(path: Path, tensors: Mapping[str, Tensor], *, quick: bool) -> dict[str, Tensor]:
    """Returns an adapter's tensors together with the weights that its trainer saved in a second file beside it.

    Raises LlmctlError if such a file is missing, or if there is one whose use is unknown. `quick` opens no pickle.
    """
    folder = find.folder_of(path)
    if lacks_tower(folder):
        message = f"ms-swift trained this adapter's vision tower too, but {shown(folder)} has no {SWIFTS_TOWER}."
        raise LlmctlError(message, "Copy that file from the checkpoint.", code="missing_weights_file")
    second_tensors: dict[str, Tensor] = {}
    for file in second_files(path):
        if file.name not in SECOND_WEIGHTS:
            message = f"{shown(file)} holds weights that are not in the adapter, and llmctl does not know their use."
            fix = (
                f"If training loaded them over the base's, rename the file to {_recognised_name(file)}. "
                "If they are no part of this adapter, move it to another folder."
            )
            raise LlmctlError(message, fix, code="unknown_weights_file")
        if quick and file.suffix != ".safetensors":
            check_is_data(file)
        else:
            second_tensors |= keys.normalise(open_tensors(file))
    return second_tensors | dict(tensors)


def _recognised_name(file: Path) -> str:
    """Returns the name under which llmctl would load this file of weights over the base's, given its format."""
    return SWIFTS_TOWER if file.suffix == ".safetensors" else "non_lora_trainables.bin"


def lacks_tower(folder: Path) -> bool:
    """Returns whether ms-swift's args.json says that the vision tower was trained, yet the tower's file is missing.

    That happens when only the adapter's usual files were copied from a checkpoint.
    """
    try:
        arguments = read_json(folder / "args.json")
    except LlmctlError:
        return False
    has_trained_tower = (arguments.get("tuner_type") or arguments.get("train_type")) == "lora_llm"
    return has_trained_tower and not (folder / SWIFTS_TOWER).exists()
