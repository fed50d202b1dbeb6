"""Runs the parts of a tower on a device, a few rows at a time.

The longer functions are generators, which yield the number of multiply-adds that they have just done. Their caller
can thus pause them as often as it likes. Where the rows are cut depends only on the image's size.
"""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from llmctl.runners.features import ImageFeatures
from llmctl.runners.tower.operations import Array, TowerOperations, TowerWeights
from llmctl.runners.tower.parts import Block, Bounds, FeedForward, Linear, RowNorm, Table, find

T = TypeVar("T")
Steps = Generator[int, None, T]  # Yields amounts of work, and returns a T.
Inputs = Mapping[str, np.ndarray]  # What the model's processor made of one image.

_LEAST_ROWS = 64  # The rows of a chunk are a multiple of this, so that each read of a matrix serves many.
_MOST_ROWS = 4096  # Bounds the memory of a chunk's results.


class Network(Protocol):
    """One family's tower and projector: a dataclass of parts, and the order in which they run."""

    def encode(self, encoder: "Encoder", inputs: Inputs) -> Steps[ImageFeatures]: ...


@dataclass(frozen=True)
class Encoder:
    """A device's operations, with the weights of one adapter's tower."""

    ops: TowerOperations
    weights: TowerWeights

    def table(self, table: Table) -> np.ndarray:
        """Returns a table in the CPU's memory, in the type that it was stored in."""
        return self.weights.tables[table]

    def linear(self, linear: Linear, x: Array) -> Array:
        clipped = self._clip(x, linear.input_bounds)
        return self._clip(self.ops.linear(self.weights.matrices[linear], clipped), linear.output_bounds)

    def norm(self, norm: RowNorm, x: Array) -> Array:
        return self.ops.norm(norm, self.weights.norms[norm], x)

    def feed_forward(self, mlp: FeedForward, x: Array) -> Array:
        return self.linear(mlp.down, self._activated(mlp, x))

    def embed(
        self, linear: Linear, patches: np.ndarray, positions: Callable[[slice], np.ndarray] | None = None
    ) -> Steps[Array]:
        """Returns the patches' first hidden states, in fp32. `positions` gives the embeddings to add to some rows."""
        x = self.ops.empty(len(patches), linear.rows, in_fp32=True)
        work = work_of(linear)
        for rows in self.chunks(len(patches), work):
            x[rows] = self.linear(linear, self.ops.upload(patches[rows]))
            if positions:
                x[rows] += self.ops.upload(positions(rows))
            yield work * (rows.stop - rows.start)
        return x

    def rotation(self, angles: np.ndarray) -> Array:
        """Returns the cosines and sines that `rotate` takes, for angles of [patches, sections, half a section]."""
        return self.ops.upload(np.stack([np.cos(angles), np.sin(angles)], axis=2))

    def block(
        self, block: Block, x: Array, rotation: Array | None = None, windows: Sequence[slice] = ()
    ) -> Steps[None]:
        """Adds a block's result to x in place. A patch sees its own window, or every patch if there are none."""
        windows = windows or [slice(0, len(x))]
        queries, keys, values = yield from self._project(block, x, rotation)
        seen = [self.ops.keys_and_values(keys[window], values[window], block.heads) for window in windows]
        del keys, values
        widest = max(window.stop - window.start for window in windows)
        work = 2 * widest * block.width + work_of((block.output, block.mlp))
        for rows in self.chunks(len(x), work):
            attended = self._attend(block, queries, rows, windows, seen)
            self._add(block.output, attended, block.after_attention, x[rows])
            activated = self._activated(block.mlp, self.norm(block.mlp_norm, x[rows]))
            self._add(block.mlp.down, activated, block.after_mlp, x[rows])
            yield work * (rows.stop - rows.start)

    def chunks(self, count: int, work: int) -> Iterator[slice]:
        """Cuts `count` rows, which take `work` multiply-adds each, into runs of at most about one slice's work."""
        most = min(max(self.ops.slice_work // work, _LEAST_ROWS), _MOST_ROWS)
        even_size = count / math.ceil(count / most)
        size = math.ceil(even_size / _LEAST_ROWS) * _LEAST_ROWS
        for start in range(0, count, size):
            yield slice(start, min(start + size, count))

    def _project(self, block: Block, x: Array, rotation: Array | None) -> Steps[list[Array]]:
        """Returns the queries, keys and values of all patches."""
        work = work_of(block.qkv)
        chunks = list(self.chunks(len(x), work))
        if len(chunks) == 1:  # This saves a copy, for which all other threads would wait.
            whole = self._project_rows(block, x, rotation, chunks[0])
            yield work * len(x)
            return whole
        whole = [self.ops.empty(len(x), block.width) for _ in range(3)]
        for rows in chunks:
            for array, part in zip(whole, self._project_rows(block, x, rotation, rows), strict=True):
                array[rows] = part
            yield work * (rows.stop - rows.start)
        return whole

    def _project_rows(self, block: Block, x: Array, rotation: Array | None, rows: slice) -> list[Array]:
        normed = self.norm(block.attention_norm, x[rows])
        parts = [self.linear(linear, normed) for linear in block.qkv]
        if len(parts) == 1:
            parts = [parts[0][:, index * block.width : (index + 1) * block.width] for index in range(3)]
        if block.qkv_norms:
            parts = [self.norm(norm, part) for norm, part in zip(block.qkv_norms, parts, strict=True)]
        if rotation is not None:
            parts[:2] = [self.ops.rotate(part, rotation[rows]) for part in parts[:2]]
        return parts

    def _attend(self, block: Block, queries: Array, rows: slice, windows: Sequence[slice], seen: list[Any]) -> Array:
        """Returns the attention of some rows, each over its own window. The result overwrites their queries."""
        scale = block.score_scale or block.head_size**-0.5
        for window, in_window in zip(windows, seen, strict=True):
            shared = slice(max(rows.start, window.start), min(rows.stop, window.stop))
            if shared.start < shared.stop:
                queries[shared] = self.ops.attend(queries[shared], in_window, scale)
        return queries[rows]

    def _activated(self, mlp: FeedForward, x: Array) -> Array:
        """Returns the input of a feed-forward's last layer."""
        activated = self.ops.activate(mlp.activation, self.linear(mlp.gate or mlp.up, x))
        if mlp.gate:
            activated *= self.linear(mlp.up, x)
        return activated

    def _add(self, linear: Linear, x: Array, norm: RowNorm | None, residual: Array) -> None:
        """Adds a layer's result to the residual in place, after the norm if there is one."""
        if norm:
            residual += self.norm(norm, self.linear(linear, x))
        else:
            self.ops.linear(self.weights.matrices[linear], x, add_to=residual)

    def _clip(self, x: Array, bounds: Bounds | None) -> Array:
        if bounds is None:
            return x
        return x.clip(float(self.table(bounds.least)), float(self.table(bounds.greatest)))


def work_of(part: object) -> int:
    """Returns the multiply-adds that the linear layers within a part take for one row."""
    return sum(linear.rows * linear.columns for linear in find(part, Linear))


def axial_angles(positions: np.ndarray, head_size: int, theta: float) -> np.ndarray:
    """Returns RoPE's angles as [patches, 2, a quarter of a head], for patches' positions on two axes."""
    half = head_size // 2
    frequencies = 1 / np.float32(theta) ** (np.arange(0, half, 2, dtype=np.float32) / half)
    return positions[..., None].astype(np.float32) * frequencies


def squares_of(grid: Array, side: int) -> Array:
    """Cuts [height, width, size] into [squares, side * side, size], row by row. Leftover edges are dropped."""
    down = grid.shape[0] // side
    across = grid.shape[1] // side
    cut = grid[: down * side, : across * side].reshape(down, side, across, side, -1)
    return cut.swapaxes(1, 2).reshape(down * across, side * side, -1)


def patches_of(pixels: np.ndarray, patch_size: int) -> np.ndarray:
    """Cuts [channels, height, width] into a row for each patch, in the order of a convolution's weights."""
    by_patch = squares_of(pixels.transpose(1, 2, 0), patch_size)
    return by_patch.swapaxes(1, 2).reshape(len(by_patch), -1)
