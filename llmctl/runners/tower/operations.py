"""What a tower needs of a device, and a tower's weights as they are read and once they are on that device."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from llmctl.runners.fast.checkpoint import FourBit
from llmctl.runners.fast.updates import LowRank
from llmctl.runners.tower.parts import Activation, Linear, RowNorm, Table

Array = Any  # numpy's or torch's, with a row for each patch. Only what both libraries spell alike may be done to it.


@dataclass(frozen=True)
class StoredMatrix:
    """A linear layer as its file has it, in the shape [rows, columns]."""

    weight: np.ndarray | FourBit
    bias: np.ndarray | None
    needs_quantising: bool  # Whether training quantised these floats to 4 bits as it loaded them.


@dataclass(frozen=True)
class NormWeights:
    """A norm's factors and biases on the device, in fp32. An RMS norm has no biases."""

    weight: Array
    bias: Array | None


@dataclass(frozen=True, eq=False)
class TowerWeights:
    """The weights of each part of a tower, as one adapter makes them."""

    matrices: dict[Linear, Any] = field(default_factory=dict)  # What `load_matrix` or `add_lora` gave.
    norms: dict[RowNorm, NormWeights] = field(default_factory=dict)
    tables: dict[Table, np.ndarray] = field(default_factory=dict)


class TowerOperations(Protocol):
    """The arithmetic of a tower on one device."""

    slice_work: int  # So many multiply-adds take about a tenth of a second on a modest device of this kind.

    def load_matrix(self, stored: StoredMatrix) -> Any:
        """Returns a linear layer on the device, at the precision that training gave it."""

    def add_lora(self, matrix: Any, linear: Linear, update: LowRank) -> Any:
        """Returns a layer with a LoRA, which shares its weights with `matrix`."""

    def upload(self, values: np.ndarray) -> Array:
        """Returns an array's values on the device, in fp32."""

    def empty(self, rows: int, columns: int, *, in_fp32: bool = False) -> Array:
        """Returns room for the results of `linear`, in their own type or in fp32."""

    def linear(self, matrix: Any, x: Array, add_to: Array | None = None) -> Array:
        """Returns a layer's result, or adds it to `add_to` in place and returns that."""

    def norm(self, norm: RowNorm, weights: NormWeights, x: Array) -> Array: ...

    def activate(self, activation: Activation, x: Array) -> Array:
        """Returns the activation of x, which it may overwrite."""

    def rotate(self, x: Array, rotation: Array) -> Array:
        """Returns queries or keys with RoPE applied to every head. It may overwrite x.

        A head is cut into sections, and the first half of each turns with its second half. `rotation` holds cosines
        and sines, as [patches, sections, 2, half of a section].
        """

    def keys_and_values(self, keys: Array, values: Array, heads: int) -> Any:
        """Returns the keys and values of patches that see each other, in the form that `attend` reads."""

    def attend(self, queries: Array, seen: Any, scale: float) -> Array:
        """Returns the attention of some patches' queries over all that `keys_and_values` was given.

        It may overwrite the queries.
        """

    def for_decoder(self, x: Array) -> Array:
        """Returns features in the type that the decoder on this device takes."""

    def wait(self) -> None:
        """Returns once the device has done all that was asked of it."""
