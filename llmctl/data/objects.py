"""Reads and checks a row's `objects`: the names and boxes that fill ms-swift's <ref-object> and <bbox> tags."""

from dataclasses import dataclass
from typing import Any

from llmctl.core.wording import counted
from llmctl.data.conversations import bad_row, parsed_cell

_EXAMPLE = 'Write it as {"ref": ["a cat"], "bbox": [[10, 20, 110, 220]]}.'
_LARGEST_COORDINATE = 1e9


@dataclass(frozen=True)
class Box:
    """A point, x and y, or a box: its left, top, right and bottom."""

    coordinates: tuple[float, ...]
    image: int  # Which of the row's images it lies in.


@dataclass(frozen=True)
class Objects:
    """A row's names and boxes, each in the order of its tags."""

    names: tuple[str, ...]
    boxes: tuple[Box, ...]
    in_fractions: bool  # Coordinates run from 0 to 1, and are not pixels.


def read_objects(value: Any, image_count: int) -> Objects:
    """Returns the objects in a row's value, which may be JSON in a cell. Raises RequestError if they are malformed."""
    objects = parsed_cell(value)
    if not isinstance(objects, dict) or not objects.keys() & {"ref", "bbox"}:
        raise bad_row('"objects" must be an object with "ref" and "bbox".', _EXAMPLE)
    names = _list_of(objects, "ref")
    if not all(isinstance(name, str) for name in names):
        raise bad_row('"objects.ref" must be a list of texts.', _EXAMPLE)
    kind = objects.get("bbox_type") or "real"
    if kind not in ("real", "norm1"):
        raise bad_row(f'"objects.bbox_type" must be "real" or "norm1", not {kind!r:.40}.')
    images = _list_of(objects, "image_id")
    boxes = []
    for index, numbers in enumerate(_list_of(objects, "bbox")):
        image = images[index] if index < len(images) else 0
        if type(image) is not int or not 0 <= image < max(1, image_count):
            message = f'"objects.image_id" has {image!r:.40}, and the row has {counted(image_count, "image")}.'
            raise bad_row(message, "Count the images from 0.")
        boxes.append(Box(_coordinates(numbers, index), image))
    return Objects(tuple(names), tuple(boxes), in_fractions=kind == "norm1")


def _list_of(objects: dict[str, Any], key: str) -> list[Any]:
    value = objects.get(key)
    if value is not None and not isinstance(value, list):
        raise bad_row(f'"objects.{key}" must be a list.', _EXAMPLE)
    return value or []


def _coordinates(numbers: Any, index: int) -> tuple[float, ...]:
    """Returns a checked point or box. As in ms-swift, a box may give its corners in any order."""
    is_shaped = isinstance(numbers, list) and len(numbers) in (2, 4)
    if not is_shaped or not all(type(each) in (int, float) and abs(each) < _LARGEST_COORDINATE for each in numbers):
        message = f'"objects.bbox[{index}]" must be a list of 2 or 4 numbers, not {numbers!r:.60}.'
        raise bad_row(message, _EXAMPLE)
    if len(numbers) == 2:
        return tuple(numbers)
    left, right = sorted(numbers[::2])
    top, bottom = sorted(numbers[1::2])
    return left, top, right, bottom
