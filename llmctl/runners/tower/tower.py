"""The Tower, which encodes images for a decoder that was loaded without it."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from llmctl.adapters.adapter import Adapter
from llmctl.runners.config import RunnerConfig
from llmctl.runners.fast.support import applying
from llmctl.runners.features import ImageCache, ImageFeatures
from llmctl.runners.tower.encoder import Encoder, Steps
from llmctl.runners.tower.families import read_network
from llmctl.runners.tower.operations import TowerOperations, TowerWeights
from llmctl.runners.tower.updates import read_tower_updates
from llmctl.runners.tower.weights import load_adapted, load_base

if TYPE_CHECKING:
    from llmctl.prompts.processor import PlacedImage


@dataclass(frozen=True)
class _Version:
    """The tower as one adapter makes it. Adapters that leave the tower alone share the base's version."""

    weights: TowerWeights
    tag: object = field(default_factory=object)  # Stands for this version in the cache, without holding its weights.


class Tower:
    """A model's vision tower and projector, with each adapter's changes to them. One thread at a time may call it.

    It runs on the C kernels on a CPU, and in torch on a card or if `in_torch` is set.
    """

    def __init__(self, config: RunnerConfig, *, in_torch: bool = False) -> None:
        self._config = config
        self._network = read_network(config.base.config or {})
        self._ops = _operations(config, in_torch)
        self._versions: dict[str | None, _Version] = {None: _Version(load_base(config, self._network, self._ops))}
        self._cache: ImageCache[ImageFeatures] = ImageCache()

    def add_adapter(self, key: str, adapter: Adapter) -> None:
        """Applies all of an adapter's tensors for the tower, or raises LlmctlError and leaves the tower as it was."""
        with applying(adapter):
            updates = read_tower_updates(adapter, self._network)
        version = self._versions[None]
        if updates:
            version = _Version(load_adapted(self._config, self._network, self._ops, version.weights, updates))
        self._versions[key] = version

    def remove_adapter(self, key: str) -> None:
        self._versions.pop(key, None)

    def encode(self, image: PlacedImage, adapter: str | None) -> Generator[None, None, ImageFeatures]:
        """Returns an image's features, and yields after each slice of the work, so that other work can go between.

        The features depend only on the image and the adapter. Those that are in the cache come without a yield.
        """
        version = self._versions[adapter]
        key = (version.tag, image.key)
        if cached := self._cache.get(key):
            return cached
        inputs = {name: np.asarray(value) for name, value in image.inputs().items()}
        yield
        features = yield from self._in_slices(self._network.encode(Encoder(self._ops, version.weights), inputs))
        self._cache.put(key, features, features.nbytes)
        return features

    def close(self) -> None:
        """Frees the weights and the cache."""
        self._versions.clear()
        self._cache.clear()

    def _in_slices(self, steps: Steps[ImageFeatures]) -> Generator[None, None, ImageFeatures]:
        """Runs the steps to their end, and yields whenever they have done a slice's worth of work."""
        work = 0
        while True:
            try:
                work += next(steps)
            except StopIteration as finished:
                return finished.value
            if work >= self._ops.slice_work:
                self._ops.wait()  # Or else a card would queue the whole image ahead of other requests' steps.
                work = 0
                yield


def _operations(config: RunnerConfig, in_torch: bool) -> TowerOperations:
    """Returns the operations for the device. Only one kind is imported, since each needs what the other may lack."""
    if in_torch or config.device != "cpu":
        from llmctl.runners.tower.gpu import GpuTowerOperations

        return GpuTowerOperations(config)
    from llmctl.runners.tower.cpu import CpuTowerOperations

    return CpuTowerOperations(config)
