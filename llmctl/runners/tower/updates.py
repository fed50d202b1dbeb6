"""What an adapter changes in a tower: LoRAs, and tensors that were trained whole."""

import math
from dataclasses import dataclass, field

from llmctl.adapters import keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.convert import AUDIO, TOWER_KEYS
from llmctl.files.tensors import Tensor
from llmctl.models import Unsupported
from llmctl.models.names import tower_name
from llmctl.runners.fast.updates import LowRank, check_config, take_low_rank
from llmctl.runners.tower.encoder import Network
from llmctl.runners.tower.parts import Linear, RowNorm, Table, find

_POOLING_HEAD = "vision_tower.head."  # Some copies of SigLIP have this, and nothing reads its result.
_TABLE_FACTORS = {"lora_embedding_A": "lora_A.weight", "lora_embedding_B": "lora_B.weight"}


@dataclass(frozen=True)
class TowerUpdates:
    """An adapter's tensors for a tower. Both maps go by the key of the base's tensor that is changed."""

    replaced: dict[str, Tensor] = field(default_factory=dict)
    low_rank: dict[str, LowRank] = field(default_factory=dict)  # A table's `down` is [r, its rows].

    def __bool__(self) -> bool:
        return bool(self.replaced or self.low_rank)


def read_tower_updates(adapter: Adapter, network: Network) -> TowerUpdates:
    """Returns an adapter's updates to the vision tower and the projector, without reading any tensor.

    Raises Unsupported if one of its tensors for them has no place.
    """
    tensors = {key: tensor for key, tensor in adapter.tensors.items() if _is_for_images(key)}
    if tensors:
        check_config(adapter)
    shapes = tensor_shapes(network)
    lora_shapes = _lora_shapes(network)
    updates = TowerUpdates()
    for module, parts in keys.by_module(tensors).items():
        name = tower_name(module)
        lora_parts = {}
        for part, tensor in parts.items():
            key = f"{name}.{part.removeprefix('base_layer.')}"
            if part.startswith("lora_"):
                lora_parts[_TABLE_FACTORS.get(part, part)] = _without_kernel_axes(tensor, part)
            elif key in shapes and fits(tensor, shapes[key]) and key not in updates.replaced:
                updates.replaced[key] = tensor
            else:
                raise Unsupported(f"it has no place for the adapter's tensor {module}.{part}")
        if lora_parts:
            key = f"{name}.weight"
            if key in updates.low_rank:
                raise Unsupported(f"{adapter.name} has tensors for one module under two names")
            updates.low_rank[key] = take_low_rank(module, lora_parts, lora_shapes.get(key), adapter.config)
    for table in find(network, Table):
        if table.key in updates.low_rank and updates.low_rank[table.key].magnitude:
            raise Unsupported(f"it does not apply DoRA to {table.key}")
    return updates


def tensor_shapes(network: Network) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor that a tower reads, by its key. A convolution's is given as a matrix."""
    shapes = {table.key: table.shape for table in find(network, Table)}
    for linear in find(network, Linear):
        shape = (linear.rows, linear.columns)
        shapes[linear.weight_key] = shape[::-1] if linear.stored_as == "parameter" else shape
        if linear.has_bias:
            shapes[f"{linear.name}.bias"] = (linear.rows,)
    for norm in find(network, RowNorm):
        if norm.name:
            shapes[f"{norm.name}.weight"] = (norm.size,)
        if norm.kind == "layer":
            shapes[f"{norm.name}.bias"] = (norm.size,)
    return shapes


def fits(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Returns whether a tensor holds floats of a shape that `tensor_shapes` gave."""
    is_float = tensor.dtype.kind not in "iub"
    return is_float and (_as_matrix(tensor.shape) if len(tensor.shape) > 3 else tensor.shape) == shape


def _is_for_images(key: str) -> bool:
    is_unread = AUDIO.search(key) or _POOLING_HEAD in tower_name(key.removeprefix(keys.PREFIX))
    return bool(TOWER_KEYS.search(key)) and not is_unread


def _lora_shapes(network: Network) -> dict[str, tuple[int, int]]:
    """Returns the outputs and inputs of each weight that can have a LoRA. A table's inputs are its rows."""
    shapes = {linear.weight_key: (linear.rows, linear.columns) for linear in find(network, Linear)}
    tables = [table for table in find(network, Table) if len(table.shape) == 2]
    return shapes | {table.key: (table.shape[1], table.shape[0]) for table in tables}


def _without_kernel_axes(tensor: Tensor, part: str) -> Tensor:
    """Returns a tensor of a convolution's LoRA in the shape that it would have for a linear layer."""
    if len(tensor.shape) <= 2:
        return tensor
    shape = (tensor.size,) if part == "lora_magnitude_vector" else _as_matrix(tensor.shape)
    return Tensor(shape, tensor.dtype, lambda: tensor.read().reshape(shape))


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[0], math.prod(shape[1:])
