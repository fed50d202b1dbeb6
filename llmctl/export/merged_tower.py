"""The trained tower and projector, a tensor at a time: the base's as training saw them, with the adapter added."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from llmctl.export.merged_weights import FLOAT, add_update, round_like_bitsandbytes
from llmctl.files.tensors import Tensor, floats
from llmctl.models import Unsupported
from llmctl.plan import Plan
from llmctl.runners.config import RunnerConfig
from llmctl.runners.fast.checkpoint import FourBit
from llmctl.runners.tower.encoder import Network
from llmctl.runners.tower.families import read_network
from llmctl.runners.tower.parts import Linear, find
from llmctl.runners.tower.updates import TowerUpdates, read_tower_updates, tensor_shapes
from llmctl.runners.tower.weights import TowerCheckpoint


@dataclass(frozen=True)
class MergedTower:
    """A tower whose tensors are computed when they are read. Every tensor is fp32."""

    network: Network
    tensors: Mapping[str, Tensor]  # With the keys and shapes that `tensor_shapes` gives.


def merge_tower(plan: Plan) -> MergedTower:
    """Returns a prepared plan's tower with its adapter merged in. Raises Unsupported, naming what cannot be merged."""
    network = read_network(plan.base.config or {})
    updates = read_tower_updates(plan.adapters[0], network) if plan.adapters else TowerUpdates()
    merger = _TowerMerger(plan.runner_config(), network, updates)
    shapes = tensor_shapes(network)
    readers = {key: partial(merger.table, key) for key in shapes}
    for linear in find(network, Linear):
        update = updates.low_rank.get(linear.weight_key)
        if update and update.bias and not linear.has_bias:
            raise Unsupported(f"the adapter sets lora_bias, and {linear.name} has no bias to add it to")
        readers[linear.weight_key] = partial(merger.weight, linear)
        readers[f"{linear.name}.bias"] = partial(merger.bias, linear)
    return MergedTower(network, {key: Tensor(shape, FLOAT, readers[key]) for key, shape in shapes.items()})


class _TowerMerger:
    """Reads the base's tensors, or those that the adapter saved in their place, and adds each one's LoRA."""

    def __init__(self, runner: RunnerConfig, network: Network, updates: TowerUpdates) -> None:
        self._runner = runner
        self._checkpoint = TowerCheckpoint(runner, network, updates)
        self._low_rank = updates.low_rank

    def table(self, key: str) -> np.ndarray:
        """Returns a tensor that belongs to no linear layer, such as a norm's or the embeddings of positions."""
        values = self._checkpoint.values(key).astype(FLOAT)
        if update := self._low_rank.get(key):
            down, up = update.factors()
            values += (up @ down).T  # An embedding's LoRA is stored transposed.
        return values

    def weight(self, linear: Linear) -> np.ndarray:
        weight = self._as_trained(linear)
        if update := self._low_rank.get(linear.weight_key):
            weight = add_update(weight, update, slice(None))
        return weight.T if linear.stored_as == "parameter" else weight

    def bias(self, linear: Linear) -> np.ndarray:
        bias = self._checkpoint.values(f"{linear.name}.bias").astype(FLOAT)
        update = self._low_rank.get(linear.weight_key)
        if update and update.bias:
            bias += np.float32(update.scale) * floats(update.bias)
        return bias

    def _as_trained(self, linear: Linear) -> np.ndarray:
        """Reads a weight with the values that training saw, which quantisation may have rounded."""
        stored = self._checkpoint.matrix(linear)
        if isinstance(stored.weight, FourBit):
            return stored.weight.dequantise()
        if stored.needs_quantising:
            return round_like_bitsandbytes(stored.weight, self._runner.precision, self._runner.cpu_threads)
        return stored.weight.astype(FLOAT)
