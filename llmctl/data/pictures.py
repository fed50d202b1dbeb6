"""Puts a row's images in their places among its messages, and takes them out again for showing and saving."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.core.request import Message
from llmctl.core.wording import counted
from llmctl.data.conversations import bad_row, structured, text_of
from llmctl.files.folders import as_path
from llmctl.files.images import Image
from llmctl.prompts.messages import image_part, image_parts, is_image

TAG = "<image>"
UNFILLED = f"A prompt has {TAG} and no image, so the tag is sent as text."
# The keys under which an image part has its image, in TRL's, swift's and Axolotl's rows.
_SOURCE_KEYS = ("image", "image_url", "url", "path", "base64")
_BASE64 = re.compile(r"(iVBORw0K|/9j/|UklGR|R0lGOD|Qk|SUkq|TU0A)[A-Za-z0-9+/=\s]{24,}")  # How the formats begin.


def images_in(value: Any, name: str, folder: Path) -> list[Image]:
    """Returns the images in a column's value, which is one image or a list. Paths are relative to `folder`."""
    return [_image(each, folder) for each in _listed(value, name)]


def count_images(value: Any, name: str) -> int:
    return len(_listed(value, name))


def with_images(messages: list[Message], images: Sequence[Image], folder: Path = Path()) -> list[Message]:
    """Returns the messages with `images` in their places, which are tags and empty image parts, in order.

    If there are more images than places, the first ones go at the start of the user's first message. With no images,
    a tag is only text. Raises RequestError if there are too few.
    """
    places = count_places(messages) if images else _count_empty_parts(messages)
    if places > len(images):
        raise bad_row(f"The messages have a place for {counted(places, 'image')}, and {len(images)} given.")
    waiting = iter(images)
    unplaced = [image_part(next(waiting)) for _ in range(len(images) - places)]
    first_question = next((message for message in messages if message["role"] == "user"), None)
    if unplaced and not first_question:
        raise bad_row("Images need a message from the user.")

    def filled(message: Message) -> Message:
        parts = list(_filled_parts(message["content"], waiting, fills_tags=bool(images), folder=folder))
        if message is first_question:
            parts = unplaced + parts
        if not any(map(is_image, parts)):
            return message
        return {key: value for key, value in message.items() if key != "alpaca"} | {"content": parts}

    return [filled(message) for message in messages]


def count_places(messages: list[Message]) -> int:
    """Counts the places for images in messages: tags in their text, and image parts that have no image."""
    tags = sum(_text(part).count(TAG) for message in messages for part in _parts(message["content"]))
    return tags + _count_empty_parts(messages)


def _count_empty_parts(messages: list[Message]) -> int:
    return sum(not _source(part) for part in image_parts(messages))


def images_of(messages: Any) -> list[Image]:
    """Returns the images that `with_images` put into messages."""
    return [part["image"] for part in image_parts(messages) if isinstance(part.get("image"), Image)]


def shown_text(content: Any) -> str:
    """Returns a message's content for people to read, with each image's file name in its place."""

    def shown(part: Any) -> str:
        if is_image(part):
            path = getattr(part.get("image"), "path", None)
            return f"[{path.name}]" if path else "[image]"
        text = part.get("text") if isinstance(part, dict) else part
        return str(text or "")

    return " ".join(map(shown, _parts(content)))


def as_row(messages: list[Message], folder: Path) -> dict[str, Any]:
    """Returns messages as a row to save in `folder`, with tags and an `images` column as LLaMA-Factory has them."""

    def tagged(message: Message) -> Message:
        parts = _parts(message["content"])
        return message | {"content": "".join(TAG if is_image(part) else _text(part) for part in parts)}

    def written(image: Image) -> str:
        """Returns an image's path if that file is still what the model saw, and otherwise its URL."""
        with suppress(OSError, ValueError):  # It is gone, or on another drive.
            if image.path and image.path.read_bytes() == image.read():
                return Path(os.path.relpath(image.path, folder)).as_posix()
        return image.url()

    if not (images := images_of(messages)):
        return {"messages": messages}
    return {"messages": [*map(tagged, messages)], "images": [*map(written, images)]}


def _listed(value: Any, name: str) -> list[Any]:
    if isinstance(value, str) and value.startswith(('["', "['", "[{", "[]")):
        value = structured(value, name)
    return [each for each in (value if isinstance(value, list) else [value]) if each is not None]


def _filled_parts(content: Any, waiting: Iterator[Image], fills_tags: bool, folder: Path) -> Iterator[dict[str, Any]]:
    """Yields the parts of a message's content, with the next of the `waiting` images in each place for one."""
    for part in _parts(content):
        if is_image(part):
            source = _source(part)
            yield image_part(_image(source, folder) if source else next(waiting))
            continue
        pieces = re.split(f"({TAG})", _text(part)) if fills_tags else [_text(part)]
        for piece in filter(None, pieces):
            if fills_tags and piece == TAG:
                yield image_part(next(waiting))
            else:
                yield {"type": "text", "text": piece}


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content or ""]


def _text(part: Any) -> str:
    return "" if is_image(part) else text_of([part], "content")


def _source(part: dict[str, Any]) -> Any:
    return next((part[key] for key in _SOURCE_KEYS if part.get(key)), None)


def _image(value: Any, folder: Path) -> Image:
    """Returns the image that a value stands for: a path, a URL, base64, or an object with one of those.

    `datasets` stores an object with bytes and a path, of which either may be null.
    """
    if isinstance(value, Image):
        return value
    if isinstance(value, dict):
        image = _image(value.get("bytes") or value.get("path") or value.get("url"), folder)
        return replace(image, is_low_detail=value.get("detail") == "low")
    if not isinstance(value, str) or "\0" in value:
        raise bad_row("An image must be a file's path, or its data in base64.")
    if value.startswith("data:"):
        return Image.from_url(value)
    if _BASE64.fullmatch(value):
        return Image.from_base64(value)
    if re.match("https?://", value, re.IGNORECASE):
        return Image(address=value)
    path = as_path(value.strip().removeprefix("file://"))
    # Trainers also look in the folder that they were started in.
    found = next((place for place in (folder / path, path) if os.path.isfile(place)), folder / path)
    return Image(path=Path(os.path.abspath(found)))
