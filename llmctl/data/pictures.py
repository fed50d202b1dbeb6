"""A row's images, put in their places among its messages, and taken out again for showing and saving."""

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
_SOURCES = ("image", "image_url", "url", "path", "base64")  # Of a part, in TRL's, swift's and Axolotl's rows.
_BASE64 = re.compile(r"(iVBORw0K|/9j/|UklGR|R0lGOD|Qk|SUkq|TU0A)[A-Za-z0-9+/=\s]{24,}")  # How the formats begin.


def images_in(value: Any, name: str, folder: Path) -> list[Image]:
    """Of a column, which holds one or a list."""
    return [_image(each, folder) for each in _listed(value, name)]


def count_images(value: Any, name: str) -> int:
    return len(_listed(value, name))


def with_images(messages: list[Message], images: Sequence[Image], folder: Path = Path()) -> list[Message]:
    """`images` fill the tags and the empty image parts, in order. Any that have no place open the first question."""
    places = count_places(messages) if images else sum(not _source(part) for part in image_parts(messages))
    if places > len(images):
        raise bad_row(f"The messages have a place for {counted(places, 'image')}, and {len(images)} given.")
    waiting = iter(images)
    unplaced = [image_part(next(waiting)) for _ in range(len(images) - places)]
    first = next((message for message in messages if message["role"] == "user"), None)
    if unplaced and not first:
        raise bad_row("Images need a message from the user.")

    def filled(message: Message) -> Message:
        parts = [*(unplaced if message is first else ()), *_filled(message["content"], waiting, bool(images), folder)]
        if not any(map(is_image, parts)):
            return message
        return {key: value for key, value in message.items() if key != "alpaca"} | {"content": parts}

    return [filled(message) for message in messages]


def count_places(messages: list[Message]) -> int:
    tags = sum(_text(part).count(TAG) for message in messages for part in _parts(message["content"]))
    return tags + sum(not _source(part) for part in image_parts(messages))


def images_of(messages: Any) -> list[Image]:
    """Those that `with_images` put there."""
    return [part["image"] for part in image_parts(messages) if isinstance(part.get("image"), Image)]


def shown_text(content: Any) -> str:
    """For people: with each image's file name in its place."""

    def shown(part: Any) -> str:
        path = getattr(part.get("image"), "path", None) if isinstance(part, dict) else None
        text = part.get("text") if isinstance(part, dict) else part
        return f"[{path.name if path else 'image'}]" if is_image(part) else str(text or "")

    return " ".join(map(shown, _parts(content)))


def as_row(messages: list[Message], folder: Path) -> dict[str, Any]:
    """With tags and an `images` column, as LLaMA-Factory and ms-swift read them."""

    def tagged(message: Message) -> Message:
        parts = _parts(message["content"])
        return message | {"content": "".join(TAG if is_image(part) else _text(part) for part in parts)}

    def written(image: Image) -> str:
        """Its path, while the file is what the model saw."""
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


def _filled(content: Any, waiting: Iterator[Image], has_tags: bool, folder: Path) -> Iterator[dict[str, Any]]:
    for part in _parts(content):
        if is_image(part):
            yield image_part(_image(source, folder) if (source := _source(part)) else next(waiting))
            continue
        for piece in filter(None, re.split(f"({TAG})", _text(part)) if has_tags else [_text(part)]):
            yield image_part(next(waiting)) if has_tags and piece == TAG else {"type": "text", "text": piece}


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content or ""]


def _text(part: Any) -> str:
    return "" if is_image(part) else text_of([part], "content")


def _source(part: dict[str, Any]) -> Any:
    return next((part[key] for key in _SOURCES if part.get(key)), None)


def _image(value: Any, folder: Path) -> Image:
    """`datasets` stores bytes and a path, of which either may be null."""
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
