"""The tensors of a base that transformers has no place for, such as Qwen3.5's head for multi-token prediction.

Other programs read them, and the config that a merged model inherits promises them.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from llmctl.bases.base import Base
from llmctl.bases.weights import open_weights
from llmctl.runners.hf.model import read_tensors

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD = "model-unmerged.safetensors"


def unloaded_tensors(model: Any, base: Base) -> dict[str, torch.Tensor]:
    """Returns those tensors of the base's files that went nowhere in a model that has just been loaded."""
    places = model.state_dict()  # Of a quantised model, it has the keys of the codes' scales too.
    conversions = getattr(model, "_weight_conversions", None) or []
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]

    def is_loaded(key: str) -> bool:
        renamed, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, places)
        return key in places or renamed in places

    return read_tensors({key: tensor for key, tensor in open_weights(base).items() if not is_loaded(key)})


def add_tensors(folder: Path, tensors: dict[str, torch.Tensor]) -> None:
    """Adds tensors to a saved model, as a shard of their own. Saving them with it could rename them."""
    if (folder / _SINGLE_FILE).exists():
        (folder / _SINGLE_FILE).rename(folder / "model-merged.safetensors")
    save_file(tensors, folder / _SHARD, {"format": "pt"})
    shards = sorted(folder.glob("model-*.safetensors"))
    weight_map: dict[str, str] = {}
    for shard in shards:
        with safe_open(shard, "pt") as opened:
            weight_map |= dict.fromkeys(opened.keys(), shard.name)
    index = {"metadata": {"total_size": sum(shard.stat().st_size for shard in shards)}, "weight_map": weight_map}
    (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
