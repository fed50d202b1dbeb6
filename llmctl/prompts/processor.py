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

# A processor's outputs that describe the text, and that the vision tower therefore does not take.
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_QWEN_MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_QUICKLY_PROCESSED_PIXELS = 1_000_000  # A larger image is counted first, since its request may not fit the context.


@dataclass(frozen=True)
class PlacedImage:
    """An image and its place in a prompt. The prompt's ids alone do not say which image stands there."""

    key: str  # Is equal for two images that have the same pixels and are processed in the same way.
    span: range  # The positions from the image's first token to its last.
    token: int  # The id of those tokens in the span that the tower's output replaces.
    grid: tuple[int, ...] | None  # The number of patches in time, height and width, if positions go by those.
    inputs: Callable[[], dict[str, Any]]  # Makes the tower's tensors on demand: they are many times the file's size.


@dataclass(frozen=True)
class _Layout:
    """The room that one image takes in a prompt."""

    text: str  # All of the image's tokens, with any that the processor puts between its rows or tiles.
    token_count: int  # How many of those the tower's output replaces.
    grid: tuple[int, ...] | None


class Processor:
    """Puts images' tokens into prompts, with the model's processor from transformers.

    It is thread-safe, and its methods raise RequestError.
    """

    def __init__(self, spec: PromptSpec, decode: Callable[[list[int]], str], trust_remote_code: bool) -> None:
        assert spec.images
        self._spec = spec.images
        self._processor = _load_processor(spec, spec.images, trust_remote_code)
        self._token_text: str = self._processor.image_token
        self._token: int = self._processor.image_token_ids[0]
        before, after = ("" if token is None else decode([token]) for token in spec.images.frame)
        self._placeholder = before + self._token_text + after
        self._layouts: dict[str, _Layout] = {}  # By each image's digest, with the least recently used first.
        self._last_processed: dict[str, Any] = {}  # The outputs for the last image that was measured, by its digest.
        self._lock = threading.Lock()  # Also keeps the memory of several large images from adding up.

    def with_placeholders(self, text: str) -> str:
        """Returns a rendered prompt with the model's own placeholder in place of each IMAGE mark."""
        return text.replace(IMAGE, self._placeholder)

    def expand(self, text: str, images: Sequence[Image], cut: str = "") -> str:
        """Returns a rendered prompt with all of each image's tokens written out, and `cut` on either side of them."""
        expanded, *texts_after_images = self.with_placeholders(text).split(self._token_text)
        if len(texts_after_images) < len(images):
            raise bad_image("The chat template has no place for one of these images.", subcode="image_lost")
        if len(texts_after_images) > len(images):
            raise self._stray_token_error()
        for image, text_after in zip(images, texts_after_images, strict=True):
            expanded += cut + self._layout(image).text + cut + text_after
        return expanded

    def place(self, ids: list[int], images: Sequence[Image]) -> tuple[PlacedImage, ...]:
        """Returns each image with its place in `ids`, which are those of a prompt that `expand` wrote."""
        layouts = [self._layout(image) for image in images]
        positions = [position for position, token in enumerate(ids) if token == self._token]
        if len(positions) != sum(layout.token_count for layout in layouts):
            raise self._stray_token_error()
        unclaimed = iter(positions)
        placed = []
        for image, layout in zip(images, layouts, strict=True):
            image_positions = list(islice(unclaimed, layout.token_count))
            span = range(image_positions[0], image_positions[-1] + 1)
            key = f"{self._spec.digest}:{image.digest}"
            placed.append(PlacedImage(key, span, self._token, layout.grid, partial(self._tower_inputs, image)))
        return tuple(placed)

    def _stray_token_error(self) -> RequestError:
        message = f"Beside an image, text cannot hold the model's own image tokens, such as {self._token_text}."
        return bad_image(message, subcode="image_token", values=[self._token_text])

    def _layout(self, image: Image) -> _Layout:
        """Returns an image's layout. Recent layouts are cached, since a chat sends each image again in every turn."""
        with self._lock:
            layout = self._layouts.pop(image.digest, None) or self._measure(image)
            self._layouts[image.digest] = layout
            if len(self._layouts) > limits.IMAGE_LAYOUTS:
                least_recent = next(iter(self._layouts))
                del self._layouts[least_recent]
            return layout

    def _measure(self, image: Image) -> _Layout:
        """Works out an image's layout. If that takes processing the image, the outputs are kept for the tower."""
        picture = self._trained_picture(image)
        if picture.width * picture.height > _QUICKLY_PROCESSED_PIXELS:
            layout = self._layout_from_size(picture)
            if layout:
                return layout
        outputs = self._process(picture)
        self._last_processed = {image.digest: outputs}
        return _Layout(
            text=outputs["text_replacement_offsets"][0][0]["replacement"],
            token_count=int((outputs["input_ids"] == self._token).sum()),
            grid=tuple(outputs["image_grid_thw"][0].tolist()) if "image_grid_thw" in outputs else None,
        )

    def _layout_from_size(self, picture: "PIL.Image.Image") -> _Layout | None:
        """Returns a picture's layout without making its tensors, or None if only processing it can tell.

        This is done for Qwen alone, whose processor keeps a photo at its full size.
        """
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        image_processor = self._processor.image_processor
        has_qwen_processor = type(image_processor).__name__.startswith("Qwen2VLImageProcessor")
        if self._spec.model_type not in _QWEN_MODEL_TYPES or not has_qwen_processor or not image_processor.do_resize:
            return None
        bounds = self._spec.resize.options.get("size", image_processor.size)
        patch_side = image_processor.patch_size
        token_side = patch_side * image_processor.merge_size  # One token stands for a square of this many pixels.
        try:
            height, width = smart_resize(
                picture.height, picture.width, token_side, bounds["shortest_edge"], bounds["longest_edge"]
            )
        except ValueError:  # The picture is too narrow, which `_process` will report.
            return None
        token_count = height * width // token_side**2
        grid = (1, height // patch_side, width // patch_side)
        return _Layout(self._token_text * token_count, token_count, grid)

    def _tower_inputs(self, image: Image) -> dict[str, Any]:
        """Returns the tensors that the vision tower reads for an image."""
        with self._lock:
            outputs = self._last_processed.get(image.digest)
            self._last_processed = {}
            if outputs is None:
                outputs = self._process(self._trained_picture(image))
        return {name: value for name, value in outputs.items() if name not in _TEXT_INPUTS}

    def _trained_picture(self, image: Image) -> "PIL.Image.Image":
        """Returns the image as the trainer would have given it to the processor."""
        resize = self._spec.resize
        return resized(image.decode(ignores_exif=resize.ignores_exif, drops_alpha=resize.drops_alpha), resize)

    def _process(self, picture: "PIL.Image.Image") -> Any:
        """Returns the processor's outputs for a prompt that holds nothing but this picture."""
        options = {"return_tensors": "pt", "return_text_replacement_offsets": True} | self._spec.resize.options
        try:
            return self._processor(images=[[picture]], text=[self._token_text], **options)
        except ValueError as error:  # The picture may be too narrow, for example.
            size = f"{picture.width} x {picture.height}"
            raise bad_image(f"The model's processor refuses an image of {size}: {summary(error)}.") from error


def resized(picture: "PIL.Image.Image", resize: Resize) -> "PIL.Image.Image":
    """Returns a picture resized as the trainer resized it before the processor saw it."""
    from PIL import Image, ImageOps

    method = Image.Resampling[resize.filter.upper()]
    if resize.size:
        size = (resize.size[0], resize.size[-1])
        if len(resize.size) == 2:
            return picture.resize(size, method)
        return ImageOps.pad(picture, size, method, "black")
    if resize.max_side:
        length = _side_length(picture, resize.side)
        if length > resize.max_side:
            # Adding half of the divisor rounds to the nearest pixel.
            width, height = (max(1, (side * resize.max_side + length // 2) // length) for side in picture.size)
            picture = picture.resize((width, height), method)
    if resize.max_pixels and picture.width * picture.height > resize.max_pixels:
        picture = picture.resize(_size_with_area(picture, resize.max_pixels), method)
    if resize.min_pixels and picture.width * picture.height < resize.min_pixels:
        picture = picture.resize(_size_with_area(picture, resize.min_pixels), method)
    if resize.min_side and min(picture.size) < resize.min_side:
        picture = picture.resize((max(picture.width, resize.min_side), max(picture.height, resize.min_side)), method)
    return picture


def _side_length(picture: "PIL.Image.Image", side: str) -> int:
    lengths = {
        "width": picture.width,
        "height": picture.height,
        "longer": max(picture.size),
        "shorter": min(picture.size),
    }
    return lengths[side]


def _size_with_area(picture: "PIL.Image.Image", pixels: int) -> tuple[int, int]:
    """Returns the width and height, rounded down, at which a picture keeps its proportions and has this many pixels."""
    factor = math.sqrt(pixels / (picture.width * picture.height))
    return max(1, int(picture.width * factor)), max(1, int(picture.height * factor))


def _load_processor(spec: PromptSpec, images: ImageSpec, trust_remote_code: bool) -> Any:
    """Returns the model's processor from transformers, with only its tokenizer and its part for images."""
    quiet_libraries()
    import transformers

    assert spec.tokenizer
    try:
        stock_class = transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[images.model_type]]
        # The parts for video and audio need torchvision and more. They are given as False, which this subclass allows.
        lenient_class: Any = type(
            stock_class.__name__, (stock_class,), {"check_argument_for_proper_class": lambda *_: None}
        )
        parts: dict[str, Any] = {name: False for name in stock_class.get_attributes() if name != "image_processor"}
        with as_plain_utf8(spec.tokenizer) as folder:
            parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        with as_plain_utf8(images.processor) as folder:
            processor = lenient_class.from_pretrained(folder, trust_remote_code=trust_remote_code, **parts)
        if stock_class.replace_image_token is transformers.ProcessorMixin.replace_image_token:
            raise NotImplementedError(f"{stock_class.__name__} does not say which tokens stand for an image")
    except LlmctlError:
        raise
    except Exception as error:
        message = f"llmctl cannot use the image processor of this {images.model_type} model: {summary(error)}."
        raise RequestError(message, param="messages", code="images_unsupported") from error
    return processor
