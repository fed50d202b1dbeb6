"""What every family's image processor does, and the settings that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import PIL.Image

from llmctl.files.images import Size

Count = Annotated[int, msgspec.Meta(gt=0, le=2**31)]
Channels = tuple[float, float, float] | float
TowerInputs = dict[str, Any]  # Arrays, under the names that transformers gives them.


@dataclass(frozen=True)
class Layout:
    """The room that one image takes in a prompt."""

    text: str  # All of the image's tokens, with any that the processor puts between its rows or tiles.
    token_count: int  # How many of those the tower's output replaces.
    grid: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Processed:
    """A picture on which the slow work is done. It is small enough to wait until the tower is free."""

    layout: Layout
    bytes: int
    inputs: Callable[[], TowerInputs]

    @classmethod
    def of_frames(
        cls, layout: Layout, frames: Sequence[PIL.Image.Image], to_inputs: Callable[[np.ndarray], TowerInputs]
    ) -> "Processed":
        """Keeps pictures of one size as bytes, [frames, height, width, colours], until `to_inputs` makes floats."""
        levels = np.stack([np.asarray(frame) for frame in frames])
        return cls(layout, levels.nbytes, lambda: to_inputs(levels))


class ImageProcessor(ABC):
    """One family's way from a picture to its tokens and the tower's inputs. Its methods raise ValueError."""

    placeholder: str  # The token that a chat template writes for an image.
    token: int  # The id of the tokens that the tower's output replaces.
    # Whether it keeps to --max-pixels by a smaller size of its own. If not, pictures are shrunk before it gets them.
    keeps_to_max_pixels = False

    @abstractmethod
    def layout(self, size: Size) -> Layout | None:
        """Returns the layout of a picture of this size, or None if only processing the picture can tell."""

    @abstractmethod
    def process(self, picture: PIL.Image.Image) -> Processed:
        """Resizes a picture in RGB, and cuts it into any tiles."""


class ColourSettings(msgspec.Struct, kw_only=True):
    """The settings in preprocessor_config.json that all families have. The types allow only what llmctl can do."""

    do_resize: Literal[True] = True
    do_center_crop: Literal[False] | None = None
    resample: PIL.Image.Resampling = PIL.Image.Resampling.BICUBIC
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Channels = 0.5
    image_std: Channels = 0.5

    def to_floats(self, levels: np.ndarray, out: np.ndarray) -> None:
        """Writes the tower's value for each byte to `out`. Both arrays have their three colours on the first axis."""
        values = np.arange(256) * (self.rescale_factor if self.do_rescale else 1.0)
        tables: np.ndarray = np.tile(values.astype(np.float32)[:, None], 3)
        if self.do_normalize:
            tables = (tables - np.array(self.image_mean, np.float32)) / np.array(self.image_std, np.float32)
        for colour, table in enumerate(tables.T):
            out[colour] = table[levels[colour]]

    def as_planes(self, levels: np.ndarray) -> np.ndarray:
        """Returns frames of bytes as the tower's values, [frames, colours, height, width]."""
        frames, height, width, colours = levels.shape
        planes = np.empty((frames, colours, height, width), np.float32)
        self.to_floats(np.moveaxis(levels, -1, 0), np.moveaxis(planes, 1, 0))
        return planes


def largest_within(choices: Sequence[int], own: int, pixels_of: Callable[[int], int], size: Size, limit: int) -> int:
    """Returns the largest of a processor's ascending choices of size that keeps to --max-pixels, or else its least.

    It goes above the processor's `own` choice only as far as a picture of this size has detail to show.
    """
    enough = next((choice for choice in choices if pixels_of(choice) >= size.pixels), choices[-1])
    allowed = [choice for choice in choices if choice <= max(own, enough) and pixels_of(choice) <= limit]
    return max(allowed, default=choices[0])
