"""What images change in a step, on any device: the tokens' ids, and their positions for RoPE."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from llmctl.models.architecture import Architecture
from llmctl.runners.base import Work

if TYPE_CHECKING:
    from llmctl.prompts.processor import PlacedImage


def table_ids(work: Work, architecture: Architecture) -> Sequence[int]:
    """Returns the ids by which a work's tokens are looked up in the embedding tables.

    The tower's output replaces an image's rows of the token embedding, but not those of the per-layer embeddings.
    """
    if not (work.image_runs and architecture.layer_embedding):
        return work.tokens
    ids = list(work.tokens)
    for run in work.image_runs:
        ids[run.start : run.stop] = [architecture.layer_embedding.image_id] * len(run.embeddings)
    return ids


def deepstack_layers(works: Sequence[Work]) -> int:
    """Returns how many of the decoder's first layers have image features added to their output in this step."""
    return max((len(run.deepstack) for work in works for run in work.image_runs), default=0)


def grid_positions(images: "Sequence[PlacedImage]", start: int, stop: int) -> np.ndarray:
    """Returns [3, tokens]: the time, height and width that RoPE gives a sequence's tokens from `start` to `stop`.

    Text has one number on all three axes. An image's tokens add their row and column to the number at which the image
    starts, and the text after it goes on from the largest.
    """
    indices = np.arange(start, stop)
    positions = np.tile(indices, (3, 1))
    saved = 0  # How far the positions have fallen behind the tokens' indices.
    for image in images:
        if image.span.start >= stop:
            break
        shape = _token_grid(image)
        if image.span.stop > start:
            is_inside = (image.span.start <= indices) & (indices < image.span.stop)
            offsets = np.unravel_index(indices[is_inside] - image.span.start, shape)
            positions[:, is_inside] = image.span.start - saved + np.array(offsets)
        saved_here = len(image.span) - max(shape)
        positions[:, max(0, image.span.stop - start) :] -= saved_here
        saved += saved_here
    return positions


def _token_grid(image: "PlacedImage") -> tuple[int, int, int]:
    """Returns an image's frames, rows and columns of tokens. One token stands for a square of the tower's patches."""
    assert image.grid
    frames, height, width = image.grid
    side = math.isqrt(frames * height * width // len(image.span))
    return frames, height // side, width // side
