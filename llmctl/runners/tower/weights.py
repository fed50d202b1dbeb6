"""Reads a tower's weights from the base's files, and makes each adapter's version of them."""

import re
from collections.abc import Iterator

import numpy as np

from llmctl.adapters.convert import TOWER_KEYS
from llmctl.bases.weights import open_weights
from llmctl.models.names import tower_name
from llmctl.runners.config import RunnerConfig
from llmctl.runners.fast.checkpoint import FourBit, WeightFiles
from llmctl.runners.quantised import skip_rule
from llmctl.runners.tower.encoder import Network
from llmctl.runners.tower.operations import NormWeights, StoredMatrix, TowerOperations, TowerWeights
from llmctl.runners.tower.parts import Linear, RowNorm, Table, find
from llmctl.runners.tower.updates import TowerUpdates, fits, tensor_shapes


class TowerCheckpoint(WeightFiles):
    """The tower's tensors in a base's files, with those that an adapter replaces in their place."""

    def __init__(self, config: RunnerConfig, network: Network, updates: TowerUpdates) -> None:
        stored = open_weights(config.base)
        in_tower = {tower_name(key): tensor for key, tensor in stored.items() if TOWER_KEYS.search(key)}
        super().__init__(config.base, in_tower | updates.replaced)
        self._precision = config.precision
        self._is_plain = config.plain_towers
        self._is_skipped = skip_rule(config.precision.skip_modules or ())
        self._shapes = tensor_shapes(network)
        self._replaced = updates.replaced

    def values(self, key: str) -> np.ndarray:
        """Returns a tensor in the type that it was stored in."""
        tensor = self._find(key)
        shape = self._shapes[key]
        if not fits(tensor, shape):
            raise self._wrong_shape(key, tensor.shape, shape)
        return tensor.read().reshape(shape)

    def matrix(self, linear: Linear) -> StoredMatrix:
        bias = self.values(f"{linear.name}.bias") if linear.has_bias else None
        is_quantised = self._is_quantised(linear)
        weight: np.ndarray | FourBit
        if is_quantised and self._precision.prequantised:
            weight = self._stored_codes(linear.weight_key, (linear.rows, linear.columns))
        elif is_quantised and self._precision.quant == "int8":
            weight = _through_int8(self.values(linear.weight_key))
        elif linear.stored_as == "parameter":
            weight = np.ascontiguousarray(self.values(linear.weight_key).T)
        else:
            weight = self.values(linear.weight_key)
        needs_quantising = is_quantised and self._precision.is_four_bit and not self._precision.prequantised
        return StoredMatrix(weight, bias, needs_quantising)

    def _is_quantised(self, linear: Linear) -> bool:
        """Returns whether training saw a layer quantised. One that it trained whole cannot have been."""
        if linear.stored_as != "linear" or linear.weight_key in self._replaced:
            return False
        if self._precision.prequantised:
            return self.has(f"{linear.weight_key}.absmax")
        if self._precision.quant == "none" or self._is_plain:
            return False
        return not any(map(self._is_skipped, _spellings(linear.name)))


def load_base(config: RunnerConfig, network: Network, ops: TowerOperations) -> TowerWeights:
    """Returns the base's own tower on the device."""
    return load_adapted(config, network, ops, TowerWeights(), TowerUpdates())


def load_adapted(
    config: RunnerConfig, network: Network, ops: TowerOperations, base: TowerWeights, updates: TowerUpdates
) -> TowerWeights:
    """Returns a tower with an adapter's updates. It shares with `base` each part whose tensors are not replaced."""
    checkpoint = TowerCheckpoint(config, network, updates)
    weights = TowerWeights(dict(base.matrices), dict(base.norms), dict(base.tables))
    replaced = updates.replaced.keys()
    for linear in find(network, Linear):
        if linear not in base.matrices or replaced & {linear.weight_key, f"{linear.name}.bias"}:
            weights.matrices[linear] = ops.load_matrix(checkpoint.matrix(linear))
        if update := updates.low_rank.get(linear.weight_key):
            weights.matrices[linear] = ops.add_lora(weights.matrices[linear], linear, update)
    for norm in find(network, RowNorm):
        if norm not in base.norms or replaced & {f"{norm.name}.weight", f"{norm.name}.bias"}:
            weights.norms[norm] = _load_norm(checkpoint, norm, ops)
    for table in find(network, Table):
        if table not in base.tables or table.key in replaced:
            weights.tables[table] = checkpoint.values(table.key)
        if update := updates.low_rank.get(table.key):
            down, up = update.factors()
            weights.tables[table] = weights.tables[table].astype(np.float32) + (up @ down).T
    return weights


def _load_norm(checkpoint: TowerCheckpoint, norm: RowNorm, ops: TowerOperations) -> NormWeights:
    weight = checkpoint.values(f"{norm.name}.weight") if norm.name else np.ones(norm.size)
    bias = ops.upload(checkpoint.values(f"{norm.name}.bias")) if norm.kind == "layer" else None
    return NormWeights(ops.upload(weight.astype(np.float32) + norm.offset), bias)


def _spellings(module: str) -> Iterator[str]:
    """Yields the names by which a list of skipped modules may know a module, or one that contains it.

    Such a list was written for whichever class was trained. Before transformers 5, an entry such as "merger" also
    matched in the middle of a name, so each tail of a name is a spelling too.
    """
    for root in ("vision_tower", "visual", "vision_tower.vision_model"):
        parts = ["model", *re.sub("^vision_tower", root, module).split(".")]
        yield from (".".join(parts[start:]) for start in range(len(parts)))


def _through_int8(weight: np.ndarray) -> np.ndarray:
    """Returns the values that bitsandbytes' 8 bits stand for, which have a scale for each row."""
    values = weight.astype(np.float32)
    steps = np.maximum(np.abs(values).max(-1, keepdims=True), 1e-30) / 127
    return np.rint(values / steps) * steps
