"""Decides how a model's images are opened and resized: as its trainer did, unless --max-pixels says otherwise."""

from dataclasses import replace
from typing import Any

from llmctl.adapters.adapter import Adapter
from llmctl.adapters.trainers import axolotl, llamafactory, swift, unsloth
from llmctl.core.training import Resize, TrainingRecord

_WHY_RESIZE_IS_UNRECORDED = {
    swift.NAME: "it does not record variables such as MAX_PIXELS",
    unsloth.NAME: "it does not record its collator's `resize`",
}
_SIDES = {"width": "wide", "height": "high", "longer": "on the longer side", "shorter": "on the shorter side"}
_TRAINERS_THAT_DROP_ALPHA = (llamafactory.NAME, swift.NAME, axolotl.NAME, unsloth.NAME)
# What --max-pixels comes to for a processor that has sizes of its own, by the start of the model's type.
_EFFECTS_OF_MAX_PIXELS = {
    "qwen": "",
    "gemma4": "; the processor takes its largest budget of tokens that keeps to that",
    "idefics3": "; the processor takes the most tiles that keep to that",
    "smolvlm": "; the processor takes the most tiles that keep to that",
    "gemma3": "; the processor then scales every image to one size, so it takes no fewer tokens",
}
_USUAL_EFFECT = "; the processor then applies its own sizes"


def trained_resize(record: TrainingRecord, config: dict[str, Any], adapter: Adapter | None) -> Resize:
    """Returns what the trainer did to each image: what it recorded, or else its default, with its fixed habits."""
    trainer = record.trainer_name
    resize = record.resize.value if record.resize else _default_resize(trainer, config, adapter)
    if is_qwen(config) and trainer == llamafactory.NAME:
        resize = replace(resize, min_side=28)
    if is_qwen(config) and trainer == swift.NAME:
        resize = replace(resize, options={"size": _swift_qwen_size(resize.qwen_bounds, config["vision_config"])})
    if trainer == swift.NAME and resize.max_pixels:
        resize = replace(resize, scales_by_height=True)
    return _with_exif_and_alpha(resize, record)


def describe_resize(resize: Resize, record: TrainingRecord, config: dict[str, Any]) -> str:
    """Puts a resizing and its source into words, as in "at most 512 pixels wide, Unsloth's default"."""
    trainer = record.trainer_name
    origin = record.resize.reason if record.resize else f"{trainer}'s default"
    max_pixels = resize.max_pixels
    if is_qwen(config) and trainer == swift.NAME:
        max_pixels = min(filter(None, [max_pixels, resize.options["size"]["longest_edge"]]))

    if resize.size:
        description = f"{resize.size[0]} x {resize.size[-1]} pixels, {origin}"
    elif resize.max_side:
        description = f"at most {resize.max_side:,} pixels {_SIDES[resize.side]}, {origin}"
    elif max_pixels:
        description = f"at most {max_pixels:,} pixels, {origin}"
    else:
        description = "no other resizing is recorded"
    if trainer in _WHY_RESIZE_IS_UNRECORDED and not record.resize:
        description += f" ({_WHY_RESIZE_IS_UNRECORDED[trainer]})"
    return description


def is_qwen(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")).startswith("qwen")


def _default_resize(trainer: str | None, config: dict[str, Any], adapter: Adapter | None) -> Resize:
    """Returns how a trainer resizes images when it is told nothing about that."""
    if trainer == unsloth.NAME:
        return unsloth.default_resize(config, is_mac=adapter is not None and adapter.format == "mlx")
    return llamafactory.RESIZE if trainer == llamafactory.NAME else Resize()


def _with_exif_and_alpha(resize: Resize, record: TrainingRecord) -> Resize:
    """Returns `resize` with whether the trainer ignored a photo's EXIF rotation, and dropped transparency."""
    trainer = record.trainer_name
    # `datasets` rotates the images that it decodes. LLaMA-Factory lets it decode only those stored inside a data set.
    rows_hold_images = any(rows.path and rows.path.suffix in (".parquet", ".arrow") for rows in record.row_files)
    if trainer == swift.NAME or (trainer == llamafactory.NAME and not rows_hold_images):
        resize = replace(resize, ignores_exif=True)
    if trainer in _TRAINERS_THAT_DROP_ALPHA:
        resize = replace(resize, drops_alpha=True, keeps_mode=trainer == llamafactory.NAME)
    return resize


def _swift_qwen_size(bounds: dict[str, int], vision_config: dict[str, Any]) -> dict[str, int]:
    """Returns the processor's `size` option that sizes Qwen's images as ms-swift does: the least and the most pixels.

    ms-swift uses qwen-vl-utils, whose limits are not the processor's. `bounds` may set each in tokens or in pixels.
    """
    pixels_per_token = (vision_config.get("patch_size", 14) * vision_config.get("spatial_merge_size", 2)) ** 2
    min_tokens = bounds.get("image_min_token_num") or bounds.get("min_pixels", 0) // pixels_per_token or 4
    max_tokens = bounds.get("image_max_token_num") or bounds.get("max_pixels", 0) // pixels_per_token or 16384
    return {"shortest_edge": min_tokens * pixels_per_token, "longest_edge": max_tokens * pixels_per_token}


def without_size_limits(resize: Resize, max_pixels: int) -> Resize:
    """Returns a trainer's resizing without the limits that --max-pixels overrules. It still opens files the same."""
    min_pixels = resize.min_pixels and min(resize.min_pixels, max_pixels)
    return replace(resize, size=None, max_side=None, max_pixels=None, min_pixels=min_pixels, scales_by_height=False)


def describe_max_pixels(max_pixels: int, model_type: str) -> str:
    """Puts --max-pixels into words, with what it does for this family's processor."""
    effects = (effect for start, effect in _EFFECTS_OF_MAX_PIXELS.items() if model_type.startswith(start))
    return f"at most {max_pixels:,} pixels, set by --max-pixels{next(effects, _USUAL_EFFECT)}"
