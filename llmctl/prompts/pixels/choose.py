"""Chooses a model's image processor: llmctl's own where it knows the family and its settings, else transformers'."""

from contextlib import suppress

import msgspec

from llmctl.prompts.files import image_processor_settings, read_json
from llmctl.prompts.pixels.base import Count, ImageProcessor
from llmctl.prompts.pixels.gemma import Gemma3Processor, Gemma3Settings, Gemma4Processor, Gemma4Settings
from llmctl.prompts.pixels.qwen import QwenProcessor, QwenSettings
from llmctl.prompts.pixels.smolvlm import SmolVlmProcessor, SmolVlmSettings
from llmctl.prompts.pixels.stock import StockProcessor
from llmctl.prompts.spec import ImageSpec, PromptSpec
from llmctl.prompts.tokenizer import Tokenizer


class _TokenSettings(msgspec.Struct):
    """The settings in processor_config.json, which are about an image's tokens."""

    image_seq_length: Count = 256  # Gemma 3's tokens for a picture.
    image_seq_len: Count = 169  # SmolVLM's tokens for a tile.
    images_kwargs: None = None  # These would overrule the image processor's settings.


def choose_processor(spec: PromptSpec, tokenizer: Tokenizer, trust_remote_code: bool) -> ImageProcessor:
    """Returns the image processor of a model that reads images. Raises RequestError if it has none that works."""
    assert spec.images
    # A setting may be one that only transformers honours, or the tokenizer may not name the family's tokens.
    with suppress(msgspec.ValidationError, KeyError):
        if processor := _own_processor(spec.images, tokenizer):
            return processor
    return StockProcessor(spec, trust_remote_code)


def _own_processor(spec: ImageSpec, tokenizer: Tokenizer) -> ImageProcessor | None:
    """Returns llmctl's own processor for a family, or None if it has none."""
    saved = image_processor_settings(spec.processor)
    kind = str(saved.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil")
    tokens = msgspec.convert(read_json(spec.processor / "processor_config.json"), _TokenSettings)
    options = spec.resize.options
    if spec.qwen_sizing and kind in ("Qwen2VLImageProcessor", "Qwen2_5_VLImageProcessor"):
        return QwenProcessor(msgspec.convert(saved, QwenSettings), spec.qwen_sizing, tokenizer)
    if "size" in options:
        return None
    match spec.model_type, kind:
        case "gemma3", "Gemma3ImageProcessor":
            adds_crops = bool(options.get("do_pan_and_scan"))
            settings = msgspec.convert(saved, Gemma3Settings)
            return Gemma3Processor(settings, tokens.image_seq_length, adds_crops, tokenizer)
        case "gemma4", "Gemma4ImageProcessor":
            return Gemma4Processor(msgspec.convert(saved, Gemma4Settings), spec.max_pixels, tokenizer)
        case "idefics3" | "smolvlm", "Idefics3ImageProcessor" | "SmolVLMImageProcessor":
            tiling = msgspec.convert(saved, SmolVlmSettings)
            return SmolVlmProcessor(tiling, tokens.image_seq_len, spec.max_pixels, tokenizer)
    return None
