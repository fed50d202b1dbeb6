"""The image processor of every Qwen since Qwen2-VL: a token for each square of the picture, near its own size."""

import numpy as np
import PIL.Image

from llmctl.files.images import Size
from llmctl.prompts.pixels.base import Channels, ColourSettings, Count, ImageProcessor, Layout, Processed, TowerInputs
from llmctl.prompts.resizing import QwenSizing
from llmctl.prompts.tokenizer import Tokenizer


class QwenSettings(ColourSettings, kw_only=True):
    image_mean: Channels = (0.48145466, 0.4578275, 0.40821073)
    image_std: Channels = (0.26862954, 0.26130258, 0.27577711)
    patch_size: Count = 14
    temporal_patch_size: Count = 2
    merge_size: Count = 2


class QwenProcessor(ImageProcessor):
    keeps_to_max_pixels = True

    def __init__(self, settings: QwenSettings, sizing: QwenSizing, tokenizer: Tokenizer) -> None:
        self._settings = settings
        self._sizing = sizing
        self.placeholder = tokenizer.special_tokens.get("image_token", "<|image_pad|>")
        self.token = tokenizer.added[self.placeholder]

    def layout(self, size: Size) -> Layout:
        fitted = self._sizing.size_for(size)
        token_count = fitted.pixels // self._sizing.token_side**2
        patch = self._settings.patch_size
        return Layout(self.placeholder * token_count, token_count, (1, fitted.height // patch, fitted.width // patch))

    def process(self, picture: PIL.Image.Image) -> Processed:
        size = Size(*picture.size)
        frame = picture.resize(self._sizing.size_for(size), self._settings.resample)
        return Processed.of_frames(self.layout(size), [frame], self._inputs)

    def _inputs(self, levels: np.ndarray) -> TowerInputs:
        """Returns a row for each patch, with those of one token together. A still picture fills each frame of time."""
        patch = self._settings.patch_size
        merge = self._settings.merge_size
        rows = levels.shape[1] // patch
        columns = levels.shape[2] // patch
        squares = levels.reshape(rows // merge, merge, patch, columns // merge, merge, patch, 3)
        patches = squares.transpose(6, 0, 3, 1, 4, 2, 5).reshape(3, rows * columns, 1, patch * patch)
        values = np.empty((rows * columns, 3, self._settings.temporal_patch_size, patch * patch), np.float32)
        self._settings.to_floats(patches, np.moveaxis(values, 1, 0))
        grid = np.array([[1, rows, columns]], np.int64)
        return {"pixel_values": values.reshape(rows * columns, -1), "image_grid_thw": grid}
