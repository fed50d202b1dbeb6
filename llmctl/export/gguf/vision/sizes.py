"""Carries the size at which a model was shown its images to llama.cpp, and says what llama.cpp cannot be told."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from llmctl.export.gguf.kinds import Metadata
from llmctl.export.gguf.vision.flags import ImageFlags
from llmctl.export.gguf.vision.towers import DescribedTower
from llmctl.models import Unsupported
from llmctl.prompts.spec import ImageSpec

_DEFAULT_BATCH = 512  # llama.cpp runs this many tokens at once, unless it is told otherwise.
_CHECK_SIDE_TOKENS = 8  # The side of the check's picture, for a tower that reads any size.
_SIDES = {"width": "wide", "height": "high", "longer": "on the longer side", "shorter": "on the shorter side"}


@dataclass(frozen=True)
class TrainedSize:
    """All that decided the size of an image in training, and the room that there is for one now."""

    tower: DescribedTower
    processor: Mapping[str, Any]  # The image processor's settings, with the options that the trainer gave it.
    images: ImageSpec
    context: int


@dataclass(frozen=True)
class Sizing:
    """How llama.cpp is told of an image's size."""

    check_picture: tuple[int, int]  # A width and a height that llama.cpp and the processor treat alike.
    metadata: Metadata = field(default_factory=dict)
    flags: ImageFlags = field(default_factory=ImageFlags)
    notes: list[str] = field(default_factory=list)


def by_area(trained: TrainedSize) -> Sizing:
    """Returns the sizing for Qwen, whose pictures keep their size if their area lies between two bounds."""
    resize = trained.images.resize
    bounds = trained.images.qwen_sizing
    if bounds is None:
        raise Unsupported("its image processor gives no sound bounds for a picture's size")
    token_side = trained.tower.token_side
    token_area = token_side**2
    trained_most = max(min(bounds.max_pixels, resize.max_pixels or math.inf) // token_area, 1)
    most = int(min(trained_most, trained.context // 2))
    least = min(math.ceil(max(bounds.min_pixels, resize.min_pixels or 0) / token_area), most)
    notes = list(_resize_notes(trained.images, limits_area=True))
    if most < trained_most:
        notes.append(f"In llama.cpp, a picture is shrunk to at most {most:,} tokens, which is half of the context.")
    side = min(max(_CHECK_SIDE_TOKENS, math.ceil(math.sqrt(least))), math.isqrt(most)) * token_side
    # Only newer builds of llama.cpp read these keys.
    metadata = {"clip.vision.image_min_pixels": least * token_area, "clip.vision.image_max_pixels": most * token_area}
    return Sizing((side, side), metadata, ImageFlags(least, most), notes)


def to_budget(trained: TrainedSize) -> Sizing:
    """Returns the sizing for Gemma 4, whose pictures are enlarged or shrunk to fill a number of tokens."""
    most = trained.processor["max_soft_tokens"]
    across = math.isqrt(most)
    batch = 2 * most  # An image must fit in one batch, and llama.cpp rounds an enlarged one's size up.
    flags = ImageFlags(across**2, most, batch if batch > _DEFAULT_BATCH else 0)
    side = across * trained.tower.token_side
    return Sizing((side, side), {}, flags, list(_resize_notes(trained.images)))


def to_square(trained: TrainedSize) -> Sizing:
    """Returns the sizing for Gemma 3, whose pictures are all stretched to one square."""
    side = trained.tower.image_side
    notes = list(_resize_notes(trained.images))
    notes.append(
        f"llama.cpp pads a picture to a square, and training stretched it. Stretch it to {side} x {side} first."
    )
    if trained.processor.get("do_pan_and_scan"):
        notes.append("llama.cpp does not add crops of a picture, as training did with pan and scan.")
    return Sizing((side, side), notes=notes)


def in_tiles(trained: TrainedSize) -> Sizing:
    """Returns the sizing for SmolVLM, whose pictures are scaled to one length and then cut into square tiles."""
    tile = trained.tower.image_side
    if trained.processor["max_image_size"]["longest_edge"] != tile:
        raise Unsupported(f"llama.cpp's tower reads only tiles of {tile} pixels, and the processor makes others")
    longest = trained.processor["size"]["longest_edge"]
    notes = list(_resize_notes(trained.images))
    if longest <= tile or not trained.processor["do_image_splitting"]:
        longest = tile
        notes.append("Training showed each picture as one tile. llama.cpp cannot do that, and shows it twice.")
    return Sizing((longest, tile), {"clip.vision.preproc_image_size": longest}, notes=notes)


def _resize_notes(images: ImageSpec, *, limits_area: bool = False) -> Iterator[str]:
    """Yields a note if the trainer or --max-pixels resizes pictures in a way that llama.cpp cannot.

    With `limits_area`, llama.cpp is given the bound on a picture's area.
    """
    if images.max_pixels and not limits_area:
        yield "For this family, --max-pixels is not carried over: llama.cpp sizes a picture as the processor does."
    resize = images.resize
    steps = []
    if resize.size:
        verb = "stretch" if len(resize.size) == 2 else "pad"
        steps.append(f"{verb} it to {resize.size[0]} x {resize.size[-1]} pixels")
    if resize.max_side:
        steps.append(f"shrink it to at most {resize.max_side:,} pixels {_SIDES[resize.side]}")
    if resize.max_pixels and not limits_area:
        steps.append(f"shrink it to at most {resize.max_pixels:,} pixels")
    if steps:
        advice = " and ".join(steps)
        yield f"llama.cpp and Ollama cannot resize a picture as training did. Before you send one, {advice}."
