"""The image processors of Gemma 3, which has one fixed size, and of Gemma 4, which has a budget of tokens."""

import math
from functools import partial
from typing import Literal, get_args

import msgspec
import numpy as np
import PIL.Image

from llmctl.files.images import Size
from llmctl.prompts.pixels.base import (
    Channels,
    ColourSettings,
    Count,
    ImageProcessor,
    Layout,
    Processed,
    TowerInputs,
    largest_within,
)
from llmctl.prompts.tokenizer import Tokenizer

# Gemma 3's "pan and scan" adds crops of a picture that is long enough.
_CROPPED_ASPECT_RATIO = 1.2
_LEAST_CROP_SIDE = 256
_MOST_CROPS = 4
_Budget = Literal[70, 140, 280, 560, 1120]  # The numbers of tokens that Gemma 4 was trained with.
_BUDGETS: tuple[int, ...] = get_args(_Budget)


class _FixedSize(msgspec.Struct):
    height: Count
    width: Count


class Gemma3Settings(ColourSettings, kw_only=True):
    resample: PIL.Image.Resampling = PIL.Image.Resampling.BILINEAR
    size: _FixedSize
    do_pan_and_scan: Literal[False] | None = None


class Gemma3Processor(ImageProcessor):
    def __init__(self, settings: Gemma3Settings, frame_tokens: int, adds_crops: bool, tokenizer: Tokenizer) -> None:
        self._settings = settings
        self._frame_tokens = frame_tokens
        self._adds_crops = adds_crops
        names = tokenizer.special_tokens
        self.placeholder = names["boi_token"]
        self.token = tokenizer.added[names["image_token"]]
        self._frame_text = f"\n\n{names['boi_token']}{names['image_token'] * frame_tokens}{names['eoi_token']}\n\n"

    def layout(self, size: Size) -> Layout:
        crop_count = len(self._crop_boxes(size))
        if not crop_count:
            return Layout(self._frame_text, self._frame_tokens)
        crops = " ".join([self._frame_text] * crop_count)
        text = f"Here is the original image {self._frame_text} and here are some crops to help you see better {crops}"
        return Layout(text, self._frame_tokens * (1 + crop_count))

    def process(self, picture: PIL.Image.Image) -> Processed:
        size = Size(*picture.size)
        settings = self._settings
        views = [picture, *map(picture.crop, self._crop_boxes(size))]
        frames = [view.resize((settings.size.width, settings.size.height), settings.resample) for view in views]
        return Processed.of_frames(self.layout(size), frames, self._inputs)

    def _inputs(self, levels: np.ndarray) -> TowerInputs:
        return {"pixel_values": self._settings.as_planes(levels)}

    def _crop_boxes(self, size: Size) -> list[tuple[int, int, int, int]]:
        """Returns the left, top, right and bottom of each crop. The crops divide the picture's longer side."""
        longer = max(size)
        shorter = min(size)
        if not self._adds_crops or longer / shorter < _CROPPED_ASPECT_RATIO:
            return []
        squares = math.floor(longer / shorter + 0.5)
        count = max(2, min(squares, longer // _LEAST_CROP_SIDE, _MOST_CROPS))
        length = math.ceil(longer / count)
        if min(length, shorter) < _LEAST_CROP_SIDE:
            return []
        spans = [(index * length, min(longer, (index + 1) * length)) for index in range(count)]
        if size.width >= size.height:
            return [(start, 0, end, shorter) for start, end in spans]
        return [(0, start, shorter, end) for start, end in spans]


class Gemma4Settings(ColourSettings, kw_only=True):
    do_normalize: bool = False
    image_mean: Channels = 0.0
    image_std: Channels = 1.0
    patch_size: Count = 16
    pooling_kernel_size: Count = 3
    max_soft_tokens: _Budget = 280


class Gemma4Processor(ImageProcessor):
    def __init__(self, settings: Gemma4Settings, max_pixels: int | None, tokenizer: Tokenizer) -> None:
        self._settings = settings
        self._max_pixels = max_pixels
        self._token_side = settings.patch_size * settings.pooling_kernel_size
        names = tokenizer.special_tokens
        self.placeholder = names["image_token"]
        self.token = tokenizer.added[self.placeholder]
        self._before = names["boi_token"]
        self._after = names["eoi_token"]
        self.keeps_to_max_pixels = self._pixels_of(_BUDGETS[0]) <= (max_pixels or 0)

    def layout(self, size: Size) -> Layout:
        token_count = self._fitted(size).pixels // self._token_side**2
        return Layout(self._before + self.placeholder * token_count + self._after, token_count)

    def process(self, picture: PIL.Image.Image) -> Processed:
        size = Size(*picture.size)
        frame = picture.resize(self._fitted(size), self._settings.resample)
        return Processed.of_frames(self.layout(size), [frame], partial(self._inputs, self._budget(size)))

    def _pixels_of(self, tokens: int) -> int:
        return tokens * self._token_side**2

    def _budget(self, size: Size) -> int:
        """Returns the most tokens that a picture may take."""
        own = self._settings.max_soft_tokens
        return largest_within(_BUDGETS, own, self._pixels_of, size, self._max_pixels) if self._max_pixels else own

    def _fitted(self, size: Size) -> Size:
        """Returns the largest size, in whole tokens and in proportion, that the budget allows."""
        budget = self._budget(size)
        side = self._token_side
        factor = math.sqrt(self._pixels_of(budget) / size.pixels)
        columns, rows = (math.floor(factor * length / side) for length in size)
        if not rows:
            return Size(min(size.width // size.height, budget) * side, side)
        if not columns:
            return Size(side, min(size.height // size.width, budget) * side)
        return Size(columns * side, rows * side)

    def _inputs(self, budget: int, levels: np.ndarray) -> TowerInputs:
        """Returns a row and a position for each patch. Both are padded to the budget, the positions with -1."""
        patch = self._settings.patch_size
        rows = levels.shape[1] // patch
        columns = levels.shape[2] // patch
        count = rows * columns
        padded_count = budget * self._settings.pooling_kernel_size**2
        patches = levels.reshape(rows, patch, columns, patch, 3).transpose(4, 0, 2, 1, 3).reshape(3, count, -1)
        values = np.zeros((padded_count, patch * patch, 3), np.float32)
        self._settings.to_floats(patches, np.moveaxis(values[:count], -1, 0))
        positions = np.full((1, padded_count, 2), -1, np.int64)
        positions[0, :count, 1], positions[0, :count, 0] = np.divmod(np.arange(count), columns)
        return {"pixel_values": values.reshape(1, padded_count, -1), "image_position_ids": positions}
