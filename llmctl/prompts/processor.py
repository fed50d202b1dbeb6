"""Puts images' tokens into prompts, and gets their pixels ready for the vision tower."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

from llmctl.core import limits
from llmctl.core.errors import RequestError, summary
from llmctl.files.images import Image, Size, bad_image
from llmctl.prompts.messages import IMAGE
from llmctl.prompts.pixels.base import Layout, Processed
from llmctl.prompts.pixels.choose import choose_processor
from llmctl.prompts.resizing import resized, resized_size, within
from llmctl.prompts.spec import PromptSpec
from llmctl.prompts.tokenizer import Tokenizer


@dataclass(frozen=True)
class PlacedImage:
    """An image and its place in a prompt. The prompt's ids alone do not say which image stands there."""

    key: str  # Is equal for two images that have the same pixels and are processed in the same way.
    span: range  # The positions from the image's first token to its last.
    token: int  # The id of those tokens in the span that the tower's output replaces.
    grid: tuple[int, ...] | None  # The number of patches in time, height and width, if positions go by those.
    inputs: Callable[[], dict[str, Any]]  # Makes the tower's tensors on demand: they are many times the file's size.


@dataclass
class _Seen:
    """What is remembered of an image, since a chat sends each image again in every turn."""

    layout: Layout
    is_checked: bool = False  # Its pixels have been decoded without a fault.


@dataclass
class _Waiting:
    """Holds a processed picture until the tower takes it, or until no request has the image any more."""

    processed: Processed | None


class Processor:
    """Places one model's images in its prompts. It is thread-safe, and its methods raise RequestError."""

    def __init__(self, spec: PromptSpec, tokenizer: Tokenizer, trust_remote_code: bool) -> None:
        assert spec.images
        self._spec = spec.images
        self._processor = choose_processor(spec, tokenizer, trust_remote_code)
        self._shrinks_to = None if self._processor.keeps_to_max_pixels else spec.images.max_pixels
        before, after = ("" if token is None else tokenizer.decode([token]) for token in spec.images.frame)
        self._placeholder = before + self._processor.placeholder + after
        self._seen: dict[str, _Seen] = {}  # By each image's digest, with the least recently used first.
        self._waiting: WeakValueDictionary[str, _Waiting] = WeakValueDictionary()  # By each image's digest.
        self._last_measured: _Waiting | None = None  # Keeps a picture from `expand` until `place`.
        self._lock = threading.Lock()  # Also keeps the memory of several large images from adding up.

    def with_placeholders(self, text: str) -> str:
        """Returns a rendered prompt with the model's own placeholder in place of each IMAGE mark."""
        return text.replace(IMAGE, self._placeholder)

    def expand(self, text: str, images: Sequence[Image], cut: str = "") -> str:
        """Returns a rendered prompt with all of each image's tokens written out, and `cut` on either side of them."""
        expanded, *texts_after_images = self.with_placeholders(text).split(self._processor.placeholder)
        if len(texts_after_images) < len(images):
            raise bad_image("The chat template has no place for one of these images.", subcode="image_lost")
        if len(texts_after_images) > len(images):
            raise self._stray_token_error()
        for image, text_after in zip(images, texts_after_images, strict=True):
            expanded += cut + self._remembered(image).layout.text + cut + text_after
        return expanded

    def place(self, ids: list[int], images: Sequence[Image]) -> tuple[PlacedImage, ...]:
        """Returns each image with its place in `ids`, which are those of a prompt that `expand` wrote.

        This decodes each image that is new, so call it only once the prompt is known to fit.
        """
        layouts = [self._remembered(image).layout for image in images]
        positions = [position for position, token in enumerate(ids) if token == self._processor.token]
        if len(positions) != sum(layout.token_count for layout in layouts):
            raise self._stray_token_error()
        unclaimed = iter(positions)
        placed = []
        for image, layout in zip(images, layouts, strict=True):
            image_positions = list(islice(unclaimed, layout.token_count))
            span = range(image_positions[0], image_positions[-1] + 1)
            key = f"{self._spec.digest}:{image.digest}"
            inputs = partial(self._tower_inputs, image, self._check(image))
            placed.append(PlacedImage(key, span, self._processor.token, layout.grid, inputs))
        return tuple(placed)

    def _stray_token_error(self) -> RequestError:
        token = self._processor.placeholder
        message = f"Beside an image, text cannot hold the model's own image tokens, such as {token}."
        return bad_image(message, subcode="image_token", values=[token])

    def _remembered(self, image: Image) -> _Seen:
        """Returns what is known of an image, which is measured first if it is new."""
        with self._lock:
            seen = self._seen.pop(image.digest, None) or self._measure(image)
            self._seen[image.digest] = seen
            if len(self._seen) > limits.IMAGE_LAYOUTS:
                least_recent = next(iter(self._seen))
                del self._seen[least_recent]
            return seen

    def _measure(self, image: Image) -> _Seen:
        """Works out an image's layout from its header. If it has to be processed for that, the result is kept."""
        resize = self._spec.resize
        size = within(resized_size(image.size(ignores_exif=resize.ignores_exif), resize), self._shrinks_to)
        with _reporting_refusal(size):
            layout = self._processor.layout(size)
        if layout:
            return _Seen(layout)
        processed = self._process(image)
        self._last_measured = self._waiting[image.digest] = _Waiting(processed)
        return _Seen(processed.layout, is_checked=True)

    def _check(self, image: Image) -> _Waiting | None:
        """Processes an image that is new, and returns what holds the result, if anything does.

        On the caller's thread this delays no running request, and a damaged file is refused before it is queued.
        """
        seen = self._remembered(image)
        with self._lock:
            waiting = self._waiting.get(image.digest)
            if seen.is_checked:
                return waiting
            processed = self._process(image)
            seen.is_checked = True
            held = (each.processed for each in self._waiting.values())
            if sum(each.bytes for each in held if each) > limits.WAITING_IMAGE_BYTES:
                return None
            waiting = self._waiting[image.digest] = _Waiting(processed)
            return waiting

    def _tower_inputs(self, image: Image, waiting: _Waiting | None) -> dict[str, Any]:
        """Returns the arrays that the vision tower reads for an image."""
        if waiting and (processed := waiting.processed):
            waiting.processed = None  # The prefix cache may keep a PlacedImage for long.
            return processed.inputs()
        with self._lock:
            return self._process(image).inputs()

    def _process(self, image: Image) -> Processed:
        """Decodes an image, resizes it as the trainer did, and has the model's processor work on it."""
        resize = self._spec.resize
        picture = image.decode(
            ignores_exif=resize.ignores_exif, drops_alpha=resize.drops_alpha, keeps_mode=resize.keeps_mode
        )
        picture = resized(picture, resize)
        size = within(Size(*picture.size), self._shrinks_to)
        if size != picture.size:
            picture = picture.resize(size)
        with _reporting_refusal(size):
            return self._processor.process(picture)


@contextmanager
def _reporting_refusal(size: Size) -> Iterator[None]:
    """Turns the ValueError with which a processor refuses a picture, such as a very thin one, into a RequestError."""
    try:
        yield
    except ValueError as error:
        message = f"The model's processor refuses an image of {size.width} x {size.height}: {summary(error)}."
        raise bad_image(message) from error
