"""Decides whether a model reads images, with which processor, and how they and their boxes are given to it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.convert import AUDIO, TOWER_KEYS
from llmctl.bases.base import Base
from llmctl.core.digest import digest
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.training import Resize, TrainingRecord
from llmctl.core.wording import some
from llmctl.planning import old_batches, resizing
from llmctl.prompts.boxes import BoxStyle
from llmctl.prompts.files import image_processor_settings, read_json
from llmctl.prompts.resizing import QwenSizing
from llmctl.prompts.spec import ImageSpec

# The keys under which a config names the tokens that open and close an image.
_IMAGE_MARKER_KEYS = (("vision_start_token_id", "vision_end_token_id"), ("image_start_token_id", "image_end_token_id"))
_BOXES_IN_PIXELS = ("qwen2_5_vl", "qwen2_5_omni")  # The families whose boxes ms-swift does not scale to 1000.


def choose_images(
    base: Base,
    adapter: Adapter | None,
    record: TrainingRecord,
    *,
    max_pixels: int | None = None,
    as_in_0_1: bool = False,
) -> tuple[ImageSpec | None, str]:
    """Returns how a model's images are prepared, or None if it reads none, and the reason to show the user.

    The processor is the one saved with the adapter, or else the base's. `as_in_0_1` is for a batch that 0.1.0 began.
    """
    config = base.config
    if config is None:
        return None, "unknown until the base is at hand"
    if not base.has_tower:
        return None, "the base has no vision tower"
    if adapter and "prompt_embeddings" in adapter.tensors:
        return None, "llmctl does not put images after prompt or prefix tuning"

    adapter_folders = [find.folder_of(adapter.path), find.run_of(adapter.path)] if adapter else []
    try:
        for folder in filter(None, [*adapter_folders, base.folder]):
            if processor_configs := _read_processor_configs(folder):
                break
        else:
            return None, "the base's folder has no preprocessor_config.json"
    except LlmctlError as error:  # A damaged file is no error here, since text needs no processor.
        return None, error.message.rstrip(".")

    model_type = str(config.get("model_type"))
    resize = resizing.trained_resize(record, config, adapter)
    resize_reason = resizing.describe_resize(resize, record, config)
    if as_in_0_1:
        resize = old_batches.resize_as_in_0_1(resize, record.trainer_name)
    if max_pixels:
        resize = resizing.without_size_limits(resize, max_pixels)
        resize_reason = resizing.describe_max_pixels(max_pixels, model_type)
    qwen_sizing = _qwen_sizing(folder, resize, max_pixels) if resizing.is_qwen(config) else None
    boxes = BoxStyle(resize=resize, max_pixels=max_pixels, qwen_sizing=qwen_sizing)
    spec = ImageSpec(
        processor=folder,
        model_type=model_type,
        frame=_image_marker_ids(config),
        resize=resize,
        max_pixels=max_pixels,
        qwen_sizing=qwen_sizing,
        boxes=_with_trained_format(boxes, model_type, record),
        digest=digest(processor_configs, resize, max_pixels) if max_pixels else digest(processor_configs, resize),
    )
    whose = "the processor saved with the adapter" if folder in adapter_folders else "the base's processor"
    return spec, f"{whose}; {resize_reason}"


def _qwen_sizing(folder: Path, resize: Resize, max_pixels: int | None) -> QwenSizing | None:
    """Returns how Qwen's processor sizes pictures, or None if its settings are unsound. Text does not need them."""
    try:
        return QwenSizing.of(image_processor_settings(folder), resize, max_pixels)
    except (TypeError, ValueError, OverflowError):
        return None


def _with_trained_format(boxes: BoxStyle, model_type: str, record: TrainingRecord) -> BoxStyle:
    """Returns a style with the format and the coordinates that ms-swift recorded, or else its defaults for a family."""
    recorded = record.template_settings
    boxes = replace(boxes, in_pixels=recorded.get("boxes_in_pixels", model_type in _BOXES_IN_PIXELS))
    if model_type.startswith("qwen"):
        as_lists = recorded.get("boxes_as_lists")
        return replace(boxes, format="list" if as_lists else "qwen", is_format_guessed=as_lists is None)
    return replace(boxes, format="internvl") if model_type == "internvl" else boxes


def _image_marker_ids(config: dict[str, Any]) -> tuple[int | None, int | None]:
    """Returns the ids of the tokens that open and close an image in a prompt, each None if the config names none."""
    for start_key, end_key in _IMAGE_MARKER_KEYS:
        if start_key in config:
            return config[start_key], config.get(end_key)
    return None, None


def _read_processor_configs(folder: Path) -> tuple[object, ...]:
    """Returns the contents of a folder's two processor files, or nothing if neither describes an image processor.

    Newer releases of transformers keep the image processor's settings inside processor_config.json.
    """
    processor = read_json(folder / "processor_config.json")
    image_processor = read_json(folder / "preprocessor_config.json")
    if image_processor or processor.get("image_processor"):
        return processor, image_processor
    return ()


def check_unused_tower_tensors(adapter: Adapter, *, reads_images: bool) -> list[Problem]:
    """Returns a warning if an adapter has tensors for an audio tower, or for a vision tower that will not be used."""
    if reads_images:
        unused = [key for key in adapter.tensors if AUDIO.search(key)]
        cause = f"No audio is read, so {len(unused)} audio"
    else:
        unused = [key for key in adapter.tensors if TOWER_KEYS.search(key)]
        cause = f"This model reads only text, so {len(unused)} image or audio"
    if not unused:
        return []
    return [Problem("warning", "vision_dropped", f"{cause} tensors are left out: {some(unused)}.")]
