"""Finds and opens a base's weights, however they are stored."""

from collections.abc import Mapping
from pathlib import Path

from llmctl.bases import minimind, mlx
from llmctl.bases.base import Base
from llmctl.core.errors import LlmctlError
from llmctl.core.wording import some
from llmctl.files.folders import read_json
from llmctl.files.tensors import Tensor, open_tensors

WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")  # In the order that transformers prefers.


def listed_weights(folder: Path) -> list[Path]:
    """Returns the weight files that a model's folder should hold, going by its index. Some may be missing.

    If the folder has both safetensors and pickles, the first format whose files are all there is taken.
    """
    listings = []
    for name in WEIGHT_NAMES:
        if (folder / name).is_file():
            listings.append([folder / name])
        elif (index := folder / f"{name}.index.json").is_file():
            shards = read_json(index).get("weight_map")
            if not isinstance(shards, dict) or not shards:
                raise LlmctlError(f"{index} lists no weights.", "Copy or download it again.", code="bad_config")
            listings.append([folder / shard for shard in sorted(set(map(str, shards.values())))])
    complete = [files for files in listings if all(file.is_file() for file in files)]
    return next(iter(complete + listings), [])


def has_weights(folder: Path) -> bool:
    """Returns whether a model's folder holds all of its weight files."""
    try:
        files = listed_weights(folder)
    except LlmctlError:
        return False
    return bool(files) and all(file.is_file() for file in files)


def weight_files(base: Base) -> list[Path]:
    """Returns the files that hold a base's weights. Raises LlmctlError if any is missing."""
    if base.checkpoint:
        return [base.checkpoint]
    files = listed_weights(base.folder) if base.folder else []
    missing = [file.name for file in files if not file.is_file()] if files else [WEIGHT_NAMES[0]]
    if missing:
        message = f"The model at {base.folder or base.resolved} lacks {some(missing)}."
        raise LlmctlError(message, "Copy or download the whole model.", code="base_weights_missing")
    return files


def open_weights(base: Base) -> Mapping[str, Tensor]:
    """Returns all of a base's tensors, unread, keyed as the stock transformers class takes them in a state dict."""
    if base.checkpoint:
        return minimind.stock_weights(minimind.open_checkpoint(base.checkpoint))
    stored = {name: tensor for file in weight_files(base) for name, tensor in open_tensors(file).items()}
    return mlx.stock_weights(stored, base.mlx_quantisation) if base.mlx_quantisation else stored
