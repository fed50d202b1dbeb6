"""Writes the names and boxes of a grounding row as ms-swift writes them for each family of models."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from llmctl.core.training import Resize
from llmctl.files.images import Image, Size
from llmctl.prompts.resizing import QwenSizing, resized_size, within

# The same box in each format:
#   points    cat[(1,2),(3,4)]
#   list      cat[1, 2, 3, 4]
#   qwen      <|object_ref_start|>cat<|object_ref_end|><|box_start|>(1,2),(3,4)<|box_end|>
#   internvl  <ref>cat</ref><box>[[1, 2, 3, 4]]</box>
BoxFormat = Literal["points", "list", "qwen", "internvl"]
_SCALE = Size(1000, 1000)


@dataclass(frozen=True, kw_only=True)
class BoxStyle:
    """How one model was shown boxes. It has all that a client needs to write them, wherever the model runs."""

    format: BoxFormat = "points"
    is_format_guessed: bool = False  # Qwen has two formats, and ms-swift does not record which was used.
    in_pixels: bool = False  # Coordinates are pixels of the resized picture, and not thousandths of its sides.
    resize: Resize = field(default_factory=Resize)
    max_pixels: int | None = None
    qwen_sizing: QwenSizing | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any] | None) -> "BoxStyle | None":
        """Returns the style that `asdict` gave these fields, or None for None."""
        if fields is None:
            return None
        import msgspec

        return msgspec.convert(fields, cls)

    def stored_size(self, image: Image) -> Size:
        """Returns the size of the picture that a row's coordinates are pixels of."""
        return image.size(ignores_exif=self.resize.ignores_exif)

    def scale_of(self, stored_size: Size) -> Size:
        """Returns the coordinates of a picture's far corner. Raises ValueError if the model takes no such picture."""
        if not self.in_pixels:
            return _SCALE
        size = resized_size(stored_size, self.resize)
        return self.qwen_sizing.size_for(size) if self.qwen_sizing else within(size, self.max_pixels)


def name_text(name: str, box_format: BoxFormat) -> str:
    """Returns an object's name as it stands in a prompt."""
    if box_format == "qwen":
        return f"<|object_ref_start|>{name}<|object_ref_end|>"
    return f"<ref>{name}</ref>" if box_format == "internvl" else name


def box_text(box: Sequence[float], box_format: BoxFormat) -> str:
    """Returns a box, or a point, as it stands in a prompt."""
    points = ",".join(f"({x},{y})" for x, y in zip(box[::2], box[1::2], strict=True))
    texts = {
        "points": f"[{points}]",
        "list": str(list(box)),
        "qwen": f"<|box_start|>{points}<|box_end|>",
        "internvl": f"<box>[{list(box)}]</box>",
    }
    return texts[box_format]
