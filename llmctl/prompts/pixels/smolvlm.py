"""The image processor of SmolVLM and Idefics3: square tiles of the picture, and then the whole of it as one more."""

import math
from typing import Literal

import msgspec
import numpy as np
import PIL.Image

from llmctl.files.images import Size
from llmctl.prompts.pixels.base import (
    ColourSettings,
    Count,
    ImageProcessor,
    Layout,
    Processed,
    TowerInputs,
    largest_within,
)
from llmctl.prompts.tokenizer import Tokenizer

_BORDER = "<fake_token_around_image>"
_LONGEST_SIDE = 4096
_MOST_TILES_ACROSS = 6  # The tokenizer names no later row or column.


class _Edge(msgspec.Struct):
    longest_edge: Count


class SmolVlmSettings(ColourSettings, kw_only=True):
    resample: PIL.Image.Resampling = PIL.Image.Resampling.LANCZOS
    size: _Edge  # Of the picture that is cut into tiles.
    max_image_size: _Edge  # Of a tile.
    do_image_splitting: bool = True
    do_pad: Literal[True] = True


class SmolVlmProcessor(ImageProcessor):
    placeholder = "<image>"

    def __init__(
        self, settings: SmolVlmSettings, tile_tokens: int, max_pixels: int | None, tokenizer: Tokenizer
    ) -> None:
        self._settings = settings
        self._tile = settings.max_image_size.longest_edge
        self._tile_tokens = tile_tokens
        self._max_pixels = max_pixels
        self.token = tokenizer.added[self.placeholder]
        self.keeps_to_max_pixels = self._tile**2 <= (max_pixels or 0)

    def layout(self, size: Size) -> Layout:
        columns, rows = (length // self._tile for length in self._in_whole_tiles(self._scaled(size)))
        tokens = self.placeholder * self._tile_tokens
        whole = f"{_BORDER}<global-img>{tokens}{_BORDER}"
        if rows * columns == 1:
            return Layout(whole, self._tile_tokens)
        lines = [
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{tokens}" for column in range(columns))
            for row in range(rows)
        ]
        return Layout("\n".join([*lines, "", whole]), self._tile_tokens * (rows * columns + 1))

    def process(self, picture: PIL.Image.Image) -> Processed:
        size = Size(*picture.size)
        tile = self._tile
        method = self._settings.resample
        scaled = self._scaled(size)
        picture = picture.resize(scaled, method).resize(self._in_whole_tiles(scaled), method)
        frames = [
            picture.crop((left, top, left + tile, top + tile))
            for top in range(0, picture.height, tile)
            for left in range(0, picture.width, tile)
        ]
        if len(frames) > 1:
            frames.append(picture.resize((tile, tile), method))
        return Processed.of_frames(self.layout(size), frames, self._inputs)

    def _inputs(self, levels: np.ndarray) -> TowerInputs:
        mask = np.ones((1, *levels.shape[:3]), bool)  # No tile is padded.
        return {"pixel_values": self._settings.as_planes(levels)[None], "pixel_attention_mask": mask}

    def _scaled(self, size: Size) -> Size:
        """Returns the size that a picture gets first. Under --max-pixels, it is the largest whose tiles fit."""
        edge = self._settings.size.longest_edge
        if self._max_pixels and self._settings.do_image_splitting:

            def tiled_pixels(longer_side: int) -> int:
                return self._in_whole_tiles(_with_longer_side(size, longer_side)).pixels

            edges = sorted({edge, *(self._tile * count for count in range(1, _MOST_TILES_ACROSS + 1))})
            edge = largest_within(edges, edge, tiled_pixels, size, self._max_pixels)
        return _with_longer_side(size, edge)

    def _in_whole_tiles(self, size: Size) -> Size:
        """Returns a size stretched up to whole tiles: the longer side first, and then the other in proportion."""
        tile = self._tile
        if not self._settings.do_image_splitting:
            return Size(tile, tile)
        stretched = _in_proportion(size, math.ceil(max(size) / tile) * tile)
        return Size(*(math.ceil(length / tile) * tile for length in stretched))


def _with_longer_side(size: Size, longer_side: int) -> Size:
    """Returns a size scaled to this longer side, with the other rounded up to an even number."""
    width, height = _in_proportion(size, longer_side)
    if size.width >= size.height:
        scaled = Size(width, max(1, height + height % 2))
    else:
        scaled = Size(max(1, width + width % 2), height)
    if max(scaled) <= _LONGEST_SIDE:
        return scaled
    return Size(*(max(1, length) for length in _in_proportion(scaled, _LONGEST_SIDE)))


def _in_proportion(size: Size, longer_side: int) -> Size:
    aspect_ratio = size.width / size.height
    if size.width >= size.height:
        return Size(longer_side, int(longer_side / aspect_ratio))
    return Size(int(longer_side * aspect_ratio), longer_side)
