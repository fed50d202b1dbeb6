"""A vision model's processor: the tokens that stand for an image, and the tensors that its tower reads."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from llmctl.core import limits
from llmctl.core.errors import LlmctlError, RequestError, summary
from llmctl.core.training import Resize
from llmctl.files.images import Image, bad_image
from llmctl.prompts.files import as_plain_utf8
from llmctl.prompts.messages import IMAGE
from llmctl.prompts.spec import ImageSpec, PromptSpec
from llmctl.system.quiet import quiet_libraries

if TYPE_CHECKING:
    import PIL.Image

_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_QWENS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_QUICKLY_PROCESSED_PIXELS = 1_000_000  # A larger image is counted first, since its request may not fit the context.


@dataclass(frozen=True)
class PlacedImage:
    """An image in a prompt, whose ids alone say nothing of it."""

    key: str  # The same for the same pixels, processed in the same way.
    span: range  # From its first token to its last.
    token: int  # Those of the span's tokens that the tower's output replaces.
    grid: tuple[int, ...] | None  # Its patches in time, height and width, if positions go by those.
    inputs: Callable[[], dict[str, Any]]  # Made when they are needed: they are many times the file's size.


@dataclass(frozen=True)
class _Layout:
    text: str
    count: int
    grid: tuple[int, ...] | None


class Processor:
    """Thread-safe. Its methods raise RequestError."""

    def __init__(self, spec: PromptSpec, decode: Callable[[list[int]], str], trust_remote_code: bool) -> None:
        assert spec.images
        self._spec = spec.images
        self._processor = _load(spec, spec.images, trust_remote_code)
        self._mark: str = self._processor.image_token
        self._token: int = self._processor.image_token_ids[0]
        before, after = (decode([token]) if token is not None else "" for token in spec.images.frame)
        self._placeholder = before + self._mark + after
        self._layouts: dict[str, _Layout] = {}
        self._latest: tuple[str, Any] = ("", None)
        self._lock = threading.Lock()  # Also keeps the memory of several large images from adding up.

    def shown(self, text: str) -> str:
        """A rendered prompt, with the model's own placeholder for each image."""
        return text.replace(IMAGE, self._placeholder)

    def expand(self, text: str, images: Sequence[Image], cut: str = "") -> str:
        """With all of each image's tokens, and `cut` on either side of them."""
        first, *rest = self.shown(text).split(self._mark)
        if len(rest) != len(images):
            raise self._miscounted(len(rest) < len(images))
        pieces = (cut + self._layout(image).text + cut + after for image, after in zip(images, rest, strict=True))
        return first + "".join(pieces)

    def place(self, ids: list[int], images: Sequence[Image]) -> tuple[PlacedImage, ...]:
        layouts = [self._layout(image) for image in images]
        found = [index for index, token in enumerate(ids) if token == self._token]
        if len(found) != sum(layout.count for layout in layouts):
            raise self._miscounted(False)
        placed, indices = [], iter(found)
        for image, layout in zip(images, layouts, strict=True):
            own, key = list(islice(indices, layout.count)), f"{self._spec.digest}:{image.digest}"
            span = range(own[0], own[-1] + 1)
            placed.append(PlacedImage(key, span, self._token, layout.grid, partial(self._inputs, image)))
        return tuple(placed)

    def _miscounted(self, is_lost: bool) -> RequestError:
        if is_lost:
            return bad_image("The chat template has no place for one of these images.", subcode="image_lost")
        message = f"Beside an image, text cannot hold the model's own image tokens, such as {self._mark}."
        return bad_image(message, subcode="image_token", values=[self._mark])

    def _layout(self, image: Image) -> _Layout:
        """Remembered, since a chat sends each image again in every turn."""
        with self._lock:
            layout = self._layouts.pop(image.digest, None) or self._measure(image)
            self._layouts[image.digest] = layout
            if len(self._layouts) > limits.IMAGE_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
            return layout

    def _measure(self, image: Image) -> _Layout:
        picture = self._picture(image)
        if picture.width * picture.height > _QUICKLY_PROCESSED_PIXELS and (layout := self._by_size(picture)):
            return layout
        made = self._process(picture)
        self._latest = image.digest, made
        grid = tuple(made["image_grid_thw"][0].tolist()) if "image_grid_thw" in made else None
        text = made["text_replacement_offsets"][0][0]["replacement"]
        return _Layout(text, int((made["input_ids"] == self._token).sum()), grid)

    def _by_size(self, picture: "PIL.Image.Image") -> _Layout | None:
        """Returns the layout without making the tensors, for Qwen, whose processor keeps a photo at its full size."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        pixels = self._processor.image_processor
        is_qwens = self._spec.model_type in _QWENS and type(pixels).__name__.startswith("Qwen2VLImageProcessor")
        if not is_qwens or not pixels.do_resize:
            return None
        bounds = self._spec.resize.options.get("size", pixels.size)
        side = pixels.patch_size * pixels.merge_size  # Of one token's square.
        try:
            size = smart_resize(picture.height, picture.width, side, bounds["shortest_edge"], bounds["longest_edge"])
        except ValueError:  # Too narrow. Processing it says so.
            return None
        count = math.prod(size) // side**2
        return _Layout(self._mark * count, count, (1, *(length // pixels.patch_size for length in size)))

    def _inputs(self, image: Image) -> dict[str, Any]:
        with self._lock:
            (digest, made), self._latest = self._latest, ("", None)
            if digest != image.digest:
                made = self._process(self._picture(image))
        return {name: value for name, value in made.items() if name not in _OF_TEXT}

    def _picture(self, image: Image) -> "PIL.Image.Image":
        """Returns the image as the trainer would have given it to the processor."""
        resize = self._spec.resize
        return resized(image.decode(ignores_exif=resize.ignores_exif, drops_alpha=resize.drops_alpha), resize)

    def _process(self, picture: "PIL.Image.Image") -> Any:
        options = {"return_tensors": "pt", "return_text_replacement_offsets": True} | self._spec.resize.options
        try:
            return self._processor(images=[[picture]], text=[self._mark], **options)
        except ValueError as error:  # Too narrow, say.
            size = f"{picture.width} x {picture.height}"
            raise bad_image(f"The model's processor refuses an image of {size}: {summary(error)}.") from error


def resized(picture: "PIL.Image.Image", resize: Resize) -> "PIL.Image.Image":
    """What the trainer did before the processor saw it."""
    from PIL import Image, ImageOps

    method = Image.Resampling[resize.filter.upper()]

    def scaled(pixels: int) -> "PIL.Image.Image":
        factor = math.sqrt(pixels / (picture.width * picture.height))
        return picture.resize((max(1, int(picture.width * factor)), max(1, int(picture.height * factor))), method)

    if resize.size:
        size = (resize.size[0], resize.size[-1])
        return picture.resize(size, method) if len(resize.size) == 2 else ImageOps.pad(picture, size, method, "black")
    sides = {
        "width": picture.width,
        "height": picture.height,
        "longer": max(picture.size),
        "shorter": min(picture.size),
    }
    if resize.max_side and (length := sides[resize.side]) > resize.max_side:
        width, height = (max(1, (each * resize.max_side + length // 2) // length) for each in picture.size)
        picture = picture.resize((width, height), method)
    if resize.max_pixels and picture.width * picture.height > resize.max_pixels:
        picture = scaled(resize.max_pixels)
    if resize.min_pixels and picture.width * picture.height < resize.min_pixels:
        picture = scaled(resize.min_pixels)
    if min(picture.size) < (side := resize.min_side or 0):
        picture = picture.resize((max(picture.width, side), max(picture.height, side)), method)
    return picture


def _load(spec: PromptSpec, images: ImageSpec, trust_remote_code: bool) -> Any:
    quiet_libraries()
    import transformers

    assert spec.tokenizer
    try:
        stock = transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[images.model_type]]
        # Its parts for video and audio need torchvision and more, so they are left out.
        unchecked: Any = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: None})
        parts: dict[str, Any] = {name: False for name in stock.get_attributes() if name != "image_processor"}
        with as_plain_utf8(spec.tokenizer) as folder:
            parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        with as_plain_utf8(images.processor) as folder:
            processor = unchecked.from_pretrained(folder, trust_remote_code=trust_remote_code, **parts)
        if stock.replace_image_token is transformers.ProcessorMixin.replace_image_token:
            raise NotImplementedError(f"{stock.__name__} does not say which tokens stand for an image")
    except LlmctlError:
        raise
    except Exception as error:
        message = f"llmctl cannot use the image processor of this {images.model_type} model: {summary(error)}."
        raise RequestError(message, param="messages", code="images_unsupported") from error
    return processor
