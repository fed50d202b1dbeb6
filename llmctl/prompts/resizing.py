"""Works out the sizes that a trainer, or Qwen's processor, gives a picture. Only `resized` needs its pixels."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from llmctl.core.training import Resize
from llmctl.files.images import Size, in_rgb

if TYPE_CHECKING:
    import PIL.Image

_QWEN_ASPECT_RATIO = 200  # Qwen's processor refuses a picture that is more times as long as it is wide.
_SQUEEZED_ASPECT_RATIO = 180  # LLaMA-Factory squeezes such a picture to this.


def resized(picture: "PIL.Image.Image", resize: Resize) -> "PIL.Image.Image":
    """Returns a picture in RGB, resized as the trainer resized it before the processor saw it."""
    from PIL import Image, ImageOps

    method = Image.Resampling[resize.filter.upper()]
    if resize.size and len(resize.size) == 1:
        return ImageOps.pad(in_rgb(picture), resized_size(Size(*picture.size), resize), method, "black")
    for size in _scaling_steps(Size(*picture.size), resize):
        picture = picture.resize(size, method)
    picture = in_rgb(picture)
    for size in _stretching_steps(Size(*picture.size), resize):
        picture = picture.resize(size, method)
    return picture


def resized_size(size: Size, resize: Resize) -> Size:
    """Returns the size that `resized` gives a picture of this size."""
    scaled = [size, *_scaling_steps(size, resize)][-1]
    return [scaled, *_stretching_steps(scaled, resize)][-1]


def _scaling_steps(size: Size, resize: Resize) -> list[Size]:
    """Returns each size that the trainer's bounds gave a picture in turn. Skipping one would give other pixels."""
    if resize.size:
        return [Size(resize.size[0], resize.size[-1])]
    steps = []
    length = _side_length(size, resize.side)
    if resize.max_side and length > resize.max_side:
        # Adding half of the divisor rounds to the nearest pixel.
        size = Size(*(max(1, (side * resize.max_side + length // 2) // length) for side in size))
        steps.append(size)
    if resize.max_pixels and size.pixels > resize.max_pixels:
        scale = _with_area_by_height if resize.scales_by_height else _with_area
        size = scale(size, resize.max_pixels)
        steps.append(size)
    if resize.min_pixels and size.pixels < resize.min_pixels:
        steps.append(_with_area(size, resize.min_pixels))
    return steps


def _stretching_steps(size: Size, resize: Resize) -> list[Size]:
    """Returns each size through which LLaMA-Factory stretches a picture that is too thin for Qwen's processor."""
    if resize.size or not resize.min_side:
        return []
    steps = []
    if min(size) < resize.min_side:
        size = Size(max(size.width, resize.min_side), max(size.height, resize.min_side))
        steps.append(size)
    if max(size) / min(size) > _QWEN_ASPECT_RATIO:
        longest = min(size) * _SQUEEZED_ASPECT_RATIO
        steps.append(Size(min(size.width, longest), min(size.height, longest)))
    return steps


def _side_length(size: Size, side: str) -> int:
    return {"width": size.width, "height": size.height, "longer": max(size), "shorter": min(size)}[side]


def _with_area(size: Size, pixels: int) -> Size:
    """Returns the size, rounded down, at which a picture keeps its proportions and has this many pixels."""
    factor = math.sqrt(pixels / size.pixels)
    return Size(max(1, int(size.width * factor)), max(1, int(size.height * factor)))


def within(size: Size, max_pixels: int | None) -> Size:
    """Returns a size shrunk in proportion to at most this many pixels, if there is a limit and it has more."""
    if not max_pixels or size.pixels <= max_pixels:
        return size
    # If one side stops at a single pixel, the other has to give up more.
    return Size(*(min(length, max_pixels) for length in _with_area(size, max_pixels)))


def _with_area_by_height(size: Size, pixels: int) -> Size:
    """Returns what `_with_area` does, but in ms-swift's order of operations, which can move a side by a pixel."""
    aspect_ratio = size.width / size.height
    height = math.sqrt(pixels / aspect_ratio)
    return Size(max(1, int(height * aspect_ratio)), max(1, int(height)))


@dataclass(frozen=True, kw_only=True)
class QwenSizing:
    """How Qwen's processor sizes a picture: near its own size, in whole tokens, and between two areas."""

    token_side: int  # One token stands for a square that is this many pixels wide.
    min_pixels: int
    max_pixels: int
    is_strict: bool = False  # Not even a thin picture may round to more than `max_pixels`, unless one token does.

    @classmethod
    def of(cls, saved: dict[str, Any], resize: Resize, limit: int | None) -> "QwenSizing":
        """Returns the sizing that follows from a processor's saved settings, the trainer's options and --max-pixels.

        In transformers, a `size`'s "edges" are areas. Raises TypeError or ValueError for an unsound setting.
        """
        own = dict(saved.get("size") or {})
        trained = resize.options.get("size") or {}
        least = int(trained.get("shortest_edge") or saved.get("min_pixels") or own.get("shortest_edge") or 56 * 56)
        most = int(trained.get("longest_edge") or saved.get("max_pixels") or own.get("longest_edge") or 28 * 28 * 1280)
        token_side = int(saved.get("patch_size") or 14) * int(saved.get("merge_size") or 2)
        if min(least, most, token_side) < 1:
            raise ValueError("a size is not positive")
        if limit:
            return cls(token_side=token_side, min_pixels=min(least, limit), max_pixels=limit, is_strict=True)
        return cls(token_side=token_side, min_pixels=least, max_pixels=most)

    def size_for(self, size: Size) -> Size:
        """Returns the size at which the tower reads a picture. Raises ValueError if the picture is too thin."""
        if max(size) / min(size) > _QWEN_ASPECT_RATIO:
            raise ValueError(f"one side is over {_QWEN_ASPECT_RATIO} times as long as the other")
        side = self.token_side
        fitted = Size(*(round(length / side) * side for length in size))
        if fitted.pixels > self.max_pixels:
            fitted = self._shrunk(size)
        elif fitted.pixels < self.min_pixels:
            growth = math.sqrt(self.min_pixels / size.pixels)
            fitted = Size(*(math.ceil(length * growth / side) * side for length in size))
        if self.is_strict and fitted.pixels > self.max_pixels:
            longest = max(1, self.max_pixels // side**2) * side
            fitted = Size(*(min(length, longest) for length in self._shrunk(size)))
        return fitted

    def _shrunk(self, size: Size) -> Size:
        side = self.token_side
        excess = math.sqrt(size.pixels / self.max_pixels)
        return Size(*(max(1, math.floor(length / excess / side)) * side for length in size))
