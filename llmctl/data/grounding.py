"""Fills ms-swift's grounding tags, <ref-object> and <bbox>, from a row's `objects`.

The right text depends on the model, and rows are read before any model is known. So a row's example first gets the
row's own numbers, which serve to show and to tell rows apart. `for_model` then fills the tags again for one model.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import cycle
from typing import Any

from llmctl.core.errors import RequestError
from llmctl.data.conversations import Answer
from llmctl.data.examples import Caveat, Example, Grounding, ReadingVersion
from llmctl.data.objects import Box, Objects, read_objects
from llmctl.data.pictures import images_of
from llmctl.data.row_view import RowView
from llmctl.files.images import Image, Size, bad_image
from llmctl.prompts.boxes import BoxFormat, BoxStyle, box_text, name_text
from llmctl.prompts.messages import REASONING_KEYS

_NAME_TAG = "<ref-object>"
_BOX_TAG = "<bbox>"
_TAGS = re.compile(f"{_NAME_TAG}|{_BOX_TAG}")
_BOX_AS_JSON_VALUE = re.compile(rf'"\s*:\s*{_BOX_TAG}')  # As in {"bbox_2d": <bbox>}, which only a list makes valid.
_TEXT_KEYS = (*REASONING_KEYS, "content", "tool_calls")  # A message's, in the order of a prompt.
_FORMAT_GUESSED = Caveat(
    "box_format_guessed",
    "For Qwen, a <bbox> inside JSON is written as a list. That is a guess, unless model_kwargs has QWENVL_BBOX_FORMAT.",
)


def with_objects(example: Example, row: RowView) -> Example:
    """Fills an example's tags with the row's own numbers, and keeps what `for_model` needs. Raises RequestError.

    Without tags, `objects` is just data. Many data sets have such a column in a shape of their own.
    """
    messages = example.request.messages
    if messages is None or "objects" not in row.free_values:
        return example
    texts = _texts_of(example)
    if not any(map(_TAGS.search, texts)):
        return example
    objects = read_objects(row.values["objects"], len(images_of(messages)))
    is_json = any(map(_BOX_AS_JSON_VALUE.search, texts))
    example = replace(example, grounding=Grounding(objects, messages, example.answer, is_json))
    example = example.using(prompt=["objects"]).read_since(ReadingVersion.FOURTH)
    example = example.with_caveat(_FORMAT_GUESSED if is_json else None)
    return _filled(example, objects.names, [box.coordinates for box in objects.boxes], "list")


def for_model(example: Example, style: BoxStyle | None) -> Example:
    """Returns an example with its boxes written as this model was trained to see them. Raises RequestError.

    The style is None for a model that reads no images, and for one on a server that is not llmctl's.
    """
    grounding = example.grounding
    if grounding is None:
        return example
    images = images_of(grounding.messages)
    if images and style is None:
        message = "The row has boxes in an image, and this model is not known to read images, or in which coordinates."
        fix = f"Use a vision model that llmctl runs, or write the boxes in place of {_BOX_TAG}."
        raise RequestError(message, fix, param="messages", code="images_unsupported")
    style = style or BoxStyle()
    box_format = "list" if style.is_format_guessed and grounding.is_json else style.format
    objects = grounding.objects
    boxes = [_scaled(box, objects, images[box.image], style) if images else box.coordinates for box in objects.boxes]
    tagged = replace(example, request=replace(example.request, messages=grounding.messages), answer=grounding.answer)
    return _filled(tagged, objects.names, boxes, box_format)


def _scaled(box: Box, objects: Objects, image: Image, style: BoxStyle) -> tuple[float, ...]:
    """Returns a box in the model's coordinates."""
    stored = style.stored_size(image)
    try:
        new_scale = style.scale_of(stored)
    except ValueError as error:
        raise bad_image(f"The model takes no image of {stored.width} x {stored.height}: {error}.") from error
    old_scale = Size(1, 1) if objects.in_fractions else stored
    with_scales = zip(box.coordinates, cycle(old_scale), cycle(new_scale))  # x goes by the width, and y by the height.
    return tuple(round(value / old * new) for value, old, new in with_scales)


def _filled(
    example: Example, names: Iterable[str], boxes: Iterable[tuple[float, ...]], box_format: BoxFormat
) -> Example:
    """Returns an example with each tag replaced by the next name or box. As in ms-swift, a tag too many stays text."""
    waiting = {
        _NAME_TAG: (name_text(name, box_format) for name in names),
        _BOX_TAG: (box_text(box, box_format) for box in boxes),
    }

    def filling(tag: re.Match[str]) -> str:
        return next(waiting[tag[0]], tag[0])

    return _with_texts_changed(example, lambda text: _TAGS.sub(filling, text))


def _texts_of(example: Example) -> list[str]:
    texts = []

    def note(text: str) -> str:
        texts.append(text)
        return text

    _with_texts_changed(example, note)
    return texts


def _with_texts_changed(example: Example, change: Callable[[str], str]) -> Example:
    """Returns an example with each text of its messages, and then of its answer, passed through `change` in order."""

    def changed(value: Any) -> Any:
        if isinstance(value, str):
            return change(value)
        if isinstance(value, dict):
            return {key: changed(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(changed, value))
        return value

    messages = []
    for message in example.request.messages or []:
        new = message | {key: changed(message[key]) for key in _TEXT_KEYS if key in message}
        if new != message:
            new.pop("alpaca", None)  # It has the same text again, with its tags.
        messages.append(new)
    answer = Answer(changed(example.answer.text), changed(example.answer.calls))
    return replace(example, request=replace(example.request, messages=messages), answer=answer)
